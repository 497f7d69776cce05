"""PyTorch's meta kernels check a call's arguments, and say what shape, strides and dtype each result has."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import torch

import vkgemm as vg
from vkgemm.torch._compat import NAME, leaves, map_tree
from vkgemm.torch._device.tensors import is_ours, new_tensor, require_dtype, span_of
from vkgemm.torch._dispatch.signatures import Args, Kwargs, device_of

MOST_REMEMBERED = 4096


class Callee(Protocol):
    def call(self, args: Args, kwargs: Kwargs, /) -> object: ...


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    span: int
    device_index: int

    def new(self) -> torch.Tensor:
        return new_tensor(*self)


_remembered: dict[Hashable, list[TensorSpec | None]] = {}


def infer_results(callee: Callee, args: Args, kwargs: Kwargs, sees_floats: bool = True) -> list[TensorSpec | None]:
    """A spec for each result of `callee.call`. An optimizer's floats change at each step, and change no result's."""
    key = (callee, _key_of((*args, *kwargs.values()), sees_floats), *kwargs, torch.get_default_dtype())
    if (found := _remembered.get(key)) is None:
        index = device_of(args, kwargs)
        meta = {"device": "meta"} if "device" in kwargs else {}
        try:
            results = leaves(callee.call(map_tree(on_meta, args), map_tree(on_meta, {**kwargs, **meta})))
        except NotImplementedError as error:  # PyTorch's own word for a kernel that it lacks
            raise vg.UnsupportedError("PyTorch cannot tell its results' shapes beforehand") from error
        if len(_remembered) >= MOST_REMEMBERED:
            _remembered.clear()
        found = _remembered[key] = [_spec_of(each, index) if torch.is_tensor(each) else None for each in results]
    return found


def infer_result(callee: Callee, args: Args, kwargs: Kwargs, sees_floats: bool = True) -> TensorSpec:
    """The same for a call that gives one tensor."""
    (spec,) = infer_results(callee, args, kwargs, sees_floats)
    assert spec
    return spec


def _key_of(value: object, sees_floats: bool) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.get_device()
    if isinstance(value, list | tuple):
        return tuple([_key_of(each, sees_floats) for each in value])
    matters = isinstance(value, int | str | torch.dtype) or (sees_floats and isinstance(value, float))
    return (type(value), value if matters else None)


def on_meta(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return None if isinstance(value, torch.Generator) else value
    if not is_ours(value) and value.ndim:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME} and {value.device}")
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _spec_of(tensor: torch.Tensor, index: int) -> TensorSpec:
    require_dtype(tensor.dtype)  # as when float64 is the default, and integers are divided
    return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, span_of(tensor.shape, tensor.stride()), index)
