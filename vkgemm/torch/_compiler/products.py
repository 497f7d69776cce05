"""Makes one product of those that share an input, and gives a product the steps before and after it.

After the first rewrite each product is `vkgemm::linear(x, weight, bias)`, with all its other arguments by name.
"""

from collections.abc import Hashable
from operator import getitem

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument

from vkgemm.torch._compat import is_same, schema_of
from vkgemm.torch._compiler.graphs import (
    RESHAPES,
    after_reshapes,
    are_floats,
    aten,
    before_reshapes,
    calls_of,
    insert,
    is_given_out,
    is_like,
    only_user,
    operand,
    replace,
    tensor_of,
)
from vkgemm.torch._fused.experts import experts
from vkgemm.torch._fused.linear import linear
from vkgemm.torch._fused.norms import rms_norm
from vkgemm.torch._quantization.joined import joined_linear

MOST_JOINED = 4  # so that a joined result is never many times the size of those that the model asked for
ACTIVATIONS: dict[object, str] = {aten.relu.default: "relu", aten.gelu.default: "gelu", aten.silu.default: "silu"}
_GATES: dict[tuple[object, ...], str] = {
    (aten.silu.default,): "silu",
    (aten.gelu.default, "tanh"): "gelu_tanh",
    (aten.sigmoid.default,): "sigmoid",
}
_NAMED = [each.name for each in schema_of(linear.op).arguments[3:]]
_PLAIN = {"columns", "format", "dtype"}


def _find_products(graph: Graph) -> None:
    for node in calls_of(graph, linear.op):  # those of quantized weights
        named = {name: each for name, each in zip(_NAMED, node.args[3:], strict=False) if each}
        if "gate" not in named:
            named.pop("gate_activation", None)
        node.args, node.kwargs = node.args[:3], {**named, **node.kwargs, "dtype": tensor_of(node).dtype}
    for node in calls_of(graph, aten.mm.default, aten.addmm.default):
        *bias, x, weight = (operand(node, place) for place in range(len(node.args)))
        is_plain = not node.kwargs and all(is_same(tensor_of(each).shape, tensor_of(node).shape[1:]) for each in bias)
        if is_plain and are_floats(node, *node.args) and len({tensor_of(each).dtype for each in node.args}) == 1:
            stored = operand(weight) if weight.target is aten.t.default else insert(node, None, aten.t.default, weight)
            replace(node, linear.op, x, stored, bias[0] if bias else None, dtype=tensor_of(node).dtype)


def _plain_products(graph: Graph) -> list[Node]:
    return [each for each in calls_of(graph, linear.op) if _PLAIN.issuperset(each.kwargs)]


def _join_siblings(graph: Graph) -> None:
    """Such as q, k and v. Each result then has gaps between its rows, which the trace did not foresee."""
    if any("as_strided" in str(node.target) for node in graph.nodes):
        return
    families: dict[Hashable, list[Node]] = {}
    for node in _plain_products(graph):
        x, weight, bias = (operand(node, place) for place in range(3))
        if all(each.op == "placeholder" for each in (weight, bias) if each) and not is_given_out(node):
            likeness = (before_reshapes(x), str(tensor_of(x).shape[1:]), bias is None, str(node.kwargs.get("format")))
            families.setdefault(likeness, []).append(node)
    for family in families.values():
        if 1 < len(family) <= MOST_JOINED and tensor_of(family[0]).ndim == 2:
            weights, biases = ([each.args[place] for each in family if each.args[place]] for place in (1, 2))
            first = family[0]
            columns = [each.kwargs.get("columns") or _rows_of(operand(each, 1), first) for each in family]
            y = insert(first, None, joined_linear.op, first.args[0], weights, biases, columns, first.kwargs["dtype"])
            parts = insert(first, None, aten.split_with_sizes.default, y, columns, 1)
            for place, node in enumerate(family):
                replace(node, getitem, parts, place)
    for node in calls_of(graph, *RESHAPES):
        node.target = aten.reshape.default  # which copies where it must


def _rows_of(weight: Node, user: Node) -> Argument:
    rows = tensor_of(weight).shape[0]
    return rows if isinstance(rows, int) else insert(user, rows, aten.sym_size.int, weight, 0)


def _join_earlier_steps(graph: Graph) -> None:
    """A norm or a gate."""
    for product in (*_plain_products(graph), *calls_of(graph, joined_linear.op, experts.op)):
        x = operand(product)
        steps = [x]
        while steps[-1].target in RESHAPES:
            steps.append(operand(steps[-1]))
        source = steps[-1]
        is_only_user = all(map(only_user, steps))
        is_norm = (
            source.target is rms_norm.op
            and source.args[1]
            and is_same(tensor_of(source).shape[-1], tensor_of(x).shape[-1])
        )
        # A product norms or gates one row, or any that it must narrow, at no cost. So each of several may do so.
        is_free = is_same(tensor_of(x).numel(), tensor_of(x).shape[-1]) or tensor_of(x).dtype == torch.float32
        if is_norm and (is_only_user or is_free):
            product.update_arg(0, _shaped_like(x, source.args[0]))
            product.kwargs = {**product.kwargs, "norm": source.args[1], "eps": source.args[2]}
        elif (is_only_user or is_free) and (found := _gate_of(source)):
            gate, up, activation = found
            product.update_arg(0, _shaped_like(x, up))
            product.kwargs = {**product.kwargs, "gate": _shaped_like(x, gate), "gate_activation": activation}


def _gate_of(node: Node) -> tuple[Argument, Argument, str] | None:
    """The gate, what it multiplies, and its activation."""
    for gated, up in (node.args, node.args[::-1]) if node.target is aten.mul.Tensor else ():
        if not (isinstance(gated, Node) and only_user(gated) and is_like(up, node) and up is not gated):
            continue
        activation = _GATES.get((gated.target, *gated.kwargs.values()))
        if activation and is_like(gated.args[0], node):
            return gated.args[0], up, activation
    return None


def _shaped_like(x: Node, other: Argument) -> Argument:
    """`other` after the reshapes that gave x."""
    return insert(x, None, aten.reshape.default, other, x.args[1]) if x.target in RESHAPES else other


def _join_activations(graph: Graph) -> None:
    for product in calls_of(graph, linear.op):
        last = after_reshapes(product)
        is_free = not {"activation", "residual"} & product.kwargs.keys()
        if is_free and (user := only_user(last)) and user.target in ACTIVATIONS and not user.kwargs:
            product.update_kwarg("activation", ACTIVATIONS[user.target])
            user.replace_all_uses_with(last)
            graph.erase_node(user)


REWRITES = (_find_products, _join_siblings, _join_earlier_steps, _join_activations)
