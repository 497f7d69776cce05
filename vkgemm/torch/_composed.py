"""Operators written in terms of other operators, where PyTorch's own decomposition is missing or has no end here."""

import math
from typing import Any

import torch

import vkgemm as vg
from vkgemm._ops.general.creation import positions
from vkgemm.torch._internals import Kernel
from vkgemm.torch._tensors import as_array, as_tensor, converted


def _arange(start: Any, end: Any, step: Any = 1, *, out: Any) -> Any:
    count = len(torch.arange(start, end, step, dtype=out.dtype, device="meta"))
    if not out.is_floating_point() and not all(isinstance(each, int) for each in (start, end, step)):
        raise NotImplementedError
    values = converted(positions(tuple(out.shape if out.numel() == count else (count,))) * step + start, out.dtype)
    values.call(as_array(out.resize_(values.shape))).run()
    return out


def _nonzero(x: Any) -> Any:
    """It waits for the count, which is the result's length."""
    is_set = as_array(x).reshape(-1) != 0
    count = is_set.sum().item()
    places = vg.zeros(count, vg.int64, device=is_set.device)
    places[vg.where(is_set, vg.cumsum(is_set) - 1, count)] = vg.arange(x.numel(), dtype=vg.int64, device=is_set.device)
    found = x.new_empty((count, x.ndim), dtype=torch.int64)
    for axis, size in enumerate(x.shape if count else ()):
        found[:, axis] = as_tensor(places // math.prod(x.shape[axis + 1 :]) % size)
    return found


def _masked_select(x: Any, mask: Any) -> Any:
    if mask.dtype != torch.bool:
        raise NotImplementedError
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


def _search(
    line: Any, values: Any, *, out_int32: bool = False, right: bool = False, side: str | None = None, sorter: Any = None
) -> Any:
    """A binary search for all the values at once."""
    if side or sorter is not None or not line.numel() or not line.ndim or (line.ndim > 1 and not values.ndim):
        raise NotImplementedError
    if line.ndim > 1 and line.shape[:-1] != values.shape[:-1]:
        raise NotImplementedError
    dtype, length = torch.result_type(line, values), line.shape[-1]
    line, wanted = line.to(dtype), (values.reshape(-1) if line.ndim == 1 else values).to(dtype)
    passed = torch.zeros_like(wanted, dtype=torch.int64)
    for bit in reversed(range(length.bit_length())):
        trial = (passed + (1 << bit)).clamp(max=length)
        met = line.gather(-1, trial - 1)
        passed = torch.where(met > wanted if right else met >= wanted, passed, trial)
    return passed.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64).contiguous()


def _signbit(x: Any) -> Any:
    return (x.float().view(torch.int32) if x.is_floating_point() else x) < 0


def _multinomial(weights: Any, count: int, replacement: bool = False, generator: Any = None) -> Any:
    """The largest of the weights, each divided by an exponential number, is a fair draw."""
    if (replacement and count > 1) or weights.ndim not in (1, 2) or not 0 < count <= weights.shape[-1]:
        raise NotImplementedError
    if not weights.is_floating_point():
        raise NotImplementedError
    if not (weights.isfinite().all() & (weights >= 0).all() & (weights.sum(-1) > 0).all()):
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0, or its sum is 0")
    race = weights.float() / torch.empty_like(weights, dtype=torch.float32).exponential_(generator=generator)
    return race.topk(count).indices


def _dropout(x: Any, p: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


COMPOSED: dict[str, Kernel] = {
    "arange.start_out": _arange,
    "nonzero": _nonzero,
    "masked_select": _masked_select,
    "signbit": _signbit,
    "searchsorted.Tensor": _search,
    "multinomial": _multinomial,
    "native_dropout": _dropout,
    "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
}
