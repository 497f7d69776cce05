"""Operators written in terms of other operators, where PyTorch's own decomposition is missing or has no end here."""

import math
from typing import Any

import torch

import vkgemm as vg
from vkgemm._ops.general.creation import positions
from vkgemm.torch._compat import Kernel
from vkgemm.torch._device.faults import flag_any
from vkgemm.torch._device.tensors import as_array, as_tensor, converted


def _arange(start: Any, end: Any, step: Any = 1, *, out: Any) -> Any:
    if all(each % 1 == 0 and abs(each) < 2**62 for each in (start, end, step)) and step and (end - start) * step >= 0:
        start, end, step = int(start), int(end), int(step)
        count = len(range(start, end, step))
    elif out.is_floating_point():
        count = len(torch.arange(start, end, step, dtype=out.dtype, device="meta"))
    else:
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


def _histogram(x: Any, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    """It takes integers, as CUDA's does: transformers counts each expert's tokens so."""
    if not (x.numel() and bins > 0 and -math.inf < min < max < math.inf):
        raise NotImplementedError
    if x.is_floating_point():
        places = ((x.float() - min) * bins / (max - min)).long()
    else:
        places = ((x.long() - min) * bins // (max - min)).long()
    places = torch.where((x >= min) & (x <= max), places.clamp(max=bins - 1), -1)
    edges = torch.searchsorted(places.flatten().sort().values, torch.arange(bins + 1, device=x.device))
    return edges.diff().to(x.dtype)


def _repeats(counts: Any, *, output_size: int | None = None) -> Any:
    """Each place, as often as its count says."""
    if counts.ndim != 1 or counts.dtype not in (torch.int32, torch.int64) or not counts.numel():
        raise NotImplementedError
    ends = counts.cumsum(0)
    least, total = torch.stack([counts.min(), ends[-1]]).tolist()
    if least < 0 or output_size not in (None, total):
        raise NotImplementedError
    return torch.searchsorted(ends, torch.arange(total, device=ends.device), right=True).to(counts.dtype)


def _roll(x: Any, shifts: list[int], dims: Any = ()) -> Any:
    if not x.numel() or not x.ndim or len(shifts) != max(len(dims), 1):
        raise NotImplementedError
    rolled = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        rolled = torch.cat(rolled.tensor_split([-shift % rolled.shape[dim]], dim)[::-1], dim)
    return rolled.reshape(x.shape)


def _signbit(x: Any) -> Any:
    return (x.float().view(torch.int32) if x.is_floating_point() else x) < 0


def _assert_later(condition: Any, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    if condition.numel() != 1:
        raise NotImplementedError
    flag_any(as_array(condition), lambda each: each == 0, (RuntimeError, message))


def _multinomial(weights: Any, count: int, replacement: bool = False, generator: Any = None) -> Any:
    """The largest of the weights, each divided by an exponential number, is a fair draw."""
    if (replacement and count > 1) or weights.ndim not in (1, 2) or not 0 < count <= weights.shape[-1]:
        raise NotImplementedError
    if not weights.is_floating_point():
        raise NotImplementedError
    are_chances = weights.isfinite().all() & (weights >= 0).all() & (weights.sum(-1) > 0).all()
    _assert_later(are_chances, "probability tensor contains either `inf`, `nan` or element < 0, or its sum is 0")
    race = weights.float() / torch.empty_like(weights, dtype=torch.float32).exponential_(generator=generator)
    return race.argmax(-1, keepdim=True) if count == 1 else race.topk(count).indices


def _dropout(x: Any, p: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


COMPOSED: dict[str, Kernel] = {
    **dict.fromkeys(("_assert_async", "_assert_async.msg"), _assert_later),
    "arange.start_out": _arange,
    "arange.out": lambda end, out: _arange(0, end, out=out),
    "nonzero": _nonzero,
    "masked_select": _masked_select,
    "histc": _histogram,
    "repeat_interleave.Tensor": _repeats,
    "roll": _roll,
    "signbit": _signbit,
    "searchsorted.Tensor": _search,
    "multinomial": _multinomial,
    "native_dropout": _dropout,
    "_nested_tensor_from_mask_left_aligned": lambda x, mask: bool((mask[:, 1:] <= mask[:, :-1]).all()),
    "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
}
