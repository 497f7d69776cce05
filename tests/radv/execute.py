"""Run the machine code that RADV makes for RDNA3 and RDNA4, at 32 and 64 lanes, in tinygrad's emulator."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.compilers.launch import run_on

FORMAT_VERSION = 1
EMULATED, LANES = ("rdna3", "rdna4"), (32, 64)


def main():
    parser = argparse.ArgumentParser(prog="scripts/radv-execute", description=__doc__)
    parser.add_argument("tinygrad", type=Path, help="a checkout of tinygrad; docs/devices.md names the commit")
    parser.add_argument("--family", action="append", choices=EMULATED, help="only this one; may be repeated")
    parser.add_argument("--lanes", action="append", type=int, choices=LANES, help="only this many; may be repeated")
    parser.add_argument("--match", default="", metavar="REGEX", help="only the cases whose ids match")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the report there, as JSON")
    options = parser.parse_args()
    if not (options.tinygrad / "test/mockgpu/amd/emu.py").is_file():
        parser.error(f"{options.tinygrad} has no test/mockgpu/amd/emu.py; the emulator is not in tinygrad's wheel")
    if not shutil.which("clang"):
        parser.error("the emulator needs clang on PATH")
    targets = [(family, lanes) for family in options.family or EMULATED for lanes in options.lanes or LANES]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        reports = dict(zip(targets, pool.map(lambda target: execute(*target, options), targets), strict=True))
    if options.out:
        named = {f"{family}-{lanes}": report for (family, lanes), report in reports.items()}
        options.out.write_text(json.dumps({"format_version": FORMAT_VERSION, "runs": named}, indent=1) + "\n")
    faults = [summarize(*target, report, is_whole=not options.match) for target, report in reports.items()]
    return int(any(faults))


def execute(family, lanes, options):
    with tempfile.TemporaryDirectory() as cache:
        variables = {
            "PYTHONPATH": os.pathsep.join((os.environ["PYTHONPATH"], str(options.tinygrad.resolve()))),
            "CACHELEVEL": "0",  # tinygrad's disk cache belongs to one thread
            "VKGEMM_CACHE_DIR": cache,
            "MESA_SHADER_CACHE_DIR": cache,  # with none, a pipeline cache stays empty
        }
        worker = run_on(family, "tests.radv.executor", [family, str(lanes), options.match], variables, None)
    if worker.returncode:
        sys.exit(f"{family} at {lanes} lanes ended with status {worker.returncode}")
    return json.loads(worker.stdout)


def summarize(family, lanes, report, is_whole):
    faults = [f"{failure['case']}: {failure['reason']}" for failure in report["failures"]]
    faults += [f"{kernel} failed its first-use check" for kernel in report["device"]["failed_kernels"]]
    faults += [f"no case ran {kernel}" for kernel in report["kernels_not_run"] if is_whole]
    faults += ["no case passed"] * (not report["passed"])
    summary = f"{family} at {lanes} lanes: {report['passed']} passed on {len(report['kernels'])} kernels"
    print("\n  FAILED ".join([summary, *faults]))
    return faults


if __name__ == "__main__":
    sys.exit(main())
