"""Finds the layers that models write out in steps, and gives each to one kernel."""

from operator import getitem
from typing import Any

import numpy as np
import torch

import vkgemm as vg
from vkgemm._ops.general.expression import defer
from vkgemm.torch._compiler.graphs import (
    CAST,
    RESHAPES,
    are_floats,
    aten,
    is_given_out,
    is_same,
    is_view,
    matched,
    replace,
    value_of,
)
from vkgemm.torch._device.constants import fixture
from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor

ADD, MULTIPLY = aten.add.Tensor, aten.mul.Tensor
_MEAN_SQUARE = (aten.mean.dim, (aten.pow.Tensor_Scalar, "x", 2), ["axis"], True)
_NORMED = [
    (MULTIPLY, "x", (aten.rsqrt.default, (add, _MEAN_SQUARE, "eps"))) for add in (aten.add.Tensor, aten.add.Scalar)
]
_WEIGHTED = [(MULTIPLY, each, "weight") for normed in _NORMED for each in (normed, (CAST, normed))]
_RMS_NORMS = [*((CAST, each) for each in _WEIGHTED), *_WEIGHTED]

_HALVES = [
    (aten.neg.default, (aten.slice.Tensor, "x", "axis", "half", "end")),
    (aten.slice.Tensor, "x", "axis", 0, "half"),
]
_SIGNS = ((-1.0,), (1.0,))
_ROTATION = (ADD, (MULTIPLY, "x", "cos"), (MULTIPLY, (aten.cat.default, _HALVES, -1), "sin"))

_NEVER_WRITTEN = (aten.addmm.default, aten.mm.default, aten.native_layer_norm.default)
_COPIES = (aten.clone.default, (aten.expand.default, (aten.unsqueeze.default, "heads", 2), "expanded"))
_REPEATED_HEADS = [(reshape, _COPIES, "size") for reshape in RESHAPES]


def _join_rms_norms(graph: Any) -> None:
    for node in list(reversed(graph.nodes)):  # so that a final cast is met first
        if node.users and (found := matched(node, *_RMS_NORMS)) and are_floats(node, found["x"], found["weight"]):
            x, weight, eps, result = found["x"], found["weight"], found["eps"], value_of(node)
            is_on_rows = found["axis"] in (-1, result.ndim - 1) and is_same(
                value_of(weight).shape, value_of(x).shape[-1:]
            )
            if is_on_rows and value_of(x).ndim and isinstance(eps, float) and eps > 0 and result.is_contiguous():
                if x.target is CAST and value_of(x).dtype == torch.float32 and are_floats(x.args[0]):
                    x = x.args[0]
                replace(node, rms_norm, x, weight, eps, result.dtype)


def rms_norm(x: Any, weight: Any, eps: float, dtype: Any) -> Any:
    return as_tensor(vg.rms_norm(as_array(x), as_array(weight), eps, out_dtype=DTYPES[dtype]))


def _drop_layer_norm_statistics(graph: Any) -> None:
    for norm in graph.find_nodes(op="call_function", target=aten.native_layer_norm.default):
        for user in list(norm.users):
            if len(norm.users) == 1 and matched(user, (getitem, "norm", 0)) and value_of(user).is_contiguous():
                replace(user, aten.layer_norm.default, *norm.args)


def _join_rotations(graph: Any) -> None:
    """Rope, as `x * cos + cat([-second_half, first_half]) * sin`."""
    for node in graph.find_nodes(op="call_function", target=ADD):
        if (found := matched(node, _ROTATION)) and are_floats(*(operands := [found[n] for n in ("x", "cos", "sin")])):
            x, half, end, size = (
                value_of(found["x"]),
                *map(value_of, (found["half"], found["end"])),
                value_of(node).shape,
            )
            has_halves = found["axis"] in (-1, x.ndim - 1) and isinstance(end, int) and is_same(size[-1], 2 * half)
            if has_halves and end >= 2 * half and is_same(size, x.shape) and are_floats(node):
                replace(node, rotated, *operands, value_of(node).dim_order(), value_of(node).dtype)


def rotated(x: Any, cos: Any, sin: Any, order: tuple[int, ...], dtype: Any) -> Any:
    result = torch.empty_permuted(x.shape, order, dtype=dtype, device=x.device)
    out, x, cos, sin = (as_array(each.expand(x.shape).unflatten(-1, (2, -1))) for each in (result, x, cos, sin))
    straight, crossed = (defer(each).astype(np.float32) for each in (x, x[..., ::-1, :]))
    turned = straight * defer(cos) + crossed * defer(fixture(x.device, _SIGNS)) * defer(sin)
    turned.astype(out.dtype).call(out).run()
    return result


def _share_repeated_heads(graph: Any) -> None:
    """Models copy each KV head for every query head that uses it, which our attention does not need."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.vkgemm.attention.default):
        q, k, v, *options = node.args
        heads = [_before_repeats(each) for each in (k, v)]
        if all(heads) and is_same(*(value_of(each).shape[1] for each in heads)):
            node.args = (q, *heads, *options)


def _before_repeats(node: Any) -> Any:
    if found := matched(node, *_REPEATED_HEADS):
        few, many, copies = value_of(found["heads"]).shape, value_of(node).shape, value_of(node.args[0]).shape
        if (
            len(few) == 4
            and is_same((few[0], *few[2:]), (many[0], *many[2:]))
            and is_same((*copies[:2], *copies[3:]), few)
        ):
            return found["heads"]
    return None


def _drop_copies(graph: Any) -> None:
    """As dropout leaves when it is off. No later rewrite writes to the result of a product or a norm."""
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        source = owner = node.args[0]
        while is_view(owner):
            owner = owner.args[0]
        is_alike = value_of(source).is_contiguous() and value_of(node).is_contiguous()
        if owner.target in _NEVER_WRITTEN and is_alike and not is_given_out(node):
            node.replace_all_uses_with(source)


def _share_ranges(graph: Any) -> None:
    """Each layer of a static cache counts its new tokens' places anew."""
    firsts: dict[str, Any] = {}
    for node in graph.find_nodes(op="call_function", target=aten.arange.start_step):
        if all(user.target is ADD for user in node.users):  # so that nothing writes it, or gives it out
            node.replace_all_uses_with(firsts.setdefault(repr((node.args, node.kwargs)), node))


REWRITES = (
    _share_ranges,
    _drop_copies,
    _join_rms_norms,
    _drop_layer_norm_statistics,
    _join_rotations,
    _share_repeated_heads,
)
