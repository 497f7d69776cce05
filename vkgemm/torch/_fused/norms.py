"""`vkgemm::rms_norm`, `vkgemm::gated_rms_norm`, `vkgemm::layer_norm` and `vkgemm::group_norm`."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import strided_view
from vkgemm.torch._device.constants import device_constant
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor, optional_array, require_uniform
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, run_cached
from vkgemm.torch._fused.operator import Context, FusedOperator, Gradients
from vkgemm.torch._ops import channel_norms, norms


def _rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype | None = None, residual: Tensor | None = None
) -> Tensor:
    """x `[..., d]` and weight `[d]`. Unless the result's dtype is given, all three must have one.

    Only the compiler leaves out the weight, or adds a residual, once autograd is done.
    """
    if dtype is None:
        require_uniform(x, weight)
    require(x.ndim and (weight is None or weight.shape == x.shape[-1:]), "its weight does not match the last axis")
    norms.require_epsilon(eps)
    rows = as_array(x)
    ones = None if weight is not None else device_constant(rows.device, (1.0,))
    weights = strided_view(ones, 0, ones.format, rows.shape[-1:], (0,)) if ones is not None else optional_array(weight)
    added = None if residual is None else as_array(residual).reshape(rows.shape)
    y = vg.rms_norm(rows, weights, eps, residual=added, out_dtype=DTYPES[dtype or x.dtype])
    return as_tensor(y if residual is None else y.reshape(residual.shape))


def _save_rms_norm(context: Context, _: Tensor, x: Tensor, weight: Tensor, eps: float, *__: object) -> None:
    context.save_for_backward(x, weight)
    context.numbers = (eps,)


def _rms_norm_gradients(context: Context, dy: Tensor) -> Gradients:
    (x, weight), eps = context.saved_tensors, cast(float, context.numbers[0])
    if can_bypass_autograd((dy, x, weight)):
        return run_cached(_gradients_on_arrays, dy, x, weight, eps, context.needs_input_grad[1])
    wide, scaled = x.float(), dy.float() * weight  # in steps, which have derivatives of their own
    scale = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    normed = wide * scale
    dx = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * scale
    return dx, (dy * normed).reshape(-1, len(weight)).sum(0)


def _gradients_on_arrays(dy: Tensor, x: Tensor, weight: Tensor, eps: float, wants_weight: bool) -> Gradients:
    dx, dw = norms.rms_norm_backward(as_array(dy), as_array(x), as_array(weight), eps, wants_weight)
    return as_tensor(dx.reshape(x.shape)), None if dw is None else as_tensor(dw)


def _gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, width: int, gate_first: bool, dtype: torch.dtype
) -> Tensor:
    """x and gate `[..., d]` and weight `[d]`. Each group of `width` columns has its own norm."""
    values, gates, weights = (as_array(each).reshape(*each.shape[:-1], -1, width) for each in (x, gate, weight))
    y = vg.gated_rms_norm(values, gates, weights, eps, gate_first=gate_first, out_dtype=DTYPES[dtype])
    return as_tensor(y.reshape(x.shape))


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """x normed over its last axes, which have this shape."""
    require_uniform(x, weight, bias)
    shapes = {tuple(shape), x.shape[-len(shape) :], *(each.shape for each in (weight, bias) if each is not None)}
    require(shape and len(shapes) == 1, "its shape does not match the last axes")
    (normed,) = norms.layer_norm(as_array(x), shape, optional_array(weight), optional_array(bias), eps, False)
    return as_tensor(normed.reshape(x.shape))


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, activation: str | None
) -> Tensor:
    factors = optional_array(weight), optional_array(bias)
    return as_tensor(channel_norms.group_norm(as_array(x.contiguous()), *factors, groups, eps, activation))


rms_norm = FusedOperator(
    "rms_norm(Tensor x, Tensor? weight, float eps, ScalarType? dtype=None, Tensor? residual=None) -> Tensor",
    _rms_norm,
    lambda x, weight, eps, dtype=None, residual=None: x.new_empty(
        (x if residual is None else residual).shape, dtype=dtype
    ),
)
rms_norm.set_backward(_save_rms_norm, _rms_norm_gradients)
# Only the compiler emits it, once autograd is done.
gated_rms_norm = FusedOperator(
    "gated_rms_norm(Tensor x, Tensor gate, Tensor weight, float eps, int width, bool gate_first, ScalarType dtype)"
    " -> Tensor",
    _gated_rms_norm,
    lambda x, gate, weight, eps, width, gate_first, dtype: x.new_empty(x.shape, dtype=dtype),
)
# With gradients, PyTorch's own operator serves, since its backward pass needs the statistics.
layer_norm = FusedOperator(
    "layer_norm(Tensor x, SymInt[] shape, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    _layer_norm,
    lambda x, *_: x.new_empty(x.shape),
)
# Only the compiler emits it, where the statistics have no use.
group_norm = FusedOperator(
    "group_norm(Tensor x, Tensor? weight, Tensor? bias, int groups, float eps, str? activation) -> Tensor",
    _group_norm,
    lambda x, *_: x.new_empty(x.shape),
)
