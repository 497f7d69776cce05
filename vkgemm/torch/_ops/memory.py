"""The operators that make, resize, view and copy tensors."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from vkgemm._backend import broadcasts_to, contiguous_strides, filled, forbid_repeats, hand_over, is_capturing
from vkgemm.torch._compat import Kernel, composite, operator, without_data
from vkgemm.torch._device.devices import DeviceLike, device_at
from vkgemm.torch._device.storages import new_storage
from vkgemm.torch._device.tensors import (
    DTYPES,
    as_array,
    check_writable,
    converted,
    empty_strided,
    is_ours,
    set_storage,
    span_of,
    tensor_over,
    to_host,
    words_of,
    write_from_host,
)
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.torch._dispatch.pointwise import CAST, run_pointwise
from vkgemm.torch._dispatch.signatures import Signature


def _strides(size: Sequence[int], memory_format: torch.memory_format | None) -> tuple[int, ...]:
    if memory_format in (None, torch.contiguous_format):
        return contiguous_strides(tuple(max(each, 1) for each in size))
    return torch.empty(size, device="meta", memory_format=memory_format).stride()


def _empty(
    size: Sequence[int],
    dtype: torch.dtype | None = None,
    device: DeviceLike = None,
    memory_format: torch.memory_format | None = None,
    **_: object,
) -> Tensor:
    return empty_strided(size, _strides(size, memory_format), dtype, device)


def _set_whole(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    return set_storage(tensor, storage, 0, (storage.nbytes() // tensor.itemsize,), (1,))


def _resize(tensor: Tensor, size: Sequence[int], memory_format: torch.memory_format | None = None) -> Tensor:
    if tensor.shape == tuple(size) and memory_format is None:
        return tensor
    storage, offset, stride = tensor.untyped_storage(), int(tensor.storage_offset()), _strides(size, memory_format)
    needed = (offset + span_of(size, stride)) * tensor.itemsize
    if needed > storage.nbytes():
        old, storage = storage, new_storage(needed, tensor.get_device())
        if old.nbytes():
            tensor_over(storage, torch.uint8)[: old.nbytes()].copy_(tensor_over(old, torch.uint8))
    return set_storage(tensor, storage, offset, size, stride)


def _copy(source: Tensor | float, target: Tensor, non_blocking: bool = False) -> Tensor:
    check_writable(target)
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if not broadcasts_to(source.size(), target.size()):  # a lazy module's parameter refuses `shape`
        raise RuntimeError(f"a tensor of size {source.shape} does not broadcast to {target.shape}")
    if not target.numel():
        return target
    if not is_ours(target):
        return target.copy_(to_host(source))
    stays = source.device == target.device
    is_relayed = not stays and is_ours(source) and is_capturing(device_at(source.get_device()))
    if (stays or is_relayed) and all(each.dtype in DTYPES and not each.is_neg() for each in (source, target)):
        array = as_array(source) if stays else hand_over(as_array(source), device_at(target.get_device()))
        as_array(target).copy_from(converted(array, target.dtype) if target.itemsize == 1 else array)
    elif (
        stays and source.dtype == target.dtype and not any(each.is_neg() or each.is_conj() for each in (source, target))
    ):
        forbid_repeats()  # the cache's key does not know conjugated tensors from others
        words_of(target).copy_from(words_of(source))
    else:
        write_from_host(target, to_host(source) if is_ours(source) else source)
    return target


def _fill(tensor: Tensor, value: float) -> Tensor:
    converted_value = torch.full((), value, dtype=tensor.dtype, device="cpu")
    if tensor.dtype not in DTYPES or tensor.is_neg():
        write_from_host(_without_repeats(tensor), converted_value)
    elif tensor.numel():
        target = as_array(_without_repeats(tensor))
        filled(target.shape, converted_value.item(), target.dtype).call(target).run()
    return tensor


def _without_repeats(tensor: Tensor) -> Tensor:
    """PyTorch lets an expanded tensor be filled."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())] if 0 in tensor.stride() else tensor


_TO_COPY = Signature(operator("_to_copy"))


def _to_copy(tensor: Tensor, **options: object) -> object:
    dtype, device = cast(tuple[torch.dtype | None, DeviceLike], (options.get("dtype"), options.get("device")))
    is_strided = options.get("layout", torch.strided) == torch.strided
    if tensor.is_cpu and tensor.size() == (0,) and is_strided:
        return empty_strided((0,), (1,), dtype or tensor.dtype, device)  # as caches start
    stays = is_ours(tensor) and device in (None, tensor.device) and not options.get("pin_memory")
    is_cast = stays and tensor.dtype != dtype and {tensor.dtype, dtype} <= DTYPES.keys()
    if is_cast and tensor.numel() and not tensor.is_neg() and is_strided:
        return run_pointwise(CAST, _TO_COPY, (tensor,), options)
    # `non_blocking` would ask for pinned memory, which has no allocator.
    return composite(_TO_COPY.op)(tensor, **{**options, "non_blocking": False})


_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to")
MEMORY: dict[str, Kernel] = {
    **{name: without_data(operator(name)) for name in (*_VIEWS, "set_.source_Tensor")},
    # PyTorch's own steps resize their result, which keeps them out of the dispatch cache.
    **{
        name: partial(run_cached, composite(operator(name))) for name in ("arange", "arange.start", "arange.start_step")
    },
    "empty_strided": empty_strided,
    "empty.memory_format": _empty,
    "resize_": _resize,
    "set_": lambda tensor: _set_whole(tensor, new_storage(0, tensor.get_device())),
    "set_.source_Storage": _set_whole,
    "set_.source_Storage_storage_offset": set_storage,
    "_copy_from": partial(run_cached, _copy),
    "_copy_from_and_resize": lambda source, target: _copy(source, target.resize_(source.shape)),
    "_to_copy": partial(run_cached, _to_copy),
    "fill_.Scalar": partial(run_cached, _fill),
    "zero_": lambda tensor: run_cached(_fill, tensor, 0),
    "record_stream": lambda tensor, stream: None,  # there is one queue
    "_local_scalar_dense": lambda tensor: to_host(tensor).item(),
}
