"""Finds the layers that models write out in steps, and gives each to its fused operator."""

from operator import getitem
from types import FunctionType
from typing import cast

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument

from vkgemm._backend import LARGEST_EPS
from vkgemm.torch._compat import is_same
from vkgemm.torch._compiler.graphs import (
    CAST,
    RESHAPES,
    are_floats,
    aten,
    calls_of,
    erase_unused,
    is_given_out,
    is_view,
    matched,
    only_user,
    operand,
    replace,
    tensor_of,
    value_of,
)
from vkgemm.torch._fused.attention import attention
from vkgemm.torch._fused.norms import gated_rms_norm, layer_norm, rms_norm
from vkgemm.torch._fused.rope import rope

ADD, MULTIPLY = aten.add.Tensor, aten.mul.Tensor
_MEAN_SQUARE = (aten.mean.dim, (aten.pow.Tensor_Scalar, "x", 2), ["axis"], True)
_RAISED = [(add, _MEAN_SQUARE, "eps") for add in (aten.add.Tensor, aten.add.Scalar)]
_SCALES = [scale for each in _RAISED for scale in ((aten.rsqrt.default, each), (aten.pow.Tensor_Scalar, each, -0.5))]
_NORMED = [(MULTIPLY, "x", scale) for scale in _SCALES]
_WEIGHTED = [(MULTIPLY, each, "weight") for normed in _NORMED for each in (normed, (CAST, normed))]
_RMS_NORMS = [*((CAST, each) for each in _WEIGHTED), *_WEIGHTED, *_NORMED]

_HALVES = [
    (aten.neg.default, (aten.slice.Tensor, "x", "axis", "half", "end")),
    (aten.slice.Tensor, "x", "axis", 0, "half"),
]
_ROTATION = (ADD, (MULTIPLY, "x", "cos"), (MULTIPLY, (aten.cat.default, _HALVES, -1), "sin"))

_SPLIT = [(getitem, (aten.split.Tensor, "x", "half", -1), place) for place in (0, 1)]
_INTERLEAVED = [(aten.slice.Tensor, "x", "axis", place, "end", 2) for place in (0, 1)]
_TURNED_HALVES = [
    (
        aten.cat.default,
        [
            (aten.sub.Tensor, (MULTIPLY, first, "cos"), (MULTIPLY, second, "sin")),
            (ADD, (MULTIPLY, second, "cos"), (MULTIPLY, first, "sin")),
        ],
        -1,
    )
    for first, second in (_SPLIT, _INTERLEAVED)
]

_NEVER_WRITTEN = (aten.addmm.default, aten.mm.default, aten.native_layer_norm.default)
_COPIES = (aten.clone.default, (aten.expand.default, (aten.unsqueeze.default, "heads", 2), "expanded"))
_REPEATED_HEADS = [(reshape, _COPIES, "size") for reshape in RESHAPES]

_GATE = (aten.silu.default, "gate")
_GATED = [(MULTIPLY, each, _GATE) for weighted in _WEIGHTED for each in (weighted, (CAST, weighted))]
_GATES_LAST = [*((CAST, each) for each in _GATED), *_GATED]
_GATED_GROUPS = (aten.view.default, (MULTIPLY, "x", _GATE), "grouped")
_UNGROUPED = [(aten.view.default, each, "shape") for each in _NORMED]
_GROUP_NORMS = [(MULTIPLY, each, "weight") for whole in _UNGROUPED for each in (whole, (CAST, whole))]


def _is_epsilon(value: object) -> bool:
    return isinstance(value, float) and 0 < value < LARGEST_EPS


def _join_rms_norms(graph: Graph) -> None:
    for node in list(reversed(graph.nodes)):  # so that a final cast is met first
        if not (node.users and (found := matched(node, *_RMS_NORMS))):
            continue
        x, weight, eps, result = found["x"], found.names.get("weight"), found["eps"], tensor_of(node)
        if not are_floats(node, x, *([] if weight is None else [weight])) or found["axis"] not in (-1, result.ndim - 1):
            continue
        is_on_rows = weight is None or is_same(tensor_of(weight).shape, tensor_of(x).shape[-1:])
        if is_on_rows and tensor_of(x).ndim and _is_epsilon(eps) and _may_become_contiguous(node):
            replace(node, rms_norm.op, _before_widening(x), weight, eps, result.dtype)
            erase_unused(node)


def _may_become_contiguous(node: Node) -> bool:
    """As the norm of transposed heads does. Only a view that needs certain strides could tell."""
    return tensor_of(node).is_contiguous() or not (is_given_out(node) or _is_reshaped(node))


def _is_reshaped(node: Node) -> bool:
    """Elementwise steps hand their operands' strides on, but for rope, whose result's order is fixed."""
    return any(
        user.target in RESHAPES
        or "as_strided" in str(user.target)
        or user.op == "output"
        or ((is_view(user) or torch.Tag.pointwise in getattr(user.target, "tags", ())) and _is_reshaped(user))
        for user in node.users
    )


def _before_widening(x: Argument) -> Argument:
    if isinstance(x, Node) and x.target is CAST and tensor_of(x).dtype == torch.float32 and are_floats(x.args[0]):
        return x.args[0] if tensor_of(cast(Node, x.args[0])).device == tensor_of(x).device else x
    return x


def _join_gated_norms(graph: Graph) -> None:
    """A norm and then a gate, or a gate and then a norm of each group of columns."""
    for node in list(reversed(graph.nodes)) if calls_of(graph, aten.silu.default) else ():
        found = matched(node, *_GATES_LAST, *_GROUP_NORMS) if node.users else None
        if not found or not are_floats(node, found["x"]) or found["axis"] not in (-1, tensor_of(found["x"]).ndim - 1):
            continue
        normed, is_first = cast(Node, found["x"]), "gate" not in found.names
        gated = matched(normed, _GATED_GROUPS) if is_first and found.steps.issuperset(normed.users) else found
        if not gated or "gate" not in gated.names:
            continue
        x, gate, weight, result = gated["x"], gated["gate"], found["weight"], tensor_of(node)
        width = tensor_of(normed).shape[-1] if tensor_of(normed).ndim else None
        if are_floats(x, gate, weight) and isinstance(width, int) and _is_epsilon(found["eps"]) and result.ndim:
            are_alike = all(is_same(tensor_of(each).shape, result.shape) for each in (x, gate))
            has_groups = is_same(tensor_of(weight).shape, result.shape[-1:]) and is_same(result.shape[-1] % width, 0)
            if are_alike and has_groups and result.is_contiguous():
                operands = _before_widening(x), _before_widening(gate), weight
                replace(node, gated_rms_norm.op, *operands, found["eps"], width, is_first, result.dtype)


def _drop_layer_norm_statistics(graph: Graph) -> None:
    for norm in calls_of(graph, aten.native_layer_norm.default):
        x, _, *gains, eps = norm.args
        operands = [x, *filter(None, gains)]
        is_plain = are_floats(*operands) and len({tensor_of(each).dtype for each in operands}) == 1 and _is_epsilon(eps)
        user = only_user(norm)
        if is_plain and user and matched(user, (getitem, "norm", 0)) and tensor_of(user).is_contiguous():
            replace(user, layer_norm.op, *norm.args)


def _join_rotations(graph: Graph) -> None:
    """Rope, as `x * cos + cat([-second_half, first_half]) * sin`."""
    for node in calls_of(graph, ADD):
        if (found := matched(node, _ROTATION)) and are_floats(node, found["x"], found["cos"], found["sin"]):
            x, result, end = tensor_of(found["x"]), tensor_of(node), value_of(found["end"])
            width = 2 * cast(int, value_of(found["half"]))
            has_halves = isinstance(end, int) and is_same(result.shape[-1], width) and end >= width
            if has_halves and found["axis"] in (-1, x.ndim - 1) and is_same(result.shape, x.shape):
                replace(node, rope.op, found["x"], found["cos"], found["sin"], False, result.dim_order(), result.dtype)


def _join_turned_halves(graph: Graph) -> None:
    """Rope, as `cat([first * cos - second * sin, second * cos + first * sin])`, of x's halves or its even and odd."""
    for node in calls_of(graph, aten.cat.default):
        if not ((found := matched(node, *_TURNED_HALVES)) and are_floats(node, found["x"], found["cos"], found["sin"])):
            continue
        x, result, is_interleaved = tensor_of(found["x"]), tensor_of(node), "half" not in found.names
        half = x.shape[-1] // 2 if is_interleaved else found["half"]
        if not isinstance(half, int) or (is_interleaved and found["axis"] not in (-1, x.ndim - 1)):
            continue
        are_halves = all(is_same(tensor_of(found[name]).shape[-1:], (half,)) for name in ("cos", "sin"))
        if are_halves and is_same(x.shape[-1], 2 * half) and is_same(result.shape, x.shape):
            args = (found["x"], found["cos"], found["sin"], False, result.dim_order(), result.dtype)
            replace(node, rope.op, *args, **({"is_interleaved": True} if is_interleaved else {}))


def _take_parts_before_joining(graph: Graph) -> None:
    """A slice of a `cat` that is one of its parts, where a step only reads that."""
    for node in calls_of(graph, aten.slice.Tensor):
        whole = operand(node)
        if whole.target is not aten.cat.default or len(node.args) != 4 or any(map(_sees_layout, node.users)):
            continue
        (axis, first), rank, start = cast(tuple[int, int], node.args[1:3]), tensor_of(whole).ndim, 0
        for part in cast(list[Node], whole.args[0]) if (cast(int, (*whole.args, 0)[1]) - axis) % rank == 0 else ():
            ours, theirs = tensor_of(node), tensor_of(part)
            if is_same(start, first) and is_same(theirs.shape, ours.shape) and theirs.dtype == ours.dtype:
                node.replace_all_uses_with(part)
            start += theirs.shape[axis] if theirs.ndim == rank else 0


def _sees_layout(user: Node) -> bool:
    """Only a recording's opaque steps are known not to."""
    return not isinstance(user.target, FunctionType)


def _share_repeated_heads(graph: Graph) -> None:
    """Models copy each KV head for every query head that uses it, which our attention does not need."""
    for node in calls_of(graph, attention.op):
        k, v = _before_repeats(operand(node, 1)), _before_repeats(operand(node, 2))
        if k and v and is_same(tensor_of(k).shape[1], tensor_of(v).shape[1]):
            node.args = (node.args[0], k, v, *node.args[3:])


def _before_repeats(node: Node) -> Node | None:
    if (found := matched(node, *_REPEATED_HEADS)) and isinstance(heads := found["heads"], Node):
        few, many, copies = tensor_of(heads).shape, tensor_of(node).shape, tensor_of(node.args[0]).shape
        is_repeat = len(few) == 4 and is_same((few[0], *few[2:]), (many[0], *many[2:]))
        if is_repeat and is_same((*copies[:2], *copies[3:]), few):
            return heads
    return None


def _drop_copies(graph: Graph) -> None:
    """As dropout leaves when it is off. No later rewrite writes to the result of a product or a norm."""
    for node in calls_of(graph, aten.clone.default):
        source = owner = operand(node)
        while is_view(owner):
            owner = operand(owner)
        is_alike = tensor_of(source).is_contiguous() and tensor_of(node).is_contiguous()
        if owner.target in _NEVER_WRITTEN and is_alike and not is_given_out(node):
            node.replace_all_uses_with(source)


def _share_ranges(graph: Graph) -> None:
    """Each layer of a static cache counts its new tokens' places anew."""
    firsts: dict[str, Node] = {}
    for node in calls_of(graph, aten.arange.start_step):
        if all(user.target is ADD for user in node.users):  # so that nothing writes it, or gives it out
            node.replace_all_uses_with(firsts.setdefault(repr((node.args, node.kwargs)), node))


REWRITES = (
    _join_gated_norms,  # before the plain norms, which are part of them
    _share_ranges,
    _drop_copies,
    _join_rotations,
    _join_turned_halves,
    _join_rms_norms,
    _drop_layer_norm_statistics,
    _take_parts_before_joining,
    _share_repeated_heads,
)
