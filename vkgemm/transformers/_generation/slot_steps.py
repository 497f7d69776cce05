"""Runs the model on the next tokens of one cache, whose state is in slots."""

import weakref
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import GraphCache, next_power_of_two
from vkgemm.torch._device.faults import flag_of
from vkgemm.torch._device.tensors import as_array
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.transformers._generation.runner import Runner
from vkgemm.transformers._state.layer import Lease, Place, StateLayer
from vkgemm.transformers._state.slots import Slots

MOST_TOKENS = 512  # in one step, which bounds the memory for activations
FEWEST_PADDED = 16  # a prompt's last part is padded to a power of two, so that few sizes need recording
LEAST_CAPACITY = 1024  # of all sequences together


class _Room(NamedTuple):
    """What goes with one set of slots, since it holds their addresses."""

    graphs: GraphCache[tuple[Tensor, Tensor], Tensor]  # the inputs are the ids and their positions
    mask: vg.Array  # `[batch, capacity]`


class SlotSteps:
    def __init__(self, runner: Runner, dtype: torch.dtype) -> None:
        self.runner, self._dtype = runner, dtype
        self._rooms = weakref.WeakKeyDictionary[Slots, _Room]()
        self._spare: list[Slots] = []  # those of the last cache to go, whose graphs serve the next

    def run(self, ids: Tensor, positions: Tensor | None, mask: Tensor | None, layers: dict[int, StateLayer]) -> Tensor:
        """The last hidden states of ids `[b, tokens]`. A mask `[b, all tokens]` says which keys count.

        If this raises `UnsupportedError`, the layers are as they were.
        """
        (batch, count), start = ids.shape, first_of(layers).token_count()
        if positions is None:
            positions = torch.arange(start, start + count, device=ids.device)[None]
        most = max(MOST_TOKENS // next_power_of_two(batch), FEWEST_PADDED)
        sizes = {first: _padded(min(count - first, most)) for first in range(0, count, most)}
        slots = self._slots_for(layers, ids, start + sum(sizes.values()))
        slots.mask = None if mask is None else self._rooms[slots].mask
        if slots.mask is not None and mask is not None:
            slots.mask[:, : start + count] = as_array(mask)
        may_fail = not all(self.runner.has_recorded((batch, size)) for size in sizes.values())
        states = {layer: _copied(each) for layer, each in slots.states.items()} if may_fail and start else {}
        parts = []
        try:
            for first, size in sizes.items():
                slots.set_length(start + first)
                chosen = (
                    (ids, positions) if count <= most else (each[:, first : first + most] for each in (ids, positions))
                )
                slots.length = None
                hidden = self._step(slots, size, *chosen)
                slots.length = start + first + size
                parts.append(hidden if first + size <= count else hidden[:, : count - first])
        except vg.UnsupportedError:
            for layer, each in states.items():
                slots.set_states(layer, each)
            raise
        for each_layer in layers.values():
            each_layer.length, each_layer.is_replayed = start + count, True
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _step(self, slots: Slots, size: int, ids: Tensor, positions: Tensor) -> Tensor:
        graphs, key = self._rooms[slots].graphs, (size, slots.mask is None)
        if not (graph := graphs.get(key)):
            graph = graphs.add(key, slots.device, (ids.new_zeros(len(ids), size), ids.new_zeros(len(ids), size)))
        run_cached(_fill, *graph.inputs, ids, positions)
        if size > 1:
            slots.counts[...] = ids.shape[1]
        if not self.runner.has_recorded((len(ids), size)):
            return self.runner.step(*graph.inputs, slots)
        with flag_of(slots.device):
            hidden = graph.run(lambda inputs: self.runner.step(*inputs, slots))
        return hidden.clone() if graph.is_captured else hidden

    def _slots_for(self, layers: dict[int, StateLayer], ids: Tensor, needed: int) -> Slots:
        lease, batch = first_of(layers).lease, len(ids)
        is_whole = lease and lease.slots in self._rooms and all(each.lease is lease for each in layers.values())
        if lease and is_whole and lease.slots.batch == batch and lease.slots.capacity >= needed:
            return lease.slots
        capacity = max(next_power_of_two(needed), LEAST_CAPACITY // next_power_of_two(batch))
        slots = self._spare.pop() if self._spare else None
        if not (slots and slots.batch == batch and capacity <= slots.capacity <= 4 * capacity):
            del slots  # first, to make room
            slots = Slots(len(self.runner.formats), batch, capacity, as_array(ids).device)
            self._rooms[slots] = _Room(GraphCache(), vg.zeros((batch, capacity), vg.bool, device=slots.device))
        slots.set_length(0)
        new, slots.length = Lease(slots, partial(_keep, self._spare, slots)), None
        for index, layer in layers.items():
            layer.enter_slots(Place(new, index, self._dtype), self.runner.formats[index])
        slots.length = first_of(layers).length
        return slots


def first_of(layers: dict[int, StateLayer]) -> StateLayer:
    return next(iter(layers.values()))


def _copied(states: dict[str, vg.Array]) -> dict[str, vg.Array]:
    return {name: each.astype(each.dtype) for name, each in states.items()}


def _keep(spare: list[Slots], slots: Slots) -> None:
    spare[:] = [slots]


def _padded(tokens: int) -> int:
    return tokens if tokens == 1 else max(next_power_of_two(tokens), FEWEST_PADDED)


def _fill(ids_buffer: Tensor, positions_buffer: Tensor, ids: Tensor, positions: Tensor) -> None:
    for buffer, given in (map(as_array, each) for each in ((ids_buffer, ids), (positions_buffer, positions))):
        if given.shape[1] < buffer.shape[1]:
            buffer[:, given.shape[1] :] = 0
        buffer[:, : given.shape[1]] = given
