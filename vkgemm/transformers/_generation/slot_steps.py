"""Runs the model on the next tokens of one cache, whose keys and values are in slots."""

import weakref
from functools import partial

import torch
from torch import Tensor

from vkgemm._backend import GraphCache, next_power_of_two
from vkgemm.torch._device.faults import flag_of
from vkgemm.torch._device.tensors import as_array
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.transformers._generation.runner import Runner
from vkgemm.transformers._state.cache import Lease, SlotLayer
from vkgemm.transformers._state.slots import Slots

MOST_TOKENS = 512  # in one step, which bounds the memory for activations
FEWEST_PADDED = 16  # a prompt's last part is padded to a power of two, so that few sizes need recording
LEAST_CAPACITY = 1024  # of all sequences together

_Graphs = GraphCache[tuple[Tensor, Tensor], Tensor]  # by their tokens; the inputs are the ids and their positions


class SlotSteps:
    def __init__(self, runner: Runner, dtype: torch.dtype) -> None:
        self.runner, self._dtype = runner, dtype
        self._graphs = weakref.WeakKeyDictionary[Slots, _Graphs]()  # which hold the slots' addresses
        self._spare: list[Slots] = []  # those of the last cache to go, whose graphs serve the next

    def run(self, ids: Tensor, positions: Tensor | None, layers: list[SlotLayer]) -> Tensor:
        """The last hidden states of ids `[b, tokens]`. If this raises, the layers hold the tokens that they held."""
        (batch, count), start = ids.shape, layers[0].get_seq_length()
        if positions is None:
            positions = torch.arange(start, start + count, device=ids.device)[None]
        most = max(MOST_TOKENS // next_power_of_two(batch), FEWEST_PADDED)
        sizes = {first: _padded(min(count - first, most)) for first in range(0, count, most)}
        slots, parts = self._slots_for(layers, ids, start + sum(sizes.values())), []
        for first, size in sizes.items():
            slots.set_length(start + first)
            chosen = (ids, positions) if count <= most else (each[:, first : first + most] for each in (ids, positions))
            slots.length = None
            hidden = self._step(slots, size, *chosen)
            slots.length = start + first + size
            parts.append(hidden if first + size <= count else hidden[:, : count - first])
        hidden = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        for layer in layers:
            layer.length, layer.is_replayed = start + count, True
        return hidden

    def _step(self, slots: Slots, size: int, ids: Tensor, positions: Tensor) -> Tensor:
        graphs = self._graphs[slots]
        if not (graph := graphs.get(size)):
            graph = graphs.add(size, slots.device, (ids.new_zeros(len(ids), size), ids.new_zeros(len(ids), size)))
        run_cached(_fill, *graph.inputs, ids, positions)
        if not self.runner.has_recorded(graph.inputs[0]):
            return self.runner.step(*graph.inputs, slots)
        with flag_of(slots.device):
            hidden = graph.run(lambda inputs: self.runner.step(*inputs, slots))
        return hidden.clone() if graph.is_captured else hidden

    def _slots_for(self, layers: list[SlotLayer], ids: Tensor, needed: int) -> Slots:
        lease, batch = layers[0].lease, len(ids)
        is_whole = lease and lease.slots in self._graphs and all(each.lease is lease for each in layers)
        if lease and is_whole and lease.slots.batch == batch and lease.slots.capacity >= needed:
            return lease.slots
        capacity = max(next_power_of_two(needed), LEAST_CAPACITY // next_power_of_two(batch))
        slots = self._spare.pop() if self._spare else None
        if not (slots and slots.batch == batch and capacity <= slots.capacity <= 4 * capacity):
            del slots  # first, to make room
            slots = Slots(len(layers), batch, capacity, as_array(ids).device)
            self._graphs[slots] = _Graphs()
        slots.set_length(0)
        new, slots.length = Lease(slots, partial(_keep, self._spare, slots)), None
        for index, layer in enumerate(layers):
            layer.enter_slots(new, index, self.runner.formats[index], self._dtype)
        slots.length = layers[0].length
        return slots


def _keep(spare: list[Slots], slots: Slots) -> None:
    spare[:] = [slots]


def _padded(tokens: int) -> int:
    return tokens if tokens == 1 else max(next_power_of_two(tokens), FEWEST_PADDED)


def _fill(ids_buffer: Tensor, positions_buffer: Tensor, ids: Tensor, positions: Tensor) -> None:
    for buffer, given in (map(as_array, each) for each in ((ids_buffer, ids), (positions_buffer, positions))):
        if given.shape[1] < buffer.shape[1]:
            buffer[:, given.shape[1] :] = 0
        buffer[:, : given.shape[1]] = given
