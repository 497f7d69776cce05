"""Arithmetic on groups, the runs of 16 or 32 weights that share a scale.

Each group is a column of an array `[size, groups]`. NumPy's inner loops then run along thousands of groups, where
rows would restart them every 16 or 32 weights.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

LARGEST_HALF = 65504.0


def to_columns(weights: Floats, size: int) -> Floats:
    return np.ascontiguousarray(weights.reshape(-1, size).T)


def dot(a: Floats, b: Floats) -> Floats:
    products: Floats = np.einsum("ij,ij->j", a, b)
    return products


def divide(a: Floats | float, b: Floats) -> Floats:
    """`a / b`, and zero where `b` is zero."""
    return a / np.where(b == 0, np.float32(np.inf), b)


def signed_peak(columns: Floats) -> Floats:
    low, high = columns.min(axis=0), columns.max(axis=0)
    peaks: Floats = np.where(high > -low, high, low)
    return peaks


def half_away_from_zero(values: Floats) -> Floats:
    """Round outwards to a finite float16, so that a scale reaches its weights even when it is subnormal."""
    values = np.clip(values, -LARGEST_HALF, LARGEST_HALF)
    halves = values.astype(np.float16)
    return (halves.view(np.uint16) + (np.abs(halves) < np.abs(values))).view(np.float16).astype(np.float32)


def half_towards_zero(values: Floats) -> Floats:
    values = np.clip(values, -LARGEST_HALF, LARGEST_HALF)
    halves = values.astype(np.float16)
    return (halves.view(np.uint16) - (np.abs(halves) > np.abs(values))).view(np.float16).astype(np.float32)


class Best:
    """For each column, the parameters with the least error so far. The first offer wins a tie."""

    def __init__(self) -> None:
        self.error: Floats = np.array(np.inf, np.float32)
        self.parameters: list[Floats] = []

    def offer(self, error: Floats, *parameters: Floats) -> None:
        better = error < self.error
        kept = self.parameters or parameters
        self.parameters = [np.where(better, new, old) for new, old in zip(parameters, kept, strict=True)]
        self.error = np.minimum(error, self.error)
