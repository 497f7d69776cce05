"""Norms and softmax as autograd uses them, in a few passes each."""

import math
from collections.abc import Sequence

import numpy as np
import torch

import vkgemm as vg
from vkgemm import Array
from vkgemm._backend import LARGEST_EPS, norm_backward
from vkgemm.torch._device.errors import require
from vkgemm.torch._dispatch.runners import ArrayFunction
from vkgemm.torch._ops.functions import require_floats, with_an_axis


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
    means, scales = (vg.asarray(each, np.float32).reshape(-1) for each in (mean, rstd))
    dy = _rows(dy, shape)
    dx, dw = _gradients(dy, _rows(x, shape), weight, (means, scales), wants_weight)
    return dx if wants_x else None, dw, dy.sum(0) if wants_bias else None


def rms_norm_backward(dy: Array, x: Array, weight: Array, eps: float, wants_weight: bool) -> tuple[Array, Array | None]:
    """The gradients of x, as rows, and of the weight."""
    return _gradients(_rows(dy, weight.shape), _rows(x, weight.shape), weight, eps, wants_weight)


def _gradients(
    dy: Array, x: Array, weight: Array | None, known: float | tuple[Array, Array], wants_weight: bool
) -> tuple[Array, Array | None]:
    dx, normed = norm_backward(dy, x, None if weight is None else weight.reshape(-1), known, wants_weight)
    return dx, None if normed is None else vg.vecdot(normed, dy, axis=0, dtype=(x if weight is None else weight).dtype)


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
