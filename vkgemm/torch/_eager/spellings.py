"""Knows a layer of transformers by its steps, where no mark says what it computes.

Its method is traced on a stand-in that has only a few attributes, and compared with the spellings here.
"""

import functools
from collections.abc import Callable, Mapping
from operator import methodcaller
from types import FunctionType, MethodType, SimpleNamespace

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_arg

from vkgemm.torch._eager.library_code import is_library_code

PRODUCTS, ACTIVATION = ("gate_proj", "up_proj", "down_proj"), "act_fn"
_VALUES = ("weight", "eps", "variance_epsilon", "alpha", "limit")
_HELPERS = ("_norm",)

Spelling = Callable[..., object]


def _inverse_size(x: Tensor, eps: Tensor) -> Tensor:
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def _norm_in_float32(layer: SimpleNamespace, x: Tensor) -> object:
    wide = x.to(torch.float32)
    return (layer.weight * (wide * _inverse_size(wide, layer.variance_epsilon))).to(x.dtype)


def _norm_then_weight(layer: SimpleNamespace, x: Tensor) -> object:
    wide = x.to(torch.float32)
    return layer.weight * (wide * _inverse_size(wide, layer.variance_epsilon)).to(x.dtype)


def _zero_centred_norm(layer: SimpleNamespace, x: Tensor) -> object:
    return (x.float() * _inverse_size(x.float(), layer.eps) * (1.0 + layer.weight.float())).type_as(x)


def _feed_forward(layer: SimpleNamespace, x: Tensor) -> object:
    return layer.down_proj(layer.act_fn(layer.gate_proj(x)) * layer.up_proj(x))


def _gate_of_halves(layer: SimpleNamespace, x: Tensor) -> object:
    halves = x.chunk(2, dim=-1)
    return layer.act_fn(halves[0]) * halves[1]


def _limited_gate(layer: SimpleNamespace, x: Tensor) -> object:
    gate = x[..., ::2].clamp(min=None, max=layer.limit)
    return (x[..., 1::2].clamp(min=-layer.limit, max=layer.limit) + 1) * (gate * torch.sigmoid(gate * layer.alpha))


def _rope_of_halves(_: SimpleNamespace, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> object:
    c, s, parts = cos.unsqueeze(1), sin.unsqueeze(1), (torch.chunk(each, 2, dim=-1) for each in (q, k))
    return tuple(torch.cat((x[0] * c - x[1] * s, x[1] * c + x[0] * s), dim=-1) for x in parts)


_OF_ONE: Mapping[Spelling, str] = {
    _norm_in_float32: "rms_norm",
    _norm_then_weight: "rms_norm",
    _zero_centred_norm: "zero_centred_norm",
    _feed_forward: "feed_forward",
    _gate_of_halves: "gate_of_halves",
    _limited_gate: "limited_gate",
}


def spelling_of(kind: type, method: str = "forward") -> str | None:
    """What a class's method of one tensor computes."""
    return _matched(getattr(kind, method, None), *(getattr(kind, name, None) for name in _HELPERS))


def is_rope_of_halves(kind: type[torch.nn.Module]) -> bool:
    """Whether a marked rope takes tables of half a head's width for all of the head."""
    return _steps_of(kind.forward, 4) == _steps_of(_rope_of_halves, 4)


@functools.cache
def _matched(method: object, *helpers: object) -> str | None:
    found = _steps_of(method, 1, *helpers)
    return next((name for each, name in _OF_ONE.items() if _steps_of(each, 1) == found), None)


@functools.cache
def _steps_of(method: object, count: int, *helpers: object) -> str | None:
    """Its result as one expression, or None if it needs more than the stand-in has."""
    if not isinstance(method, FunctionType) or not all(map(is_library_code, (method, *helpers))):
        return None  # a user's may do anything when it is called
    graph = Graph()
    layer = SimpleNamespace(**{name: Proxy(graph.placeholder(name)) for name in _VALUES})
    vars(layer).update({name: methodcaller(name) for name in (*PRODUCTS, ACTIVATION)})
    vars(layer).update(
        {name: MethodType(each, layer) for name, each in zip(_HELPERS, helpers, strict=False) if callable(each)}
    )
    before = dict(vars(layer))
    try:
        result = method(layer, *(Proxy(graph.placeholder(f"x{place}")) for place in range(count)))
        ends = [each.node for each in (result if isinstance(result, tuple) else [result])]
    except Exception:  # whatever it asks of an attribute or a value that is not there
        return None
    does_more = any(not (each.users or each in ends or each.op == "placeholder") for each in graph.nodes)
    is_unchanged = all(before.get(name) is each for name, each in vars(layer).items())
    return str(list(map(_expression, ends))) if is_unchanged and not does_more else None


def _expression(node: Node) -> str:
    return f"{node.target}{map_arg((node.args, node.kwargs), _expression)}".replace("\\", "")
