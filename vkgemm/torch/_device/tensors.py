"""Tensors whose storage is an `Array`, and the way to and from the host."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

import vkgemm as vg
from vkgemm._core.dtypes import named_type
from vkgemm._plan.layout import VECTOR_BYTES, Layout
from vkgemm.torch._compat import NAME, blank_tensor, operator, without_data
from vkgemm.torch._device import faults as _bounds
from vkgemm.torch._device.devices import device_at, index_holding, index_of
from vkgemm.torch._device.storages import memory_of, new_storage, storage_over

DTYPES = {
    **{torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16},
    **{torch.int64: np.int64, torch.int32: np.int32, torch.int8: np.int8, torch.uint8: np.uint8, torch.bool: np.bool_},
}
_TYPES = {dtype: named_type("as_array", each) for dtype, each in DTYPES.items()}
_DTYPES_BY_TYPE = {type: dtype for dtype, type in _TYPES.items()}
# What moves the bits of any dtype, by its size. complex128 takes two for an element.
_WORDS = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64, 16: torch.int64}

set_storage = without_data(operator("set_.source_Storage_storage_offset"))


@functools.cache
def _is_our_device(device: Any) -> bool:
    return bool(device.type == NAME)  # which PyTorch spells out anew each time


def is_ours(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and _is_our_device(value.device)


def are_computable_together(*values: Any) -> bool:
    """The tensors among them have our dtypes, and are on one device."""
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    return all(each.dtype in DTYPES and each.device == tensors[0].device for each in tensors)


def are_uniform(x: Any, *others: Any) -> bool:
    """The tensors among them have x's float type, which is one of ours, its device, and some elements."""
    dtype, device = x.dtype, x.device
    tensors = (each for each in others if isinstance(each, torch.Tensor))
    is_usable = dtype in DTYPES and dtype.is_floating_point and x.numel()
    return bool(is_usable) and all(each.dtype == dtype and each.device == device and each.numel() for each in tensors)


def tensor_over(storage: Any, dtype: Any) -> Any:
    """All of it, on one axis."""
    blank = blank_tensor(dtype, storage.device.index)
    return set_storage(blank, storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))


def span_of(size: Sequence[int], stride: Sequence[int]) -> int:
    """In elements."""
    return 1 + sum((count - 1) * step for count, step in zip(size, stride, strict=True)) if all(size) else 0


def empty_strided(size: Sequence[int], stride: Sequence[int], dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if len(size) != len(stride) or min((0, *size, *stride)) < 0:
        raise RuntimeError(f"a tensor cannot have the size {size} and the stride {stride}")
    dtype = dtype or torch.get_default_dtype()
    return new_tensor(size, stride, dtype, span_of(size, stride), index_of(device))


def new_tensor(size: Sequence[int], stride: Sequence[int], dtype: Any, span: int, index: int) -> Any:
    return set_storage(blank_tensor(dtype, index), new_storage(span * dtype.itemsize, index), 0, size, stride)


def as_array(tensor: Any) -> vg.Array:
    if not is_ours(tensor) or tensor.dtype not in DTYPES or tensor.is_neg():
        found = f"{tensor.dtype} on {tensor.device}" if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise TypeError(f"as_array takes a tensor on {NAME!r} of a dtype that vkgemm has, not {found}")
    return array_from(tensor, tuple(tensor.shape), tensor.stride())


def array_from(tensor: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any = None) -> vg.Array:
    """It starts at the tensor's first element."""
    dtype = dtype or tensor.dtype
    if not all(shape):  # it may have no storage of ours
        return vg.empty(shape, DTYPES[dtype], device=device_at(tensor.get_device()))
    whole = memory_of(tensor.untyped_storage())
    offset = whole._offset + tensor.storage_offset() * tensor.itemsize
    return vg.Array(whole.device, whole._buffer, Layout(_TYPES[dtype], shape, strides, offset % VECTOR_BYTES), offset)


def as_tensor(array: vg.Array) -> Any:
    if type(array) is not vg.Array or array.format not in _DTYPES_BY_TYPE:
        raise TypeError(f"as_tensor takes an Array in one buffer, and neither quantized nor float8, not {array!r}")
    shape, strides, dtype = array.shape, array._layout.strides, _DTYPES_BY_TYPE[array.format]
    if (index := index_holding(array)) is None or min(strides, default=0) < 0:
        raise ValueError("as_tensor: the Array must be on a device that PyTorch uses, and have no negative strides")
    storage = storage_over(array, span_of(shape, strides) * dtype.itemsize, index)
    return set_storage(blank_tensor(dtype, index), storage, 0, shape, strides)


def _words_of(tensor: Any) -> vg.Array:
    word = _WORDS[tensor.itemsize]
    count = tensor.itemsize // word.itemsize
    return array_from(tensor, (*tensor.shape, count), (*(step * count for step in tensor.stride()), 1), word)


def _as_stored(host: Any, tensor: Any) -> Any:
    """PyTorch marks a tensor as conjugated or negated, and leaves its memory alone. Both undo themselves."""
    host = host.conj_physical() if tensor.is_conj() else host
    return -host if tensor.is_neg() else host


def to_host(tensor: Any) -> Any:
    """A contiguous copy."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    words = torch.from_numpy(_words_of(tensor).numpy().reshape(-1))
    _bounds.raise_if_broken(device_at(tensor.get_device()))
    return _as_stored(words.view(tensor.dtype).reshape(tensor.shape), tensor)


def write_from_host(tensor: Any, host: Any) -> None:
    if tensor.numel():
        same = torch.empty(math.prod(tensor.shape), dtype=tensor.dtype, device="cpu")
        same.view(tensor.shape).copy_(host.detach())
        target = _words_of(tensor)
        target.copy_from(_as_stored(same, tensor).view(_WORDS[tensor.itemsize]).numpy().reshape(target.shape))


def converted(array: Any, dtype: Any) -> Any:
    """As PyTorch converts: a float reaches one byte through a wider integer, and so wraps."""
    if array.dtype == DTYPES[dtype]:
        return array
    wraps = dtype in (torch.int8, torch.uint8) and array.dtype.kind not in "iub"
    return (array.astype(np.int64) if wraps else array).astype(DTYPES[dtype])


def check_writable(tensor: Any) -> None:
    stride = tensor.stride()
    if 0 in stride and tensor.numel() and any(n > 1 and not step for n, step in zip(tensor.shape, stride, strict=True)):
        raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
