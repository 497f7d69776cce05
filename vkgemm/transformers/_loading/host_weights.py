"""Weights on their way to the device. They stay in blocks while transformers stacks and reorders their rows."""

from typing import Any

import numpy as np
import torch

import vkgemm as vg
from vkgemm.torch._compat import Wrapper, leaves, map_tree, operator

DENSE_FORMATS = {"float16": "F16", "bfloat16": "BF16"}
_SAME = set(map(operator, ("detach", "alias", "clone", "_to_copy")))
_BY_ROWS = set(map(operator, ("cat", "stack", "index_select", "index.Tensor", "slice.Tensor", "select.int")))
_BY_ROWS |= set(map(operator, ("split.Tensor", "split_with_sizes", "unbind.int", "unsqueeze")))


class Abandoned(BaseException):
    """Carries an error past transformers, which would log it, load all the rest, and raise one with no cause."""


def tensor_of(stored: Any, device: Any) -> Any:
    """Of what `load_gguf` or `load_safetensors` gives. 16-bit matrices count as blocks, so are never widened."""
    if isinstance(stored, vg.Quantized):
        return HostWeights.over(stored, device)
    if stored.dtype.name in DENSE_FORMATS and stored.ndim > 1 and stored.size:
        return HostWeights.over(vg.from_blocks(stored, DENSE_FORMATS[stored.dtype.name], stored.shape), device)
    return torch.from_numpy(stored.astype(np.float32 if stored.dtype.kind in "fV" else stored.dtype)).to(device)


class HostWeights(Wrapper):
    weights: vg.Quantized  # [..., n, k]
    is_transposed: bool

    @staticmethod
    def over(weights: vg.Quantized, device: Any, dtype: Any = torch.float32, is_transposed: bool = False) -> Any:
        shape = (weights.T if is_transposed else weights).shape
        tensor = HostWeights.like(torch.empty(shape, dtype=dtype, device="meta"), device)
        tensor.weights, tensor.is_transposed = weights, is_transposed
        return tensor

    def decoded(self) -> Any:
        weights = self.weights.T if self.is_transposed else self.weights
        return torch.from_numpy(vg.dequantize(weights)).to(self.device, self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, w = kwargs or {}, leaves(args)[0]
        if op in _SAME and kwargs.get("device", w.device).type == w.device.type:
            return cls.over(w.weights, kwargs.get("device", w.device), kwargs.get("dtype") or w.dtype, w.is_transposed)
        if op is operator("transpose.int") and {each % w.ndim for each in args[1:]} == {w.ndim - 2, w.ndim - 1}:
            return cls.over(w.weights, w.device, w.dtype, not w.is_transposed)
        if op in _BY_ROWS and (result := _by_rows(op, args, kwargs)) is not None:
            return result
        args, kwargs = map_tree(lambda each: each.decoded() if isinstance(each, cls) else each, (args, kwargs))
        return op(*args, **kwargs)


def _by_rows(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs the operator on the rows' numbers, to see where each goes. None if it does anything else."""
    parts = leaves(args[0])
    if not all(isinstance(each, HostWeights) and not each.is_transposed for each in parts):
        return None
    first, counts = parts[0], [each.numel() // each.shape[-1] for each in parts]
    width = first.shape[-1]
    if any((each.weights.format, each.shape[-1]) != (first.weights.format, width) for each in parts):
        return None
    numbers = iter(torch.arange(sum(counts)).split(counts))

    def stand_in(value: Any) -> Any:
        if isinstance(value, HostWeights):  # a row's first and last weight
            return (2 * next(numbers)[:, None] + torch.arange(2)).view(*value.shape[:-1], 2)
        return value.cpu() if torch.is_tensor(value) else value

    def on_meta(value: Any) -> Any:
        return torch.empty(value.shape, dtype=value.dtype, device="meta") if torch.is_tensor(value) else value

    if any(each.ndim < 2 or each.shape[-1] != width for each in leaves(op(*map_tree(on_meta, args), **kwargs))):
        return None
    try:
        places = op(*map_tree(stand_in, args), **kwargs)
    except (IndexError, RuntimeError):  # it reorders the columns
        return None
    if not all(each.shape[-1] == 2 and (each[..., 0] + 1 == each[..., 1]).all() for each in leaves(places)):
        return None
    try:
        rows = [_regrouped(each.weights, (count,)) for each, count in zip(parts, counts, strict=True)]
        whole = rows[0] if len(rows) == 1 else vg.concatenate(rows)
    except ValueError:
        raise Abandoned(ValueError("experts in act-order cannot be stacked, since each has its own order")) from None

    def taken(place: Any) -> Any:
        chosen = whole[place[..., 0].flatten().numpy() // 2]
        return HostWeights.over(_regrouped(chosen, place.shape[:-1]), first.device, first.dtype)

    return map_tree(taken, places)


def _regrouped(weights: Any, shape: tuple[int, ...]) -> Any:
    return vg.Quantized(weights._blocks.reshape(*shape, -1), weights.format, weights.shape[-1], order=weights._order)
