"""Norms and softmax as autograd uses them, in a few passes each."""

import math
from collections.abc import Sequence

import numpy as np
import torch

import vkgemm as vg
from vkgemm import Array
from vkgemm._backend import LARGEST_EPS, defer
from vkgemm.torch._device.errors import require
from vkgemm.torch._dispatch.runners import ArrayFunction
from vkgemm.torch._ops.functions import require_floats, with_an_axis

_weighed_product = vg.fuse(lambda a, b, c: a.astype(np.float32) * b * c)


def require_epsilon(eps: float) -> None:
    require(0 <= eps < LARGEST_EPS, "its epsilon is negative or huge")


def _rows(x: Array, shape: Sequence[int]) -> Array:
    require(x.size, "a tensor is empty")
    return x.reshape(-1, math.prod(shape))


def layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float, with_statistics: bool = True
) -> tuple[Array, ...]:
    """x normed over its last axes, which have this shape, as rows."""
    require_floats(x, *(each for each in (weight, bias) if each is not None))
    require_epsilon(eps)
    weight, bias = (None if each is None else each.reshape(-1) for each in (weight, bias))
    results = vg.layer_norm(_rows(x, shape), weight, bias, eps, return_statistics=with_statistics)
    return tuple(results) if with_statistics else (results,)


def _layer_norm_backward(
    dy: Array, x: Array, shape: list[int], mean: Array, rstd: Array, weight: Array | None, _: object, wants: list[bool]
) -> tuple[Array | None, ...]:
    wants_x, wants_weight, wants_bias = wants
    dy, x, mean, rstd = _rows(dy, shape), _rows(x, shape), mean.reshape(-1, 1), rstd.reshape(-1, 1)
    normed, dx = (defer(x).astype(np.float32) - mean) * rstd, None
    products = (normed * dy).evaluate()
    if wants_x:
        scale = vg.ones(x.shape[1], np.float32, device=x.device) if weight is None else weight.reshape(-1)
        a, b = (vg.vecdot(each, scale, dtype=np.float32)[:, None] for each in (dy, products))
        dx = ((defer(dy).astype(np.float32) * scale - (normed * b + a) / x.shape[1]) * rstd).astype(x.dtype).evaluate()
    return dx, products.sum(0) if wants_weight else None, dy.sum(0) if wants_bias else None


def rms_norm_backward(dy: Array, x: Array, weight: Array, eps: float, wants_weight: bool) -> tuple[Array, Array | None]:
    """The gradients of x, as rows, and of the weight."""
    dy, x = _rows(dy, weight.shape), _rows(x, weight.shape)
    scale = vg.fuse(lambda sums: vg.rsqrt(sums / x.shape[1] + eps))(vg.vecdot(x, x, dtype=np.float32)[:, None])
    along = _weighed_product(dy, x, weight).mean(1, keepdims=True)
    across = vg.fuse(lambda dy, x, w, r, a: ((dy.astype(np.float32) * w - x * r * (a * r)) * r).astype(dy.dtype))
    dw = _weighed_product(dy, x, scale).sum(0).astype(dy.dtype) if wants_weight else None
    return across(dy, x, weight, scale, along), dw


def _kept(totals: Array, axis: int) -> Array:
    return totals.reshape(*totals.shape[:axis], 1, *totals.shape[axis:])


def _softmax_backward(dy: Array, y: Array, dim: int, input_dtype: torch.dtype) -> Array:
    dy, y = with_an_axis(dy), with_an_axis(y)
    total = _kept(vg.vecdot(dy, y, axis=dim, dtype=np.float32), dim % y.ndim)
    dx: Array = vg.fuse(lambda dy, y, total: ((dy - total) * y).astype(dy.dtype))(dy, y, total)
    return dx


def _log_softmax_backward(dy: Array, y: Array, dim: int, input_dtype: torch.dtype) -> Array:
    total = vg.sum(with_an_axis(dy), dim, dtype=np.float32, keepdims=True)
    dx: Array = vg.fuse(lambda dy, y, total: (dy - vg.exp(y.astype(np.float32)) * total).astype(dy.dtype))(dy, y, total)
    return dx


NORMS: dict[str, ArrayFunction] = {
    "native_layer_norm": layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
}
