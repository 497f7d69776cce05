"""Compile the kernels for AMD GPUs under the validation layer. Fail on a crash, an error or a spilled register."""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.radv.launch import FAMILIES, run_worker


def main():
    parser = argparse.ArgumentParser(prog="scripts/radv", description=__doc__)
    parser.add_argument("--family", action="append", choices=FAMILIES, help="only this one; may be repeated")
    parser.add_argument("--all", action="store_true", help="every format, not one for each tiling")
    parser.add_argument(
        "--verbose", action="store_true", help="list each pipeline's registers, shared memory and occupancy"
    )
    parser.add_argument("--record", choices=FAMILIES, help="print this family's record, and compile nothing")
    options = parser.parse_args()
    if options.record:
        return print_record(options.record)
    targets = [(family, lanes) for family in options.family or FAMILIES for lanes in FAMILIES[family][1]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return int(not all(list(pool.map(lambda target: check(*target, options), targets))))


def print_record(family):
    gpu, worker = FAMILIES[family][0], run_worker(family, "record")
    if worker.returncode:
        sys.exit(worker.stderr)
    source = f"The driver with no GPU: Mesa's drm-shim stood in for a {gpu} (scripts/radv --record)"
    print(json.dumps({"origin": "queried", "source": source, "caps": json.loads(worker.stdout)}, indent=1))


def check(family, lanes, options):
    worker = run_worker(family, str(lanes), "all" if options.all else "typical")
    told = [json.loads(line) for line in worker.stdout.splitlines()]
    compiled = [each for each in told if "registers" in each]
    faults = [f"{each['name']}: {fault}" for each in told for fault in each.get("faults", ())]
    if worker.returncode or not compiled:
        faults.append(f"status {worker.returncode} at {told[-1]['name'] if told else 'the start'}\n{worker.stderr}")
    most = max((each["registers"] for each in compiled), default=0)
    lines = [f"{family} at {lanes} lanes: {len(compiled)} pipelines, at most {most} registers, {len(faults)} faults"]
    if options.verbose:
        lines += [
            f"  {each['name']}: {each['registers']} registers, {each['shared']} bytes shared, {each['waves']} waves"
            for each in compiled
        ]
    print("\n  FAILED ".join(["\n".join(lines), *faults]), flush=True)
    return not faults


sys.exit(main())
