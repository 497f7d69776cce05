"""Looking at a traced graph, and changing it."""

from operator import getitem
from typing import cast

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument

from vkgemm.torch._compat import Kernel, is_same, operator
from vkgemm.torch._device.tensors import DTYPES, is_ours

aten = torch.ops.aten
RESHAPES = (aten.view.default, operator("_unsafe_view"), aten.reshape.default)
CAST = operator("_to_copy")
_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)


def calls_of(graph: Graph, *targets: Kernel) -> list[Node]:
    return [node for node in graph.nodes if node.target in targets]


def value_of(node: object) -> object:
    """What tracing knows of a node: a tensor with no data, or a number that may be symbolic."""
    return node.meta.get("val") if isinstance(node, Node) else node


def tensor_of(node: Argument) -> torch.Tensor:
    """The same for a node that is known to be a tensor."""
    return cast(torch.Tensor, value_of(node))


def operand(node: Node, place: int = 0) -> Node:
    """An argument that is known to be a node."""
    return cast(Node, node.args[place])


def are_floats(*nodes: Argument) -> bool:
    """Whether each is a tensor of ours that the kernels for floats take, and is not known to be empty."""
    return all(
        is_ours(x) and x.is_floating_point() and x.dtype in DTYPES and not is_same(x.numel(), 0)
        for x in map(value_of, nodes)
    )


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def before_reshapes(node: Node) -> Node:
    return before_reshapes(operand(node)) if node.target in RESHAPES else node


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target in (getitem, *RESHAPES)


def is_given_out(node: Node) -> bool:
    """Whether the graph returns a node, or a view of it."""
    return any(user.op == "output" or (is_view(user) and is_given_out(user)) for user in node.users)


def insert(before: Node, value: object, function: Kernel, *args: Argument, **kwargs: Argument) -> Node:
    with before.graph.inserting_before(before):
        new = before.graph.call_function(function, args, kwargs)
    new.meta["val"] = value
    return new


def replace(node: Node, function: Kernel, *args: Argument, **kwargs: Argument) -> Node:
    """Gives a node's users a new call. The old node stays, with no users."""
    new = insert(node, value_of(node), function, *args, **kwargs)
    node.replace_all_uses_with(new)
    return new


def erase_unused(node: Node) -> None:
    """A step that has no users, and those before it that then have none."""
    if node.op == "call_function" and not node.users and not node.is_impure():
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            erase_unused(each)


def is_like(node: Argument, other: Node) -> bool:
    ours, theirs = tensor_of(node), tensor_of(other)
    return are_floats(node) and ours.dtype == theirs.dtype and is_same(ours.shape, theirs.shape)


def after_reshapes(node: Node) -> Node:
    user = only_user(node)
    return after_reshapes(user) if user and user.target in RESHAPES else node


class Match:
    """What a pattern's names stand for, and the steps that it covers."""

    def __init__(self, names: dict[str, Argument], steps: frozenset[Node]) -> None:
        self.names, self.steps = names, steps

    def __getitem__(self, name: str) -> Argument:
        return self.names[name]


def matched(node: Node, *patterns: object) -> Match | None:
    """The first pattern that fits, and whose inner steps have no other users.

    A pattern is a name, a constant, a list of patterns, or a tuple of an operator and patterns for its arguments.
    """
    for pattern in patterns:
        match = _fit(node, pattern, Match({}, frozenset()))
        if match and all(match.steps.issuperset(step.users) for step in match.steps - {node}):
            return match
    return None


def _fit(found: Argument, pattern: object, match: Match | None) -> Match | None:
    if match is None:
        return None
    if isinstance(pattern, str):
        return Match({**match.names, pattern: found}, match.steps) if match.names.get(pattern, found) == found else None
    if isinstance(pattern, list):
        if not isinstance(found, list | tuple) or len(found) != len(pattern):
            return None
        for each, part in zip(found, pattern, strict=True):
            match = _fit(each, part, match)
        return match
    if not isinstance(pattern, tuple):
        return match if found == pattern else None
    op, *operands = pattern
    if not isinstance(found, Node) or found.target is not op or (found.kwargs and op not in (CAST, aten.clone.default)):
        return None
    if op is CAST and not are_floats(found, found.args[0]):
        return None
    orders = (found.args, found.args[::-1]) if op in _COMMUTATIVE else (found.args,)
    return next(
        filter(None, (_fit(each, operands, Match(match.names, match.steps | {found})) for each in orders)), None
    )
