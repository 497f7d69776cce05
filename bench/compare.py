"""Show where vkgemm got slower or faster between two result files. The exit status is 1 if anything regressed."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from statistics import geometric_mean

from vkgemm._bench import Results, Row, read_results
from vkgemm._cli.output import print_line, print_message


def compare(old: Results, new: Results, percent: float) -> int:
    """Print the changes of over `percent`, and count the regressions. Peers' rows are left out."""
    before, after = ({row.case: row for row in run.rows if row.engine == "vkgemm"} for run in (old, new))
    pairs = [(before[case], row) for case, row in after.items() if case in before]
    if not pairs:
        raise ValueError("the two files have no vkgemm case in common")
    for key in ("name", "driver"):
        if old.device.get(key) != new.device.get(key):
            print_message("warning", f"the device's {key} was {old.device.get(key)}, and is {new.device.get(key)}")
    regressions = 0
    for was, now in pairs:
        if change := _change(was, now, 1 + percent / 100):
            regressed, what = change
            regressions += regressed
            case = f"{now.op} {now.format} {now.shape} m={now.m} {now.requested_path}"
            print_line(f"{'REGRESSION' if regressed else 'improved':<10}  {case}: {what}")
    print_line(
        f"{regressions} of {len(pairs)} cases regressed; {len(before.keys() ^ after.keys())} are in one file only"
    )
    if ratios := [ratio for was, now in pairs if (ratio := _ratio(was, now))]:
        print_line(f"new time / old time: geometric mean {geometric_mean(ratios):.3f}")
    return regressions


def _ratio(was: Row, now: Row) -> float | None:
    return now.time_us / was.time_us if was.status == now.status == "ok" and was.time_us and now.time_us else None


def _change(was: Row, now: Row, factor: float) -> tuple[bool, str] | None:
    if was.status != now.status:
        regressed = was.status == "ok" or now.status == "wrong"
        what = f"{was.status} -> {now.status}" + f" ({now.reason})" * bool(now.reason)
        return (regressed, what) if regressed or now.status == "ok" else None
    ratio = _ratio(was, now)
    if ratio is None or 1 / factor <= ratio <= factor:
        return None
    kernels = f"; {was.kernel} -> {now.kernel}" * (was.kernel != now.kernel)
    return ratio > 1, f"{was.time_us:.1f} -> {now.time_us:.1f} us ({ratio - 1:+.0%}){kernels}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__, allow_abbrev=False)
    parser.add_argument("old", metavar="OLD.json")
    parser.add_argument("new", metavar="NEW.json")
    parser.add_argument("--threshold", type=float, default=10.0, metavar="PERCENT", help="default: 10")
    options = parser.parse_args(argv)
    if not 0 <= options.threshold < math.inf:
        parser.error("--threshold must be finite and not negative")
    try:
        return 1 if compare(read_results(options.old), read_results(options.new), options.threshold) else 0
    except (OSError, ValueError) as error:
        print_message("error", error)
        return 2


if __name__ == "__main__":
    sys.exit(main())
