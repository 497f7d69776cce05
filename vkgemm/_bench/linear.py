"""The workloads for `linear` and `matmul`: float32 activations [m, k] times n × k weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm import _reference
from vkgemm._bench.workload import Shape, Subject, Sweep, Trial, Workload
from vkgemm._formats import FORMATS
from vkgemm._quantized import DENSE_DTYPES
from vkgemm._samples import random_weights

_GPU_DEFAULTS = Sweep(
    ("Q4_0", "Q4_K", "Q6_K", "Q8_0", "F16"), ((4096, 14336),), (1, 2, 4, 8, 16, 32, 64, 128, 512, 2048)
)
_CPU_DEFAULTS = Sweep(("Q4_K", "F16"), ((256, 512),), (1, 16))
_CHECKED_ROWS = 8
_CHECKED_COLUMNS = 128
_TOLERANCE = 2e-3
_FLOAT32_TOLERANCE = 2e-5


def _footprint(format: str, shape: Shape, largest_m: int) -> tuple[int, int]:
    n, k = shape
    return _weight_bytes(format, n, k), _float32_bytes(largest_m, n, k)


def _weight_bytes(format: str, n: int, k: int) -> int:
    if format not in FORMATS:
        return n * k * DENSE_DTYPES[format].itemsize
    block = FORMATS[format].block_weights
    if k % block:
        raise vg.UnsupportedError(f"k = {k} is not a multiple of {format}'s block of {block}")
    return n * FORMATS[format].row_bytes(k)


def _float32_bytes(m: int, n: int, k: int) -> int:
    return 4 * m * (n + k)


def _sample(size: int, count: int) -> list[int]:
    """Both ends, where tiles are partial, and random places between: even steps would hit the same lane each time."""
    between = np.random.default_rng(size).choice(size, min(size, count), replace=False)
    return sorted({0, size - 1, *between.tolist()})


class _Activations:
    """One input and one output, whose leading rows serve every m and every format."""

    def __init__(self, op: str, device: vg.Device, shape: Shape, largest_m: int) -> None:
        self._op = op
        self._device = device
        self._n, self._k = shape
        self._host_x = np.random.default_rng(0).random((largest_m, self._k), np.float32)
        self._host_x -= 0.5
        self._x = vg.asarray(self._host_x, device=device)
        self._out = vg.empty((largest_m, self._n), np.float32, device=device)
        self._columns = _sample(self._n, _CHECKED_COLUMNS)

    def __call__(self, format: str) -> Subject:
        # Blocks run along k, so only dense weights can be stored [k, n], as NumPy's users have them.
        stored_kn = self._op == "matmul" and format not in FORMATS
        weights = random_weights(format, (self._k, self._n) if stored_kn else (self._n, self._k))
        checked_weights = (weights.T if stored_kn else weights)[self._columns]

        def upload() -> vg.Array:
            array = vg.asarray(weights, device=self._device)
            return array.T if self._op == "matmul" and not stored_kn else array

        return Subject(upload, partial(self._trial, format, checked_weights))

    def _trial(self, format: str, checked_weights: Any, m: int) -> Trial:
        x, out = self._x[:m], self._out[:m]
        rows = _sample(m, _CHECKED_ROWS)

        def poison() -> None:
            for row in rows:
                out[row].copy_from(np.full(self._n, np.nan, np.float32))

        def error() -> float:
            actual = np.stack([out[row].numpy()[self._columns] for row in rows])
            return _reference.row_error(actual, _reference.linear(self._host_x[rows], checked_weights))

        function: Callable[..., Any] = getattr(vg, self._op)
        return Trial(
            function=function,
            arguments=lambda weights: (x, weights),
            keywords={"out": out},
            flops=2 * m * self._n * self._k,
            bytes_moved=_weight_bytes(format, self._n, self._k) + _float32_bytes(m, self._n, self._k),
            tolerance=_FLOAT32_TOLERANCE if format == "F32" else _TOLERANCE,
            poison=poison,
            error=error,
        )


LINEAR = Workload("linear", ("n", "k"), _GPU_DEFAULTS, _CPU_DEFAULTS, _footprint, partial(_Activations, "linear"))
MATMUL = Workload("matmul", ("n", "k"), _GPU_DEFAULTS, _CPU_DEFAULTS, _footprint, partial(_Activations, "matmul"))
