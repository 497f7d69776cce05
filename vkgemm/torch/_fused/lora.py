"""`vkgemm::lora`: `y + scale * x @ a.T @ b.T`, in y's dtype. Neither x nor y is widened to the adapter's on the way."""

from typing import cast

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, run_cached
from vkgemm.torch._fused.operator import Context, FusedOperator, Gradients


def _forward(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """It also gives `scale * x @ a.T`, in float32."""
    low, base = vg.linear(as_array(x), as_array(a), out_dtype=vg.float32) * scale, as_array(y)
    return as_tensor(vg.linear(low, as_array(b), residual=base, out_dtype=base.dtype)), as_tensor(low)


def _save(
    context: Context, results: tuple[Tensor, Tensor], _: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float
) -> None:
    context.mark_non_differentiable(results[1])
    context.set_materialize_grads(False)
    context.save_for_backward(x, a, b, results[1])
    context.numbers = (scale,)


def _gradients(context: Context, dy: Tensor | None, _: None) -> Gradients:
    if dy is None:
        return ()
    (x, a, b, low), scale = context.saved_tensors, cast(float, context.numbers[0])
    if can_bypass_autograd((dy, x, a, b)):
        return dy, *run_cached(_gradients_on_arrays, dy, x, a, b, low, scale, context.needs_input_grad[1])
    rows, inputs = (each.reshape(-1, each.shape[-1]).to(a.dtype) for each in (dy, x))  # steps have derivatives
    d_low = rows @ b * scale
    return dy, (d_low @ a).view(x.shape), d_low.T @ inputs, rows.T @ (inputs @ a.T * scale)


def _gradients_on_arrays(
    dy: Tensor, x: Tensor, a: Tensor, b: Tensor, low: Tensor, scale: float, wants_x: bool
) -> Gradients:
    rows, inputs, lows = (as_array(each).reshape(-1, each.shape[-1]) for each in (dy, x, low))
    down, up = as_array(a), as_array(b)
    d_low = vg.matmul(rows, up, out_dtype=vg.float32) * scale
    dx = as_tensor(vg.matmul(d_low, down, out_dtype=inputs.dtype).reshape(x.shape)) if wants_x else None
    da, db = vg.matmul(d_low.T, inputs, out_dtype=down.dtype), vg.matmul(lows.T, rows).T.astype(up.dtype)
    return dx, as_tensor(da), as_tensor(db)


lora = FusedOperator(
    "lora(Tensor y, Tensor x, Tensor a, Tensor b, float scale) -> (Tensor, Tensor)",
    _forward,
    lambda y, x, a, *_: (y.new_empty(y.shape), x.new_empty((*x.shape[:-1], len(a)), dtype=torch.float32)),
)
lora.set_backward(_save, _gradients)
