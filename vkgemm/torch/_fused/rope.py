"""`vkgemm::rope`: `x * cos + cat([-second_half, first_half]) * sin`, along x's last axis."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from vkgemm._backend import defer
from vkgemm.torch._device.constants import device_constant
from vkgemm.torch._device.tensors import as_array
from vkgemm.torch._fused.operator import Context, FusedOperator, Gradients

_SIGNS = ((-1.0,), (1.0,))


def _blank(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    is_transposed: bool,
    order: Sequence[int] = (),
    dtype: torch.dtype | None = None,
    is_interleaved: bool = False,
) -> Tensor:
    return torch.empty_permuted(x.shape, tuple(order or x.dim_order()), dtype=dtype or x.dtype, device=x.device)


def _rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    is_transposed: bool,
    order: Sequence[int] = (),
    dtype: torch.dtype | None = None,
    is_interleaved: bool = False,
) -> Tensor:
    """cos and sin broadcast to x, or to each of its halves.

    The transposed map gives x's gradient. `order` is that of the result's axes. If x `is_interleaved`, its
    halves are its even and its odd elements. Only the compiler says so, once autograd is done.
    """
    result = _blank(x, cos, sin, is_transposed, order, dtype)
    turn_into(result, x, cos, sin, is_interleaved, is_transposed)
    return result


def turn_into(
    result: Tensor, x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool, is_transposed: bool = False
) -> None:
    out, pairs, cosines, sines = (as_array(_by_halves(each, x)) for each in (result, x, cos, sin))
    if is_interleaved:
        pairs = as_array(x.unflatten(-1, (-1, 2)).mT)
    signs = device_constant(out.device, _SIGNS)
    if is_transposed:
        signs, sines = signs[::-1], sines[..., ::-1, :]
    straight, crossed = (defer(each).astype(np.float32) for each in (pairs, pairs[..., ::-1, :]))
    (straight * defer(cosines) + crossed * defer(signs) * defer(sines)).astype(out.dtype).call(out).run()


def _by_halves(values: Tensor, x: Tensor) -> Tensor:
    """`[..., 2, d / 2]`, with x's leading axes."""
    half = x.shape[-1] // 2
    if values.shape[-1:] == (half,):
        return values.unsqueeze(-2).expand(*x.shape[:-1], 2, half)
    return values.expand(x.shape).view(*x.shape[:-1], 2, half)


def _save(context: Context, _: Tensor, x: Tensor, cos: Tensor, sin: Tensor, is_transposed: bool, *__: object) -> None:
    if any(context.needs_input_grad[1:]):
        raise NotImplementedError("vkgemm::rope has no gradient for cos and sin")
    context.save_for_backward(cos, sin)
    context.numbers = (is_transposed,)


def _gradients(context: Context, dy: Tensor) -> Gradients:
    cos, sin = context.saved_tensors
    return (rope(dy, cos, sin, not cast(bool, context.numbers[0])),)


rope = FusedOperator(
    "rope(Tensor x, Tensor cos, Tensor sin, bool is_transposed, int[] order=[], ScalarType? dtype=None,"
    " bool is_interleaved=False) -> Tensor",
    _rope,
    _blank,
)
rope.set_backward(_save, _gradients)
