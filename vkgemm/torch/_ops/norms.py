"""Norms and softmax as autograd uses them, in a few passes each."""

import math
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm.torch._compat import Kernel
from vkgemm.torch._ops.functions import with_an_axis


def _rows(x: Any, shape: list[int]) -> Any:
    if not x.size:
        raise NotImplementedError
    return x.reshape(-1, math.prod(shape))


def _line(x: Any) -> Any:
    return None if x is None else x.reshape(-1)


_squared_deviation = vg.fuse(lambda x, mean: vg.square(x - mean))
_wide_product = vg.fuse(lambda a, b: a.astype(np.float32) * b)
_weighed_product = vg.fuse(lambda a, b, c: a.astype(np.float32) * b * c)


def _layer_norm(x: Any, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    x = _rows(x, shape)
    mean = vg.mean(x, 1, dtype=np.float32, keepdims=True)
    variance = _squared_deviation(x, mean).mean(1)
    return vg.layer_norm(x, _line(weight), _line(bias), eps), mean, vg.fuse(lambda v: vg.rsqrt(v + eps))(variance)


def _layer_norm_backward(dy: Any, x: Any, shape: list[int], *saved: Any) -> Any:
    mean, rstd, weight, _, (wants_x, wants_weight, wants_bias) = saved
    dy, x, mean, rstd = _rows(dy, shape), _rows(x, shape), mean.reshape(-1, 1), rstd.reshape(-1, 1)
    normed, dx = vg.fuse(lambda x, mean, rstd: (x.astype(np.float32) - mean) * rstd)(x, mean, rstd), None
    if wants_x:
        scaled = _wide_product(dy, 1.0 if weight is None else _line(weight))
        means = (each.mean(1, keepdims=True) for each in (scaled, scaled * normed))
        combine = vg.fuse(lambda scaled, normed, rstd, a, b: ((scaled - a - normed * b) * rstd).astype(x.dtype))
        dx = combine(scaled, normed, rstd, *means)
    return dx, (dy * normed).sum(0) if wants_weight else None, dy.sum(0) if wants_bias else None


def rms_norm_backward(dy: Any, x: Any, weight: Any, eps: float, wants_weight: bool) -> tuple[Any, Any]:
    dy, x = _rows(dy, weight.shape), _rows(x, weight.shape)
    scale = vg.fuse(lambda mean: vg.rsqrt(mean + eps))(_wide_product(x, x).mean(1, keepdims=True))
    along = _weighed_product(dy, x, weight).mean(1, keepdims=True)
    across = vg.fuse(lambda dy, x, w, r, a: ((dy.astype(np.float32) * w - x * r * (a * r)) * r).astype(dy.dtype))
    dw = _weighed_product(dy, x, scale).sum(0).astype(dy.dtype) if wants_weight else None
    return across(dy, x, weight, scale, along), dw


def _softmax_backward(dy: Any, y: Any, dim: int, input_dtype: Any) -> Any:
    total = with_an_axis(_wide_product(dy, y)).sum(dim, keepdims=True)
    return vg.fuse(lambda dy, y, total: ((dy - total) * y).astype(dy.dtype))(dy, y, total)


def _log_softmax_backward(dy: Any, y: Any, dim: int, input_dtype: Any) -> Any:
    total = vg.sum(with_an_axis(dy), dim, dtype=np.float32, keepdims=True)
    return vg.fuse(lambda dy, y, total: (dy - vg.exp(y.astype(np.float32)) * total).astype(dy.dtype))(dy, y, total)


NORMS: dict[str, Kernel] = {
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
}
