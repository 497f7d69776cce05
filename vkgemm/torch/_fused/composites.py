"""Operators that PyTorch would break into steps, though one kernel of ours does the whole."""

from contextlib import suppress
from typing import Any

import torch

import vkgemm as vg
from vkgemm.torch._compat import NAME, Kernel, is_transformed
from vkgemm.torch._device.tensors import are_uniform, as_tensor
from vkgemm.torch._dispatch.dispatch_cache import is_unwatched, needs_no_record, run_shortcut
from vkgemm.torch._dispatch.runners import REFUSALS, operand_of
from vkgemm.torch._fused.attention import attention
from vkgemm.torch._fused.cross_entropy import cross_entropy
from vkgemm.torch._ops.norms import rms_norm_backward
from vkgemm.torch._quantization.tensor import QuantizedTensor


def run_whole(function: Kernel, in_steps: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    result = NotImplemented if is_transformed() else function(*args, **kwargs)
    return in_steps(*args, **kwargs) if result is NotImplemented else result


def run_on_arrays(function: Kernel, *args: Any) -> Any:
    if are_uniform(*args):
        with suppress(vg.OutOfMemoryError, *REFUSALS):
            return as_tensor(function(*operand_of(args)))
    return NotImplemented


def _layer_norm(x: Any, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    given = [each.shape for each in (weight, bias) if each is not None]
    if (given or [x.shape[-1:]])[0] != tuple(shape):
        raise NotImplementedError
    return vg.layer_norm(x, weight, bias, eps)


def _any_layer_norm(x: Any, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Any:
    if needs_no_record(x, weight, bias):
        return run_shortcut(run_on_arrays, _layer_norm, x, shape, weight, bias, eps)
    return NotImplemented


def _rms_norm(x: Any, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    if weight is None or eps is None or not weight.shape == tuple(shape) == x.shape[-1:]:
        raise NotImplementedError
    return vg.rms_norm(x, weight, eps)


def _rms_norm_gradients(dy: Any, x: Any, *others: Any) -> tuple[Any, Any]:
    dx, dw = rms_norm_backward(*operand_of((dy, x, *others)))
    return as_tensor(dx.reshape(x.shape)), None if dw is None else as_tensor(dw)


class _RmsNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, eps: float) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return run_shortcut(run_on_arrays, _rms_norm, x, weight.shape, weight, eps)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        x, weight = ctx.saved_tensors
        if needs_no_record(dy, x, weight) and not is_transformed():
            return *run_shortcut(_rms_norm_gradients, dy, x, weight, ctx.eps, ctx.needs_input_grad[1]), None
        wide, scaled = x.float(), dy.float() * weight  # in steps, which have derivatives of their own
        scale = (wide.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
        normed = wide * scale
        dx = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * scale
        return dx, (dy * normed).reshape(-1, len(weight)).sum(0), None


def any_rms_norm(x: Any, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    if needs_no_record(x, weight):
        return run_shortcut(run_on_arrays, _rms_norm, x, shape, weight, eps)
    is_plain = eps and is_unwatched(x, weight) and weight.shape == tuple(shape)
    return _RmsNorm.apply(x, weight, eps) if is_plain else NotImplemented


class _FrozenProduct(torch.autograd.Function):  # type: ignore[misc]
    """PyTorch's own steps would enter Python three more times."""

    @staticmethod
    def forward(ctx: Any, x: Any, bias: Any, weight: Any) -> Any:
        ctx.weight = weight
        return weight.times(x, bias, flips=True)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        return ctx.weight.times(dy) if needs_no_record(dy) and not is_transformed() else dy @ ctx.weight, None, None


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if weight.ndim != 2:
        raise NotImplementedError
    return vg.linear(x, weight, bias)


def _linear_gradients(dy: Any, x: Any, weight: Any, wants_bias: bool) -> tuple[Any, ...]:
    """x is None if the weight needs no gradient, and the other way round."""
    rows = dy.reshape(-1, dy.shape[-1])
    dw = None if x is None else rows.T @ x.reshape(len(rows), -1)
    return None if weight is None else dy @ weight, dw, rows.sum(0) if wants_bias else None


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """PyTorch's own steps would be three operators and a dozen views."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any) -> Any:
        wants_x, wants_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None)
        return run_shortcut(run_on_arrays, _linear, x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        (x, weight), wants_bias = ctx.saved_tensors, ctx.needs_input_grad[2]
        if needs_no_record(dy, x, weight) and not is_transformed() and not torch.is_autocast_enabled(NAME):
            return run_shortcut(_linear_gradients, dy, x, weight, wants_bias)
        return _linear_gradients(dy, x, weight, wants_bias)


def _any_linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if needs_no_record(x, weight, bias):
        return run_shortcut(run_on_arrays, _linear, x, weight, bias)
    if type(weight) is QuantizedTensor and needs_no_record(x, bias):
        return weight.times(x, bias, flips=True)
    is_frozen = type(weight) is QuantizedTensor and not weight.requires_grad and needs_no_record(bias)
    if is_frozen and is_unwatched(x) and weight.fits(x, bias, flips=True):
        return _FrozenProduct.apply(x, bias, weight)
    return _Product.apply(x, weight, bias) if is_unwatched(x, weight, x if bias is None else bias) else NotImplemented


WHOLE: dict[str, Kernel] = {
    "scaled_dot_product_attention": attention,
    "cross_entropy_loss": cross_entropy,
    "layer_norm": _any_layer_norm,
    "rms_norm": any_rms_norm,
    "linear": _any_linear,
}
