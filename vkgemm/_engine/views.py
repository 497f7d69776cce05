"""The layouts of views, remembered, since a model takes the same ones at every step."""

import math
from functools import lru_cache
from types import EllipsisType, NoneType
from typing import Any

from vkgemm._core.dtypes import type_name
from vkgemm._plan.layout import CACHED_LAYOUTS, Layout, Shape, reshaped_strides

_BOUNDS = frozenset((int, NoneType))


def indexed(layout: Layout, key: Any) -> tuple[Layout, int] | None:
    """`layout.indexed(key)`, or None unless the key is made of Python's own integers, slices, None and `...`."""
    parts = []
    for part in key if type(key) is tuple else (key,):
        kind = type(part)
        if kind is slice:
            part = start, stop, step = part.start, part.stop, part.step
            if type(start) not in _BOUNDS or type(stop) not in _BOUNDS or type(step) not in _BOUNDS:
                return None
        elif kind not in _BOUNDS and kind is not EllipsisType:
            return None
        parts.append(part)
    return _indexed(layout, *parts)


@lru_cache(maxsize=CACHED_LAYOUTS)
def _indexed(layout: Layout, *parts: Any) -> tuple[Layout, int]:
    """Slices come as tuples, which can be hashed."""
    return layout.indexed(tuple(slice(*part) if type(part) is tuple else part for part in parts))


@lru_cache(maxsize=CACHED_LAYOUTS)
def transposed(layout: Layout, axes: Shape | None) -> Layout:
    rank = len(layout.shape)
    order = tuple(reversed(range(rank))) if axes is None else tuple(axis + rank * (axis < 0) for axis in axes)
    if sorted(order) != list(range(rank)):
        raise ValueError(f"transpose: {axes} is not an order of the axes of shape {layout.shape}")
    return layout.permuted(order)


@lru_cache(maxsize=CACHED_LAYOUTS)
def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """None if it takes a copy."""
    wanted, known = shape, -math.prod(shape)
    if shape.count(-1) == 1 and known > 0:
        wanted = tuple(layout.size // known if size == -1 else size for size in shape)
    if math.prod(wanted) != layout.size or min(wanted, default=0) < 0:
        raise ValueError(f"reshape: cannot view shape {layout.shape} as {shape}")
    if not layout.quantized:
        return layout.reshaped(wanted)
    keeps_rows = not layout.transposed and wanted[-1:] == layout.shape[-1:]
    strides = reshaped_strides(layout.shape[:-1], layout.strides[:-1], wanted[:-1]) if keeps_rows else None
    if strides is None:
        raise ValueError(
            f"reshape: {type_name(layout.type)} weights {layout.shape} can only regroup their rows, and {wanted} does "
            "not; dequantize them first"
        )
    return layout._replace(shape=wanted, strides=(*strides, 0))
