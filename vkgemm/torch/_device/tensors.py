"""Tensors whose storage is an `Array`, and the way to and from the host."""

import functools
import math
from collections.abc import Sequence
from typing import TypeGuard, TypeVar

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import Deferred, Shape, named_type, strided_view, strides_of
from vkgemm.torch._compat import NAME, blank_tensor, operator, without_data
from vkgemm.torch._device.devices import DeviceLike, device_at, index_holding, index_of
from vkgemm.torch._device.errors import require, with_torch_errors
from vkgemm.torch._device.faults import raise_faults
from vkgemm.torch._device.storages import memory_of, new_storage, storage_over

Values = TypeVar("Values", vg.Array, Deferred)

DTYPES: dict[torch.dtype, type[np.generic]] = {
    **{torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16},
    **{torch.int64: np.int64, torch.int32: np.int32, torch.int8: np.int8, torch.uint8: np.uint8, torch.bool: np.bool_},
}
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
TORCH_DTYPES = {np.dtype(each): dtype for dtype, each in DTYPES.items()}
_FORMATS = {dtype: named_type("as_array", each) for dtype, each in DTYPES.items()}
_DTYPES_BY_FORMAT = {format: dtype for dtype, format in _FORMATS.items()}
# What moves the bits of any dtype, by its size. complex128 takes two for an element.
_WORDS = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64, 16: torch.int64}

set_storage = without_data(operator("set_.source_Storage_storage_offset"))


@functools.cache
def _is_our_device(device: torch.device) -> bool:
    return device.type == NAME  # which PyTorch spells out anew each time


def is_ours(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and _is_our_device(value.device)


def require_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise vg.UnsupportedError(f"the device does not compute in {dtype}")


def require_computable(*tensors: Tensor | None) -> None:
    """Requires that the tensors have our dtypes, and are on one device."""
    given = [each for each in tensors if each is not None]
    for each in given:
        require_dtype(each.dtype)
        require(each.device == given[0].device and is_ours(each), "its tensors are on several devices")
        require(not each.is_neg(), "a tensor is a negated view")


def require_uniform(x: Tensor, *others: Tensor | None) -> None:
    """Requires also that they have x's dtype, which is a float, and some elements."""
    require_computable(x, *others)
    for each in (x, *others):
        require(each is None or (each.dtype == x.dtype and x.is_floating_point()), "it needs floats of one dtype")
        require(each is None or each.numel(), "a tensor is empty")


def tensor_over(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    """All of a storage, on one axis."""
    blank = blank_tensor(dtype, storage.device.index)
    return set_storage(blank, storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))


def span_of(size: Sequence[int], stride: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last."""
    return 1 + sum((count - 1) * step for count, step in zip(size, stride, strict=True)) if all(size) else 0


def empty_strided(
    size: Sequence[int], stride: Sequence[int], dtype: torch.dtype | None = None, device: DeviceLike = None, **_: object
) -> Tensor:
    if len(size) != len(stride) or min((0, *size, *stride)) < 0:
        raise RuntimeError(f"a tensor cannot have the size {size} and the stride {stride}")
    dtype = dtype or torch.get_default_dtype()
    return new_tensor(size, stride, dtype, span_of(size, stride), index_of(device))


def new_tensor(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, span: int, index: int) -> Tensor:
    return set_storage(blank_tensor(dtype, index), new_storage(span * dtype.itemsize, index), 0, size, stride)


def as_array(tensor: Tensor) -> vg.Array:
    if not is_ours(tensor) or tensor.dtype not in DTYPES or tensor.is_neg():
        found = f"{tensor.dtype} on {tensor.device}" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"as_array takes a tensor on {NAME!r} of a dtype that vkgemm has, not {found}")
    return array_from(tensor, tuple(tensor.shape), tensor.stride())


def optional_array(tensor: Tensor | None) -> vg.Array | None:
    return None if tensor is None else as_array(tensor)


def array_from(tensor: Tensor, shape: Shape, strides: Shape, dtype: torch.dtype | None = None) -> vg.Array:
    """An array that starts at the tensor's first element."""
    dtype = dtype or tensor.dtype
    if not all(shape):  # it may have no storage of ours
        return vg.empty(shape, DTYPES[dtype], device=device_at(tensor.get_device()))
    offset = int(tensor.storage_offset()) * tensor.itemsize
    return strided_view(memory_of(tensor.untyped_storage()), offset, _FORMATS[dtype], shape, strides)


def as_tensor(array: vg.Array) -> Tensor:
    if type(array) is not vg.Array or array.format not in _DTYPES_BY_FORMAT:
        raise TypeError(f"as_tensor takes an Array in one buffer, and neither quantized nor float8, not {array!r}")
    shape, strides, dtype = array.shape, strides_of(array), _DTYPES_BY_FORMAT[array.format]
    if (index := index_holding(array)) is None or min(strides, default=0) < 0:
        raise ValueError("as_tensor: the Array must be on a device that PyTorch uses, and have no negative strides")
    storage = storage_over(array, span_of(shape, strides) * dtype.itemsize, index)
    return set_storage(blank_tensor(dtype, index), storage, 0, shape, strides)


def words_of(tensor: Tensor) -> vg.Array:
    """The bits of a tensor of any dtype, with one more axis for the words of an element."""
    word = _WORDS[tensor.itemsize]
    count = tensor.itemsize // word.itemsize
    return array_from(tensor, (*tensor.shape, count), (*(step * count for step in tensor.stride()), 1), word)


def _as_stored(host: Tensor, tensor: Tensor) -> Tensor:
    """PyTorch marks a tensor as conjugated or negated, and leaves its memory alone. Both undo themselves."""
    host = host.conj_physical() if tensor.is_conj() else host
    return -host if tensor.is_neg() else host


@with_torch_errors
def to_host(tensor: Tensor) -> Tensor:
    """A contiguous copy on the CPU."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    words = torch.from_numpy(words_of(tensor).numpy().reshape(-1))
    raise_faults(device_at(tensor.get_device()))
    return _as_stored(words.view(tensor.dtype).reshape(tensor.shape), tensor)


def write_from_host(tensor: Tensor, host: Tensor) -> None:
    if tensor.numel():
        same = torch.empty(math.prod(tensor.shape), dtype=tensor.dtype, device="cpu")
        same.view(tensor.shape).copy_(host.detach())
        target = words_of(tensor)
        target.copy_from(_as_stored(same, tensor).view(_WORDS[tensor.itemsize]).numpy().reshape(target.shape))


def converted(values: Values, dtype: torch.dtype) -> Values:
    """The values in a dtype, as PyTorch converts them: a float reaches one byte through a wider integer, and wraps."""
    require_dtype(dtype)
    if values.dtype == DTYPES[dtype]:
        return values
    wraps = dtype in (torch.int8, torch.uint8) and values.dtype.kind not in "iub"
    return (values.astype(np.int64) if wraps else values).astype(DTYPES[dtype])


def check_writable(tensor: Tensor) -> None:
    stride = tensor.stride()
    if 0 in stride and tensor.numel() and any(n > 1 and not step for n, step in zip(tensor.shape, stride, strict=True)):
        raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
