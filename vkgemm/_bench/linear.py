"""The workloads for `linear` and `matmul`: float32 activations [m, k] times n × k weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._bench.workload import Shape, Subject, Sweep, Trial, Workload, sampled_indices
from vkgemm._oracle import reference, tolerances
from vkgemm._weights.formats import DENSE_FORMATS, FORMATS
from vkgemm._weights.quantized import DENSE_DTYPES
from vkgemm._weights.samples import random_weights

_GPU_DEFAULTS = Sweep(
    ("Q4_0", "Q4_K", "Q6_K", "Q8_0", "F16"), ((4096, 14336),), (1, 2, 4, 8, 16, 32, 64, 128, 512, 2048)
)
_CPU_DEFAULTS = Sweep(("Q4_K", "F16"), ((256, 512),), (1, 16))
_CHECKED_ROWS = 8
_CHECKED_COLUMNS = 128


def _footprint(format: str, shape: Shape, largest_m: int) -> tuple[int, int]:
    n, k = shape
    return weight_bytes(format, n, k), _float32_bytes(largest_m, n, k)


def weight_bytes(format: str, n: int, k: int) -> int:
    if format in DENSE_FORMATS:
        return n * k * DENSE_DTYPES[format].itemsize
    if format not in FORMATS:
        raise vg.UnsupportedError(f"{format} weights need scales, so only scaled_mm takes them")
    block = FORMATS[format].k_multiple
    if k % block:
        raise vg.UnsupportedError(f"k = {k} is not a multiple of {format}'s block of {block}")
    return n * FORMATS[format].row_bytes(k)


def tolerance(format: str) -> float:
    return tolerances.MEASURED_FLOAT32_PRODUCT if format == "F32" else tolerances.PRODUCT


def _float32_bytes(m: int, n: int, k: int) -> int:
    return 4 * m * (n + k)


def random_activations(m: int, k: int) -> NDArray[np.float32]:
    x = np.random.default_rng(0).random((m, k), np.float32)
    x -= 0.5
    return x


class Answer:
    """A sample of the right result. It is worked out ahead, because a GPU that waits for it would drop its clock."""

    def __init__(self, x: NDArray[Any], columns: list[int], their_weights: NDArray[Any]) -> None:
        self.rows, self._columns = sampled_indices(len(x), _CHECKED_ROWS), columns
        self._expected = reference.linear(x[self.rows], their_weights)

    def poison(self, out: vg.Array) -> None:
        for row in self.rows:
            out[row].copy_from(np.full(out.shape[1], np.nan, np.float32))

    def error(self, read_row: Callable[[int], NDArray[Any]]) -> float:
        return reference.row_error(np.stack([read_row(row)[self._columns] for row in self.rows]), self._expected)


def checked_columns(n: int) -> list[int]:
    return sampled_indices(n, _CHECKED_COLUMNS)


def answers(x: NDArray[Any], weights: Any) -> Callable[[int], Answer]:
    """For weights [n, k], what gives the answer for the first m rows of x."""
    columns = checked_columns(weights.shape[0])
    their_weights = vg.dequantize(weights[columns], np.float64)
    return lambda m: Answer(x[:m], columns, their_weights)


class _Activations:
    """One input and one output, whose leading rows serve every m and every format."""

    def __init__(self, op: str, device: vg.Device, shape: Shape, largest_m: int) -> None:
        self._op = op
        self._device = device
        self._n, self._k = shape
        self._host_x = random_activations(largest_m, self._k)
        self._x = vg.asarray(self._host_x, device=device)
        self._out = vg.empty((largest_m, self._n), np.float32, device=device)

    def __call__(self, format: str) -> Subject:
        # Blocks run along k, so only dense weights can be stored [k, n], as NumPy's users have them.
        stored_kn = self._op == "matmul" and format not in FORMATS
        weights = random_weights(format, (self._k, self._n) if stored_kn else (self._n, self._k))
        answer_for = answers(self._host_x, weights.T if stored_kn else weights)

        def upload() -> vg.Array:
            array = vg.asarray(weights, device=self._device)
            return array.T if self._op == "matmul" and not stored_kn else array

        return Subject(upload, lambda m: self._trial(format, answer_for(m), m))

    def _trial(self, format: str, answer: Answer, m: int) -> Trial:
        x, out = self._x[:m], self._out[:m]
        function: Callable[..., Any] = getattr(vg, self._op)
        return Trial(
            function=function,
            arguments=lambda weights: (x, weights),
            keywords={"out": out},
            flops=2 * m * self._n * self._k,
            bytes_moved=weight_bytes(format, self._n, self._k) + _float32_bytes(m, self._n, self._k),
            tolerance=tolerance(format),
            poison=partial(answer.poison, out),
            error=partial(answer.error, lambda row: out[row].numpy()),
        )


LINEAR = Workload("linear", ("n", "k"), _GPU_DEFAULTS, _CPU_DEFAULTS, _footprint, partial(_Activations, "linear"))
MATMUL = Workload("matmul", ("n", "k"), _GPU_DEFAULTS, _CPU_DEFAULTS, _footprint, partial(_Activations, "matmul"))
