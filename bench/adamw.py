"""`adamw_step`'s bandwidth beside that of a copy: `python -m bench.adamw`."""

import argparse
from typing import Any

import ml_dtypes
import numpy as np

import vkgemm as vg
from vkgemm._bench.pacing import WAKING_WARMUP_S
from vkgemm._engine.services import copy_buffer
from vkgemm._engine.timing import measure

TARGET_PERCENT = 85
ROW = 10_000


def random_array(count: int, dtype: Any) -> vg.Array:
    row = np.random.default_rng(0).uniform(0.5, 1.5, ROW)
    return vg.empty((count // ROW, ROW), dtype).copy_from(row)


def copy_gb_per_s(count: int) -> float:
    """Of bytes read and written, by the faster of our kernel and the driver's own copy."""
    source, target = random_array(4 * count, np.float32), random_array(4 * count, np.float32)
    calls = (lambda _: target.copy_from(source), lambda _: copy_buffer(source, target))
    times = [measure(source.device, call, warmup_s=WAKING_WARMUP_S) for call in calls]
    return 2 * source.nbytes / min(times) / 1e3


def step_figures(count: int, param_type: Any, grad_type: Any) -> tuple[float, float]:
    """Microseconds, and GB/s."""
    params, grads, m, v = (random_array(count, dtype) for dtype in (param_type, grad_type, np.float32, np.float32))
    time_us = measure(
        params.device, lambda i: vg.adamw_step(params, grads, m, v, step=i + 1, lr=1e-4), warmup_s=WAKING_WARMUP_S
    )
    return time_us, (grads.nbytes + 2 * (params.nbytes + m.nbytes + v.nbytes)) / time_us / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=100, choices=range(1, 251), metavar="N", help="of parameters")
    count = parser.parse_args().millions * 1_000_000
    copy = copy_gb_per_s(count)
    print(f"copy: {copy:.0f} GB/s on {vg.default_device().caps.name}")
    for types in ((np.float32, np.float32), (ml_dtypes.bfloat16, np.float32), (ml_dtypes.bfloat16,) * 2):
        time_us, rate = step_figures(count, *types)
        names = " parameters, ".join(np.dtype(dtype).name for dtype in types)
        print(f"{names} gradients: {time_us:.0f} us, {rate:.0f} GB/s, {rate / copy:.1%} (target {TARGET_PERCENT}%)")


if __name__ == "__main__":
    main()
