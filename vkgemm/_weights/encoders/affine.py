"""Fits `weight = scale * level + offset`, for Q2_K, Q4_K and Q5_K."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights.encoders.grids import Grid
from vkgemm._weights.encoders.groups import Best, Floats, divide, dot, half_away_from_zero, half_towards_zero

# How far past an end of the grid, in levels, the search puts a group's least and greatest weights.
_OVERHANGS = (0.0, 0.45, -0.4)


class AffineBlocks(NamedTuple):
    """One row a block. A group's scale is `scale_unit * scale_multiple`, and its offset likewise."""

    scale_unit: Floats
    offset_unit: Floats
    scale_multiples: NDArray[np.uint8]
    offset_multiples: NDArray[np.uint8]
    codes: NDArray[np.uint8]


class _Rounded(NamedTuple):
    """Scales and offsets as they are stored. Units are `[blocks]`, and multiples `[groups_per_block, blocks]`."""

    scale_unit: Floats
    offset_unit: Floats
    scale_multiples: Floats
    offset_multiples: Floats


def fit_blocks(groups: Floats, grid: Grid, groups_per_block: int, multiple_bits: int) -> AffineBlocks:
    """Scales and offsets that are unsigned integer multiples of two float16 a block."""
    reach = (1 << multiple_bits) - 1
    # Order the groups by their place in the block, so that a block's units broadcast over its multiples.
    groups = groups.reshape(len(groups), -1, groups_per_block).swapaxes(1, 2).reshape(len(groups), -1)
    low, high = groups.min(axis=0).reshape(groups_per_block, -1), groups.max(axis=0).reshape(groups_per_block, -1)
    # The offsets of a block share one sign, which can be positive only if no weight is negative.
    sign = np.where(low.min(axis=0) < 0, np.float32(-1), np.float32(1))
    low = sign * np.maximum(sign * low, 0)

    scales, offsets = _search(groups, grid, low.ravel(), high.ravel(), np.tile(sign, groups_per_block))
    fitted = _round_fit(groups, grid, scales.reshape(low.shape), offsets.reshape(low.shape), sign, reach)
    best = Best()
    for candidate in fitted, _cover(grid, low, high, sign, reach):
        best.offer(_squared_error(groups, grid, candidate).sum(axis=0), *candidate)
    chosen = _Rounded(*best.parameters)

    scales, offsets = _expand(chosen)
    codes = grid.codes((groups - offsets) * divide(1, scales)).reshape(len(groups), *low.shape)
    return AffineBlocks(
        chosen.scale_unit,
        chosen.offset_unit,
        chosen.scale_multiples.T.astype(np.uint8),
        chosen.offset_multiples.T.astype(np.uint8),
        codes.T.reshape(len(sign), -1),
    )


def _search(groups: Floats, grid: Grid, low: Floats, high: Floats, sign: Floats) -> tuple[Floats, Floats]:
    """Lay each group's range on the grid in several ways, round, refit by least squares and keep the best."""
    size, span = len(groups), high - low
    normalized = divide(groups - low, span)
    mean = normalized.mean(axis=0)
    centred = normalized - mean
    best = Best()
    for below, above in itertools.product(_OVERHANGS, repeat=2):
        positions = normalized * (grid.highest + below + above)
        positions -= below
        levels = grid.nearest(positions)
        mean_level = levels.mean(axis=0)
        cross, spread = dot(levels, centred), dot(levels, levels) - size * mean_level**2
        slope = divide(cross, spread)
        best.offer(-slope * cross, slope, mean_level)
    slope, mean_level = best.parameters
    offsets = low + span * (mean - slope * mean_level)
    allowed = sign * np.maximum(sign * offsets, 0)
    # Where the offset had to move, turn the line about the top of the grid, which keeps the greatest weights.
    return np.maximum(span * slope + (offsets - allowed) / grid.highest, 0), allowed


def _round_fit(groups: Floats, grid: Grid, scales: Floats, offsets: Floats, sign: Floats, reach: int) -> _Rounded:
    """The best of the four ways to round each group's scale and offset."""
    scale_unit = half_away_from_zero(scales.max(axis=0) / reach)
    offset_unit = half_away_from_zero(sign * np.abs(offsets).max(axis=0) / reach)
    scale_below, offset_below = np.floor(divide(scales, scale_unit)), np.floor(divide(offsets, offset_unit))
    best = Best()
    for scale_step, offset_step in itertools.product((0, 1), repeat=2):
        multiples = np.minimum(scale_below + scale_step, reach), np.minimum(offset_below + offset_step, reach)
        best.offer(_squared_error(groups, grid, _Rounded(scale_unit, offset_unit, *multiples)), *multiples)
    return _Rounded(scale_unit, offset_unit, *best.parameters)


def _cover(grid: Grid, low: Floats, high: Floats, sign: Floats, reach: int) -> _Rounded:
    """Grids that clip no weight.

    These win when groups lie far from zero: one step of the offset is then wider than a group, and rounding a fitted
    offset moves the grid off the weights.
    """
    exact_unit = sign * np.abs(low).max(axis=0) / reach
    offset_unit = np.where(sign < 0, half_away_from_zero(exact_unit), half_towards_zero(exact_unit))
    offset_multiples = np.minimum(sign * np.floor(divide(low, np.abs(offset_unit))), reach)
    scales = np.maximum(high - offset_unit * offset_multiples, 0) / grid.highest
    scale_unit = half_away_from_zero(scales.max(axis=0) / reach)
    return _Rounded(scale_unit, offset_unit, np.minimum(np.ceil(divide(scales, scale_unit)), reach), offset_multiples)


def _expand(rounded: _Rounded) -> tuple[Floats, Floats]:
    scales, offsets = rounded.scale_unit * rounded.scale_multiples, rounded.offset_unit * rounded.offset_multiples
    return scales.ravel(), offsets.ravel()


def _squared_error(groups: Floats, grid: Grid, rounded: _Rounded) -> Floats:
    scales, offsets = _expand(rounded)
    return grid.squared_error(groups - offsets, scales).reshape(rounded.scale_multiples.shape)
