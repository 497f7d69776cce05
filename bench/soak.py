"""Many mixed calls must grow neither host nor device memory, and each must give the same bits every time."""

import argparse
import ctypes
import gc
import json
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import vkgemm as vg
from bench.soak_cases import BUILDERS, Case, Inputs
from vkgemm._engine.services import driver_bytes, pipeline_count
from vkgemm._runtime import staging

FORMAT_VERSION = 1
MIB = 1 << 20
SAMPLES = 10
WARMUP_SHARE = 0.2
CHECKED_SHARE = 0.2  # reading every result back would leave no work queued, and hide a missing barrier
# What may be added after the warm-up. The C heap and the driver's command buffers settle in steps of their own.
ALLOWED_GROWTH = {"host_rss": 4 * MIB, "driver_used": 4 * MIB, "device_in_use": 0, "device_reserved": 0, "pipelines": 0}


def resident_bytes() -> int | None:
    statm = Path("/proc/self/statm")
    if sys.platform != "linux":
        return None
    # glibc keeps freed pages resident, and a leak that reused them would not show.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
    return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def sample(device: vg.Device) -> dict[str, int | None]:
    device.synchronize()
    gc.collect()
    memory = device.memory()
    return {
        "host_rss": resident_bytes(),
        "driver_used": driver_bytes(device),
        "device_in_use": memory.in_use,
        "device_reserved": memory.reserved,
        "pipelines": pipeline_count(device),
    }


class Mix:
    """Runs the cases in shuffled rounds, and compares a share of their results with the first."""

    def __init__(self, device: vg.Device, width: int) -> None:
        def prepare(name: str) -> tuple[Case, Any]:
            case = BUILDERS[name](Inputs(device, width))
            return case, np.asarray(case.run())

        with ThreadPoolExecutor(os.cpu_count()) as pool:  # compiling takes longer than all the calls
            self._cases = dict(zip(BUILDERS, pool.map(prepare, BUILDERS), strict=True))
        self._rng = random.Random(0)
        self.calls = 0
        self.checked: Counter[str] = Counter()
        self.changed: Counter[str] = Counter()

    def degenerate(self) -> list[str]:
        """The cases whose results would stay the same even if nothing ran."""
        return [name for name, (_, first) in self._cases.items() if not (np.isfinite(first).all() and first.any())]

    def round(self, checked_share: float) -> None:
        for name in self._rng.sample(list(self._cases), len(self._cases)):
            self._turn(name, self._rng.random() < checked_share)

    def run_until(self, calls: float) -> None:
        while self.calls < calls:
            self.round(CHECKED_SHARE)

    def _turn(self, name: str, is_checked: bool) -> None:
        case, first = self._cases[name]
        result = case.run()
        self.calls += case.calls
        if is_checked:
            self.calls += isinstance(result, vg.Array)
            self.checked[name] += 1
            self.changed[name] += np.asarray(result).tobytes() != first.tobytes()


def soak(device: vg.Device, calls: int) -> dict[str, Any]:
    started = time.perf_counter()
    mix = Mix(device, 256 if device.caps.kind == "cpu" else 2048)
    prepared = time.perf_counter()
    # The transfer ring's pages join the RSS as they are first written.
    vg.asarray(np.zeros(2 * staging.SEGMENTS * staging.SEGMENT_BYTES, np.uint8), device=device)
    mix.round(checked_share=1)
    mix.run_until(WARMUP_SHARE * calls)
    warmup, samples = mix.calls, [sample(device)]
    for part in range(1, SAMPLES + 1):
        mix.run_until(warmup + calls * part / SAMPLES)
        if part == SAMPLES:
            mix.round(checked_share=1)
        samples.append(sample(device))

    series = {name: [value for each in samples if (value := each[name]) is not None] for name in ALLOWED_GROWTH}
    growth = {name: values[-1] - values[0] for name, values in series.items() if values}
    failures = [f"{name} grew by {amount:,}" for name, amount in growth.items() if amount > ALLOWED_GROWTH[name]]
    failures += [f"{name}: {n} of {mix.checked[name]} results had other bits" for name, n in (+mix.changed).items()]
    failures += [f"{name}: the result is all zeros, or not finite" for name in mix.degenerate()]
    return {
        "format_version": FORMAT_VERSION,
        "vkgemm": vg.__version__,
        "device": device.caps.name,
        "prepare_s": round(prepared - started, 2),
        "run_s": round(time.perf_counter() - prepared, 2),
        "warmup_calls": warmup,
        "calls": mix.calls - warmup,
        "checked": dict(sorted(mix.checked.items())),
        "samples": series,
        "growth": growth,
        "allowed_growth": ALLOWED_GROWTH,
        "failures": failures,
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, metavar="N", help="after the warm-up")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    args = parser.parse_args(argv)
    if args.calls < 1:
        parser.error("--calls must be at least 1")
    if args.out and (args.out.is_dir() or not args.out.parent.is_dir()):
        parser.error(f"--out: {args.out} is not a file in a folder that exists")
    with vg.Device(repeatable=True) as device:
        results = soak(device, args.calls)
    if args.out:
        args.out.write_text(json.dumps(results, indent=1) + "\n")
    print(f"{results['calls']:,} calls on {results['device']} in {results['prepare_s']} + {results['run_s']} s")
    print(f"{sum(results['checked'].values()):,} results compared")
    for name in ALLOWED_GROWTH:
        print(f"{name}: {results['growth'][name]:+,}" if name in results["growth"] else f"{name}: not measured")
    for failure in results["failures"]:
        print(f"FAILED: {failure}", file=sys.stderr)
    return int(bool(results["failures"]))


if __name__ == "__main__":
    sys.exit(main())
