"""The layers that transformers writes out in steps, and the fused operators that take their place in eager mode.

Eager steps cost the host far more than the GPU. The compiler finds the same layers by itself, so it sees the steps.
Each way here takes the layer and its arguments, and raises `UnsupportedError` to leave a call to the layer.
"""

import functools
from collections.abc import Callable
from operator import methodcaller
from types import FunctionType, SimpleNamespace
from typing import cast

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import Module

import vkgemm as vg
from vkgemm.torch._compat import NAME, Kernel, children_of, is_bare, is_lora_linear, kernel_name_of
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import is_ours, require_uniform
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, is_unwatched, run_cached
from vkgemm.torch._eager.composites import WATCHED
from vkgemm.torch._eager.library_code import has_library_forward, is_library_code
from vkgemm.torch._eager.lora import adapted
from vkgemm.torch._fused.linear import linear
from vkgemm.torch._fused.norms import rms_norm
from vkgemm.torch._fused.rope import rope

PRODUCTS, ACTIVATION = ("gate_proj", "up_proj", "down_proj"), "act_fn"
UNUSUAL = "its arguments are not the usual ones"


def is_as_written(module: Module) -> bool:
    """Whether calling a module does what its library wrote, and nothing more."""
    return is_bare(module) and has_library_forward(type(module))


def way_of(module: Module) -> Kernel | None:
    if is_lora_linear(module):
        return adapted
    if ACTIVATION in children_of(module) and _is_gated(type(module)):
        return _gated_feed_forward
    return MARKED.get(kernel_name_of(module))


def _rms_norm(layer: Module, /, *args: Tensor, **kwargs: object) -> Tensor:
    weight, eps = cast("tuple[Tensor, float]", (getattr(layer, "weight", None), vars(layer).get("variance_epsilon")))
    require(len(args) == 1 and not kwargs and is_ours(args[0]) and weight is not None and eps is not None, UNUSUAL)
    require(is_unwatched((args[0], weight)), WATCHED)
    require(args[0].dtype == torch.float32 or not torch.is_autocast_enabled(NAME), "autocast would widen its result")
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


def _rope(_: Module, /, *args: Tensor, **kwargs: object) -> tuple[Tensor, Tensor]:
    require(len(args) == 4 and not kwargs and is_ours(args[0]), UNUSUAL)
    if can_bypass_autograd(args):
        return run_cached(_turn_both, *args)
    require(is_unwatched(args) and can_bypass_autograd(args[2:]), WATCHED)
    return _turn_both(*args)


def _turn_both(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """q and k are `[b, heads, tokens, d]`, and cos and sin `[b or 1, tokens, d]`."""
    require(q.ndim == k.ndim == 4 and cos.shape == sin.shape and q.shape[2:] == k.shape[2:] == cos.shape[1:], UNUSUAL)
    require(len(q) == len(k) and len(cos) in (1, len(q)) and q.shape[3] % 2 == 0, UNUSUAL)
    require_uniform(q, k, cos, sin)
    cos, sin = cos[:, None], sin[:, None]
    return rope(q, cos, sin, False), rope(k, cos, sin, False)


# By transformers' mark. `vkgemm.transformers` adds those that need its caches.
MARKED: dict[str | None, Kernel] = {
    "RMSNorm": _rms_norm,
    "RMSNormZeroCentered": _zero_centred_norm,
    "RMSNormGated": _gated_norm,
    "rotary_pos_emb": _rope,
}


def _gated_feed_forward(layer: Module, *args: Tensor, **kwargs: object) -> Tensor:
    """Llama's, as one cached call where it would be five."""
    require(len(args) == 1 and not kwargs and is_ours(args[0]) and not torch.is_autocast_enabled(NAME), UNUSUAL)
    parts, operands = children_of(layer), list[Tensor | None](args)
    for part in map(parts.get, PRODUCTS):
        if type(part) is not torch.nn.Linear or not is_as_written(part):
            raise vg.UnsupportedError("one of its parts has been replaced, or has a hook")
        operands += part.weight, part.bias
    activation = parts.get(ACTIVATION)
    is_silu = activation and (type(activation) is torch.nn.SiLU or kernel_name_of(activation) == "SiLU")
    require(activation and is_silu and is_as_written(activation), "its activation is no plain SiLU")
    require(can_bypass_autograd(operands), WATCHED)
    return run_cached(_feed_forward, *operands)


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


def _is_gated(kind: type[Module]) -> bool:
    return kind.__module__.startswith("transformers.") and _does_no_more(kind.forward)


@functools.cache
def _does_no_more(forward: Kernel) -> bool:
    """transformers has no mark for the gated layer, so its `forward` is traced on one that has only the four parts."""
    names = (*PRODUCTS, ACTIVATION)
    if not isinstance(forward, FunctionType) or not is_library_code(forward):
        return False  # a user's may do anything when it is called
    if set(forward.__code__.co_names) != set(names) or forward.__code__.co_argcount != 2:
        return False  # it needs something else of the layer
    parts = SimpleNamespace(**{name: methodcaller(name) for name in names})

    def steps_of(function: Callable[[Proxy], object]) -> list[tuple[object, list[object]]]:
        graph = torch.fx.Graph()
        graph.output(cast(Proxy, function(Proxy(graph.placeholder("x")))).node)
        return [(each.target, [getattr(arg, "target", arg) for arg in each.args]) for each in graph.nodes]

    wanted = steps_of(lambda x: parts.down_proj(parts.act_fn(parts.gate_proj(x)) * parts.up_proj(x)))
    return steps_of(lambda x: forward(parts, x)) == wanted
