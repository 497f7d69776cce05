"""Operators written in terms of other operators, where PyTorch's own decomposition is missing or has no end here."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import defer, positions
from vkgemm.torch._compat import Kernel, decomposition_of
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.faults import flag_any
from vkgemm.torch._device.tensors import as_array, as_tensor, converted


def _arange(start: float, end: float, step: float = 1, *, out: Tensor) -> Tensor:
    if all(each % 1 == 0 and abs(each) < 2**62 for each in (start, end, step)) and step and (end - start) * step >= 0:
        start, end, step = int(start), int(end), int(step)
        count = len(range(start, end, step))
    else:
        require(out.is_floating_point(), "its bounds are not integers in order, and its dtype is no float")
        count = len(torch.arange(start, end, step, dtype=out.dtype, device="meta"))
    values = converted(positions(tuple(out.shape if out.numel() == count else (count,))) * step + start, out.dtype)
    values.call(as_array(out.resize_(values.shape))).run()
    return out


def _nonzero(x: Tensor) -> Tensor:
    """It waits for the count, which is the result's length."""
    is_set = as_array(x).reshape(-1) != 0
    count = is_set.sum().item()
    places = vg.zeros(count, vg.int64, device=is_set.device)
    places[vg.where(is_set, vg.cumsum(is_set) - 1, count)] = vg.arange(x.numel(), dtype=vg.int64, device=is_set.device)
    found = x.new_empty((count, x.ndim), dtype=torch.int64)
    for axis, size in enumerate(x.shape if count else ()):
        found[:, axis] = as_tensor(places // math.prod(x.shape[axis + 1 :]) % size)
    return found


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    require(mask.dtype == torch.bool, "its mask is not of bool")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


def _search(
    line: Tensor,
    values: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search for all the values at once."""
    require(not side and sorter is None, "the device's search takes no side and no sorter")
    require(line.numel() and line.ndim, "it has no line to search")
    require(
        line.ndim == 1 or (values.ndim and line.shape[:-1] == values.shape[:-1]), "its values do not match its lines"
    )
    dtype, length = torch.result_type(line, values), line.shape[-1]
    line, wanted = line.to(dtype), (values.reshape(-1) if line.ndim == 1 else values).to(dtype)
    passed = torch.zeros_like(wanted, dtype=torch.int64)
    for bit in reversed(range(length.bit_length())):
        trial = (passed + (1 << bit)).clamp(max=length)
        met = line.gather(-1, trial - 1)
        passed = torch.where(met > wanted if right else met >= wanted, passed, trial)
    return passed.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64).contiguous()


def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """It takes integers, as CUDA's does: transformers counts each expert's tokens so."""
    require(x.numel() and bins > 0 and -math.inf < min < max < math.inf, "it needs elements, bins and a range")
    if x.is_floating_point():
        places = ((x.float() - min) * bins / (max - min)).long()
    else:
        places = ((x.long() - min) * bins // (max - min)).long()
    places = torch.where((x >= min) & (x <= max), places.clamp(max=bins - 1), -1)
    edges = torch.searchsorted(places.flatten().sort().values, torch.arange(bins + 1, device=x.device))
    return edges.diff().to(x.dtype)


def _repeats(counts: Tensor, *, output_size: int | None = None) -> Tensor:
    """Each place, as often as its count says."""
    is_line = counts.ndim == 1 and counts.numel()
    require(is_line and counts.dtype in (torch.int32, torch.int64), "its counts are not a line of integers")
    ends = counts.cumsum(0)
    least, total = torch.stack([counts.min(), ends[-1]]).tolist()
    require(least >= 0 and output_size in (None, total), "its counts are negative, or miss the output's size")
    return torch.searchsorted(ends, torch.arange(total, device=ends.device), right=True).to(counts.dtype)


def _roll(x: Tensor, shifts: list[int], dims: Sequence[int] = ()) -> Tensor:
    require(x.numel() and x.ndim and len(shifts) == max(len(dims), 1), "it needs elements, and an axis for each shift")
    rolled = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        rolled = torch.cat(rolled.tensor_split([-shift % rolled.shape[dim]], dim)[::-1], dim)
    return rolled.reshape(x.shape)


def _signbit(x: Tensor) -> Tensor:
    return (x.float().view(torch.int32) if x.is_floating_point() else x) < 0


def _assert_later(condition: Tensor, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    require(condition.numel() == 1, "its condition is not one element")
    flag_any(as_array(condition), lambda each: each == 0, (RuntimeError, message))


def _multinomial(
    weights: Tensor, count: int, replacement: bool = False, generator: torch.Generator | None = None
) -> Tensor:
    """The largest of the weights, each divided by an exponential number, is a fair draw."""
    require(not replacement or count == 1, "the device draws several only without replacement")
    are_rows = weights.ndim in (1, 2) and weights.is_floating_point()
    require(are_rows and 0 < count <= weights.shape[-1], "its weights are not rows of enough floats")
    are_chances = weights.isfinite().all() & (weights >= 0).all() & (weights.sum(-1) > 0).all()
    _assert_later(are_chances, "probability tensor contains either `inf`, `nan` or element < 0, or its sum is 0")
    race = weights.float() / torch.empty_like(weights, dtype=torch.float32).exponential_(generator=generator)
    return race.argmax(-1, keepdim=True) if count == 1 else race.topk(count).indices


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return torch.ops.aten.native_dropout_backward(x, kept, 1 / (1 - p) if p < 1 else 0), kept


def _vector_norm(
    x: Tensor,
    order: float = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> object:
    """The Euclidean one along one axis needs no copy of the squares."""
    if order == 2 and dim and len(dim) == 1 and not dtype and x.is_floating_point() and -x.ndim <= dim[0] < x.ndim:
        squares = vg.vecdot(as_array(x), as_array(x), axis=dim[0], dtype=vg.float32)
        lengths = as_tensor(converted(vg.sqrt(defer(squares)), x.dtype).evaluate())
        return lengths.unsqueeze(dim[0]) if keepdim else lengths
    steps = decomposition_of(torch.ops.aten.linalg_vector_norm.default)
    assert steps
    return steps(x, order, dim, keepdim, dtype=dtype)


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


COMPOSED: dict[str, Kernel] = {
    "_assert_async": _assert_later,
    "_assert_async.msg": _assert_later,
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
    "linalg_vector_norm": _vector_norm,
    "equal": _equal,
}
