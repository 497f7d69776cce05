"""Looking at a traced graph, and changing it."""

from operator import getitem
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from vkgemm.torch._compat import operator
from vkgemm.torch._device.tensors import DTYPES, is_ours

aten = torch.ops.aten
RESHAPES = (aten.view.default, operator("_unsafe_view"), aten.reshape.default)
CAST = operator("_to_copy")
_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)


def value_of(node: Any) -> Any:
    """What tracing knows of it: a tensor with no data, or a number that may be symbolic."""
    return node.meta.get("val") if isinstance(node, torch.fx.Node) else node


def are_floats(*nodes: Any) -> bool:
    """Whether each is a tensor of ours that the kernels for floats take, and is not known to be empty."""
    return all(
        is_ours(x) and x.is_floating_point() and x.dtype in DTYPES and not is_same(x.numel(), 0)
        for x in map(value_of, nodes)
    )


def is_same(a: Any, b: Any) -> bool:
    """Of sizes or shapes, whatever the lengths turn out to be."""
    return bool(statically_known_true(sym_eq(a, b)))


def only_user(node: Any) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def before_reshapes(node: Any) -> Any:
    return before_reshapes(node.args[0]) if node.target in RESHAPES else node


def is_view(node: Any) -> bool:
    return getattr(node.target, "is_view", False) or node.target in (getitem, *RESHAPES)


def is_given_out(node: Any) -> bool:
    """Whether the graph returns it, or a view of it."""
    return any(user.op == "output" or (is_view(user) and is_given_out(user)) for user in node.users)


def replace(node: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The old node stays, with no users."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(function, args, kwargs)
    new.meta["val"] = value_of(node)
    node.replace_all_uses_with(new)
    return new


def matched(node: Any, *patterns: Any) -> Any:
    """What the names stand for, in the first pattern that fits and whose inner steps have no other users.

    A pattern is a name, a constant, a list of patterns, or a tuple of an operator and patterns for its arguments.
    """
    for pattern in patterns:
        if fit := _fit(node, pattern, {}, frozenset()):
            names, steps = fit
            if all(steps.issuperset(step.users) for step in steps - {node}):
                return names
    return None


def _fit(found: Any, pattern: Any, names: dict[str, Any], steps: frozenset[Any]) -> Any:
    if isinstance(pattern, str):
        return names.get(pattern, found) == found and ({**names, pattern: found}, steps)
    if isinstance(pattern, list):
        fit = isinstance(found, list | tuple) and len(found) == len(pattern) and (names, steps)
        for place, each in enumerate(pattern):
            fit = fit and _fit(found[place], each, *fit)
        return fit
    if not isinstance(pattern, tuple):
        return found == pattern and (names, steps)
    op, *operands = pattern
    if getattr(found, "target", None) is not op or (found.kwargs and op not in (CAST, aten.clone.default)):
        return None
    if op is CAST and not are_floats(found, found.args[0]):
        return None
    orders = (found.args, found.args[::-1]) if op in _COMMUTATIVE else (found.args,)
    return next(filter(None, (_fit(each, operands, names, steps | {found}) for each in orders)), None)
