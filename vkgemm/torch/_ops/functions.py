"""Reductions, sorting, joining and products. The parameters are those of PyTorch's schemas."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch

import vkgemm as vg
from vkgemm import Array
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import DTYPES, TORCH_DTYPES, converted
from vkgemm.torch._dispatch.runners import ArrayFunction

Axes = int | Sequence[int] | None
Reduction = Callable[..., Array]


def with_an_axis(x: Array) -> Array:
    """PyTorch lets a tensor with no axes be taken along axis 0."""
    return x if x.ndim else x.reshape(1)


def require_floats(*arrays: Array) -> None:
    require(all(isinstance(each, Array) for each in arrays), "an operand is on the CPU")
    require(all(each.dtype.kind not in "iub" for each in arrays), "the device has a kernel for it only in floats")


def _axes(dim: Axes) -> Axes:
    """An empty list of axes means all of them."""
    return dim if isinstance(dim, int | None) else tuple(dim) or None


def _reduction(reduce: Reduction) -> Reduction:
    def function(x: Array, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Array:
        if dtype is not None and np.can_cast(x.dtype, DTYPES[dtype]) and dtype.is_floating_point:
            return reduce(with_an_axis(x), _axes(dim), dtype=DTYPES[dtype])
        return reduce(with_an_axis(x if dtype is None else converted(x, dtype)), _axes(dim))

    return function


def _truth(reduce: Reduction) -> Reduction:
    """For `all` and `any`, where an empty list of axes means none."""
    return lambda x, dim=None, keepdim=False: x != 0 if dim == [] else reduce(with_an_axis(x), _axes(dim))


def _spread(reduce: Reduction) -> Reduction:
    def function(x: Array, dim: Axes = None, correction: float | None = None, keepdim: bool = False) -> Array:
        require(correction is None or 0 <= correction < 2**62, "its correction is negative or huge")
        return reduce(with_an_axis(x), _axes(dim), correction=1 if correction is None else correction)

    return function


def _filled(x: Array) -> Array:
    require(x.size, "an empty tensor has no extreme")
    return with_an_axis(x)


def _extreme(reduce: Reduction, find: Reduction) -> ArrayFunction:
    def function(x: Array, dim: int | None = None, keepdim: bool = False) -> Array | tuple[Array, Array]:
        return reduce(_filled(x)) if dim is None else (reduce(_filled(x), dim), find(_filled(x), dim))

    return function


def _position(find: Reduction) -> Reduction:
    return lambda x, dim=None, keepdim=False: find(_filled(x.reshape(-1) if dim is None else x), dim or 0)


def _softmax(normalize: Reduction) -> Reduction:
    def function(x: Array, dim: int, half_to_float: bool) -> Array:
        require_floats(x)
        return normalize(with_an_axis(x.astype(np.float32) if half_to_float else x), dim)

    return function


def _sort(x: Array, stable: bool | None = None, dim: int = -1, descending: bool = False) -> tuple[Array, Array]:
    return vg.topk(with_an_axis(x), with_an_axis(x).shape[dim], dim, largest=descending)


def _cat(parts: list[Array], dim: int = 0) -> Array:
    filled = [part for part in parts if part.size]  # PyTorch lets an empty part have another rank
    dtype = functools.reduce(torch.promote_types, (TORCH_DTYPES[part.dtype] for part in parts))  # not as NumPy does
    whole: Array = vg.concat([converted(part, dtype) for part in filled], dim)
    return whole


def _flip(x: Array, dims: Sequence[int]) -> Array:
    flipped = {dim % max(x.ndim, 1) for dim in dims}
    return x[(*(slice(None, None, -1 if axis in flipped else 1) for axis in range(x.ndim)), ...)]


def _product(a: Array, b: Array, out_dtype: torch.dtype | None = None) -> Array:
    if a.dtype != b.dtype:
        raise RuntimeError(f"expected both operands to have the same dtype, but got {a.dtype} and {b.dtype}")
    require_floats(a, b)
    product: Array = vg.matmul(a, b, out_dtype=out_dtype and DTYPES[out_dtype])
    return product


def _addmm(x: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    if not x.dtype == a.dtype == b.dtype:
        raise RuntimeError(f"expected all operands to have the same dtype, but got {x.dtype}, {a.dtype}, {b.dtype}")
    require_floats(x, a, b)
    if beta == alpha == 1 and b.ndim == 2:
        total = vg.linear(a, b.T, x) if x.shape == b.shape[1:] else vg.linear(a, b.T, residual=x)
        return cast(Array, total)
    product: Array = vg.matmul(a, b, out_dtype=np.float32)
    return product * alpha + x.astype(np.float32) * beta if beta else product * alpha  # so that a NaN in x is dropped


FUNCTIONS: dict[str, ArrayFunction] = {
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
