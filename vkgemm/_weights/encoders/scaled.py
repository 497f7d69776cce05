"""Fits `weight = scale * level`, for the formats that have no offset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights.encoders.grids import Grid
from vkgemm._weights.encoders.groups import (
    LARGEST_HALF,
    Best,
    Floats,
    divide,
    dot,
    half_away_from_zero,
    half_towards_zero,
    signed_peak,
    to_columns,
)


class ScaledBlocks(NamedTuple):
    """One row a block. A group's scale is `unit * multiple`."""

    unit: Floats
    multiples: NDArray[np.int8]
    codes: NDArray[np.uint8]


def fit_groups(groups: Floats, grid: Grid, peak_positions: Sequence[float]) -> tuple[Floats, NDArray[np.uint8]]:
    """A float16 scale for each group, and one row of codes."""
    ideal = _search_scales(groups, grid, peak_positions, LARGEST_HALF)
    best = Best()
    for scales in half_towards_zero(ideal), half_away_from_zero(ideal):
        best.offer(grid.squared_error(groups, scales), scales)
    (scales,) = best.parameters
    return scales, grid.codes(groups * divide(1, scales)).T


def fit_blocks(
    groups: Floats, grid: Grid, peak_positions: Sequence[float], groups_per_block: int, multiple_bits: int
) -> ScaledBlocks:
    """Scales that are signed integer multiples of one float16 a block."""
    reach = 1 << (multiple_bits - 1)
    ideal = _search_scales(groups, grid, peak_positions, LARGEST_HALF * reach)
    # The negative multiples reach one further than the positive, so the largest scale takes that end.
    unit = half_away_from_zero(signed_peak(to_columns(ideal, groups_per_block)) / -reach)
    units = unit.repeat(groups_per_block)
    below = np.floor(divide(ideal, units))
    best = Best()
    for step in 0, 1:
        multiples = np.clip(below + step, -reach, reach - 1)
        best.offer(grid.squared_error(groups, units * multiples), multiples)
    (multiples,) = best.parameters
    codes = grid.codes(groups * divide(1, units * multiples))
    return ScaledBlocks(unit, multiples.astype(np.int8).reshape(len(unit), -1), codes.T.reshape(len(unit), -1))


def _search_scales(groups: Floats, grid: Grid, peak_positions: Sequence[float], largest_scale: float) -> Floats:
    """Put each group's peak at each position on the grid, round, refit the scale by least squares and keep the best."""
    peaks = signed_peak(groups)
    # With a peak of one, no sum of squares can underflow.
    normalized = divide(groups, peaks)
    bounds = divide(largest_scale, np.abs(peaks))
    best = Best()
    for position in peak_positions:
        levels = grid.nearest(normalized * position)
        cross, energy = dot(levels, normalized), dot(levels, levels)
        scales = np.clip(divide(cross, energy), -bounds, bounds)
        # The squared error, less the weights' own energy, which is the same for every position.
        best.offer(scales * (scales * energy - 2 * cross), scales)
    return best.parameters[0] * peaks
