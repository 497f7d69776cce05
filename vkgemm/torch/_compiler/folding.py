"""Takes the steps on weights alone, such as a norm's `1 + weight`, out of a recording, until a weight changes."""

import weakref
from collections.abc import Hashable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

import vkgemm as vg
from vkgemm._backend import Changes
from vkgemm.torch._compat import OpOverload, leaves, schema_of
from vkgemm.torch._compiler.graphs import (
    are_floats,
    aten,
    calls_of,
    erase_unused,
    insert,
    is_view,
    matched,
    replace,
    tensor_of,
    value_of,
)
from vkgemm.torch._device.handles import is_handle, weights_of
from vkgemm.torch._device.storages import memory_of
from vkgemm.torch._device.tensors import is_ours

LEAST_BUDGET, SHARE_OF_WEIGHTS = 4 << 20, 1 / 32  # for the results, in bytes


class _Step(NamedTuple):
    """A node of a graph of its own, whose placeholders stand for the sources."""

    node: Node
    sources: dict[Node, Tensor]

    def run(self) -> Tensor:
        def value(node: Node) -> Tensor:
            return self.sources[node] if node in self.sources else self._replace(node=node).run()

        assert callable(self.node.target)
        result: Tensor = self.node.target(*map_arg(self.node.args, value), **map_arg(self.node.kwargs, value))
        return result


class Folded:
    def __init__(self, node: Node, constants: dict[Node, Tensor]) -> None:
        graph, sources = Graph(), dict[Node, Tensor]()

        def copy(each: Node) -> Node:
            if each not in constants:
                return graph.node_copy(each, copy)
            sources[source := graph.placeholder("source")] = constants[each]
            return source

        self.step = _Step(copy(node), sources)
        self.result = self.step.run()


class Folds:
    """Those of one model's recordings, which share them."""

    def __init__(self) -> None:
        self._by_key = weakref.WeakValueDictionary[Hashable, Folded]()
        self._changes = Changes()

    def refresh(self) -> None:
        if self._changes.take():
            with torch.inference_mode(False), torch.no_grad():
                for each in list(self._by_key.values()):
                    each.result.copy_(each.step.run())

    def fold(self, graph: Graph, constants: dict[Node, Tensor]) -> list[Folded]:
        """Adds a placeholder for each result, after the graph's own. They last as long as the list."""
        _scale_weights_first(graph, constants)
        keys = _keys_of_constant_nodes(graph, constants)
        budget = max(
            LEAST_BUDGET, SHARE_OF_WEIGHTS * sum(_memory(each).nbytes for each in constants.values() if is_ours(each))
        )
        ends = [node for node in keys if node not in constants and not is_view(node) and _is_needed(node, keys)]
        found: dict[Node, Folded] = {}
        for node in sorted(ends, key=lambda each: tensor_of(each).nbytes):
            if (budget := budget - tensor_of(node).nbytes) >= 0:
                found[node] = self._by_key.get(keys[node]) or self._by_key.setdefault(
                    keys[node], self._new(node, constants)
                )
        first_step = next(node for node in graph.nodes if node.op != "placeholder")
        for place, node in enumerate(found):
            with graph.inserting_before(first_step):
                placeholder = graph.placeholder(f"folded_{place}")
            placeholder.meta["val"] = value_of(node)
            node.replace_all_uses_with(placeholder)
        graph.eliminate_dead_code()
        return list(found.values())

    def _new(self, node: Node, constants: dict[Node, Tensor]) -> Folded:
        folded = Folded(node, constants)
        for source in folded.step.sources.values():
            vars(source.untyped_storage())["must_stay"] = True  # or the watch would be on its old buffer
            self._changes.watch(_memory(source))
        return folded


def _memory(tensor: Tensor) -> vg.Array:
    return weights_of(tensor) if is_handle(tensor) else memory_of(tensor.untyped_storage())


def _scale_weights_first(graph: Graph, constants: dict[Node, Tensor]) -> None:
    """`x * weight * number` becomes `x * (weight * number)`. Only in float32, where the order hardly shows."""
    for node in calls_of(graph, aten.mul.Tensor):
        found = matched(node, (aten.mul.Tensor, (aten.mul.Tensor, "x", "weight"), "number"))
        if not (found and isinstance(found["number"], float) and found["weight"] in constants):
            continue
        x, weight = found["x"], cast(Node, found["weight"])
        is_wide = are_floats(x, weight) and tensor_of(x).dtype == tensor_of(weight).dtype == torch.float32
        if is_wide and not _is_written(weight) and not _is_written(cast(Node, x)):
            scaled = insert(node, value_of(weight), aten.mul.Tensor, weight, found["number"])
            replace(node, aten.mul.Tensor, x, scaled)
            erase_unused(node)


def _keys_of_constant_nodes(graph: Graph, constants: dict[Node, Tensor]) -> dict[Node, Hashable]:
    """Like steps on the same tensors have one key."""
    keys: dict[Node, Hashable] = {}
    for node in graph.nodes:
        inputs = node.all_input_nodes
        is_step = isinstance(node.target, OpOverload) and inputs and all(each in keys for each in inputs)
        if not (is_step or node in constants) or not is_ours(value_of(node)) or _is_written(node):
            continue
        operands = (keys[each] if isinstance(each, Node) else repr(each) for each in leaves((node.args, node.kwargs)))
        keys[node] = (node.target, *node.kwargs, *operands) if is_step else id(constants[node])
    return keys


def _users_through_views(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _users_through_views(user) if is_view(user) else [user]


def _is_written(node: Node) -> bool:
    """Whether it may be: by a step that writes any of its operands, or by whoever gets the graph's result."""
    return any(
        user.op == "output" or (isinstance(user.target, OpOverload) and schema_of(user.target).is_mutable)
        for user in _users_through_views(node)
    )


def _is_needed(node: Node, keys: dict[Node, Hashable]) -> bool:
    return any(user not in keys for user in _users_through_views(node))
