"""Arrays on the device, and their creation."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vkgemm._core.dtypes import ELEMENT_TYPES, FLOAT8_TYPES, named_type, type_name
from vkgemm._engine import views
from vkgemm._engine.device import Device, default_device
from vkgemm._engine.host import HostData
from vkgemm._engine.launch import Request, launch
from vkgemm._engine.operators import FUNCTIONS, Operators, along_axis
from vkgemm._plan.checks import broadcasts_to
from vkgemm._plan.column_order import ORDER_BYTES, order_offset
from vkgemm._plan.copy import plan_copy
from vkgemm._plan.layout import Layout, Shape, as_shape, contiguous, holds_arrays
from vkgemm._plan.pack import plan_pack
from vkgemm._runtime.blocks import Buffer
from vkgemm._weights.formats import BAND_ROWS, FORMATS

DLPACK_CPU = (1, 0)
# NumPy would hand these to the methods of the same name, and so return an `Array`.
_NUMPY_TOTALS = {"sum", "prod", "mean", "var", "std", "all", "any", "cumsum", "cumprod"}
_NUMPY_TOTALS |= {"max", "amax", "argmax", "min", "amin", "argmin"}


class Array(Operators):
    """An array in device memory, or a view of one. Make it with `asarray`, `empty` or `zeros`."""

    __slots__ = ("__weakref__", "_buffer", "_device", "_layout", "_offset")

    def __init__(self, device: Device, buffer: Buffer, layout: Layout, offset: int = 0) -> None:
        self._device, self._buffer, self._layout, self._offset = device, buffer, layout, offset

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The elements' type; for quantized weights float32, which is what they decode to."""
        return ELEMENT_TYPES.get(self._layout.type, ELEMENT_TYPES["F32"])

    @property
    def format(self) -> str:
        """The GGUF name of the storage, such as "Q4_K" or "F16"."""
        return self._layout.type

    @property
    def nbytes(self) -> int:
        """The size of the elements or, for quantized weights, of their GGUF blocks."""
        return self._layout.nbytes

    @property
    def device(self) -> Device:
        return self._device

    @property
    def T(self) -> "Array":
        """A view with the axes reversed, as in NumPy. For quantized weights, with the last two swapped."""
        layout = self._layout
        if len(layout.shape) > 2 and layout.quantized:
            return self._view(layout.swapped())
        return self._view(views.transposed(layout, None))

    @property
    def mT(self) -> "Array":
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT: an array of shape {self.shape} has no two axes to swap")
        return self._view(self._layout.swapped())

    def transpose(self, *axes: Any) -> "Array":
        order = None if not axes or axes[0] is None else as_shape("transpose", axes[0] if len(axes) == 1 else axes)
        return self._view(views.transposed(self._layout, order))

    def reshape(self, *shape: Any) -> "Array":
        """A view where the strides allow one, and otherwise a copy."""
        wanted = as_shape("reshape", shape[0] if len(shape) == 1 else shape)
        view = views.reshaped(self._layout, wanted)
        return self._view(view) if view else self.astype(self.dtype).reshape(wanted)

    def __getitem__(self, key: Any) -> "Array":
        known = views.indexed(self._layout, key)
        if known is None and holds_arrays(key):
            picked: Array = FUNCTIONS["gather"](self, key)
            return picked
        layout, distance = known or self._layout.indexed(key)
        return Array(self._device, self._buffer, layout, self._offset + distance)

    def __setitem__(self, key: Any, value: Any) -> None:
        if holds_arrays(key):
            FUNCTIONS["scatter"](self, key, value)
        else:
            self[key].copy_from(value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an Array with no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator["Array"]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __contains__(self, value: Any) -> bool:
        return bool(FUNCTIONS["any"](found)) if isinstance(found := self == value, Array) else False

    def item(self) -> Any:
        """The one element, as a Python number, once the work that it depends on is done."""
        if self.size != 1:
            raise ValueError(f"item: an array of shape {self.shape} is not one element")
        return self.numpy().item()

    sum, prod, mean, var, std = map(along_axis, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(along_axis, ("max", "min", "argmax", "argmin"))
    all, any, cumsum, cumprod = map(along_axis, ("all", "any", "cumsum", "cumprod"))

    def astype(self, dtype: DTypeLike) -> "Array":
        """A contiguous copy of this type. Quantized weights are decoded."""
        type = named_type("astype", dtype)
        _check_conversion("astype", self.format, type)
        result = allocate(self._device, contiguous(type, self.shape))
        self._copy_to(result, is_new=True)
        return result

    def copy_from(self, source: Any) -> "Array":
        """Overwrite the elements with those of a host or device array, which is converted and broadcast."""
        if self._layout.quantized:
            raise TypeError(
                f"copy_from: {self!r} is quantized, and so read-only; write to a KVCache with its append, or make "
                "a new array with asarray"
            )
        data = source if isinstance(source, Array) else HostData("copy_from", source, self.dtype)
        layout = data._layout if isinstance(data, Array) else data.layout
        if not broadcasts_to(layout.shape, (1,) * (len(layout.shape) - self.ndim) + self.shape):
            raise ValueError(f"copy_from: shape {layout.shape} does not broadcast to {self.shape}")
        _check_conversion("copy_from", layout.type, self.format)
        if isinstance(data, Array):
            check_same_device("copy_from", self._device, data._device)
            data._copy_to(self)
        elif layout[:3] == self._layout[:3] and layout.is_contiguous:
            self._write(data.as_bytes())
        else:
            upload(self._device, data)._copy_to(self)
        return self

    def to_device(self, device: Device) -> "Array":
        """Itself if it is there, and otherwise a copy by way of the host. Quantized weights stay so."""
        if (device := device_or_default("to_device", device)) is self._device:
            return self
        if not self._layout.quantized:
            return asarray(self.numpy(), self.dtype, device=device)
        stored, copy = contiguous("U8", (stored_bytes(self._layout),)), allocate(device, self._layout)
        copy._write(Array(self._device, self._buffer, stored, self._offset).numpy())
        return copy

    def numpy(self) -> NDArray[Any]:
        """A host copy, once the work that it depends on is done. Quantized weights are decoded."""
        self._device._ready("reading an Array back")
        source = self if self._layout.is_contiguous and not self._layout.quantized else self.astype(self.dtype)
        result = np.empty(self.shape, self.dtype)
        with self._device._lock:
            executor = self._device._ready()
            executor.context.staging.download(source._buffer.block, source._offset, result.reshape(-1).view(np.uint8))
            if result.size:
                executor.check_alarm()
        return result

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an Array is in device memory, so NumPy can only get a copy of it")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: tuple[Any, ...], options: Any) -> Any:
        """NumPy's own functions work on a host copy, and give NumPy's own results."""
        if function.__name__ in _NUMPY_TOTALS and args and args[0] is self:
            args = (self.numpy(), *args[1:])
        return np.empty(0).__array_function__(function, (np.ndarray,), args, options)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return sys.modules["vkgemm"]

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a host copy."""
        if options.get("copy") is False:
            raise BufferError("an Array is in device memory, so DLPack can only get a copy of it")
        if self.format == "BF16":
            raise BufferError("NumPy cannot export bfloat16 through DLPack; export .astype(np.float32), which is exact")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CPU

    def __reduce__(self) -> Any:
        raise TypeError("an Array lives on its device and cannot be pickled; pickle .numpy(), or the Quantized")

    def __repr__(self) -> str:
        return f"Array({type_name(self.format)}, shape={self.shape}, device={self._device.caps.name!r})"

    def _view(self, layout: Layout) -> "Array":
        return Array(self._device, self._buffer, layout, self._offset)

    def _overlaps(self, other: "Array") -> bool:
        if self._buffer is not other._buffer:
            return False
        (low, high), (other_low, other_high) = self._layout.byte_range(), other._layout.byte_range()
        return self._offset + low < other._offset + other_high and other._offset + other_low < self._offset + high

    def _copy_to(self, target: "Array", is_new: bool = False) -> None:
        arguments = (self._layout, None if is_new else target._layout, self._overlaps(target), target.format)
        launch(self._device, Request(plan_copy, arguments), (self, target))

    def _clear(self) -> None:
        """Zero the whole buffer behind this array."""
        with self._device._lock:
            self._device._ready().clear(self._buffer)

    def _write(self, data: NDArray[np.uint8]) -> None:
        with self._device._lock:
            executor = self._device._ready("uploading a host array")
            self._buffer.version += 1  # first, since an interrupted upload has written too
            executor.context.staging.upload(data, self._buffer.block, self._offset)


def asarray(obj: Any, dtype: DTypeLike | None = None, *, device: Device | None = None) -> Array:
    """Put an ndarray, `Quantized`, CPU DLPack tensor or nested list on the device. Quantized weights stay so."""
    source = obj if isinstance(obj, Array) else HostData("asarray", obj, dtype)
    held = source.format if isinstance(source, Array) else source.layout.type
    wanted = held if dtype is None else named_type("asarray", dtype)
    _check_conversion("asarray", held, wanted)
    if isinstance(source, HostData):
        source = _upload_any_size(device_or_default("asarray", device), source)
    elif device is not None:
        source = source.to_device(device_or_default("asarray", device))
    return source if wanted == held else source.astype(ELEMENT_TYPES[wanted])


def empty(shape: Any, dtype: DTypeLike = np.float32, *, device: Device | None = None) -> Array:
    """An array whose contents are whatever the memory held."""
    layout, device = new_layout("empty", shape, dtype), device_or_default("empty", device)
    with device._lock:
        return Array(device, device._ready().allocate_outside_capture(layout.nbytes, device._poison), layout)


def zeros(shape: Any, dtype: DTypeLike = np.float32, *, device: Device | None = None) -> Array:
    """An array of zeros. One made during capture is cleared again by each replay."""
    layout, device = new_layout("zeros", shape, dtype), device_or_default("zeros", device)
    return cleared(device, layout)


def cleared(device: Device, layout: Layout) -> Array:
    array = allocate(device, layout)
    array._clear()
    return array


def upload(device: Device, host: HostData) -> Array:
    device._ready("uploading a host array")
    array = allocate(device, host.layout)
    if not host.layout.quantized:
        array._write(host.as_bytes())
    elif host.layout.size:
        _pack_rows(array, host.data.reshape(-1, host.data.shape[-1]))
    if host.order is not None:
        orders = np.array([host.order, np.argsort(host.order)], np.int32).reshape(-1).view(np.uint8)
        Array(device, array._buffer, contiguous("U8", orders.shape), order_offset(host.layout))._write(orders)
    return array


def _upload_any_size(device: Device, host: HostData) -> Array:
    from vkgemm._engine.split_array import SplitArray, part_length  # it extends this module's class

    most = device.caps.max_array_size
    length = stored_bytes(host.layout) > most and part_length(host.layout, most)
    return SplitArray(device, host, length) if length else upload(device, host)


def check_same_device(op: str, device: Device, other: Device) -> None:
    if device is not other:
        raise ValueError(
            f"{op}: the arrays are on different devices, {device!r} and {other!r}; move one with to_device"
        )


def _check_conversion(op: str, source: str, target: str) -> None:
    if target != source and target in FLOAT8_TYPES:
        raise TypeError(
            f"{op}: the device does not convert to {type_name(target)}; convert on the host, with "
            "asarray(array.numpy(), dtype)"
        )


def new_layout(op: str, shape: Any, dtype: DTypeLike) -> Layout:
    sizes = as_shape(op, shape)
    if min(sizes, default=0) < 0:
        raise ValueError(f"{op}: the shape {sizes} has a negative size")
    return contiguous(named_type(op, dtype), sizes)


def _pack_rows(weights: Array, blocks: NDArray[np.uint8]) -> None:
    """A segment at a time, so that neither the host nor the device holds a second copy."""
    device = weights._device
    step = max(device._executor.context.staging.segment_bytes // blocks.shape[1] // BAND_ROWS, 1) * BAND_ROWS
    raw = allocate(device, contiguous("U8", (min(step, len(blocks)) * blocks.shape[1],)))
    for first in range(0, len(blocks), step):
        rows = np.ascontiguousarray(blocks[first : first + step])
        raw._write(rows.reshape(-1))
        launch(device, Request(plan_pack, (weights._layout, first, len(rows))), (raw, weights))


def stored_bytes(layout: Layout) -> int:
    if layout.reordered:
        return order_offset(layout) + ORDER_BYTES * layout.shape[layout.packed_axis]
    if layout.quantized:
        return FORMATS[layout.type].device_bytes(layout.stored_rows, layout.shape[layout.packed_axis])
    return layout.nbytes


def allocate(device: Device, layout: Layout) -> Array:
    with device._lock:
        return Array(device, device._ready().allocate(stored_bytes(layout), device._poison, layout.quantized), layout)


def device_or_default(op: str, device: object) -> Device:
    if device is not None and not isinstance(device, Device):
        raise TypeError(f"{op}: device must be a vkgemm.Device, not {device!r}")
    return device or default_device()
