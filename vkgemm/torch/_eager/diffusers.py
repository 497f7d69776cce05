"""The layers that diffusers writes out in steps, and the fewer calls that take their place in eager mode."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

from vkgemm import UnsupportedError, gelu
from vkgemm._backend import defer
from vkgemm.torch._compat import NAME, Kernel, allows_fused_attention, children_of, is_of_diffusers
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import FLOATS, as_array, as_tensor, is_ours
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, run_cached
from vkgemm.torch._eager.composites import WATCHED, checked_attention, is_exact_attention
from vkgemm.torch._eager.layers import UNUSUAL, is_as_written
from vkgemm.torch._eager.library_code import has_library_forward
from vkgemm.torch._fused.linear import linear
from vkgemm.torch._ops.complex import turn_pairs


def rope(theirs: Kernel, x: Tensor, tables: object, *args: object, **kwargs: object) -> object:
    """In two dispatches, where its own steps take eight and widen x to float32."""
    axis = kwargs.get("sequence_dim", 2)
    is_usual = not args and kwargs.keys() <= {"sequence_dim"} and axis in (1, 2) and isinstance(tables, tuple)
    if is_usual and not torch.compiler.is_compiling() and is_ours(x) and x.ndim == 4 and x.numel():
        cos, sin = cast(tuple[Tensor, Tensor], tables)
        like = (x.shape[cast(int, axis)], x.shape[3] // 2 * 2), torch.float32, x.device
        fits = x.dtype in FLOATS and x.shape[3] % 2 == 0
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


def way_of(layer: Module) -> Kernel | None:
    """A UNet's two layers each become one cached call, where they would be up to a dozen."""
    return _WAYS.get(type(layer).__name__) if is_of_diffusers(layer) else None


def _operands_of(linears: Sequence[Module | None], dropout: Module, *inputs: Tensor) -> list[Tensor | None]:
    """The inputs, and then each layer's weight and bias."""
    layers = [each for each in linears if type(each) is torch.nn.Linear]
    if len(layers) < len(linears) or type(dropout) is not torch.nn.Dropout:
        raise UnsupportedError("one of its parts has been replaced")
    require(all(map(is_as_written, (*layers, dropout))), "a part has a hook")
    require(not ((dropout.training and dropout.p) or torch.is_autocast_enabled(NAME)), UNUSUAL)
    operands: list[Tensor | None] = [*inputs, *(each for layer in layers for each in (layer.weight, layer.bias))]
    require(all(map(is_ours, inputs)) and can_bypass_autograd(operands), WATCHED)
    return operands


def _gated_feed_forward(layer: Module, *args: Tensor, **kwargs: object) -> Tensor:
    parts = list(cast(torch.nn.ModuleList, children_of(layer).get("net") or ()))
    require(len(args) == 1 and not kwargs and len(parts) == 3, UNUSUAL)
    gate, dropout, down = parts
    require(type(gate).__name__ == "GEGLU" and is_of_diffusers(gate) and is_as_written(gate), "it is not gated")
    return run_cached(_feed_forward, *_operands_of((children_of(gate).get("proj"), down), dropout, *args))


def _feed_forward(x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None) -> Tensor:
    values, gates = map(as_array, linear(x, up, up_bias).chunk(2, -1))
    return linear(as_tensor((gelu(defer(gates)) * values).evaluate()), down, down_bias)


def _attention(layer: Module, *args: Tensor, encoder_hidden_states: Tensor | None = None, **kwargs: object) -> Tensor:
    settings, parts = vars(layer), children_of(layer)
    processor = type(settings.get("processor"))
    is_usual = processor.__name__ == "AttnProcessor2_0" and has_library_forward(processor, "__call__")
    require(is_usual and len(args) == 1 and kwargs.pop("attention_mask", None) is None and not kwargs, UNUSUAL)
    has_norm = any(getattr(layer, name) for name in ("spatial_norm", "group_norm", "norm_cross", "norm_q", "norm_k"))
    require(not (has_norm or settings["residual_connection"]) and settings["rescale_output_factor"] == 1, UNUSUAL)
    x, context = args[0], args[0] if encoder_hidden_states is None else encoder_hidden_states
    last = list(cast(torch.nn.ModuleList, parts.get("to_out") or ()))
    require(len(last) == 2 and allows_fused_attention(), UNUSUAL)
    operands = _operands_of((*map(parts.get, ("to_q", "to_k", "to_v")), last[0]), last[1], x, context)
    return run_cached(_attended, settings["heads"], is_exact_attention(x), *operands)


def _attended(heads: int, is_exact: bool, x: Tensor, context: Tensor, *layers: Tensor) -> Tensor:
    require(x.ndim == context.ndim == 3 and len(x) == len(context), UNUSUAL)
    q, k, v = (linear(each, layers[at], layers[at + 1]) for at, each in ((0, x), (2, context), (4, context)))
    require(q.shape[2] == k.shape[2] == v.shape[2] and q.shape[2] % heads == 0, "its heads differ")
    q, k, v = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in (q, k, v))
    y = checked_attention(q, k, v, None, False, None, False, is_exact)
    return linear(y.transpose(1, 2).flatten(2), layers[6], layers[7])


_WAYS: dict[str, Kernel] = {"FeedForward": _gated_feed_forward, "Attention": _attention}
