"""Makes one dispatch of each run of elementwise steps."""

from typing import Any

import torch
from torch.fx.node import map_arg

from vkgemm._ops.general.expression import defer
from vkgemm.torch._compat import schema_of
from vkgemm.torch._compiler.graphs import aten, replace, value_of
from vkgemm.torch._device.tensors import DTYPES, as_array, converted, is_ours
from vkgemm.torch._dispatch.dispatch_cache import run_shortcut
from vkgemm.torch._dispatch.pointwise import CAST, Pointwise
from vkgemm.torch._dispatch.runners import REFUSALS
from vkgemm.torch._dispatch.shape_inference import expected_of
from vkgemm.torch._ops.pointwise import POINTWISE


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
            replace(nodes[-1], _Chain(nodes, inputs).run, *inputs)


def _rule_of(node: Any) -> Pointwise | None:
    result = value_of(node)
    if not isinstance(node.target, type(aten.add.Tensor)) or not is_ours(result) or schema_of(node.target).is_mutable:
        return None
    tensors = [each for each in map(value_of, (node, *node.all_input_nodes)) if isinstance(each, torch.Tensor)]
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
            dtype = None if rule.widens and value_of(node).is_floating_point() else value_of(node).dtype
            self._steps.append((copies[node], rule, rule.working_dtype(map_arg(node.args, value_of)), dtype))

    def run(self, *inputs: Any) -> Any:
        return run_shortcut(self._plan_and_run, *inputs)

    def _plan_and_run(self, *inputs: Any) -> Any:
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
