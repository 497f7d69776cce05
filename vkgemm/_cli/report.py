"""Check and time this device in under three minutes, and write one file to attach to a bug report."""

from __future__ import annotations

import argparse
import json
import platform
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import vkgemm as vg
from vkgemm._bench import WORKLOADS, Results, Row, Sweep, run_benchmark
from vkgemm._bench.ceilings import prepare_ceilings
from vkgemm._bench.results import Ceilings
from vkgemm._cli.check import conformance_report
from vkgemm._cli.output import print_json, print_line, progress_bar
from vkgemm._conformance import Case, Result, all_cases, default_jobs, run_cases
from vkgemm._plan.paths import PATHS, path_rejection

FORMAT_VERSION = 1
# No case starts after the first of these, and no timing after the second.
CHECK_S, TOTAL_S = 70.0, 150.0
CASES_FOR_EACH_ROUTE = 6
# Smaller than the benchmark's own, so that an integrated GPU gets through them. The most telling come first.
GPU_SWEEPS = (
    ("linear", Sweep(("Q4_K",), ((4096, 4096),), (1, 16, 512))),
    ("attention", Sweep(("F16",), ((32, 8, 2048, 128),), (1, 512))),
    ("moe_linear", Sweep(("Q4_K",), ((32, 4, 768, 2048),), (1, 512))),
    ("linear", Sweep(("F16",), ((4096, 4096),), (1, 512))),
    ("scaled_mm", Sweep(("I8",), ((4096, 4096),), (1, 512))),
)


@dataclass
class _Findings:
    cases: list[Result] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    ceilings: Ceilings | None = None
    stopped_by: str | None = "an interruption"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default="vkgemm-report.json", metavar="FILE", help="default: %(default)s")


def run(options: argparse.Namespace, device: vg.Device) -> int:
    try:
        file = options.out.open("w", encoding="utf-8")
    except OSError as error:
        raise argparse.ArgumentError(None, f"argument --out: cannot write {options.out}: {error.strerror}") from None
    found, start = _Findings(), time.monotonic()
    try:
        _check(device, found, start + CHECK_S)
        _time(device, found, start + TOTAL_S)
        found.stopped_by = None
    except vg.VkgemmError as error:
        found.stopped_by = f"{type(error).__name__}: {error}"
    finally:  # a lost device is when the file is wanted most
        report = _report(device, found, time.monotonic() - start)
        with file:
            json.dump(report, file, indent=1, allow_nan=False)
    if options.json:
        print_json(report)
    else:
        _print_summary(report, options.out)
    return 0 if report["is_sound"] else 1


def sampled_cases(device: vg.Device) -> list[Case]:
    """A few of each operation on each route, in turns, so that any first part of the list has some of all."""
    by_route = defaultdict(list)
    for case in all_cases():
        if not (case.large or case.rare or case.excuse or case.operation == "limits" or case.route.obstacle(device)):
            by_route[case.operation, case.route.name].append(case)
    samples = (random.Random(0).sample(group, min(len(group), CASES_FOR_EACH_ROUTE)) for group in by_route.values())
    return list(filter(None, chain.from_iterable(zip_longest(*samples))))


def _check(device: vg.Device, found: _Findings, deadline: float) -> None:
    cases, jobs = sampled_cases(device), default_jobs(device)
    waiting = iter(cases)
    with progress_bar("check", len(cases)) as advance:
        while time.monotonic() < deadline and (some := list(islice(waiting, jobs))):
            found.cases += run_cases(some, device, jobs, lambda _: advance())


def _sweeps(device: vg.Device) -> Iterator[tuple[str, Sweep]]:
    for name, sweep in GPU_SWEEPS:
        small = WORKLOADS[name].cpu_defaults
        yield name, Sweep(sweep.formats, small.shapes, small.ms) if device.caps.kind == "cpu" else sweep


def _time(device: vg.Device, found: _Findings, deadline: float) -> None:
    with progress_bar("bench", 1 + sum(len(sweep.ms) for _, sweep in _sweeps(device))) as advance:
        found.ceilings = prepare_ceilings(device)()
        advance()
        for name, sweep in _sweeps(device):
            with closing(run_benchmark(device, WORKLOADS[name], sweep)) as rows:
                while time.monotonic() < deadline and (row := next(rows, None)):
                    found.rows.append(row)
                    advance()


def _report(device: vg.Device, found: _Findings, seconds: float) -> dict[str, Any]:
    check = conformance_report(device, found.cases, sum(result.seconds for result in found.cases))
    wrong_rows = sum(row.status == "wrong" for row in found.rows)
    faults = [
        *[f"{check['failed']} of {len(found.cases)} cases failed"] * bool(check["failed"]),
        *[f"{wrong_rows} timed results were wrong"] * bool(wrong_rows),
        *(f"{kernel} failed its first-use check" for kernel in device.caps.failed_kernels),
        *[f"it was stopped by {found.stopped_by}"] * bool(found.stopped_by),
        *["no case ran"] * (not check["passed"] and not check["failed"]),
    ]
    return {
        "format_version": FORMAT_VERSION,
        "is_sound": not faults,
        "verdict": "FAULTY: " + "; ".join(faults) if faults else f"sound: all {check['passed']} cases passed",
        "seconds": round(seconds, 1),
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "paths": {path: path_rejection(path, device.caps) for path in PATHS},
        "check": check,
        "bench": Results.measured_now(device, found.rows, found.ceilings).to_json(),
    }


def _print_summary(report: dict[str, Any], file: Path) -> None:
    caps, ceilings = report["check"]["device"], report["bench"]["ceilings"]
    print_line(f"{caps['name']}, {caps['driver']}, {caps['subgroup_size']} lanes")
    if ceilings:
        matrices = f", {ceilings['matrix_tflops']:.3g} with matrices" if ceilings["matrix_tflops"] else ""
        bandwidth = ceilings["read_bytes"][-1] / ceilings["read_us"][-1] / 1e3
        print_line(
            f"Ceilings: reads {bandwidth:.4g} GB/s; {ceilings['float32_tflops']:.3g} TFLOP/s in float32{matrices}"
        )
    print_line()
    columns = "{op:<11} {format:<6} {shape:>14} {m:>4}  {path:<9} {time:>9} {share:>10}  {kernel}"
    print_line(
        columns.format(
            op="operation",
            time="time us",
            share="of ceiling",
            **{name: name for name in ("format", "shape", "m", "path", "kernel")},
        )
    )
    for row in report["bench"]["rows"]:
        if row["status"] == "ok" and row["time_us"]:
            print_line(
                columns.format(**row, time=f"{row['time_us']:.1f}", share=f"{row['floor_us'] / row['time_us']:.0%}")
            )
        else:
            print_line(columns.format(**row | {"path": row["status"], "kernel": row["reason"]}, time="-", share="-"))
    print_line()
    for failure in report["check"]["failures"]:
        print_line(f"FAILED {failure['case']}: {failure['reason']}")
    print_line(f"Verdict: {report['verdict']}")
    print_line(f"Wrote {file}. Please attach it to any bug report.")
