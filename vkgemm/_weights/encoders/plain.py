"""The formats whose scale is one division for each 32 weights. They round as ggml does, and so give its bytes."""

from __future__ import annotations

import numpy as np

from vkgemm._weights.encoders.groups import Bytes, Floats, divide, namespace

_SIZE = 32


def by_first_peak(weights: Floats, bits: int) -> tuple[Floats, Bytes]:
    """Scales that put each group's peak on the lowest level, and the codes."""
    xp, groups, middle = namespace(weights), weights.reshape(-1, _SIZE), 1 << (bits - 1)
    scales = xp.take_along_axis(groups, abs(groups).argmax(axis=1, keepdims=True), axis=1) / -middle
    return scales, xp.minimum(groups * divide(1, scales) + (middle + 0.5), 2 * middle - 1).astype(np.uint8)


def by_range(weights: Floats, bits: int) -> tuple[Floats, Floats, Bytes]:
    """Scales and offsets that put each group's least and greatest weights on the ends, and the codes."""
    xp, groups, highest = namespace(weights), weights.reshape(-1, _SIZE), (1 << bits) - 1
    offsets = groups.min(axis=1, keepdims=True)
    scales = (groups.max(axis=1, keepdims=True) - offsets) / highest
    return scales, offsets, xp.minimum((groups - offsets) * divide(1, scales) + 0.5, highest).astype(np.uint8)


def by_size(weights: Floats) -> tuple[Floats, Bytes]:
    """Scales that make each group's peak 127 in size, and int8 levels."""
    xp, groups = namespace(weights), weights.reshape(-1, _SIZE)
    scales = abs(groups).max(axis=1, keepdims=True) / 127
    positions = groups * divide(1, scales)
    # Halves round away from zero.
    return scales, (xp.trunc(positions * 2) - xp.trunc(positions)).astype(np.int8)
