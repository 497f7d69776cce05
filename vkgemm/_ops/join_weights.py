"""Joins quantized weights that are already on the device, by moving their bytes."""

import itertools
from collections.abc import Sequence

from vkgemm._engine.array import Array, allocate
from vkgemm._plan.layout import contiguous
from vkgemm._weights.formats import BAND_ROWS, FORMATS


def _bytes_of(weights: Array) -> tuple[Array, Array]:
    """Its bands, and its rows' exponents."""
    end = FORMATS[weights.format].exponents_offset(*weights.shape)
    whole = Array(weights.device, weights._buffer, contiguous("U8", (end + len(weights),)), weights._offset)
    return whole[:end], whole[end:]


def joined_weights(parts: Sequence[Array]) -> Array | None:
    """Their rows in one array, which is a view if they lie so already. None if they cannot be joined."""
    first = parts[0]
    if any(
        type(each) is not Array or (each.format, each.shape[1:]) != (first.format, first.shape[1:]) for each in parts
    ):
        return None
    shape = (sum(map(len, parts)), *first.shape[1:])
    if all(_is_next(*pair) for pair in itertools.pairwise(parts)):
        return Array(first.device, first._buffer, first._layout._replace(shape=shape), first._offset)
    if any(each._layout != contiguous(each.format, each.shape) or len(each) % BAND_ROWS for each in parts):
        return None
    whole = allocate(first.device, contiguous(first.format, shape))
    for place, target in enumerate(_bytes_of(whole) if first._layout.quantized else [whole]):
        start = 0
        for source in (_bytes_of(each)[place] if first._layout.quantized else each for each in parts):
            target[start : start + len(source)] = source
            start += len(source)
    return whole


def _is_next(one: Array, other: Array) -> bool:
    gap = (other._offset - one._offset, other._layout.first_row - one._layout.first_row)
    return one._buffer is other._buffer and gap == ((0, len(one)) if one._layout.quantized else (one.nbytes, 0))
