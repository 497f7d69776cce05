"""Argument checks that several operations share."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from vkgemm._core.dtypes import FLOAT_TYPES, ITEM_SIZES, element_type, type_name
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.layout import Layout, Shape, contiguous
from vkgemm._plan.plan import INDEXED_BYTES
from vkgemm._weights.formats import FORMATS


def check_floats(op: str, **operands: Layout | None) -> None:
    for name, layout in operands.items():
        if layout and layout.type not in FLOAT_TYPES:
            mend = "it cannot be quantized, so dequantize it first" if layout.quantized else "convert it with astype"
            raise TypeError(f"{op}: {name} must be float32, float16 or bfloat16, not {type_name(layout.type)}; {mend}")


def check_integers(op: str, **operands: Layout) -> None:
    for name, layout in operands.items():
        if layout.type != "I32":
            raise TypeError(f"{op}: {name} must be int32 or int64, not {type_name(layout.type)}")


def check_row_lengths(op: str, *layouts: Layout) -> None:
    """Kernels index within a row or, for quantized weights, within a band of eight."""
    for layout in layouts:
        length = layout.shape[layout.packed_axis]
        size = FORMATS[layout.type].band_bytes(length) if layout.quantized else length * ITEM_SIZES[layout.type]
        if size >= 2 * INDEXED_BYTES or length >= INDEXED_BYTES:
            raise UnsupportedError(f"{op}: a row of {length:,} elements is past the kernels' 32 bits; split it")


def real_number(op: str, name: str, value: Any, least: float, below: float = 3e38) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{op}: {name} must be a number, not {value!r}")
    number: Any = value  # compared before any conversion, which a huge integer would overflow
    if not least <= number < below:
        raise ValueError(f"{op}: {name} must be at least {least:g} and under {below:g}, not {value!r}")
    return float(value)


def whole_number(op: str, name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{op}: {name} must be an integer, not {value!r}")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most}"
        raise ValueError(f"{op}: {name} must be {bound}, not {value!r}")
    return int(value)


def axis_of(op: str, axis: Any, rank: int) -> int:
    if isinstance(axis, bool) or not isinstance(axis, Integral):
        raise TypeError(f"{op}: axis must be an integer, not {axis!r}")
    if not -rank <= int(axis) < rank:
        raise np.exceptions.AxisError(int(axis), rank, op)
    return int(axis) % rank


def axes_of(op: str, axis: Any, rank: int) -> Shape:
    """In order. None is all of them."""
    named = range(rank) if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    axes = sorted(axis_of(op, each, rank) for each in named)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{op}: {axis} names an axis twice")
    return tuple(axes)


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return broadcast_shapes(shape, target) == target


def result_layout(op: str, shape: Shape, default_type: str, out: Layout | None, out_dtype: Any = None) -> Layout:
    type = element_type(op, out_dtype) if out_dtype is not None else out.type if out else default_type
    result = out or contiguous(type, shape)
    name = "out" if out else "out_dtype"
    if default_type != "I32":
        check_floats(op, **{name: result})
    elif result.type != "I32":
        raise TypeError(f"{op}: {name} must be int32, not {type_name(result.type)}")
    if result.shape != shape:
        raise ValueError(f"{op}: out has shape {result.shape}, but the result has {shape}")
    if result.type != type:
        raise TypeError(f"{op}: out is {type_name(result.type)}, but out_dtype is {type_name(type)}; give only one")
    return result
