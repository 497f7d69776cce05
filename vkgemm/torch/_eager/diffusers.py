"""The layers that diffusers writes out in steps, and the fewer calls that take their place in eager mode."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

from vkgemm import UnsupportedError, gelu
from vkgemm._backend import defer
from vkgemm.torch._compat import NAME, Kernel, children_of, is_of_diffusers
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import as_array, as_tensor, is_ours
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, run_cached
from vkgemm.torch._eager.composites import WATCHED
from vkgemm.torch._eager.layers import UNUSUAL, is_as_written
from vkgemm.torch._fused.linear import linear
from vkgemm.torch._ops.complex import turn_pairs


def rope(theirs: Kernel, x: Tensor, tables: object, *args: object, **kwargs: object) -> object:
    """In two dispatches, where its own steps take eight and widen x to float32."""
    axis = kwargs.get("sequence_dim", 2)
    is_usual = not args and kwargs.keys() <= {"sequence_dim"} and axis in (1, 2) and isinstance(tables, tuple)
    if is_usual and not torch.compiler.is_compiling() and is_ours(x) and x.ndim == 4 and x.numel():
        cos, sin = cast(tuple[Tensor, Tensor], tables)
        like = (x.shape[cast(int, axis)], x.shape[3] // 2 * 2), torch.float32, x.device
        fits = x.dtype in (torch.float32, torch.float16, torch.bfloat16) and x.shape[3] % 2 == 0
        if (
            fits
            and all((each.shape, each.dtype, each.device) == like for each in (cos, sin))
            and can_bypass_autograd((x, cos, sin))
        ):
            return run_cached(_turned, x, cos, sin, axis)
    return theirs(x, tables, *args, **kwargs)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, axis: int) -> Tensor:
    result = torch.empty_like(x)
    cos, sin = (each[:, None] if axis == 1 else each for each in (cos, sin))
    turn_pairs(*((as_array(each[..., ::2]), as_array(each[..., 1::2])) for each in (result, x, cos, sin)))
    return result


def is_gated_feed_forward(layer: Module) -> bool:
    """A UNet's: GEGLU, dropout and a linear layer."""
    parts = children_of(layer).get("net") if is_of_diffusers(layer) and type(layer).__name__ == "FeedForward" else None
    return isinstance(parts, torch.nn.ModuleList) and len(parts) == 3


def gated_feed_forward(layer: Module, *args: Tensor, **kwargs: object) -> Tensor:
    """As one cached call, where it would be five and as many modules."""
    require(len(args) == 1 and not kwargs and is_ours(args[0]) and not torch.is_autocast_enabled(NAME), UNUSUAL)
    parts = list(cast(torch.nn.ModuleList, children_of(layer)["net"]))
    require(len(parts) == 3 and type(parts[0]).__name__ == "GEGLU" and is_of_diffusers(parts[0]), "it is not gated")
    up, dropout, down = children_of(parts[0]).get("proj"), parts[1], parts[2]
    if not (type(up) is torch.nn.Linear and type(down) is torch.nn.Linear and type(dropout) is torch.nn.Dropout):
        raise UnsupportedError("one of its parts has been replaced")
    require(all(map(is_as_written, (*parts, up))) and not (dropout.training and dropout.p), "it has hooks, or draws")
    operands = args[0], up.weight, up.bias, down.weight, down.bias
    require(can_bypass_autograd(operands), WATCHED)
    return run_cached(_feed_forward, *operands)


def _feed_forward(x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None) -> Tensor:
    values, gates = map(as_array, linear(x, up, up_bias).chunk(2, -1))
    return linear(as_tensor((gelu(defer(gates)) * values).evaluate()), down, down_bias)
