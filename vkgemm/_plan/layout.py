"""How an array's elements lie in memory, and the arithmetic of views."""

import math
import operator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from vkgemm._core.dtypes import ITEM_SIZES
from vkgemm._weights.formats import FORMATS

Shape = tuple[int, ...]
VECTOR_BYTES = 16
CACHED_LAYOUTS = 4096
_BASIC_KEYS = frozenset((int, slice, type(None), type(...)))


class Layout(NamedTuple):
    """All that a plan may know of an array. Arrays with equal layouts share their plans.

    Dense strides count elements. Quantized strides count rows, and the packed axis has stride 0.
    """

    type: str
    shape: Shape
    strides: Shape
    misalignment: int = 0  # of the first element, in bytes
    first_row: int = 0  # these four are for quantized arrays
    stored_rows: int = 0
    transposed: bool = False  # the packed axis is the last but one
    reordered: bool = False  # see column_order.py
    in_host: bool = False  # weights that kernels read over the bus

    @property
    def quantized(self) -> bool:
        return self.type in FORMATS

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def packed_axis(self) -> int:
        return len(self.shape) - (2 if self.transposed else 1)

    @property
    def nbytes(self) -> int:
        if not self.quantized:
            return self.size * ITEM_SIZES[self.type]
        k = self.shape[self.packed_axis]
        return FORMATS[self.type].row_bytes(k) * (self.size // k) if k else 0

    @property
    def is_contiguous(self) -> bool:
        return _is_contiguous(self.shape, self.strides)

    def byte_range(self) -> tuple[int, int]:
        """The bytes that a dense view spans, from its first element."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        item = ITEM_SIZES[self.type]
        return sum(min(reach, 0) for reach in reaches) * item, (sum(max(reach, 0) for reach in reaches) + 1) * item

    def permuted(self, axes: Shape) -> "Layout":
        permuted = self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))
        if not self.quantized or len(axes) < 2:
            return permuted
        if sorted(axes[-2:]) != [len(axes) - 2, len(axes) - 1]:
            raise ValueError(f"transpose: the last two axes of {self.type} weights must stay last, not {axes}")
        return permuted._replace(transposed=self.transposed != (axes[-1] < axes[-2]))

    def swapped(self) -> "Layout":
        """With the last two axes exchanged."""
        rank = len(self.shape)
        return self.permuted((*range(rank - 2), rank - 1, rank - 2))

    def broadcast(self, shape: Shape) -> "Layout":
        """Leading axes of size one that `shape` lacks are dropped, as in NumPy's assignment."""
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=((0,) * len(shape) + tuple(kept))[len(kept) :])

    def reshaped(self, shape: Shape) -> "Layout | None":
        """The same elements in a new shape, or None if that needs a copy."""
        strides = reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else self._replace(shape=shape, strides=strides)

    def indexed(self, key: Any) -> tuple["Layout", int]:
        """A view by integers, slices, None and `...`, and its distance from this one in bytes."""
        shape, strides, start, axis = [], [], 0, 0
        keys = _key_for_each_axis(key, len(self.shape))
        for part in keys:
            if part is None:
                shape.append(1)
                strides.append(0)
                continue
            size, stride = self.shape[axis], self.strides[axis]
            if isinstance(part, slice):
                kept = range(*part.indices(size))
                shape.append(len(kept))
                strides.append(stride * kept.step if len(kept) > 1 else stride)
                start += kept.start * stride if kept else 0
            elif -size <= part < size:
                start += part % size * stride
            else:
                raise IndexError(f"index {part} is out of bounds for axis {axis} with size {size}")
            axis += 1
        view = self._replace(shape=tuple(shape), strides=tuple(strides))
        if self.quantized:
            return self._quantized_view(view, keys)._replace(first_row=self.first_row + start), 0
        distance = start * ITEM_SIZES[self.type]
        return view._replace(misalignment=(self.misalignment + distance) % VECTOR_BYTES), distance

    def _quantized_view(self, view: "Layout", keys: list[Any]) -> "Layout":
        k = self.shape[self.packed_axis]
        packed = keys[self.packed_axis - len(self.shape)]
        if not isinstance(packed, slice) or packed.indices(k) != (0, k, 1) or (self.transposed and keys[-1] is None):
            raise IndexError(f"the axis of length {k} is packed in {self.type} blocks; dequantize to index it")
        if any(isinstance(part, slice) and part.step not in (None, 1) for part in keys):
            raise IndexError(f"{self.type} weights on the device take slices of step 1 only; slice the host copy")
        return view._replace(transposed=self.transposed and isinstance(keys[-1], slice))


# Of numbers that reach a kernel in the bits of an address, so that new values need no new plan and no upload.
IMMEDIATE = Layout("IMMEDIATE", (), ())


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def contiguous(type: str, shape: Shape) -> Layout:
    if type in FORMATS:
        return Layout(type, shape, (*contiguous_strides(shape[:-1]), 0), stored_rows=math.prod(shape[:-1]))
    return Layout(type, shape, contiguous_strides(shape))


@lru_cache(maxsize=CACHED_LAYOUTS)
def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    return math.prod(shape) <= 1 or reshaped_strides(shape, strides, (math.prod(shape),)) == (1,)


def merged_axes(shape: Shape, *all_strides: Shape) -> list[list[int]]:
    """Rows of (size, each array's stride), outermost first, with axes merged wherever every array allows."""
    axes: list[list[int]] = []
    for size, *strides in zip(shape, *all_strides, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1:] == [stride * size for stride in strides]:
            size *= axes.pop()[0]
        axes.append([size, *strides])
    return axes


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    if 0 in shape:
        return contiguous_strides(new_shape)
    runs, new_strides = merged_axes(shape, strides), []
    left, stride = 1, 1
    for size in reversed(new_shape):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        new_strides.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(new_strides))


def as_shape(op: str, shape: Any) -> Shape:
    try:
        return tuple(map(operator.index, shape)) if hasattr(shape, "__iter__") else (operator.index(shape),)
    except TypeError:
        raise TypeError(f"{op}: expected an integer or a sequence of integers, not {shape!r}") from None


def is_index_array(part: Any) -> bool:
    """A single integer on the host is not one, even as a tensor with no axes."""
    if type(part) in _BASIC_KEYS:
        return False
    is_array = hasattr(part, "shape") and (part.shape != () or not hasattr(part, "__index__"))
    return is_array or isinstance(part, list | tuple | range)


def holds_arrays(key: Any) -> bool:
    return any(map(is_index_array, key)) if type(key) is tuple else is_index_array(key)


def _key_for_each_axis(key: Any, rank: int) -> list[Any]:
    keys: list[Any] = []
    for part in key if isinstance(key, tuple) else (key,):
        if part is None or part is ... or isinstance(part, slice):
            keys.append(part)
        else:
            keys.append(_integer_key(part))
    gap = next((at for at, part in enumerate(keys) if part is ...), len(keys))
    del keys[gap : gap + 1]
    missing = rank - sum(part is not None for part in keys)
    if missing < 0 or ... in keys:
        raise IndexError(f"too many indices for an Array with {rank} axes")
    keys[gap:gap] = [slice(None)] * missing
    return keys


def _integer_key(part: Any) -> int:
    if not isinstance(part, bool):
        with suppress(TypeError):
            return operator.index(part)
    raise TypeError(f"index an Array with integers, slices, arrays, None and ..., not {type(part).__name__}")
