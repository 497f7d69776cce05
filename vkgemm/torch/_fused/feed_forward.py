"""Runs the gated feed-forward layer of Llama and its kin as one eager operator, where it would be five."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

import vkgemm as vg
from vkgemm.torch._compat import NAME, is_bare, is_transformed
from vkgemm.torch._device.tensors import is_ours
from vkgemm.torch._dispatch.dispatch_cache import needs_no_record, run_shortcut
from vkgemm.torch._fused.composites import run_on_arrays

PRODUCTS, ACTIVATION = ("gate_proj", "up_proj", "down_proj"), "act_fn"


class _Term(NamedTuple):
    """It stands for a tensor, and takes no operator but a product."""

    step: str
    operands: tuple[Any, ...] = ()

    def __mul__(self, other: Any) -> "_Term":
        return _Term("*", (self, other))


def _step(name: str) -> Callable[[_Term], _Term]:
    return lambda x: _Term(name, (x,))


def is_gated(module: Any) -> bool:
    kind: Any = type(module)
    return kind.__module__.startswith("transformers.") and ACTIVATION in module._modules and _does_no_more(kind)


@functools.cache
def _does_no_more(kind: Any) -> bool:
    """transformers has no mark for this layer, so its `forward` is tried on one that has nothing but the four parts."""
    parts, x = SimpleNamespace(**{name: _step(name) for name in (*PRODUCTS, ACTIVATION)}), _Term("x")
    try:
        return bool(kind.forward(parts, x) == parts.down_proj(parts.act_fn(parts.gate_proj(x)) * parts.up_proj(x)))
    except Exception:  # it wanted something else
        return False


def _feed_forward(x: Any, gate: Any, gate_bias: Any, up: Any, up_bias: Any, down: Any, down_bias: Any) -> Any:
    gates, values = vg.linear(x, gate, gate_bias), vg.linear(x, up, up_bias)
    if gates.shape != values.shape:
        raise NotImplementedError
    return vg.linear(vg.swiglu(gates, values), down, down_bias)


def run_gated(layer: Any, x: Any = None, *others: Any, **options: Any) -> Any:
    """NotImplemented unless the parts are plain ones, which nothing watches."""
    if others or options or not is_ours(x) or torch.is_autocast_enabled(NAME) or is_transformed():
        return NotImplemented
    parts, operands = layer._modules, [x]
    for part in map(parts.get, PRODUCTS):
        if type(part) is not torch.nn.Linear or not is_bare(part):
            return NotImplemented
        operands += part.weight, part.bias
    activation = parts.get(ACTIVATION)
    is_silu = type(activation) is torch.nn.SiLU or vars(type(activation)).get("kernel_layer_name") == "SiLU"
    is_plain = is_silu and is_bare(activation) and needs_no_record(*operands)
    return run_shortcut(run_on_arrays, _feed_forward, *operands) if is_plain else NotImplemented
