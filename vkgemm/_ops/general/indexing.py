"""Keys that hold arrays, by NumPy's rules, and the functions that are such keys."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._core.dtypes import FLOAT8_TYPES, type_name
from vkgemm._engine.array import Array
from vkgemm._engine.host import HostData, as_ndarray
from vkgemm._ops.call import GeneralCall, as_indices
from vkgemm._ops.general.creation import arange, full
from vkgemm._ops.general.elementwise import where
from vkgemm._ops.general.host_operands import takes_host_arrays
from vkgemm._plan.checks import axis_of, broadcast_shapes
from vkgemm._plan.general.indexed import Indexing, plan_gather, plan_scatter
from vkgemm._plan.layout import Shape, is_index_array


def gather(array: Array, key: Any) -> Any:
    view, indices, indexing = _parse(array, key)
    return GeneralCall("index", plan_gather, (view, *indices), None, indexing).run()


def scatter(array: Array, key: Any, value: Any) -> None:
    is_number = not isinstance(value, Array) and np.ndim(value) == 0 and array.format not in FLOAT8_TYPES
    if is_number:
        value = full((), as_ndarray("index", value)[()], array.dtype, device=array.device)
    if is_number and isinstance(key, Array) and key.format == "BOOL" and key.shape == array.shape[: key.ndim]:
        where(key[(..., *[None] * (array.ndim - key.ndim))], value, array, out=array)  # this needs no readback
        return
    view, indices, indexing = _parse(array, key)
    if not isinstance(value, Array):
        value = HostData("index", value, array.dtype)
    elif array.format in FLOAT8_TYPES and value.format != array.format:
        raise TypeError(f"index: the device does not convert to {type_name(array.format)}")
    if not any(isinstance(each, Array) for each in indices):
        indices = _without_repeats(indices, tuple(view.shape[axis] for axis in indexing.axes))
    GeneralCall("index", plan_scatter, (value, *indices), view, indexing).run()


def _without_repeats(indices: list[NDArray[Any]], sizes: Shape) -> list[NDArray[Any]]:
    """NumPy lets the last of them win, so the earlier ones are sent out of range."""
    if not broadcast_shapes(*(each.shape for each in indices)) or 0 in sizes:
        return indices
    places = np.ravel_multi_index(indices, sizes, mode="wrap")
    is_last = np.zeros(places.size, bool)
    is_last[-1 - np.unique(places.ravel()[::-1], return_index=True)[1]] = True
    return [np.where(is_last.reshape(places.shape), indices[0], sizes[0]), *indices[1:]]


def _parse(array: Array, key: Any) -> tuple[Array, list[Any], Indexing]:
    """The view that the key's other parts give, its arrays of integers, and where those apply in the view."""
    if array._layout.quantized:
        raise TypeError(f"{array!r} is quantized, so it takes no array as an index; embedding picks its rows")
    parts = [_as_index(part) if is_index_array(part) else part for part in (key if type(key) is tuple else (key,))]
    widths = [part.ndim if _is_mask(part) else int(part is not None and part is not ...) for part in parts]
    basic = [
        each
        for part, width in zip(parts, widths, strict=True)
        for each in ([slice(None)] * width if _is_array(part) else [part])
    ]
    view, indices, axes, axis = array[tuple(basic)], list[Any](), list[int](), 0
    picks = {}  # the place in the key of each array and integer, and the view's axis there
    for place, (part, width) in enumerate(zip(parts, widths, strict=True)):
        if part is None or isinstance(part, slice):
            axis += 1
        elif part is ...:
            axis += array.ndim - sum(widths)
        else:
            picks[place] = axis
            if _is_array(part):
                indices += _integers(part, view.shape[axis : axis + width])
                axes += range(axis, axis + width)
                axis += width
    are_neighbours = max(picks) - min(picks) == len(picks) - 1
    return view, indices, Indexing(tuple(axes), picks[min(picks)] if are_neighbours else 0)


def _as_index(part: Any) -> Any:
    return part if isinstance(part, Array) else as_ndarray("index", as_indices("index", part))


def _is_array(part: Any) -> bool:
    return isinstance(part, Array) or (isinstance(part, np.ndarray) and part.ndim > 0)


def _is_mask(part: Any) -> bool:
    return _is_array(part) and part.dtype == np.bool_


def _integers(part: Any, sizes: Shape) -> list[Any]:
    """A mask is read back, since its contents decide the result's shape."""
    if _is_mask(part):
        if part.shape != sizes or not sizes:
            raise IndexError(f"a mask of shape {part.shape} must match the axes that it indexes, {sizes}, and have one")
        return list(np.nonzero(np.asarray(part)))
    if isinstance(part, Array):
        return [part]
    if part.dtype.kind not in "iu":
        raise IndexError(f"arrays used as indices must be integers or bool, not {part.dtype}")
    for index in (int(part.min()), int(part.max())) if part.size else ():
        if not -sizes[0] <= index < sizes[0]:
            raise IndexError(f"index {index} is out of bounds for an axis with size {sizes[0]}")
    return [part.astype(np.int64)]


def _picks(op: str, indices: Any) -> Any:
    found = _as_index(indices)
    if found.dtype.kind not in "iu":
        raise TypeError(f"{op}: indices must be integers, not {found.dtype}")
    return found


@takes_host_arrays
def take(x: Array, indices: Any, /, axis: int | None = None) -> Any:
    """The slices of x at `indices` along an axis. With no axis, x is flattened."""
    x, along = (x.reshape(-1), 0) if axis is None else (x, axis_of("take", axis, x.ndim))
    picked = x[(*[slice(None)] * along, _picks("take", indices))]
    return picked.astype(x.dtype) if picked._buffer is x._buffer else picked


@takes_host_arrays
def take_along_axis(x: Array, indices: Any, /, axis: int = -1) -> Any:
    """For each line of x along an axis, the elements that the same line of `indices` names."""
    along, indices = axis_of("take_along_axis", axis, x.ndim), _picks("take_along_axis", indices)
    if indices.ndim != x.ndim:
        raise ValueError(f"take_along_axis: x {x.shape} and indices {indices.shape} must have as many axes")
    key = [
        indices if each == along else arange(size, device=x.device).reshape(size, *[1] * (x.ndim - each - 1))
        for each, size in enumerate(x.shape)
    ]
    return x[tuple(key)]
