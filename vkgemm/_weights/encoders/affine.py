"""Fits `weight = scale * level + offset`, for Q2_K, Q4_K and Q5_K."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from vkgemm._weights.encoders.grids import Grid
from vkgemm._weights.encoders.groups import (
    Best,
    Bytes,
    Floats,
    divide,
    dot,
    half_away_from_zero,
    half_towards_zero,
    namespace,
    to_rows,
)

# How far past an end of the grid, in levels, the search puts a group's least and greatest weights.
_OVERHANGS = (0.0, 0.45, -0.4)


class AffineBlocks(NamedTuple):
    """One row a block. A group's scale is `scale_unit * scale_multiple`, and its offset likewise."""

    scale_unit: Floats
    offset_unit: Floats
    scale_multiples: Bytes
    offset_multiples: Bytes
    codes: Bytes


class _Rounded(NamedTuple):
    """Scales and offsets as they are stored. Units are `[blocks]`, and multiples `[groups_per_block, blocks]`."""

    scale_unit: Floats
    offset_unit: Floats
    scale_multiples: Floats
    offset_multiples: Floats


def fit_blocks(groups: Floats, grid: Grid, multiple_bits: int) -> AffineBlocks:
    """Scales and offsets that are unsigned integer multiples of two float16 a block."""
    xp, reach = namespace(groups), (1 << multiple_bits) - 1
    low, high = groups.min(axis=0), groups.max(axis=0)
    # The offsets of a block share one sign, which can be positive only if no weight is negative.
    sign = xp.where(low.min(axis=0) < 0, np.float32(-1), np.float32(1))
    low = sign * xp.maximum(sign * low, 0)

    fitted = _round_fit(groups, grid, *_search(groups, grid, low, high, sign), sign, reach)
    best = Best()
    for candidate in fitted, _cover(grid, low, high, sign, reach):
        best.offer(_squared_error(groups, grid, candidate).sum(axis=0), *candidate)
    chosen = _Rounded(*best.parameters)

    scales, offsets = _expand(chosen)
    return AffineBlocks(
        chosen.scale_unit,
        chosen.offset_unit,
        to_rows(chosen.scale_multiples.astype(np.uint8)),
        to_rows(chosen.offset_multiples.astype(np.uint8)),
        to_rows(grid.codes(groups - offsets, scales)),
    )


def _search(groups: Floats, grid: Grid, low: Floats, high: Floats, sign: Floats) -> tuple[Floats, Floats]:
    """Lay each group's range on the grid in several ways, round, refit by least squares and keep the best."""
    xp, size, span = namespace(groups), len(groups), high - low
    normalized = divide(groups - low, span)
    mean = normalized.mean(axis=0)
    centred = normalized - mean
    best = Best()
    for below, above in itertools.product(_OVERHANGS, repeat=2):
        levels = grid.nearest(normalized, grid.highest + below + above, below)
        mean_level = levels.mean(axis=0)
        cross, spread = dot(levels, centred), dot(levels, levels) - mean_level * mean_level * size
        slope = divide(cross, spread)
        best.offer(-slope * cross, slope, mean_level)
    slope, mean_level = best.parameters
    offsets = low + span * (mean - slope * mean_level)
    allowed = sign * xp.maximum(sign * offsets, 0)
    # Where the offset had to move, turn the line about the top of the grid, which keeps the greatest weights.
    return xp.maximum(span * slope + (offsets - allowed) / grid.highest, 0), allowed


def _round_fit(groups: Floats, grid: Grid, scales: Floats, offsets: Floats, sign: Floats, reach: int) -> _Rounded:
    """The best of the four ways to round each group's scale and offset."""
    xp = namespace(groups)
    scale_unit = half_away_from_zero(scales.max(axis=0) / reach)
    offset_unit = half_away_from_zero(sign * abs(offsets).max(axis=0) / reach)
    scale_below, offset_below = xp.floor(divide(scales, scale_unit)), xp.floor(divide(offsets, offset_unit))
    best = Best()
    for scale_step, offset_step in itertools.product((0, 1), repeat=2):
        multiples = xp.minimum(scale_below + scale_step, reach), xp.minimum(offset_below + offset_step, reach)
        best.offer(_squared_error(groups, grid, _Rounded(scale_unit, offset_unit, *multiples)), *multiples)
    return _Rounded(scale_unit, offset_unit, *best.parameters)


def _cover(grid: Grid, low: Floats, high: Floats, sign: Floats, reach: int) -> _Rounded:
    """Grids that clip no weight.

    These win when groups lie far from zero: one step of the offset is then wider than a group, and rounding a fitted
    offset moves the grid off the weights.
    """
    xp = namespace(low)
    exact_unit = sign * abs(low).max(axis=0) / reach
    offset_unit = xp.where(sign < 0, half_away_from_zero(exact_unit), half_towards_zero(exact_unit))
    offset_multiples = xp.minimum(sign * xp.floor(divide(low, abs(offset_unit))), reach)
    scales = xp.maximum(high - offset_unit * offset_multiples, 0) / grid.highest
    scale_unit = half_away_from_zero(scales.max(axis=0) / reach)
    return _Rounded(scale_unit, offset_unit, xp.minimum(xp.ceil(divide(scales, scale_unit)), reach), offset_multiples)


def _expand(rounded: _Rounded) -> tuple[Floats, Floats]:
    return rounded.scale_unit * rounded.scale_multiples, rounded.offset_unit * rounded.offset_multiples


def _squared_error(groups: Floats, grid: Grid, rounded: _Rounded) -> Floats:
    scales, offsets = _expand(rounded)
    return grid.squared_error(groups - offsets, scales)
