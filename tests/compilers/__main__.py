"""Compile the kernels under the validation layer, with no GPU. Fail on a crash, an error or spilled registers."""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.compilers.families import FAMILIES
from tests.compilers.launch import run_worker


def main(driver, *arguments):
    families = [name for name, family in FAMILIES.items() if family.driver == driver]
    parser = argparse.ArgumentParser(prog=f"scripts/{driver}", description=__doc__)
    parser.add_argument("--family", action="append", choices=families, help="only this one; may be repeated")
    parser.add_argument("--all", action="store_true", help="every format, not one for each tiling")
    parser.add_argument("--match", default="", metavar="REGEX", help="only the pipelines whose names match")
    parser.add_argument("--verbose", action="store_true", help="list each pipeline's registers and other figures")
    parser.add_argument("--record", choices=families, help="print this family's record, and compile nothing")
    options = parser.parse_args(arguments)
    if options.record:
        return print_record(options.record)
    targets = [(family, lanes) for family in options.family or families for lanes in FAMILIES[family].lanes]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return int(not all(list(pool.map(lambda target: check(*target, options), targets))))


def print_record(name):
    family, worker = FAMILIES[name], run_worker(name, "record")
    if worker.returncode:
        sys.exit(worker.stderr)
    stub = "A stub, which also gave the memory's size," if family.intel else "Mesa's drm-shim"
    source = f"The driver with no GPU. {stub} stood in for: {family.gpu} (scripts/{family.driver} --record)"
    print(json.dumps({"origin": "queried", "source": source, "caps": json.loads(worker.stdout)}, indent=1))


def check(family, lanes, options):
    worker = run_worker(family, str(lanes), "all" if options.all else "typical", options.match)
    told = [json.loads(line) for line in worker.stdout.splitlines()]
    compiled = [each for each in told if "registers" in each]
    faults = [f"{each['name']}: {fault}" for each in told for fault in each.get("faults", ())]
    if worker.returncode or not compiled:
        faults.append(f"status {worker.returncode} at {told[-1]['name'] if told else 'the start'}\n{worker.stderr}")
    most = max((each["registers"] for each in compiled), default=0)
    lines = [f"{family} at {lanes} lanes: {len(compiled)} pipelines, at most {most} registers, {len(faults)} faults"]
    # A time is shown and never judged, since it depends on the machine and on its load.
    slowest = sorted(compiled, key=lambda each: each["seconds"])[-1:]
    for each in compiled if options.verbose else ():
        lines.append(f"  {each['name']}: {each['registers']} registers, {each['figures']}, {each['seconds']:.1f} s")
    lines += [f"  the slowest to compile took {each['seconds']:.1f} s: {each['name']}" for each in slowest]
    print("\n  FAILED ".join(["\n".join(lines), *faults]), flush=True)
    return not faults


sys.exit(main(*sys.argv[1:]))
