"""`vkgemm::linear`: a product with dense or quantized weights, and the steps on either side that its kernel takes.

Quantized weights come as a handle, which has no shape, so `columns` and `format` say what the compiler needs of them.
"""

from typing import cast

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm.torch._compat import NAME
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.handles import accumulate_of, weights_of
from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor, optional_array, require_uniform
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, is_unwatched, run_cached
from vkgemm.torch._fused.operator import Context, FusedOperator, Gradients


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    columns: int = 0,
    format: str | None = None,
    gate: Tensor | None = None,
    norm: Tensor | None = None,
    eps: float = 0.0,
    activation: str | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    gate_activation: str = "silu",
) -> Tensor:
    """`x @ weight.T + bias` for x `[..., k]` and weights `[n, k]`. The other arguments are those of `vg.linear`.

    The residual may have any shape with the result's elements, and gives the result that shape. Unless the result's
    dtype is given, x, dense weights and the bias must have one.
    """
    if dtype is None:
        require_uniform(x, None if format else weight, bias)
    weights = weights_of(weight) if format else as_array(weight)
    fits = weights.ndim == 2 and x.shape[-1:] == weights.shape[1:] and (bias is None or bias.shape == weights.shape[:1])
    require(fits, "its operands broadcast, or do not match")
    y = vg.linear(
        as_array(x),
        weights,
        optional_array(bias),
        gate=optional_array(gate),
        gate_activation=gate_activation,
        norm=optional_array(norm),
        norm_eps=eps,
        activation=activation,
        residual=None if residual is None else as_array(residual).reshape(*x.shape[:-1], len(weights)),
        out_dtype=DTYPES[dtype or x.dtype],
        accumulate=accumulate_of(weight) if format else "float32",
    )
    return as_tensor(y if residual is None else y.reshape(residual.shape))


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, columns: int = 0, *others: object) -> Tensor:
    residual, dtype = cast(tuple[Tensor | None, torch.dtype | None], (*others, *[None] * 7)[5:7])
    shape = (*x.shape[:-1], columns or weight.shape[0]) if residual is None else residual.shape
    return x.new_empty(shape, dtype=dtype)


def _save(
    context: Context,
    _: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    columns: int = 0,
    format: str | None = None,
    *steps: object,
) -> None:
    if any(isinstance(each, Tensor | str) for each in steps[:5]):  # the compiler adds them once autograd is done
        raise NotImplementedError("vkgemm::linear has no gradient with the steps on either side of its product")
    wants_x, wants_weight = context.needs_input_grad[:2]
    # A checkpoint runs again only as far as the last tensor that was saved, and a handle's weights never change.
    is_kept = format and is_unwatched((x, weight))
    context.save_for_backward(x if wants_weight else None, weight if wants_x and not is_kept else None)
    context.numbers = (x.shape[-1], format, weight if wants_x and is_kept else None)


def _gradients(context: Context, dy: Tensor) -> Gradients:
    x, weight = context.saved_tensors
    depth, format, kept = cast(tuple[int, str | None, Tensor | None], context.numbers)
    args = dy, x, weight if kept is None else kept, context.needs_input_grad[2], depth, format
    is_plain = can_bypass_autograd(args) and not torch.is_autocast_enabled(NAME)
    return run_cached(_gradients_of, *args) if is_plain else _gradients_of(*args)


def _gradients_of(
    dy: Tensor, x: Tensor | None, weight: Tensor | None, wants_bias: bool, depth: int, format: str | None
) -> Gradients:
    """x is None if the weight needs no gradient, and the other way round."""
    rows = dy.reshape(-1, dy.shape[-1])
    dx = None if weight is None else quantized_matmul(dy, weight, depth, format) if format else dy @ weight
    return dx, None if x is None else rows.T @ x.reshape(len(rows), -1), rows.sum(0) if wants_bias else None


def _matmul(x: Tensor, handle: Tensor, columns: int, format: str) -> Tensor:
    """`x @ weights` for x `[..., n]` and quantized weights `[n, k]`."""
    return as_tensor(vg.matmul(as_array(x), weights_of(handle), out_dtype=DTYPES[x.dtype]))


def _save_matmul(context: Context, _: Tensor, x: Tensor, handle: Tensor, columns: int, format: str) -> None:
    context.save_for_backward(handle)
    context.numbers = (x.shape[-1], format)


def _matmul_gradients(context: Context, dy: Tensor) -> Gradients:
    return (linear(dy, context.saved_tensors[0], None, *cast(tuple[int, str], context.numbers)),)


linear = FusedOperator(
    "linear(Tensor x, Tensor weight, Tensor? bias, SymInt columns=0, str? format=None, Tensor? gate=None,"
    " Tensor? norm=None, float eps=0., str? activation=None, Tensor? residual=None, ScalarType? dtype=None,"
    ' str gate_activation="silu") -> Tensor',
    _linear,
    _fake,
)
linear.set_backward(_save, _gradients)
quantized_matmul = FusedOperator(
    "quantized_matmul(Tensor x, Tensor handle, SymInt columns, str format) -> Tensor",
    _matmul,
    lambda x, handle, columns, format: x.new_empty((*x.shape[:-1], columns)),
)
quantized_matmul.set_backward(_save_matmul, _matmul_gradients)
