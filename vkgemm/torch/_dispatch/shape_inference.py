"""PyTorch's meta kernels check a call's arguments, and say what shape, strides and dtype each result has."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from vkgemm.torch._compat import NAME, leaves, map_tree
from vkgemm.torch._device.tensors import is_ours, new_tensor, span_of

MOST_REMEMBERED = 4096


class Expected(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any
    span: int
    device_index: int

    def new(self) -> Any:
        return new_tensor(*self)


_remembered: dict[Hashable, list[Any]] = {}


def _key_of(value: Any, sees_floats: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.get_device()
    if isinstance(value, list | tuple):
        return tuple([_key_of(each, sees_floats) for each in value])
    matters = isinstance(value, int | str | torch.dtype) or (sees_floats and isinstance(value, float))
    return (type(value), value) if matters else type(value)


def _on_meta(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return None if isinstance(value, torch.Generator) else value
    if not is_ours(value) and value.ndim:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME} and {value.device}")
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def expected_of(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any], sees_floats: bool = True) -> list[Any]:
    """An `Expected` or None for each result of `callee.call`. An optimizer's floats change at each step."""
    key = (callee, _key_of((*args, *kwargs.values()), sees_floats), *kwargs, torch.get_default_dtype())
    if (found := _remembered.get(key)) is None:
        index = max(each.get_device() for each in leaves((args, kwargs)) if isinstance(each, torch.Tensor))
        meta = {"device": "meta"} if "device" in kwargs else {}
        results = leaves(callee.call(map_tree(_on_meta, args), map_tree(_on_meta, {**kwargs, **meta})))
        if len(_remembered) >= MOST_REMEMBERED:
            _remembered.clear()
        found = _remembered[key] = [None if each is None else _described(each, index) for each in results]
    return found


def _described(tensor: Any, index: int) -> Expected:
    return Expected(tuple(tensor.shape), tensor.stride(), tensor.dtype, span_of(tensor.shape, tensor.stride()), index)
