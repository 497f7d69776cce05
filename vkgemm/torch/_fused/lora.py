"""`vkgemm::lora`: `x @ weight.T + bias + scale * dropped @ a.T @ b.T`, for a frozen weight and bias.

Quantized weights come as a handle, with their `format`. Without dropout, `dropped` is None and means x.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import defer
from vkgemm.torch._device.handles import accumulate_of, weights_of
from vkgemm.torch._device.tensors import as_array, as_tensor, optional_array
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, run_cached
from vkgemm.torch._fused.linear import quantized_matmul
from vkgemm.torch._fused.operator import Context, FusedOperator, Gradients


def _rows(x: Tensor) -> vg.Array:
    return as_array(x).reshape(-1, x.shape[-1])


def _for_products(factor: Tensor, x: Tensor, scale: float = 1.0) -> vg.Array:
    """Beside bfloat16 it is rounded as x was, which spares every product a pass over its operands."""
    weights, dtype = as_array(factor), vg.bfloat16 if x.dtype == torch.bfloat16 else np.float32
    if weights.dtype == dtype and scale == 1:
        return weights
    return cast(vg.Array, (defer(weights).astype(np.float32) * scale).astype(dtype).evaluate())


def _forward(
    x: Tensor,
    dropped: Tensor | None,
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    format: str | None,
) -> tuple[Tensor, Tensor]:
    """It also gives `scale * dropped @ a.T`, as rows."""
    rows, down = _rows(x), _for_products(a, x, scale)
    low = vg.linear(rows if dropped is None else _rows(dropped), down, out_dtype=down.dtype)
    change = vg.linear(low, _for_products(b, x), out_dtype=rows.dtype)
    weights = weights_of(weight) if format else as_array(weight)
    y = vg.linear(rows, weights, optional_array(bias), residual=change, accumulate=accumulate_of(weight))
    return as_tensor(y.reshape(*x.shape[:-1], len(b))), as_tensor(low)


def _save(context: Context, results: tuple[Tensor, Tensor], x: Tensor, dropped: Tensor | None, *others: object) -> None:
    a, b, weight, _, scale, format = others
    context.mark_non_differentiable(results[1])
    context.set_materialize_grads(False)
    context.save_for_backward(x if dropped is None else dropped, *cast(list[Tensor], [a, b, weight]), results[1])
    context.numbers = (scale, format, dropped is not None)


def _gradients(context: Context, dy: Tensor | None, _: None) -> Gradients:
    if dy is None:
        return ()
    x, a, b, weight, low = context.saved_tensors
    scale, format, drops = cast(tuple[float, str | None, bool], context.numbers)
    if can_bypass_autograd((dy, x, a, b)):
        return run_cached(
            _gradients_on_arrays, dy, x, a, b, weight, low, scale, format, drops, context.needs_input_grad[0]
        )
    rows, inputs = (each.reshape(-1, each.shape[-1]).to(a.dtype) for each in (dy, x))  # steps have derivatives
    dx = quantized_matmul(dy, weight, x.shape[-1], format) if format else dy @ weight.to(dy.dtype)
    d_low = rows @ b * scale
    own = (d_low @ a).view(x.shape)
    return *((dx, own) if drops else (dx + own, None)), d_low.T @ inputs, rows.T @ (inputs @ a.T * scale)


def _gradients_on_arrays(
    dy: Tensor,
    x: Tensor,
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    low: Tensor,
    scale: float,
    format: str | None,
    drops: bool,
    wants_x: bool,
) -> Gradients:
    rows, up = _rows(dy), _for_products(b, x, scale)
    d_low = vg.matmul(rows, up, out_dtype=up.dtype)
    da = vg.matmul(d_low.T, _rows(x), out_dtype=as_array(a).dtype)
    db = vg.matmul(rows.T, as_array(low), out_dtype=as_array(b).dtype)
    if not wants_x:
        return None, None, as_tensor(da), as_tensor(db)
    own = vg.matmul(d_low, _for_products(a, x), out_dtype=rows.dtype)
    dx = vg.linear(rows, (weights_of(weight) if format else as_array(weight)).mT, residual=None if drops else own)
    return (
        as_tensor(dx.reshape(x.shape)),
        as_tensor(own.reshape(x.shape)) if drops else None,
        as_tensor(da),
        as_tensor(db),
    )


def _fake(x: Tensor, _: object, a: Tensor, b: Tensor, *__: object) -> tuple[Tensor, Tensor]:
    dtype = x.dtype if x.dtype == torch.bfloat16 else torch.float32
    return x.new_empty((*x.shape[:-1], len(b))), x.new_empty((x.shape[:-1].numel(), len(a)), dtype=dtype)


lora = FusedOperator(
    "lora(Tensor x, Tensor? dropped, Tensor a, Tensor b, Tensor weight, Tensor? bias, float scale,"
    " str? format) -> (Tensor, Tensor)",
    _forward,
    _fake,
)
lora.set_backward(_save, _gradients)
