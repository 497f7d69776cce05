"""Runs a traced graph as one submission, from the second time that it sees the same sizes."""

import threading
import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

import vkgemm as vg
from vkgemm._backend import CachedGraph, GraphCache
from vkgemm.torch._compiler.graphs import aten, calls_of, value_of
from vkgemm.torch._device.devices import device_at
from vkgemm.torch._device.errors import with_torch_errors
from vkgemm.torch._device.faults import flag_of
from vkgemm.torch._device.handles import is_handle
from vkgemm.torch._device.tensors import empty_strided, is_ours, span_of, tensor_over
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.torch._dispatch.signatures import tensors_in

MOST_SIZES = 8  # of one graph, each with the memory of its own temporaries


def is_repeatable(graph: Graph) -> bool:
    """Whether a graph's work depends on nothing but its inputs' sizes, and their contents on one device."""
    tensors = {node: tensors_in(value_of(node)) for node in graph.nodes}
    devices = {each.device for found in tensors.values() for each in found}
    draws = any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in graph.nodes)
    ends = (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes)
    is_on_device = all(is_ours(each) for node in ends for each in tensors[node])
    return is_on_device and len(devices - {torch.device("cpu")}) == 1 and not draws


class _Inputs:
    """Where a graph finds its inputs, by their places: those that stay as they are, and the others in copies."""

    def __init__(self) -> None:
        self.addresses: dict[int, int] = {}  # no two storages that are alive have one address
        self.copies: dict[int, Tensor] = {}
        self.watchers: list[weakref.ref[torch.UntypedStorage]] = []

    def unmoved(self, tensors: dict[int, Tensor]) -> dict[int, int]:
        return {place: address for place, address in self.addresses.items() if tensors[place].data_ptr() == address}


class _View(NamedTuple):
    """A result of a captured graph."""

    source: int  # a place among the inputs, and then among the graph's own storages
    dtype: torch.dtype
    offset: int  # in bytes, from the start of that input or storage
    size: tuple[int, ...]
    stride: tuple[int, ...]

    def of(self, source: Tensor) -> Tensor:
        offset = (int(source.storage_offset()) * source.itemsize + self.offset) // self.dtype.itemsize
        return tensor_over(source.untyped_storage(), self.dtype).as_strided(self.size, self.stride, offset)


class _Outputs(NamedTuple):
    values: Sequence[object]  # a `_View` for each tensor, once the graph is captured
    storages: Sequence[Tensor] = ()  # the graph's own, which its next replay overwrites


class Replayer:
    def __init__(self, module: GraphModule) -> None:
        self._module = partial(run_cached, module)  # so a new cache, which needs a new capture, needs no planning
        self._lock, self._can_capture = threading.Lock(), True
        inputs, copies = module.graph.find_nodes(op="placeholder"), calls_of(module.graph, aten.copy_.default)
        self._written = {inputs.index(each.args[0]) for each in copies if each.args[0] in inputs}
        self._graphs = GraphCache[_Inputs, _Outputs](MOST_SIZES)

    @with_torch_errors
    def __call__(self, inputs: list[object]) -> object:
        tensors = {place: each for place, each in enumerate(inputs) if isinstance(each, Tensor) and each.numel()}
        if not (self._can_capture and tensors):
            return self._module(*inputs)
        key = tuple(map(_key_of, inputs))
        with self._lock:
            if (graph := self._graphs.get(key)) and self._serves(graph, key, tensors):
                try:
                    return self._replay(graph, inputs, tensors)
                except (vg.VkgemmError, torch.OutOfMemoryError):
                    if graph.is_captured:
                        raise
                    self._can_capture = False  # as when a step reads a value. A capture has run nothing
            graph = self._graphs.add(key, device_at(next(iter(tensors.values())).get_device()), _Inputs())
            results = graph.run(lambda _: _Outputs(self._module(*inputs))).values
            graph.inputs.addresses = {
                place: each.data_ptr() for place, each in tensors.items()
            }  # once weights have moved
            return results

    def _serves(self, graph: CachedGraph[_Inputs, _Outputs], key: Hashable, tensors: dict[int, Tensor]) -> bool:
        """Whether a graph can take these inputs. Before its capture, this settles which of them it copies."""
        kept, unmoved = graph.inputs, graph.inputs.unmoved(tensors)
        if graph.is_captured:
            return len(unmoved) == len(kept.addresses)
        if not kept.addresses or not self._written <= unmoved.keys():
            return False
        graphs = weakref.ref(self._graphs)  # a cycle would keep the graph's memory until a collection

        def drop(_: object) -> None:
            if cache := graphs():
                cache.drop(key)

        kept.addresses, moving = unmoved, {place: x for place, x in tensors.items() if place not in unmoved}
        kept.watchers = [weakref.ref(tensors[place].untyped_storage(), drop) for place in unmoved]
        kept.copies = {place: empty_strided(x.shape, x.stride(), x.dtype, x.device) for place, x in moving.items()}
        return True

    def _replay(
        self, graph: CachedGraph[_Inputs, _Outputs], inputs: list[object], tensors: dict[int, Tensor]
    ) -> object:
        def capture(kept: _Inputs) -> _Outputs:
            given = [kept.copies.get(place, each) for place, each in enumerate(inputs)]
            return _described(self._module(*given), given)

        for place, copy in graph.inputs.copies.items():
            _span(copy).copy_(_span(tensors[place]))
        with flag_of(graph.devices[0]):
            outputs = graph.run(capture)
        sources = [*inputs, *(each.clone() for each in outputs.storages)]
        return [
            each.of(cast(Tensor, sources[each.source])) if isinstance(each, _View) else each for each in outputs.values
        ]


def _key_of(value: object) -> Hashable:
    """Layers that are compiled one by one share a graph, and must not take turns through copies of their weights."""
    if type(value) is torch.nn.Parameter or is_handle(value):
        return id(value)  # PyTorch traces again if its shape changes
    return (value.shape, value.stride()) if isinstance(value, Tensor) else value


def _span(tensor: Tensor) -> Tensor:
    """All the memory from a tensor's first element to its last."""
    return tensor.as_strided((span_of(tensor.shape, tensor.stride()),), (1,))


def _described(results: Sequence[object], inputs: list[object]) -> _Outputs:
    storages: list[Tensor] = []

    def view_of(result: Tensor) -> _View:
        for place, source in enumerate((*inputs, *storages)):
            if isinstance(source, Tensor) and source.untyped_storage() is result.untyped_storage():
                offset = result.storage_offset() * result.itemsize - source.storage_offset() * source.itemsize
                return _View(place, result.dtype, int(offset), result.shape, result.stride())
        storages.append(tensor_over(result.untyped_storage(), torch.uint8))
        return view_of(result)

    return _Outputs([view_of(each) if isinstance(each, Tensor) else each for each in results], storages)
