"""Reading and writing by indices and masks."""

import operator
from typing import Any

import vkgemm as vg
from vkgemm._ops.general.creation import filled
from vkgemm._ops.general.expression import defer
from vkgemm.torch._compat import Kernel
from vkgemm.torch._device.faults import checked
from vkgemm.torch._ops.accumulate import add_at
from vkgemm.torch._ops.functions import with_an_axis


def _key(x: Any, indices: list[Any]) -> tuple[Any, ...]:
    return tuple(
        slice(None) if each is None else checked(each, size, wraps=True)
        for each, size in zip(indices, x.shape, strict=False)
    )


def _along(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    """The key of `gather` and `scatter`, whose index may be shorter than x on the other axes."""
    index = checked(with_an_axis(index), x.shape[dim])
    return tuple(
        index if axis == dim % x.ndim else _places(x, size).reshape(size, *[1] * (x.ndim - axis - 1))
        for axis, size in enumerate(index.shape)
    )


def _select(x: Any, dim: int, index: Any) -> Any:
    x = with_an_axis(x)
    return vg.take(x, checked(with_an_axis(index), x.shape[dim]), dim)


def _gather(x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    return with_an_axis(x)[_along(with_an_axis(x), dim, index)]


def _put(x: Any, indices: list[Any], values: Any, accumulate: bool = False, unsafe: bool = False) -> None:
    if accumulate:
        add_at(x, _key(x, indices), _filling(x, values))
    else:
        x[_key(x, indices)] = values


def _scatter(x: Any, dim: int, index: Any, source: Any, reduce: str | None = None) -> None:
    if reduce not in (None, "add"):
        raise NotImplementedError
    if isinstance(source, vg.Array):
        source = with_an_axis(source)[tuple(map(slice, with_an_axis(index).shape))]
    if index.size:
        x = with_an_axis(x)
        (add_at if reduce else operator.setitem)(x, _along(x, dim, index), _filling(x, source))


def _index_add(x: Any, dim: int, index: Any, source: Any, alpha: Any = 1) -> None:
    x, source = with_an_axis(x), with_an_axis(source)
    order = (dim % x.ndim, *(axis for axis in range(x.ndim) if axis != dim % x.ndim))
    values = source if alpha == 1 else source * alpha
    add_at(x.transpose(order), (checked(with_an_axis(index), x.shape[dim]),), values.transpose(order))


def _masked_scatter(x: Any, mask: Any, source: Any) -> None:
    chosen = (mask | vg.zeros(x.shape, vg.bool, device=x.device)).reshape(-1)
    if not source.size:
        raise NotImplementedError
    places = checked(vg.where(chosen, vg.cumsum(chosen) - 1, 0), source.size)
    vg.where(chosen.reshape(x.shape), source.reshape(-1)[places].reshape(x.shape), x, out=x)


def _masked_fill(x: Any, mask: Any, value: Any) -> None:
    filling = defer(value).astype(x.dtype) if isinstance(value, vg.Array) else filled((), value, x.dtype)
    vg.where(mask, filling, x).call(x).run()


def _places(x: Any, count: int) -> Any:
    return vg.arange(count, device=x.device)


def _filling(x: Any, value: Any) -> Any:
    return vg.asarray(value, x.dtype) if isinstance(value, vg.Array) else vg.full((), value, x.dtype, device=x.device)


READERS: dict[str, Kernel] = {
    "index": lambda x, indices: x[_key(x, indices)],
    "index_select": _select,
    "gather": _gather,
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
