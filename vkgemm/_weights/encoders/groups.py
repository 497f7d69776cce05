"""Arithmetic on groups, the runs of 16 or 32 weights that share a scale. It takes ndarrays and device arrays alike.

Each group is a column of an array `[size, groups_per_block, blocks]`. NumPy's inner loops, and neighbouring threads of
a GPU, then run along thousands of groups, and what a block shares broadcasts over its groups.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# An ndarray or an `Array`, which this layer cannot name.
Floats: TypeAlias = Any
Bytes: TypeAlias = Any

LARGEST_HALF = 65504.0
_SMALLEST_HALF = 2.0**-24
# Times any normal float16, this is from 0.625 to 1.25 of its last place, so a step of it rounds to the neighbour.
_HALF_STEP = 0.625 * 2.0**-10


def namespace(array: Floats) -> Any:
    """NumPy before version 2 has no `__array_namespace__`."""
    return np if isinstance(array, np.ndarray) else sys.modules["vkgemm"]


def fused(function: Callable[..., Floats]) -> Callable[..., Floats]:
    """One pass over memory on a device. The last argument must be an array."""

    @functools.wraps(function)
    def on_either(*args: Any) -> Floats:
        xp = namespace(args[-1])
        return (function if xp is np else xp.fuse(function))(*args)

    return on_either


def reusing(array: Floats) -> dict[str, Any]:
    """Options that save NumPy a new array. A fused step makes none."""
    return {"out": array} if isinstance(array, np.ndarray) else {}


def look_up(table: NDArray[Any], indices: Any) -> Any:
    if isinstance(indices, np.ndarray):
        return table.take(indices, mode="wrap")
    return namespace(indices).asarray(table, device=indices.device)[indices]


def to_columns(weights: Floats, size: int, groups_per_block: int = 1) -> Floats:
    # Flattening the transpose copies it into its new order.
    return weights.reshape(-1, groups_per_block, size).T.reshape(-1).reshape(size, groups_per_block, -1)


def to_rows(columns: Bytes) -> Bytes:
    """One row a block."""
    return columns.T.reshape(columns.shape[-1], -1)


def dot(a: Floats, b: Floats) -> Floats:
    return np.einsum("i...,i...->...", a, b) if isinstance(a, np.ndarray) else (a * b).sum(axis=0)


def divide(a: Floats | float, b: Floats) -> Floats:
    """`a / b`, and zero where `b` is zero."""
    return a / namespace(b).where(b == 0, np.float32(np.inf), b)


def signed_peak(columns: Floats) -> Floats:
    low, high = columns.min(axis=0), columns.max(axis=0)
    return namespace(columns).where(high > -low, high, low)


def half_away_from_zero(values: Floats) -> Floats:
    """Round outwards to a finite float16, so that a scale reaches its weights even when it is subnormal."""
    return _to_half(values, 1)


def half_towards_zero(values: Floats) -> Floats:
    return _to_half(values, -1)


def _to_half(values: Floats, outwards: int) -> Floats:
    xp = namespace(values)
    values = xp.minimum(xp.maximum(values, -LARGEST_HALF), LARGEST_HALF)
    nearest = values.astype(np.float16).astype(np.float32)
    size = abs(nearest)
    neighbour = xp.sign(values) * (size + xp.maximum(size * _HALF_STEP, _SMALLEST_HALF) * outwards)
    falls_short = (size - abs(values)) * outwards < 0
    return xp.where(falls_short, neighbour, nearest).astype(np.float16).astype(np.float32)


class Best:
    """For each column, the parameters with the least error so far. The first offer wins a tie."""

    def __init__(self) -> None:
        self.error: Floats = None
        self.parameters: list[Floats] = []

    def offer(self, error: Floats, *parameters: Floats) -> None:
        if self.error is None:
            self.error, self.parameters = error, list(parameters)
            return
        xp, better = namespace(error), error < self.error
        self.parameters = [xp.where(better, new, old) for new, old in zip(parameters, self.parameters, strict=True)]
        self.error = xp.minimum(error, self.error)
