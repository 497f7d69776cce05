"""Reductions, sorting, joining and products. The parameters are those of PyTorch's schemas."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm.torch._compat import Kernel
from vkgemm.torch._device.tensors import DTYPES, converted


def with_an_axis(x: Any) -> Any:
    """PyTorch lets a tensor with no axes be taken along axis 0."""
    return x if x.ndim else x.reshape(1)


def _axes(dim: int | Sequence[int] | None) -> Any:
    """No axes mean all of them."""
    return dim if isinstance(dim, int | None) else tuple(dim) or None


def _reduction(reduce: Kernel) -> Kernel:
    def function(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        if dtype is not None and np.can_cast(x.dtype, DTYPES[dtype]) and dtype.is_floating_point:
            return reduce(with_an_axis(x), _axes(dim), dtype=DTYPES[dtype])
        return reduce(with_an_axis(x if dtype is None else converted(x, dtype)), _axes(dim))

    return function


def _truth(reduce: Kernel) -> Kernel:
    """Here no axes mean none."""
    return lambda x, dim=None, keepdim=False: x != 0 if dim == [] else reduce(with_an_axis(x), _axes(dim))


def _spread(reduce: Kernel) -> Kernel:
    def function(x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
        return reduce(with_an_axis(x), _axes(dim), correction=1 if correction is None else correction)

    return function


def _extreme(reduce: Kernel, find: Kernel) -> Kernel:
    def function(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        return reduce(x) if dim is None else (reduce(with_an_axis(x), dim), find(with_an_axis(x), dim))

    return function


def _position(find: Kernel) -> Kernel:
    return lambda x, dim=None, keepdim=False: find(x.reshape(-1), 0) if dim is None else find(with_an_axis(x), dim)


def _softmax(normalize: Kernel) -> Kernel:
    return lambda x, dim, half_to_float: normalize(with_an_axis(x.astype(np.float32) if half_to_float else x), dim)


def _sort(x: Any, stable: bool | None = None, dim: int = -1, descending: bool = False) -> Any:
    return vg.topk(with_an_axis(x), with_an_axis(x).shape[dim], dim, largest=descending)


def _cat(parts: list[Any], dim: int = 0) -> Any:
    """PyTorch lets an empty part have another rank."""
    if len({part.dtype for part in parts if part.size}) > 1:
        raise NotImplementedError  # NumPy promotes otherwise
    return vg.concat([part for part in parts if part.size], dim)


def _flip(x: Any, dims: Sequence[int]) -> Any:
    flipped = {dim % max(x.ndim, 1) for dim in dims}
    return x[(*(slice(None, None, -1 if axis in flipped else 1) for axis in range(x.ndim)), ...)]


def _product(a: Any, b: Any, out_dtype: Any = None) -> Any:
    if a.dtype != b.dtype:
        raise RuntimeError(f"expected both operands to have the same dtype, but got {a.dtype} and {b.dtype}")
    return vg.matmul(a, b, out_dtype=out_dtype and DTYPES[out_dtype])


def _addmm(x: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Any:
    if not x.dtype == a.dtype == b.dtype:
        raise RuntimeError(f"expected all operands to have the same dtype, but got {x.dtype}, {a.dtype}, {b.dtype}")
    if beta == alpha == 1 and b.ndim == 2:
        return vg.linear(a, b.T, x) if x.shape == b.shape[1:] else vg.linear(a, b.T, residual=x)
    product = vg.matmul(a, b, out_dtype=np.float32) * alpha
    return product + x.astype(np.float32) * beta if beta else product  # so that a NaN in x is dropped


FUNCTIONS: dict[str, Kernel] = {
    **{name: _reduction(getattr(vg, name)) for name in ("sum", "prod", "mean")},
    **{name: _truth(getattr(vg, name)) for name in ("all", "any")},
    **{name: _spread(getattr(vg, name)) for name in ("var", "std")},
    **{f"a{name}": _reduction(getattr(vg, name)) for name in ("max", "min")},
    **{name: _extreme(getattr(vg, name), getattr(vg, f"arg{name}")) for name in ("max", "min")},
    **{name: _position(getattr(vg, name)) for name in ("argmax", "argmin")},
    **{f"_{name}": _softmax(getattr(vg, name)) for name in ("softmax", "log_softmax")},
    "cumsum": lambda x, dim, dtype=None: _reduction(vg.cumsum)(x, dim, dtype=dtype),
    "cumprod": lambda x, dim, dtype=None: _reduction(vg.cumprod)(x, dim, dtype=dtype),
    "sort": _sort,
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: vg.topk(with_an_axis(x), k, dim, largest=largest),
    "cat": _cat,
    "flip": _flip,
    **dict.fromkeys(("mm", "bmm", "dot"), _product),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _addmm),
}
