"""Multiply real activations by a quantized layer of SmolLM2, and report the error and the speed."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import vkgemm as vg

EXCERPT = Path(__file__).resolve().parent.parent / "tests/data/smollm2-excerpt.gguf"
WEIGHT, INPUT = "blk.10.ffn_down.weight", "blk.10.ffn_down.input"
TOLERANCE = 2e-3


def seconds_per_call(x: vg.Array, w: vg.Array) -> float:
    """Time ever longer runs of calls, until one is long enough to trust."""
    y = vg.linear(x, w)  # The first call builds the pipeline.
    calls = 1
    while True:
        w.device.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            vg.linear(x, w, out=y)
        w.device.synchronize()  # Calls on device arrays return before the work is done.
        elapsed = time.perf_counter() - start
        if elapsed > 0.25:
            return elapsed / calls
        calls *= 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default=EXCERPT, help="where smollm2-excerpt.gguf is")
    path = parser.parse_args().path
    try:
        model = vg.load_gguf(path)
    except (OSError, ValueError) as problem:
        parser.error(str(problem))
    if WEIGHT not in model or INPUT not in model:
        parser.error(f"{path} must hold {WEIGHT} and {INPUT}, as tests/data/smollm2-excerpt.gguf does")

    x = np.asarray(model[INPUT])
    w = vg.asarray(model[WEIGHT])  # It stays quantized on the device.
    y = vg.linear(x, w)

    exact = x.astype(np.float64) @ vg.dequantize(model[WEIGHT]).astype(np.float64).T
    error = np.max(np.linalg.norm(y - exact, axis=1) / np.linalg.norm(exact, axis=1))
    seconds = seconds_per_call(vg.asarray(x), w)
    (m, k), n = x.shape, w.shape[0]

    print(f"device  {vg.default_device().caps.name}")
    print(f"layer   {WEIGHT}: {w.format}, {n} × {k}, on {m} rows")
    print(f"path    {vg.explain(vg.linear, x, w).path}")
    print(f"error   {error:.1e} (the worst row's relative L2 against float64; the limit is {TOLERANCE:.0e})")
    print(f"speed   {seconds * 1e6:,.0f} µs a call, {2 * m * n * k / seconds / 1e9:,.1f} GFLOP/s (warm, wall clock)")
    if not error <= TOLERANCE:  # Written so that NaN fails too.
        sys.exit("The error is above the limit.")


if __name__ == "__main__":
    try:
        main()
    except vg.NoDeviceError as problem:
        sys.exit(str(problem))
