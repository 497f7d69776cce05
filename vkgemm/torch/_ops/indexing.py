"""Reading and writing by indices and masks."""

from typing import cast

import torch

import vkgemm as vg
from vkgemm import Array
from vkgemm._backend import defer, filled
from vkgemm.torch._compat import Kernel
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.faults import checked
from vkgemm.torch._device.tensors import TORCH_DTYPES
from vkgemm.torch._dispatch.registry import Way
from vkgemm.torch._dispatch.runners import ArrayFunction
from vkgemm.torch._dispatch.signatures import Args, Kwargs, Signature
from vkgemm.torch._ops.accumulate import Key, add_at, require_fit, summed_rows
from vkgemm.torch._ops.functions import with_an_axis


def with_integer_indices(way: Way, signature: Signature, args: Args, kwargs: Kwargs) -> object:
    """Runs `index` or `index_put`, whose indices may be masks, and may be on the CPU."""
    x, indices = cast(tuple[torch.Tensor, list[torch.Tensor | None]], args[:2])
    require(not x.is_cpu, "the indexed tensor is on the CPU")
    integers: list[torch.Tensor | None] = []
    for each in indices:
        if each is not None and each.dtype in (torch.bool, torch.uint8):
            require(each.ndim and each.shape == x.shape[len(integers) :][: each.ndim], "a mask does not match its axes")
            integers += each.nonzero(as_tuple=True)
        else:
            integers.append(each)
    return way(signature, (x, [None if each is None else each.to(x.device) for each in integers], *args[2:]), kwargs)


def _indices(index: Array | int, size: int, wraps: bool = False) -> Array:
    require(isinstance(index, Array) and index.dtype in (vg.int32, vg.int64), "its indices are not integers on vk")
    return checked(cast(Array, index), size, wraps)


def _key(x: Array, indices: list[Array | None]) -> Key:
    return tuple(
        slice(None) if each is None else _indices(each, size, wraps=True)
        for each, size in zip(indices, x.shape, strict=False)
    )


def _along(x: Array, dim: int, index: Array) -> Key:
    """The key of `gather` and `scatter`, whose index may be shorter than x on the other axes."""
    index = with_an_axis(_indices(index, x.shape[dim]))
    return tuple(
        index if axis == dim % x.ndim else vg.arange(size, device=x.device).reshape(size, *[1] * (x.ndim - axis - 1))
        for axis, size in enumerate(index.shape)
    )


def _select(x: Array, dim: int, index: Array) -> Array:
    x = with_an_axis(x)
    selected: Array = vg.take(x, with_an_axis(_indices(index, x.shape[dim])), dim)
    return selected


def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return with_an_axis(x)[_along(with_an_axis(x), dim, index)]


def _embedding_backward(dy: Array, ids: Array, count: int, padding: int, by_frequency: bool) -> Array:
    if not dy.size:
        return vg.zeros((count, dy.shape[-1]), dy.dtype, device=dy.device)
    ids, dy = _indices(ids, count).reshape(-1), dy.reshape(ids.size, -1)
    if by_frequency:
        dy = dy / summed_rows(ids, vg.ones((len(ids), 1), vg.float32, device=dy.device), count)[ids]
    return summed_rows(vg.where(defer(ids) == padding, count, ids).evaluate() if padding >= 0 else ids, dy, count)


def _put(x: Array, indices: list[Array | None], values: Array | float, accumulate: bool = False, *_: bool) -> None:
    key, values = _key(x, indices), _filling(x, values)
    if accumulate:
        add_at(x, key, values)
    else:
        require_fit(values, _indexed_shape(x, indices))
        x[key] = values


def _indexed_shape(x: Array, indices: list[Array | None]) -> tuple[int, ...]:
    key = [
        slice(None) if each is None else torch.empty(each.shape, dtype=torch.int64, device="meta") for each in indices
    ]
    return tuple(torch.empty(x.shape, device="meta")[tuple(key)].shape)


def _scatter(x: Array, dim: int, index: Array, source: Array | float, reduce: str | None = None) -> None:
    require(reduce in (None, "add"), f"the device cannot scatter with {reduce!r}")
    require(isinstance(index, Array), "its index is on the CPU")
    if isinstance(source, Array):
        source = with_an_axis(source)[tuple(map(slice, with_an_axis(index).shape))]
    if index.size:
        x = with_an_axis(x)
        (add_at if reduce else Array.__setitem__)(x, _along(x, dim, index), _filling(x, source))


def _index_add(x: Array, dim: int, index: Array, source: Array | float, alpha: float = 1) -> None:
    x, source = with_an_axis(x), with_an_axis(_filling(x, source))
    order = (dim % x.ndim, *(axis for axis in range(x.ndim) if axis != dim % x.ndim))
    require(source.ndim == x.ndim, "its source has another number of axes")
    values = source if alpha == 1 else source * (_number(x, alpha) if x.dtype.kind in "iub" else alpha)
    add_at(x.transpose(order), (with_an_axis(_indices(index, x.shape[dim])),), values.transpose(order))


def _masked_scatter(x: Array, mask: Array, source: Array) -> None:
    require(isinstance(source, Array) and source.size, "its source is empty, or on the CPU")
    chosen = (_mask(x, mask) | vg.zeros(x.shape, vg.bool, device=x.device)).reshape(-1)
    places = checked(vg.where(chosen, vg.cumsum(chosen) - 1, 0), source.size)
    vg.where(chosen.reshape(x.shape), source.reshape(-1)[places].reshape(x.shape), x, out=x)


def _masked_fill(x: Array, mask: Array, value: Array | float) -> None:
    filling = defer(value).astype(x.dtype) if isinstance(value, Array) else filled((), _number(x, value), x.dtype)
    vg.where(_mask(x, mask), filling, x).call(x).run()


def _mask(x: Array, mask: Array | bool) -> Array | bool:
    if isinstance(mask, Array):
        require(mask.dtype == vg.bool, "its mask is not of bool")
        require_fit(mask, x.shape)
    return mask


def _number(x: Array, value: float) -> float:
    """The number in x's dtype, by PyTorch's rules and with its errors."""
    return torch.full((), value, dtype=TORCH_DTYPES[x.dtype], device="cpu").item()


def _filling(x: Array, value: Array | float) -> Array:
    if isinstance(value, Array):
        return vg.asarray(value, x.dtype)
    return vg.full((), _number(x, value), x.dtype, device=x.device)


READERS: dict[str, ArrayFunction] = {
    "index": lambda x, indices: x[_key(x, indices)],
    "index_select": _select,
    "gather": _gather,
    "embedding_dense_backward": _embedding_backward,
}
MUTATORS: dict[str, Kernel] = {
    "_index_put_impl": _put,
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, "add"),
    "index_add": _index_add,
    "masked_scatter": _masked_scatter,
    "fill": lambda x, value: x.copy_from(_filling(x, value)),
    "masked_fill": _masked_fill,
}
