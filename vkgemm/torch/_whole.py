"""Operators that PyTorch would break into steps, though one kernel of ours does the whole."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch

import vkgemm as vg
from vkgemm.torch._attention import attention
from vkgemm.torch._cross_entropy import cross_entropy
from vkgemm.torch._internals import Kernel, is_transformed
from vkgemm.torch._native import REFUSALS, operand_of
from vkgemm.torch._quantized import QuantizedTensor
from vkgemm.torch._shortcuts import needs_no_record, run_shortcut
from vkgemm.torch._tensors import are_computable_together, as_tensor


def run_whole(function: Kernel, in_steps: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    result = NotImplemented if is_transformed() else function(*args, **kwargs)
    return in_steps(*args, **kwargs) if result is NotImplemented else result


def _without_gradients(function: Kernel, /, *args: Any) -> Any:
    return run_shortcut(_run, function, *args) if needs_no_record(*args) else NotImplemented


def _run(function: Kernel, *args: Any) -> Any:
    x, tensors = args[0], [each for each in args if isinstance(each, torch.Tensor)]
    is_uniform = x.is_floating_point() and all(each.dtype == x.dtype and each.numel() for each in tensors)
    if is_uniform and are_computable_together(*tensors):
        with suppress(vg.OutOfMemoryError, *REFUSALS):
            return as_tensor(function(*operand_of(args)))
    return NotImplemented


def _layer_norm(x: Any, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Any:
    given = [each.shape for each in (weight, bias) if each is not None]
    if (given or [x.shape[-1:]])[0] != tuple(shape):
        raise NotImplementedError
    return vg.layer_norm(x, weight, bias, eps)


def _rms_norm(x: Any, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    if weight is None or eps is None or not weight.shape == tuple(shape) == x.shape[-1:]:
        raise NotImplementedError
    return vg.rms_norm(x, weight, eps)


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if weight.ndim != 2:
        raise NotImplementedError
    return vg.linear(x, weight, bias)


def _any_linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if type(weight) is QuantizedTensor and needs_no_record(x, bias):
        return weight.times(x, bias, flips=True)
    return _without_gradients(_linear, x, weight, bias)


WHOLE: dict[str, Kernel] = {
    "scaled_dot_product_attention": attention,
    "cross_entropy_loss": cross_entropy,
    "layer_norm": partial(_without_gradients, _layer_norm),
    "rms_norm": partial(_without_gradients, _rms_norm),
    "linear": _any_linear,
}
