"""New arrays that the device fills by itself, so that a graph can hold them."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vkgemm._core.dtypes import ELEMENT_TYPES, FLOAT_TYPES, named_type
from vkgemm._engine.array import Array, device_or_default, new_layout
from vkgemm._engine.device import Device
from vkgemm._engine.host import HostData
from vkgemm._ops.call import Immediate, is_number
from vkgemm._ops.general.expression import Deferred, defer, number
from vkgemm._plan.general.operations import check_computable
from vkgemm._plan.general.walk import counting
from vkgemm._plan.layout import Shape


def positions(shape: Shape) -> Deferred:
    """0, 1, 2 and so on, as int64."""
    return defer(Immediate("arange", "q", 0, layout=counting(shape)), "I64")


def full(shape: Any, fill_value: Any, dtype: DTypeLike | None = None, *, device: Device | None = None) -> Array:
    """An array of one number. Its type is the number's by default: bool, int32 or float32."""
    array: Array = filled(shape, fill_value, dtype).evaluate(device_or_default("full", device))
    return array


def filled(shape: Any, fill_value: Any, dtype: DTypeLike | None) -> Deferred:
    if not (is_number(fill_value) or isinstance(fill_value, bool | np.generic)):
        raise TypeError(f"full: fill_value must be a number, not {type(fill_value).__name__}")
    host = HostData("full", fill_value, dtype)
    check_computable("full", host.layout.type)
    layout = new_layout("full", shape, ELEMENT_TYPES[host.layout.type])
    value = number("full", host.as_bytes().view(ELEMENT_TYPES[layout.type]).item(), layout.type)
    value._layout = value._layout.broadcast(layout.shape)
    return defer(value, layout.type).astype(ELEMENT_TYPES[layout.type])


def ones(shape: Any, dtype: DTypeLike = np.float32, *, device: Device | None = None) -> Array:
    """An array of ones."""
    return full(shape, 1, dtype, device=device)


def zeros_like(x: Array, /, dtype: DTypeLike | None = None) -> Array:
    """Zeros of x's shape and type, on its device."""
    return full_like(x, 0, dtype)


def ones_like(x: Array, /, dtype: DTypeLike | None = None) -> Array:
    """Ones of x's shape and type, on its device."""
    return full_like(x, 1, dtype)


def full_like(x: Array, /, fill_value: Any, dtype: DTypeLike | None = None) -> Array:
    """`full` with x's shape and type, on its device."""
    if not isinstance(x, Array):
        raise TypeError(f"full_like: x must be an Array, not {type(x).__name__}")
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device=x.device)


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> Array:
    """From `start`, or 0, up to but without `stop`. Integers give int32 by default, and floats float32."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if not all(is_number(each) and math.isfinite(each) for each in bounds) or not step:
        raise ValueError(f"arange: start, stop and step must be finite numbers, and step not 0, but are {bounds}")
    start, stop, step = (each.item() if isinstance(each, np.generic) else each for each in bounds)
    are_whole = all(isinstance(each, int) for each in (start, stop, step))
    type = named_type("arange", dtype) if dtype is not None else "I32" if are_whole else "F32"
    count = max(-((start - stop) // step) if are_whole else math.ceil((stop - start) / step), 0)
    if are_whole and count and type not in FLOAT_TYPES:
        check_computable("arange", type)
        for end in (start, start + (count - 1) * step):
            number("arange", end, type)  # raises if it does not fit
    values = (positions((count,)) * step + start).astype(ELEMENT_TYPES[type])
    counted: Array = values.evaluate(device_or_default("arange", device))
    return counted
