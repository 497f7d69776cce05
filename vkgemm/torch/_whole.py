"""Operators that PyTorch would break into steps, though one kernel of ours does the whole."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch

import vkgemm as vg
from vkgemm._ops.call import Call, describe
from vkgemm.torch._attention import attention
from vkgemm.torch._cross_entropy import cross_entropy
from vkgemm.torch._expected import described
from vkgemm.torch._internals import Kernel, is_transformed
from vkgemm.torch._native import REFUSALS, operand_of
from vkgemm.torch._shortcuts import remember, run_shortcut
from vkgemm.torch._tensors import DTYPES, as_tensor

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def run_whole(function: Kernel, in_steps: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    can_run = all(each.dtype in DTYPES and each.device == args[0].device for each in tensors) and not is_transformed()
    result = function(*args, **kwargs) if can_run else NotImplemented
    return in_steps(*args, **kwargs) if result is NotImplemented else result


def _without_gradients(call_of: Kernel, /, *args: Any) -> Any:
    """A subclass, and the compiler's stand-in for a tensor, must see the steps too."""
    has_gradients = torch.is_grad_enabled()
    for each in args:
        if isinstance(each, torch.Tensor) and (type(each) not in _PLAIN or (has_gradients and each.requires_grad)):
            return NotImplemented
    return run_shortcut(call_of, partial(_run, call_of), *args)


def _run(call_of: Kernel, *args: Any) -> Any:
    x, tensors = args[0], [each for each in args if isinstance(each, torch.Tensor)]
    if x.is_floating_point() and all(each.dtype == x.dtype and each.numel() for each in tensors):
        with suppress(vg.OutOfMemoryError, *REFUSALS):
            call = call_of(*operand_of(args))
            result = as_tensor(call.run())
            remember(call_of, args, {}, call, described(result, x.get_device()))
            return result
    return NotImplemented


def _layer_norm(x: Any, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Call:
    given = [each.shape for each in (weight, bias) if each is not None]
    if (given or [x.shape[-1:]])[0] != tuple(shape):
        raise NotImplementedError
    return describe("layer_norm", vg.layer_norm, (x, weight, bias, eps), {})


def _rms_norm(x: Any, shape: list[int], weight: Any = None, eps: float | None = None) -> Call:
    if weight is None or eps is None or not weight.shape == tuple(shape) == x.shape[-1:]:
        raise NotImplementedError
    return describe("rms_norm", vg.rms_norm, (x, weight, eps), {})


def _linear(x: Any, weight: Any, bias: Any = None) -> Call:
    if weight.ndim != 2:
        raise NotImplementedError
    return describe("linear", vg.linear, (x, weight, bias), {})


WHOLE: dict[str, Kernel] = {
    "scaled_dot_product_attention": attention,
    "cross_entropy_loss": cross_entropy,
    "layer_norm": partial(_without_gradients, _layer_norm),
    "rms_norm": partial(_without_gradients, _rms_norm),
    "linear": partial(_without_gradients, _linear),
}
