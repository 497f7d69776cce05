"""Fits `weight = scale * level`, for the formats that have no offset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vkgemm._weights.encoders.grids import Grid
from vkgemm._weights.encoders.groups import (
    LARGEST_HALF,
    Best,
    Bytes,
    Floats,
    divide,
    dot,
    half_away_from_zero,
    half_towards_zero,
    namespace,
    signed_peak,
    to_rows,
)


class ScaledBlocks(NamedTuple):
    """One row a block. A group's scale is `unit * multiple`, and multiples are int8."""

    unit: Floats
    multiples: Bytes
    codes: Bytes


def fit_groups(groups: Floats, grid: Grid, peak_positions: Sequence[float]) -> tuple[Floats, Bytes]:
    """A float16 scale for each group, and one row of codes."""
    ideal = _search_scales(groups, grid, peak_positions, LARGEST_HALF)
    best = Best()
    for scales in half_towards_zero(ideal), half_away_from_zero(ideal):
        best.offer(grid.squared_error(groups, scales), scales)
    (scales,) = best.parameters
    return scales, to_rows(grid.codes(groups, scales))


def fit_blocks(groups: Floats, grid: Grid, peak_positions: Sequence[float], multiple_bits: int) -> ScaledBlocks:
    """Scales that are signed integer multiples of one float16 a block."""
    xp, reach = namespace(groups), 1 << (multiple_bits - 1)
    ideal = _search_scales(groups, grid, peak_positions, LARGEST_HALF * reach)
    # The negative multiples reach one further than the positive, so the largest scale takes that end.
    unit = half_away_from_zero(signed_peak(ideal) / -reach)
    below = xp.floor(divide(ideal, unit))
    best = Best()
    for step in 0, 1:
        multiples = xp.clip(below + step, -reach, reach - 1)
        best.offer(grid.squared_error(groups, unit * multiples), multiples)
    (multiples,) = best.parameters
    return ScaledBlocks(unit, to_rows(multiples.astype(np.int8)), to_rows(grid.codes(groups, unit * multiples)))


def _search_scales(groups: Floats, grid: Grid, peak_positions: Sequence[float], largest_scale: float) -> Floats:
    """Put each group's peak at each position on the grid, round, refit the scale by least squares and keep the best."""
    xp, peaks = namespace(groups), signed_peak(groups)
    # With a peak of one, no sum of squares can underflow.
    normalized = divide(groups, peaks)
    bounds = divide(largest_scale, abs(peaks))
    best = Best()
    for position in peak_positions:
        levels = grid.nearest(normalized, position)
        cross, energy = dot(levels, normalized), dot(levels, levels)
        scales = xp.clip(divide(cross, energy), -bounds, bounds)
        # The squared error, less the weights' own energy, which is the same for every position.
        best.offer(scales * (scales * energy - 2 * cross), scales)
    return best.parameters[0] * peaks
