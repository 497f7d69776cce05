"""Tensors and storages that no allocator of PyTorch's made."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import torch

from vkgemm.torch._compat.backend import NAME
from vkgemm.torch._compat.operators import KEYS, OpOverload, operator, without_data

SomeWrapper = TypeVar("SomeWrapper", bound="Wrapper")
_DENSE_KEYS = (KEYS.CPU, KEYS.CUDA, KEYS.XPU, KEYS.MPS, KEYS.PrivateUse1)
_device = functools.cache(functools.partial(torch.device, NAME))

# Raises the message at a later read unless the tensor's one element is true, with no wait of its own.
assert_later: Callable[[torch.Tensor, str], None] = torch._assert_async


class Wrapper(torch.Tensor):
    """A tensor with no memory, which can claim any device. A subclass says what operators do with it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def like(cls: type[SomeWrapper], other: torch.Tensor, device: torch.device) -> SomeWrapper:
        return cls._make_wrapper_subclass(cls, other.shape, other.stride(), dtype=other.dtype, device=device)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        return NotImplemented


def blank_tensor(dtype: torch.dtype, index: int) -> torch.Tensor:
    """A tensor on one of our devices, with no elements and no storage yet."""
    if not index:
        return torch._C._acc.create_empty_tensor((0,), dtype)
    torch._C._set_multithreading_enabled(False)  # autograd has a thread for vk:0 alone
    stencil = torch.Tensor._make_wrapper_subclass(Wrapper, (0,), dtype=dtype, device=_device(index))
    return without_data(operator("as_strided"))(stencil, (0,), (1,), 0)


def storage_at(address: int, nbytes: int, index: int) -> torch.UntypedStorage:
    """A storage on one of our devices. PyTorch never follows the address."""
    return cast("torch.UntypedStorage", torch._C._construct_storage_from_data_pointer(address, _device(index), nbytes))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor is an ordinary one. Only its keys are read, since a lazy module's parameter refuses more."""
    return not isinstance(tensor, Wrapper) and any(map(torch._C._dispatch_keys(tensor).has, _DENSE_KEYS))
