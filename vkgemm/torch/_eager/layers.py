"""The layers that transformers writes out in steps, and the fused operators that take their place in eager mode.

Eager steps cost the host far more than the GPU. The compiler finds the same layers by itself, so it sees the steps.
Each way here takes the layer and its arguments, and raises `UnsupportedError` to leave a call to the layer.
"""

from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

from vkgemm.torch._compat import NAME, Kernel, children_of, is_bare, is_lora_linear, kernel_name_of
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import FLOATS, is_ours, require_uniform
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, is_unwatched, run_cached
from vkgemm.torch._eager.composites import WATCHED
from vkgemm.torch._eager.library_code import has_library_forward
from vkgemm.torch._eager.lora import adapted
from vkgemm.torch._eager.spellings import ACTIVATION, PRODUCTS, is_rope_of_halves, spelling_of
from vkgemm.torch._fused.linear import linear
from vkgemm.torch._fused.norms import rms_norm
from vkgemm.torch._fused.rope import rope
from vkgemm.torch._fused.swiglu import swiglu

UNUSUAL = "its arguments are not the usual ones"


def is_as_written(module: Module) -> bool:
    """Whether calling a module does what its library wrote, and nothing more."""
    return is_bare(module) and has_library_forward(type(module))


def way_of(module: Module) -> Kernel | None:
    if is_lora_linear(module):
        return adapted
    is_small = ACTIVATION in children_of(module) or not vars(module).keys().isdisjoint(("eps", "variance_epsilon"))
    spelling = spelling_of(type(module)) if is_small and type(module).__module__.startswith("transformers.") else None
    return _SPELLED.get(spelling) or MARKED.get(kernel_name_of(module))


def is_silu(activation: object) -> bool:
    is_known = isinstance(activation, Module) and (
        type(activation) is torch.nn.SiLU or kernel_name_of(activation) == "SiLU"
    )
    return is_known and is_as_written(cast(Module, activation))


def _marked_norm(layer: Module, /, *args: Tensor, **kwargs: object) -> Tensor:
    is_wide = all(getattr(each, "dtype", None) == torch.float32 for each in args)
    require(is_wide or not torch.is_autocast_enabled(NAME), "autocast would widen its result")
    return _rms_norm(layer, *args, **kwargs)


def _rms_norm(layer: Module, /, *args: Tensor, **kwargs: object) -> Tensor:
    weight, eps = cast("tuple[Tensor, float]", (getattr(layer, "weight", None), vars(layer).get("variance_epsilon")))
    require(len(args) == 1 and not kwargs and is_ours(args[0]) and weight is not None and eps is not None, UNUSUAL)
    require(is_unwatched((args[0], weight)), WATCHED)
    return rms_norm(args[0], weight, eps)


def _zero_centred_norm(layer: Module, /, *args: Tensor, **kwargs: object) -> Tensor:
    weight, eps = cast("tuple[Tensor, float]", (getattr(layer, "weight", None), vars(layer).get("eps")))
    require(len(args) == 1 and not kwargs and is_ours(args[0]) and is_ours(weight) and eps is not None, UNUSUAL)
    require(is_unwatched((args[0], weight)), WATCHED)
    return rms_norm(args[0], 1 + weight.float(), eps, args[0].dtype)


def _gated_norm(layer: Module, /, *args: Tensor, **kwargs: object) -> Tensor:
    require(len(args) == 2 and vars(layer).get("activation") == "silu" and is_unwatched(args), UNUSUAL)
    require_uniform(*args)
    return _rms_norm(layer, args[0], **kwargs) * torch.nn.functional.silu(args[1])


def _rope(layer: Module, /, *args: Tensor, **kwargs: object) -> tuple[Tensor, Tensor]:
    require(len(args) == 4 and not kwargs and is_ours(args[0]), UNUSUAL)
    has_half_tables = args[0].shape[-1:] != args[2].shape[-1:]
    require(not has_half_tables or is_rope_of_halves(type(layer)), "it turns only a part of each head")
    if can_bypass_autograd(args):
        return run_cached(_turn_both, *args)
    require(is_unwatched(args) and can_bypass_autograd(args[2:]), WATCHED)
    return _turn_both(*args)


def _turn_both(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """q and k are `[b, heads, tokens, d]`, and cos and sin `[b or 1, tokens, d or d / 2]`."""
    require(q.ndim == k.ndim == 4 and cos.shape == sin.shape and q.shape[2:] == k.shape[2:], UNUSUAL)
    require(cos.shape[1:] in (q.shape[2:], (q.shape[2], q.shape[3] // 2)), UNUSUAL)
    require(len(q) == len(k) and len(cos) in (1, len(q)) and q.shape[3] % 2 == 0, UNUSUAL)
    require_uniform(q, k, cos, sin)
    cos, sin = cos[:, None], sin[:, None]
    return rope(q, cos, sin, False), rope(k, cos, sin, False)


def _gated_feed_forward(layer: Module, *args: Tensor, **kwargs: object) -> Tensor:
    """Llama's, as one cached call where it would be five. With gradients or adapters, only its gate is fused."""
    require(len(args) == 1 and not kwargs and is_ours(args[0]) and is_unwatched(args), UNUSUAL)
    require(is_silu(children_of(layer).get(ACTIVATION)), "its activation is no plain SiLU")
    parts = gate, up, down = [getattr(layer, name) for name in PRODUCTS]
    are_plain = all(type(each) is torch.nn.Linear and is_as_written(each) for each in parts)
    if are_plain and not torch.is_autocast_enabled(NAME):
        operands = [*args, *(each for part in parts for each in (part.weight, part.bias))]
        if can_bypass_autograd(operands):
            return run_cached(_feed_forward, *operands)
    return cast(Tensor, down(_gated(gate(args[0]), up(args[0]))))


def _gated(gates: Tensor, values: Tensor) -> Tensor:
    if is_unwatched((gates, values)) and is_ours(gates) and gates.dtype in FLOATS and gates.numel():
        are_alike = (gates.shape, gates.dtype, gates.device) == (values.shape, values.dtype, values.device)
        if are_alike:
            return swiglu(gates, values, 1.0, None)
    return torch.nn.functional.silu(gates) * values


def _feed_forward(
    x: Tensor,
    gate: Tensor,
    gate_bias: Tensor | None,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
) -> Tensor:
    require(gate.shape == up.shape, "its gates broadcast")
    return linear(linear(x, up, up_bias), down, down_bias, 0, None, linear(x, gate, gate_bias))


_SPELLED: dict[str | None, Kernel] = {
    "rms_norm": _rms_norm,
    "zero_centred_norm": _zero_centred_norm,
    "feed_forward": _gated_feed_forward,
}
# By transformers' mark. `vkgemm.transformers` adds those that need its caches.
MARKED: dict[str | None, Kernel] = {"RMSNorm": _marked_norm, "RMSNormGated": _gated_norm, "rotary_pos_emb": _rope}
