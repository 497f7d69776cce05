"""Gives a group norm its activation, and holds convolutions to the memory order that was traced."""

from operator import getitem

import torch
from torch import Tensor
from torch.fx import Graph, Node

from vkgemm.torch._compat import map_tree
from vkgemm.torch._compiler.graphs import are_floats, aten, calls_of, only_user, replace, tensor_of, value_of
from vkgemm.torch._compiler.products import ACTIVATIONS
from vkgemm.torch._dispatch.signatures import tensors_in
from vkgemm.torch._fused.norms import group_norm


def _join_group_norms(graph: Graph) -> None:
    for norm in calls_of(graph, aten.native_group_norm.default):
        (x, weight, bias, *_, groups, eps), normed = norm.args, only_user(norm)
        is_plain = are_floats(*filter(None, (x, weight, bias))) and tensor_of(x).is_contiguous()
        if is_plain and normed and normed.target is getitem and normed.args[1] == 0:
            user = only_user(normed)
            activation = ACTIVATIONS.get(user.target) if user and not user.kwargs else None
            replace(user if user and activation else normed, group_norm.op, x, weight, bias, groups, eps, activation)


def contiguous(results: Tensor | tuple[Tensor | None, ...]) -> Tensor | tuple[Tensor | None, ...]:
    return map_tree(lambda each: each.contiguous() if isinstance(each, Tensor) else each, results)


def _keep_traced_order(graph: Graph) -> None:
    """Tracing takes an added device's convolutions to give contiguous results, and later views rely on that."""
    for node in calls_of(graph, aten.convolution.default, aten.convolution_backward.default):
        operands, results = (tensors_in(list(map(value_of, each))) for each in (node.all_input_nodes, [node]))
        if all(map(torch.Tensor.is_contiguous, results)) and not all(map(torch.Tensor.is_contiguous, operands)):
            with graph.inserting_after(node):
                ordered: Node = graph.call_function(contiguous, (node,))
            ordered.meta["val"] = value_of(node)
            node.replace_all_uses_with(ordered, lambda user: user.target is not contiguous)


REWRITES = (_join_group_norms, _keep_traced_order)
