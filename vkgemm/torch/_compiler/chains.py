"""Makes one dispatch of each run of elementwise steps."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import torch
from torch.fx import Graph, Node

import vkgemm as vg
from vkgemm._backend import defer
from vkgemm.torch._compat import OpOverload, map_tree, schema_of
from vkgemm.torch._compiler.graphs import replace, tensor_of, value_of
from vkgemm.torch._device.tensors import DTYPES, as_array, converted, is_ours
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.torch._dispatch.pointwise import CAST, Pointwise
from vkgemm.torch._dispatch.shape_inference import infer_result
from vkgemm.torch._dispatch.signatures import Args, Kwargs, tensors_in
from vkgemm.torch._ops.pointwise import POINTWISE


def join_chains(graph: Graph) -> None:
    """An elementwise step whose users are all in one chain joins that chain."""
    last_of: dict[Node, Node] = {}
    chains: dict[Node, list[tuple[Node, Pointwise]]] = {}
    for node in reversed(graph.nodes):
        if rule := _rule_of(node):
            lasts = {last_of.get(user) for user in node.users}
            last_of[node] = (lasts.pop() if len(lasts) == 1 else None) or node
            chains.setdefault(last_of[node], []).append((node, rule))
    for last, steps in chains.items():
        if len(steps) > 1:
            rules = dict(reversed(steps))
            inputs = list(dict.fromkeys(each for node in rules for each in node.all_input_nodes if each not in rules))
            replace(last, _Chain(rules, inputs).run, *inputs)


def _rule_of(node: Node) -> Pointwise | None:
    result = value_of(node)
    if not isinstance(node.target, OpOverload) or not is_ours(result) or schema_of(node.target).is_mutable:
        return None
    tensors = tensors_in([value_of(each) for each in (node, *node.all_input_nodes)])
    if any(each.device != result.device or each.dtype not in DTYPES for each in tensors):
        return None
    if any(isinstance(each, complex) for each in node.args):
        return None
    name = schema_of(node.target).name.removeprefix("aten::")
    return CAST if name == "_to_copy" else POINTWISE.get(name)


class _Step(NamedTuple):
    node: Node
    rule: Pointwise
    working_dtype: torch.dtype
    rounded_to: torch.dtype | None

    def operands(self, values: Mapping[Node, object]) -> tuple[Args, Kwargs]:
        given = (tuple(self.node.args), dict(self.node.kwargs))
        return map_tree(lambda each: values[each] if isinstance(each, Node) else each, given)


class _Chain:
    def __init__(self, rules: dict[Node, Pointwise], inputs: list[Node]) -> None:
        graph = Graph()
        copies = {each: graph.placeholder(f"input_{place}") for place, each in enumerate(inputs)}
        self._inputs, self._steps = list(copies.values()), list[_Step]()
        for node, rule in rules.items():
            copies[node], result = graph.node_copy(node, copies.__getitem__), tensor_of(node)
            # As in PyTorch's own compiler, a 16-bit result inside a chain is not rounded.
            rounded_to = None if rule.widens and result.is_floating_point() else result.dtype
            self._steps.append(
                _Step(copies[node], rule, rule.working_dtype(list(map(value_of, node.args))), rounded_to)
            )

    def run(self, *inputs: object) -> object:
        return run_cached(self._plan_and_run, *inputs)

    def _plan_and_run(self, *inputs: object) -> object:
        operands = [defer(as_array(each)) if isinstance(each, torch.Tensor) else each for each in inputs]
        values = dict(zip(self._inputs, operands, strict=True))
        try:
            result = infer_result(self, inputs, {}).new()
            for step in self._steps:
                chain = step.rule.chain(step.working_dtype, *step.operands(values))
                values[step.node] = converted(chain, step.rounded_to) if step.rounded_to else chain
            converted(chain, result.dtype).call(as_array(result)).run()
        except vg.UnsupportedError:
            return self.call(inputs, {})
        return result

    def call(self, inputs: Args, _: Kwargs) -> object:
        """Runs one operator at a time, on the inputs' own device."""
        values = dict(zip(self._inputs, inputs, strict=True))
        for step in self._steps:
            args, kwargs = step.operands(values)
            kwargs = {name: each for name, each in kwargs.items() if name != "device"}
            values[step.node] = cast(OpOverload, step.node.target)(*args, **kwargs)
        return values[step.node]
