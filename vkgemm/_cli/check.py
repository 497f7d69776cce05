"""Run the conformance suite: every operation, format and kernel path, against a float64 reference."""

from __future__ import annotations

import argparse
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from vkgemm import Device
from vkgemm._cli import arguments
from vkgemm._cli.output import print_json, print_line, print_message, progress_bar
from vkgemm._conformance import Case, Result, all_cases, default_jobs, run_cases
from vkgemm._core.modules import shader_hash
from vkgemm._core.version import __version__

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Lists are comma-separated. With no filter, every case runs."
    cases = all_cases()
    for flag, values in (
        ("--operations", [case.operation for case in cases]),
        ("--formats", sorted(case.format for case in cases)),
        ("--paths", [_path(case) for case in cases]),
    ):
        names = tuple(dict.fromkeys(values))
        parser.add_argument(
            flag, type=arguments.names_from(names), default=names, metavar="LIST", help=f"some of {', '.join(names)}"
        )
    parser.add_argument("--match", default="", metavar="TEXT", help="only cases whose name contains this")
    parser.add_argument("--jobs", type=_jobs, metavar="N", help="threads (default: up to 12 on a GPU, 1 on a CPU)")


def run(options: argparse.Namespace, device: Device) -> int:
    cases = [
        case
        for case in all_cases()
        if case.operation in options.operations
        and case.format in options.formats
        and _path(case) in options.paths
        and options.match.lower() in case.id.lower()
    ]
    start = time.perf_counter()
    finished: list[Result] = []
    try:
        with progress_bar("check", len(cases)) as advance:

            def note(result: Result) -> None:
                finished.append(result)
                advance()

            finished = run_cases(cases, device, options.jobs or default_jobs(device), note)
    finally:  # after Ctrl-C too, since the suite can take minutes
        report = conformance_report(device, finished, time.perf_counter() - start) | {
            "not_run": len(cases) - len(finished)
        }
        if options.json:
            print_json(report)
        else:
            _print_summary(device, report)

    if report["failed"]:
        print_message("error", f"{report['failed']} of {len(cases)} cases failed")
    elif device.caps.failed_kernels:  # other kernels may have taken their cases
        print_message("error", f"{', '.join(device.caps.failed_kernels)} failed the first-use check")
    elif not report["passed"]:
        print_message("error", f"nothing ran: {'every case was skipped' if cases else 'no case matches the filters'}")
    return 0 if report["passed"] and not report["failed"] and not device.caps.failed_kernels else 1


def _path(case: Case) -> str:
    return case.route.path or "auto"


def _jobs(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 256:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 256")
    return int(text)


def _counts(results: Sequence[Result]) -> dict[str, int]:
    return {status: sum(result.status == status for result in results) for status in ("passed", "failed", "skipped")}


def conformance_report(device: Device, results: Sequence[Result], seconds: float) -> dict[str, Any]:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.case.operation, result.case.route.name), []).append(result)
    return {
        "format_version": FORMAT_VERSION,
        "vkgemm_version": __version__,
        "shader_hash": shader_hash(),
        "device": device.caps.to_json(),
        "seconds": round(seconds, 1),
        **_counts(results),
        "groups": [
            {
                "operation": operation,
                "path": path,
                **_counts(group),
                "worst_error": float(f"{max(result.error for result in group):.2e}"),
                "skip_reasons": Counter(result.reason for result in group if result.status == "skipped"),
            }
            for (operation, path), group in groups.items()
        ],
        "failures": [{"case": each.case.id, "reason": each.reason} for each in results if each.status == "failed"],
    }


def _print_summary(device: Device, report: dict[str, Any]) -> None:
    columns = "{operation:<15} {path:<25} {passed:>6} {failed:>6} {skipped:>7}  {error}"
    print_line(f"Conformance of {device.caps.name}, {device.caps.driver}")
    print_line()
    headings = {name: name for name in ("operation", "path", "passed", "failed", "skipped")}
    print_line(columns.format(**headings, error="worst error"))
    skips: Counter[tuple[str, str]] = Counter()
    for group in report["groups"]:
        print_line(columns.format(**group, error=f"{group['worst_error']:.1e}" if group["passed"] else "-"))
        skips.update({(group["path"], reason): count for reason, count in group["skip_reasons"].items()})
    print_line()
    for (path, reason), count in sorted(skips.items()):
        print_line(f"skipped {count} on {path}: {reason}")
    for failure in report["failures"]:
        print_line(f"FAILED {failure['case']}: {failure['reason']}")
    print_line("{passed} passed, {failed} failed, {skipped} skipped in {seconds} s".format(**report))
    if report["not_run"]:
        print_line(f"interrupted: {report['not_run']} cases did not run")
