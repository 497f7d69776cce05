"""Weights on their way to the device. They stay in blocks while transformers stacks and reorders their rows."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch

import vkgemm as vg
from vkgemm._backend import regrouped_rows, share_order
from vkgemm._checkpoints.errors import UnsupportedCheckpointError
from vkgemm._checkpoints.gguf_steps import Stored
from vkgemm.torch._compat import Kernel, Wrapper, leaves, map_tree, operator
from vkgemm.torch._dispatch.signatures import tensors_in
from vkgemm.transformers._compat.pretrained import Readers

_SIXTEEN_BITS = {"float16": "F16", "bfloat16": "BF16"}
_SAME = set(map(operator, ("detach", "alias", "clone", "_to_copy")))
_BY_ROWS = set(map(operator, ("cat", "stack", "index_select", "index.Tensor", "slice.Tensor", "select.int")))
_BY_ROWS |= set(map(operator, ("split.Tensor", "split_with_sizes", "unbind.int", "unsqueeze")))


def tensor_of(stored: Stored, device: torch.device) -> torch.Tensor:
    """A file's tensor as one of PyTorch's. 16-bit matrices count as blocks, so are never widened."""
    if isinstance(stored, vg.Quantized):
        weights = HostWeights.over(stored, device)
        return DecodedWeights.over(weights.decoded()) if stored.format == "F32" else weights
    if stored.dtype.name in _SIXTEEN_BITS and stored.ndim > 1 and stored.size:
        return HostWeights.over(vg.from_blocks(stored, _SIXTEEN_BITS[stored.dtype.name], stored.shape), device)
    return plain_tensor(stored).to(device)


def plain_tensor(stored: Stored) -> torch.Tensor:
    """A file's tensor on the CPU, with any floats as float32."""
    values = vg.dequantize(stored) if isinstance(stored, vg.Quantized) else stored
    return torch.from_numpy(values.astype(np.float32 if values.dtype.kind in "fV" else values.dtype))


def readers_of(tensors: Mapping[str, Stored], device: torch.device | None) -> Readers:
    """Readers of a file's tensors, under their own names. With no device, they give plain tensors."""

    def read(name: str) -> torch.Tensor:
        return tensor_of(tensors[name], device) if device else plain_tensor(tensors[name])

    return {name: partial(read, name) for name in tensors}


class HostWeights(Wrapper):
    """Blocks in the host's memory that pass for floats on the device. Operators that only move rows keep them so."""

    weights: vg.Quantized  # [..., n, k]
    is_transposed: bool

    @staticmethod
    def over(
        weights: vg.Quantized, device: torch.device, dtype: torch.dtype = torch.float32, is_transposed: bool = False
    ) -> "HostWeights":
        shape = (weights.T if is_transposed else weights).shape
        tensor: HostWeights = HostWeights.like(torch.empty(shape, dtype=dtype, device="meta"), device)
        tensor.weights, tensor.is_transposed = weights, is_transposed
        return tensor

    def decoded(self) -> torch.Tensor:
        weights = self.weights.T if self.is_transposed else self.weights
        return torch.from_numpy(vg.dequantize(weights)).to(self.device, self.dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override, unused-ignore]
        cls, op: Kernel, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs, w = kwargs or {}, cast(HostWeights, leaves(args)[0])
        if op in _SAME and (device := cast(torch.device, kwargs.get("device", w.device))).type == w.device.type:
            return cls.over(w.weights, device, cast(torch.dtype, kwargs.get("dtype") or w.dtype), w.is_transposed)
        axes = cast(Sequence[int], args[1:])
        if op is operator("transpose.int") and {each % w.ndim for each in axes} == {w.ndim - 2, w.ndim - 1}:
            return cls.over(w.weights, w.device, w.dtype, not w.is_transposed)
        if op in _BY_ROWS and (result := _by_rows(op, args, kwargs)) is not None:
            return result
        return op(*map_tree(_widened, args), **map_tree(_widened, kwargs))


class DecodedWeights(Wrapper):
    """Quantized weights that had to be decoded, as when columns move. The type keeps `format` from encoding them."""

    floats: torch.Tensor

    @staticmethod
    def over(values: torch.Tensor) -> "DecodedWeights":
        tensor: DecodedWeights = DecodedWeights.like(values, values.device)
        tensor.floats = values
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override, unused-ignore]
        cls, op: Kernel, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        args, kwargs = map_tree(lambda each: each.floats if isinstance(each, cls) else each, (args, kwargs or {}))
        return map_tree(lambda each: cls.over(each) if type(each) is torch.Tensor else each, op(*args, **kwargs))


def _widened(value: object) -> object:
    if not isinstance(value, HostWeights):
        return value
    return value.decoded() if value.weights.format in _SIXTEEN_BITS.values() else DecodedWeights.over(value.decoded())


def _by_rows(op: Kernel, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The operator's result, still in blocks, or None if it does anything but move whole rows.

    It runs on the rows' numbers, to see where each goes.
    """
    parts = cast(list[HostWeights], leaves(args[0]))
    if not all(isinstance(each, HostWeights) and not each.is_transposed for each in parts):
        return None
    first, counts = parts[0], [each.numel() // each.shape[-1] for each in parts]
    width = first.shape[-1]
    if any((each.weights.format, each.shape[-1]) != (first.weights.format, width) for each in parts):
        return None
    numbers = iter(torch.arange(sum(counts)).split(counts))

    def numbered(value: object) -> object:
        if isinstance(value, HostWeights):  # a row's first and last weight
            return (2 * next(numbers)[:, None] + torch.arange(2)).view(*value.shape[:-1], 2)
        return value.cpu() if isinstance(value, torch.Tensor) else value

    def on_meta(value: object) -> object:
        return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, torch.Tensor) else value

    if any(each.ndim < 2 or each.shape[-1] != width for each in tensors_in(op(*map_tree(on_meta, args), **kwargs))):
        return None
    try:
        places = op(*map_tree(numbered, args), **kwargs)
    except (IndexError, RuntimeError):  # it reorders the columns
        return None
    if not all(each.shape[-1] == 2 and (each[..., 0] + 1 == each[..., 1]).all() for each in tensors_in(places)):
        return None
    if not all(share_order(each.weights, first.weights) for each in parts):
        raise UnsupportedCheckpointError("experts in act-order cannot be stacked, since each has its own order")
    rows = [regrouped_rows(each.weights, (count,)) for each, count in zip(parts, counts, strict=True)]
    whole = rows[0] if len(rows) == 1 else cast(vg.Quantized, vg.concatenate(rows))

    def taken(place: torch.Tensor) -> HostWeights:
        chosen = whole[place[..., 0].flatten().numpy() // 2]
        return HostWeights.over(regrouped_rows(chosen, place.shape[:-1]), first.device, first.dtype)

    return map_tree(taken, places)
