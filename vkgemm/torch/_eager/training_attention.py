"""Attention with dropout, or with a mask that needs a gradient. It stores a byte for each score, and no float."""

from typing import cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vkgemm._backend import training_attention
from vkgemm.torch._device.tensors import as_tensor, optional_array
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.torch._fused.operator import Context, Gradients

_Numbers = tuple[bool, float | None, float]  # whether it is causal, the scale, and the factor of the weights kept


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None, p: float
) -> Tensor:
    """For operands that have been checked. It raises `UnsupportedError` before it draws, if the kernel cannot serve."""
    numbers = is_causal, scale, 1 / (1 - p)
    training_attention(tuple(map(optional_array, (None, None, q, k, v, mask, None))), *numbers).plan()
    kept = q.new_empty((*q.shape[:3], k.shape[2]), dtype=torch.bool).bernoulli_(1 - p) if p else None
    function: type[torch.autograd.Function] = _Attention
    return cast(Tensor, function.apply(q, k, v, mask, kept, numbers))


def _run(tensors: tuple[Tensor | None, ...], numbers: _Numbers, wants_logits: bool) -> tuple[Tensor, ...]:
    results = training_attention(tuple(map(optional_array, tensors)), *numbers, wants_logits).run()
    return tuple(map(as_tensor, results if isinstance(results, tuple) else [results]))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Context, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kept: Tensor | None, numbers: _Numbers
    ) -> Tensor:
        (y,) = run_cached(_run, (None, None, q, k, v, mask, kept), numbers, False)
        context.save_for_backward(y, q, k, v, mask, kept)
        context.numbers = numbers
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Context, dy: Tensor) -> Gradients:
        saved = context.saved_tensors
        dq, dk, dv, *d_logits = run_cached(_run, (dy, *saved), context.numbers, context.needs_input_grad[3])
        return dq, dk, dv, d_logits[0].sum_to_size(saved[4].shape) if d_logits else None, None, None
