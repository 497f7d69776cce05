"""Gives an addition to the fused step that makes one of its terms: a product, a layer's experts, or a norm."""

from operator import getitem

from torch.fx import Graph, Node

from vkgemm.torch._compiler.graphs import (
    after_reshapes,
    aten,
    calls_of,
    erase_unused,
    insert,
    is_like,
    only_user,
    operand,
    replace,
    tensor_of,
    value_of,
)
from vkgemm.torch._fused.experts import experts
from vkgemm.torch._fused.linear import linear
from vkgemm.torch._fused.norms import rms_norm


def _sum_after(node: Node) -> tuple[Node, Node] | None:
    """The addition that is a result's only use, and its other term."""
    last = after_reshapes(node)
    user = only_user(last)
    if not (user and user.target is aten.add.Tensor and not user.kwargs and user.users):
        return None
    other = user.args[user.args[0] is last]
    are_alike = isinstance(other, Node) and other is not last and is_like(other, user) and is_like(last, user)
    return (user, other) if isinstance(other, Node) and are_alike and tensor_of(user).is_contiguous() else None


def _is_weighed(node: Node) -> bool:
    return node.target is experts.op and node.args[4] is not None


def _reshaped(x: Node, like: Node, user: Node) -> Node:
    return insert(user, value_of(like), aten.reshape.default, x, list(tensor_of(like).shape))


def _is_late(node: Node) -> bool:
    """Whether it waits for a step that the term beside it does not: routed experts, or an adapter's second product."""
    return _is_weighed(node) or (node.target is linear.op and operand(node).target in (linear.op, getitem))


def _add_late_terms_last(graph: Graph) -> None:
    """`x + (late + early)` becomes `late + (early + x)`, so that one step alone waits for the late term."""
    for late in filter(_is_late, calls_of(graph, experts.op, linear.op)):
        if (first := _sum_after(late)) and (second := _sum_after(first[0])):
            (total, x), early = second, first[1]
            rest = insert(total, value_of(early), aten.add.Tensor, early, _reshaped(x, early, total))
            replace(total, aten.add.Tensor, _reshaped(late, total, total), _reshaped(rest, total, total))
            erase_unused(total)


def _join_residuals(graph: Graph) -> None:
    for step in reversed(calls_of(graph, linear.op, experts.op, rms_norm.op)):  # the later term takes the other
        can_add = "residual" not in step.kwargs and (step.target is not experts.op or _is_weighed(step))
        if can_add and callable(step.target) and (found := _sum_after(step)):
            replace(found[0], step.target, *step.args, **step.kwargs, residual=found[1])
            erase_unused(found[0])


REWRITES = (_add_late_terms_last, _join_residuals)
