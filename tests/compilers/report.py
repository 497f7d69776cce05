"""What each family's compiler makes of the main kernels' loops. Fails if a figure is worse than the recorded one."""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.compilers.families import FAMILIES
from tests.compilers.launch import run_worker
from tests.support.paths import ROOT

FORMAT_VERSION = 1
RECORD = ROOT / "bench/results/loops.json"
SLACK = 1.03  # for an edit that only moves a few instructions
# Whether more is worse. The registers count only through the occupancy and the spills.
JUDGED = {"vector": True, "shared": True, "scratch": True, "cache_gb": True, "waves": False}
HEADINGS = ("family", "work", "kernel", "for each", "vector", "shared", "scratch", "registers", "waves", "cache_gb")
WIDTHS = (12, 24, 46, 13, 7, 7, 8, 10, 6, 8)


def main():
    parser = argparse.ArgumentParser(prog="scripts/loops", description=__doc__)
    parser.add_argument("--family", action="append", choices=FAMILIES, help="only this one; may be repeated")
    parser.add_argument("--record", action="store_true", help=f"write the figures to {RECORD.relative_to(ROOT)}")
    options = parser.parse_args()
    families = options.family or list(FAMILIES)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = [row for found in pool.map(rows_of, families) for row in found]
    for row in (dict(zip(HEADINGS, HEADINGS, strict=True)), *rows):
        print(*(f"{row.get(name, '-'):<{width}}" for name, width in zip(HEADINGS, WIDTHS, strict=True)))
    recorded = json.loads(RECORD.read_bytes())["rows"]
    if options.record:
        rows = sorted([*(row for row in recorded if row["family"] not in families), *rows], key=_family_number)
        lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
        RECORD.write_text(f'{{\n "format_version": {FORMAT_VERSION},\n "rows": [\n{lines}\n ]\n}}\n')
    elif faults := regressions(rows, recorded):
        sys.exit("\n".join(f"FAILED {fault}" for fault in faults))


def rows_of(family):
    worker = run_worker(family, "loops")
    if worker.returncode:
        sys.exit(worker.stderr)
    return [{"family": family, **json.loads(line)} for line in worker.stdout.splitlines()]


def regressions(rows, recorded):
    before, faults = {(row["family"], row["work"]): row for row in recorded}, []
    for row in rows:
        name, old = f"{row['family']}, {row['work']}", before.get((row["family"], row["work"]))
        if not old or old["for each"] != row["for each"]:
            faults.append(f"{name}: the record has no such row; --record adds it")
            continue
        for figure, more_is_worse in JUDGED.items():
            new, was = row.get(figure, 0), old.get(figure, 0)
            if new > was * SLACK if more_is_worse else new * SLACK < was:
                faults.append(f"{name}: {figure} went from {was} to {new}")
    return faults


def _family_number(row):
    return list(FAMILIES).index(row["family"])


if __name__ == "__main__":
    main()
