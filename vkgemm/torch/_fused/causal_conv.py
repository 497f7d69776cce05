"""`vkgemm::causal_conv`: SiLU of a short convolution of x `[b, tokens, channels]`, with frozen weights."""

import numpy as np
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import defer
from vkgemm.torch._device.tensors import as_array, as_tensor, optional_array
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, run_cached
from vkgemm.torch._fused.operator import Context, FusedOperator, Gradients, refuse_second_derivative


def _convolved(x: vg.Array, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> vg.Array:
    history = vg.zeros((len(x), *weight.shape), device=x.device)
    y: vg.Array = vg.causal_conv(x, as_array(weight), history, bias=optional_array(bias), activation=activation)
    return y


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return as_tensor(_convolved(as_array(x), weight, bias, "silu"))


def _gradients(context: Context, dy: Tensor) -> Gradients:
    saved = context.saved_tensors
    if not can_bypass_autograd((dy, *saved)):
        refuse_second_derivative("causal_conv")
    return (run_cached(_gradient_on_arrays, dy, *saved),)


def _gradient_on_arrays(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """It is the same convolution, from the last token to the first."""
    sums = _convolved(as_array(x), weight, bias)
    wide = defer(sums).astype(np.float32)
    shares = vg.sigmoid(wide)
    d_sums = (shares * as_array(dy) * (1 + wide * (1 - shares))).astype(sums.dtype).evaluate()
    return as_tensor(_convolved(d_sums[:, ::-1], weight)[:, ::-1].astype(sums.dtype))


causal_conv = FusedOperator(
    "causal_conv(Tensor x, Tensor weight, Tensor? bias) -> Tensor", _forward, lambda x, *_: x.new_empty(x.shape)
)
causal_conv.set_backward(lambda context, _, *args: context.save_for_backward(*args), _gradients)
