"""Rewrites a traced graph so that it makes fewer passes over memory."""

from operator import getitem
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

import vkgemm as vg
from vkgemm._ops.general.expression import defer
from vkgemm.torch._chains import CAST, Pointwise
from vkgemm.torch._expected import expected_of
from vkgemm.torch._internals import leaves, operator, schema_of
from vkgemm.torch._native import REFUSALS, operand_of
from vkgemm.torch._pointwise import POINTWISE
from vkgemm.torch._tensors import DTYPES, as_array, as_tensor, converted, is_ours

aten = torch.ops.aten
_IN_PLACE = {operator(name): operator(f"{name}_") for name in ("index_put", "index_copy", "index_add")}
_VIEWS = (aten.view.default, operator("_unsafe_view"))
_ACTIVATIONS = {aten.relu.default: "relu", aten.gelu.default: "gelu", aten.silu.default: "silu"}


def _value(node: Any) -> Any:
    """What tracing knows of it: a tensor with no data, or a number that may be symbolic."""
    return node.meta.get("val") if isinstance(node, torch.fx.Node) else node


def _only_user(node: Any) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _replace(nodes: list[Any], function: Any, args: tuple[Any, ...]) -> None:
    """Only the last of the nodes has users outside them."""
    last = nodes[-1]
    with last.graph.inserting_before(last):
        new = last.graph.call_function(function, args)
    new.meta["val"] = _value(last)
    last.replace_all_uses_with(new)
    for node in reversed(nodes):
        last.graph.erase_node(node)


def write_in_place(graph: Any) -> None:
    """Tracing turns a write to a KV cache into a new cache, and a copy of that over the old one."""
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, new = copy.args[:2]
        if new.target in _IN_PLACE and new.args[0] is target and set(target.users) == {new, copy} and not copy.users:
            reads_once = sum(each is target for each in leaves(new.args)) == 1
            if reads_once and not any(map(_may_return, set(new.users) - {copy})):
                new.target = _IN_PLACE[new.target]
                graph.erase_node(copy)


def _may_return(node: Any) -> bool:
    """Whether the graph gives out its operand's memory, which must then stay a copy."""
    is_view = getattr(node.target, "is_view", False) or node.target is getitem
    return node.op == "output" or (is_view and any(map(_may_return, node.users)))


def join_products(graph: Any) -> None:
    """An activation and a residual become part of the product before them."""
    for product in [node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]:
        *bias, x, w = product.args
        result = _value(product)
        if product.kwargs or not is_ours(result) or not result.is_floating_point() or result.dtype not in DTYPES:
            continue
        if any(_value(each).dtype != result.dtype for each in product.args) or (bias and _value(bias[0]).ndim != 1):
            continue
        nodes, activation, residual = _with_views([product]), None, None
        if (user := _only_user(nodes[-1])) and user.target in _ACTIVATIONS and not user.kwargs:
            nodes, activation = _with_views([*nodes, user]), _ACTIVATIONS[user.target]
        if (user := _only_user(nodes[-1])) and (residual := _residual(user, nodes[-1])):
            nodes.append(user)
        if (activation or residual) and _value(nodes[-1]).is_contiguous():
            size = next((node.args[1] for node in reversed(nodes) if node.target in _VIEWS), None)
            _replace(nodes, _finished_product, (x, w, bias[0] if bias else None, activation, residual, size))


def _with_views(nodes: list[Any]) -> list[Any]:
    user = _only_user(nodes[-1])
    return _with_views([*nodes, user]) if user and user.target in _VIEWS else nodes


def _residual(addition: Any, product: Any) -> Any:
    if addition.target is not aten.add.Tensor or addition.kwargs:
        return None
    other = addition.args[addition.args[0] is product]
    ours, theirs = _value(product), _value(other)
    is_alike = (
        is_ours(theirs) and theirs.dtype == ours.dtype and statically_known_true(sym_eq(theirs.shape, ours.shape))
    )
    return other if is_alike and other is not product else None


def _finished_product(x: Any, w: Any, bias: Any, activation: str | None, residual: Any, size: Any) -> Any:
    rows, columns = len(x), w.shape[1]
    bias = None if bias is None else bias.expand(columns)
    residual = None if residual is None else residual.reshape(rows, columns)
    x, w, bias, residual = operand_of((x, w, bias, residual))
    y = as_tensor(vg.linear(x, w.T, bias, activation=activation, residual=residual))
    return y if size is None else y.view(size)


def join_chains(graph: Any) -> None:
    """An elementwise step whose users are all in one chain joins that chain."""
    last_of: dict[Any, Any] = {}
    chains: dict[Any, list[Any]] = {}
    for node in filter(_rule_of, reversed(graph.nodes)):
        lasts = {last_of.get(user) for user in node.users}
        last_of[node] = (len(lasts) == 1 and lasts.pop()) or node
        chains.setdefault(last_of[node], []).append(node)
    for nodes in chains.values():
        if len(nodes) > 1:
            nodes.reverse()
            inputs = [each for node in nodes for each in node.all_input_nodes if each not in nodes]
            inputs = list(dict.fromkeys(inputs))
            _replace(nodes, _Chain(nodes, inputs).run, tuple(inputs))


def _rule_of(node: Any) -> Pointwise | None:
    result = _value(node)
    if not isinstance(node.target, type(aten.add.Tensor)) or not is_ours(result) or schema_of(node.target).is_mutable:
        return None
    tensors = [each for each in map(_value, (node, *node.all_input_nodes)) if isinstance(each, torch.Tensor)]
    if any(each.device != result.device or each.dtype not in DTYPES for each in tensors):
        return None
    if any(isinstance(each, complex) for each in node.args):
        return None
    name = schema_of(node.target).name.removeprefix("aten::")
    return CAST if name == "_to_copy" else POINTWISE.get(name)


class _Chain:
    def __init__(self, nodes: list[Any], inputs: list[Any]) -> None:
        graph = torch.fx.Graph()
        copies = {each: graph.placeholder(f"input_{place}") for place, each in enumerate(inputs)}
        self._inputs, self._steps = list(copies.values()), []
        for node in nodes:
            copies[node], rule = graph.node_copy(node, copies.__getitem__), _rule_of(node)
            assert rule
            # As in PyTorch's own compiler, a 16-bit result inside a chain is not rounded.
            dtype = None if rule.widens and _value(node).is_floating_point() else _value(node).dtype
            self._steps.append((copies[node], rule, rule.working_dtype(map_arg(node.args, _value)), dtype))

    def run(self, *inputs: Any) -> Any:
        result = expected_of(self, inputs, {})[0].new()
        operands = [defer(as_array(each)) if isinstance(each, torch.Tensor) else each for each in inputs]
        values = dict(zip(self._inputs, operands, strict=True))
        try:
            for node, rule, working_dtype, dtype in self._steps:
                chain = rule.chain(working_dtype, *map_arg((node.args, node.kwargs), values.__getitem__))
                values[node] = converted(chain, dtype) if dtype else chain
            converted(chain, result.dtype).call(as_array(result)).run()
        except REFUSALS:
            return self.call(inputs, {})
        return result

    def call(self, inputs: tuple[Any, ...], _: Any) -> Any:
        """One operator at a time, on the inputs' own device."""
        values = dict(zip(self._inputs, inputs, strict=True))
        for node, *_ in self._steps:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **{name: each for name, each in kwargs.items() if name != "device"})
        return values[node]
