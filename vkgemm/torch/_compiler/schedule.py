"""The order of a graph's steps. A dispatch waits for the last only if it needs its result."""

import torch
from torch.fx import Graph

from vkgemm.torch._compat import OpOverload, schema_of
from vkgemm.torch._compiler.graphs import value_of
from vkgemm.torch._device.tensors import is_ours

MOST_HOISTED = 1 << 16  # elements of one result, which then lives for longer


def hoist_steps_on_weights(graph: Graph) -> None:
    """Moves small steps on inputs alone, such as a norm's `1 + weight`, to the start, where none waits for another.

    They still run at each call, since nothing says that a weight has not been written.
    """
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in list(graph.nodes):
        op, result, inputs = node.target, value_of(node), node.all_input_nodes
        is_pure = isinstance(op, OpOverload) and not schema_of(op).is_mutable and torch.Tag.pointwise in op.tags
        is_small = is_ours(result) and isinstance(count := result.numel(), int) and count <= MOST_HOISTED
        if is_pure and is_small and node is not first and all(each.op == "placeholder" for each in inputs):
            first.prepend(node)
