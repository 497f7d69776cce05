"""Runs a traced graph as one submission, from the second time that it sees the same sizes."""

import threading
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch

import vkgemm as vg
from vkgemm.torch._compat import leaves
from vkgemm.torch._device import faults as _bounds
from vkgemm.torch._device.devices import device_at
from vkgemm.torch._device.tensors import empty_strided, is_ours, span_of, tensor_over
from vkgemm.torch._dispatch.dispatch_cache import run_shortcut
from vkgemm.torch._quantization.tensor import is_handle

MOST_SIZES = 8  # of one graph, each with the memory of its own temporaries


def is_repeatable(graph: Any) -> bool:
    """Whether its work depends on nothing but its inputs' sizes, and their contents on one device."""
    tensors = {node: [each for each in leaves(node.meta.get("val")) if torch.is_tensor(each)] for node in graph.nodes}
    devices = {each.device for found in tensors.values() for each in found}
    draws = any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in graph.nodes)
    ends = (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes)
    is_on_device = all(is_ours(each) for node in ends for each in tensors[node])
    return is_on_device and len(devices - {torch.device("cpu")}) == 1 and not draws


def _span(tensor: Any) -> Any:
    """All the memory from its first element to its last."""
    return tensor.as_strided((span_of(tensor.shape, tensor.stride()),), (1,))


class _Output(NamedTuple):
    source: int  # a place among the inputs, and then among the graph's own storages
    dtype: Any
    offset: int  # in bytes, from the start of that input or storage
    size: tuple[int, ...]
    stride: tuple[int, ...]


class _Recording:
    """It reads the inputs that stay in place where they are, and the others from copies."""

    def __init__(self, module: Any, inputs: list[Any], moving: list[int], device: vg.Device) -> None:
        self._device = device
        self._copies = {i: empty_strided(x.shape, x.stride(), x.dtype, x.device) for i in moving for x in [inputs[i]]}
        given = [self._copies.get(place, each) for place, each in enumerate(inputs)]
        with device.capture() as self._graph:
            results = module(*given)
        self._storages: list[Any] = []
        self._outputs = [self._described(each, given) if torch.is_tensor(each) else each for each in results]

    def _described(self, result: Any, given: list[Any]) -> _Output:
        def shares(each: Any) -> bool:
            return torch.is_tensor(each) and each.untyped_storage() is result.untyped_storage()

        if not any(map(shares, (*given, *self._storages))):
            self._storages.append(tensor_over(result.untyped_storage(), torch.uint8))
        place, source = next(each for each in enumerate((*given, *self._storages)) if shares(each[1]))
        offset = result.storage_offset() * result.itemsize - source.storage_offset() * source.itemsize
        return _Output(place, result.dtype, offset, result.shape, result.stride())

    def replay(self, inputs: list[Any]) -> list[Any]:
        for place, copy in self._copies.items():
            _span(copy).copy_(_span(inputs[place]))
        self._graph.replay()
        _bounds.expect_checks(self._device)
        sources = [*inputs, *(each.clone() for each in self._storages)]  # the next replay overwrites them
        return [_viewed(sources[each.source], each) if isinstance(each, _Output) else each for each in self._outputs]


def _viewed(source: Any, output: _Output) -> Any:
    offset = (source.storage_offset() * source.itemsize + output.offset) // output.dtype.itemsize
    return tensor_over(source.untyped_storage(), output.dtype).as_strided(output.size, output.stride, offset)


class _Seen:
    """Where each input was at the last call with these sizes. The recording goes when any that it reads does."""

    def __init__(self, inputs: list[Any], places: list[int]) -> None:
        self.recording: _Recording | None = None
        self.was_recorded = False
        weak_self = weakref.ref(self)  # a cycle would keep the recording's memory until a collection

        def drop(_: Any) -> None:
            if seen := weak_self():
                seen.recording = None

        self._addresses = {place: inputs[place].data_ptr() for place in places}
        self._storages = [weakref.ref(inputs[place].untyped_storage(), drop) for place in places]

    def unmoved(self, inputs: list[Any]) -> list[int]:
        """No two storages that are alive have one address."""
        return [place for place, address in self._addresses.items() if inputs[place].data_ptr() == address]

    def can_replay(self, inputs: list[Any]) -> bool:
        return len(self.unmoved(inputs)) == len(self._addresses)


def _filled(inputs: list[Any]) -> list[int]:
    return [place for place, each in enumerate(inputs) if torch.is_tensor(each) and each.numel()]


def _key_of(value: Any) -> Any:
    """Layers that are compiled one by one share a graph, and must not take turns through copies of their weights."""
    if type(value) is torch.nn.Parameter or is_handle(value):
        return id(value)  # PyTorch traces again if its shape changes
    return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else value


class Replayer:
    def __init__(self, module: Any) -> None:
        # So a new cache, which needs a new recording, needs no planning.
        self._module = partial(run_shortcut, module)
        self._lock, self._can_capture = threading.Lock(), True
        copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        inputs = module.graph.find_nodes(op="placeholder")
        self._written = {inputs.index(each.args[0]) for each in copies if each.args[0] in inputs}
        self._seen: dict[Hashable, _Seen] = {}

    def __call__(self, inputs: list[Any]) -> Any:
        if not self._can_capture:
            return self._module(*inputs)
        key = tuple(map(_key_of, inputs))
        with self._lock:
            if recording := self._recording_for(key, inputs):
                return recording.replay(inputs)
            results = self._module(*inputs)
            self._seen[key] = _Seen(inputs, _filled(inputs))  # only now, since the run may have moved weights
            return results

    def _recording_for(self, key: Hashable, inputs: list[Any]) -> _Recording | None:
        last = self._seen.pop(key, None)
        if len(self._seen) >= MOST_SIZES:
            del self._seen[next(iter(self._seen))]
        if last and (recording := last.recording) and last.can_replay(inputs):
            self._seen[key] = last
            return recording
        unmoved = last.unmoved(inputs) if last and not last.was_recorded else None
        tensors = _filled(inputs)
        if unmoved is None or not tensors or not self._written <= set(unmoved):
            return None
        seen = self._seen[key] = _Seen(inputs, unmoved)
        try:
            device = device_at(inputs[tensors[0]].get_device())
            seen.recording = _Recording(self._module, inputs, sorted({*tensors} - {*unmoved}), device)
        except (vg.VkgemmError, torch.OutOfMemoryError):  # as when a step reads a value. A capture has run nothing
            self._can_capture = False
        seen.was_recorded = True
        return seen.recording
