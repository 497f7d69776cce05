"""List the Vulkan devices, the kernel paths that each can run, and why it cannot run the others."""

from __future__ import annotations

import argparse
import os
from contextlib import nullcontext
from typing import Any

import vkgemm as vg
from vkgemm._cli.output import print_json, print_line
from vkgemm._core.version import __version__
from vkgemm._plan.paths import PATHS, path_rejection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The device that the other commands would use is marked as selected."


def run(options: argparse.Namespace, device: vg.Device | None) -> int:
    """`device` is None if none could be opened."""
    devices = vg.devices()
    selected = None if device is None else _find(device, devices, options.device)
    reports = [_report(listed, device if listed is selected else None) for listed in devices]
    if options.json:
        print_json({"vkgemm_version": __version__, "devices": reports})
    else:
        print_line(f"vkgemm {__version__}")
        for report in reports:
            _print_report(report)
    return 0


def _find(device: vg.Device, devices: list[vg.DeviceInfo], selector: str | None) -> vg.DeviceInfo | None:
    """Of identical cards, the first is the one that gets opened, unless an index picks another."""
    if selector is None:
        selector = os.environ.get("VKGEMM_DEVICE", "").strip()
    alike = [listed for listed in devices if (listed.name, listed.driver) == (device.caps.name, device.caps.driver)]
    return min(alike, key=lambda listed: str(listed.index) != selector, default=None)


def _report(listed: vg.DeviceInfo, opened: vg.Device | None) -> dict[str, Any]:
    report: dict[str, Any] = {
        "index": listed.index,
        "name": listed.name,
        "kind": listed.kind,
        "driver": listed.driver,
        "selected": opened is not None,
        "problem": listed.problem,
        "paths": {},
        # With these three, a device's report is a record for tests/devices.
        "origin": "queried",
        "source": f"vkgemm info, version {__version__}",
        "caps": None,
    }
    if listed.problem is None:
        try:
            with vg.Device(listed.index) if opened is None else nullcontext(opened) as device:
                report["paths"] = {path: path_rejection(path, device.caps) for path in PATHS}
                report["caps"] = device.caps.to_json()
        except vg.VkgemmError as error:  # one broken driver must not hide the other devices
            report["problem"] = str(error)
    return report


def _print_report(report: dict[str, Any]) -> None:
    print_line()
    print_line(f"{report['index']}: {report['name']}{' (selected)' if report['selected'] else ''}")
    facts = {"kind": report["kind"], "driver": report["driver"] or "unknown"}
    if report["problem"] is not None:
        facts["unusable"] = report["problem"]
    else:
        facts["memory"] = f"{report['caps']['max_memory'] / 2**30:.1f} GiB"
        facts["subgroup"] = report["caps"]["subgroup_size"]
    if report["caps"] and report["caps"]["failed_kernels"]:
        facts["faulty"] = f"{', '.join(report['caps']['failed_kernels'])}: failed the first-use check, and so unused"
    for path, rejection in report["paths"].items():
        facts[path] = "usable" if rejection is None else f"not usable: {rejection}"
    for label, fact in facts.items():
        print_line(f"   {label:<10}{fact}")
