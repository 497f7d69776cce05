"""Runs the model on the next tokens of one cache, whose state is in slots."""

import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import GraphCache, next_power_of_two, round_up
from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.torch._device.faults import flag_of
from vkgemm.torch._device.tensors import as_array, as_tensor, optional_array
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.transformers._generation.runner import Runner
from vkgemm.transformers._generation.step_inputs import Inputs, Layout, layout_of, lead_of, token_axis
from vkgemm.transformers._state.cache import windows_of
from vkgemm.transformers._state.layer import Lease, Place, StateLayer
from vkgemm.transformers._state.recurrent_layer import RecurrentLayer
from vkgemm.transformers._state.slots import Slots
from vkgemm.transformers._state.undo import Undo, undoably

MOST_TOKENS = 512  # in one step, which bounds the memory for activations; but see `Runner.stretch`
FEWEST_PADDED = 16  # a prompt's last part is padded to a power of two, so that few sizes need recording
FEWEST_CONTINUED = 4  # the same for a few tokens after others, such as drafts, which come again and again
FEWEST_STAGED = 64  # of tokens, past which weights in the host's memory may be copied across
LEAST_CAPACITY = 256  # of all sequences together

_Step = tuple[Tensor, dict[int, Undo]]  # the hidden states, and what undoes the step in each recurrent layer


@dataclass
class _Room:
    """What goes with one set of slots, since it holds their addresses."""

    rings: dict[int, int]  # the room that each layer with a window needs
    graphs: GraphCache[Inputs, _Step] = field(default_factory=GraphCache)
    redos: GraphCache[dict[int, Undo], None] = field(default_factory=GraphCache)  # by the key of their step's graph
    last_captured: tuple[Hashable, dict[int, Undo], int] | None = None  # a step's key, its undos and its tokens


class SlotSteps:
    def __init__(self, runner: Runner, dtype: torch.dtype) -> None:
        self.runner, self._dtype = runner, dtype
        self._devices = [device_at(index_of(each)) for each in runner.devices]
        self.refused: set[frozenset[str]] = set()  # the names of inputs that the model cannot be recorded on
        self._rooms = weakref.WeakKeyDictionary[Slots, _Room]()
        self._spare: list[Slots] = []  # those of the last cache to go, whose graphs serve the next

    def run(self, inputs: Inputs, mask: Tensor | None, layers: dict[int, StateLayer]) -> Tensor:
        """The last hidden states of some tokens. A mask `[b, all tokens]` says which are not padding.

        If this raises `UnsupportedError`, the layers are as they were.
        """
        lead, start = lead_of(inputs), first_of(layers).token_count()
        batch, count = lead.shape[:2]
        if "position_ids" not in inputs:
            # PyTorch's own would plan anew for each start.
            positions = vg.arange(start, start + count, dtype=vg.int64, device=as_array(lead).device)
            inputs = inputs | {"position_ids": as_tensor(positions)[None]}
        recurrent = {index: each for index, each in layers.items() if isinstance(each, RecurrentLayer)}
        # As in transformers, recurrent layers take a single token for no padding.
        if mask is not None and count > 1 and recurrent:
            inputs = inputs | {"attention_mask": mask[:, start:]}
        most = max(MOST_TOKENS // next_power_of_two(batch), FEWEST_PADDED)
        # Tokens that may be taken back have steps of their own, since such a step keeps its layers' inputs.
        final = count - max((each.undoable_tokens(count) for each in recurrent.values()), default=0)
        ends = dict(pairwise([*_starts(final, most, self.runner.stretch), *range(final, count, most), count]))
        fewest = FEWEST_CONTINUED if start and count < FEWEST_PADDED else FEWEST_PADDED
        sizes = {first: _padded(end - first, fewest) for first, end in ends.items()}
        layouts = {size: layout_of(inputs, size) for size in sizes.values()}
        slots = self._slots_for(layers, lead, start + sum(sizes.values()))
        for each_layer in layers.values():
            each_layer.make_room(start + sum(sizes.values()))
        self.runner.folds.refresh()
        slots.set_mask(optional_array(mask))
        may_fail = not all(map(self.runner.has_recorded, layouts.values()))
        states = {layer: _copied(each) for layer, each in slots.states.items()} if may_fail and start else {}
        parts = []
        try:
            for first, size in sizes.items():
                slots.set_length(start + first)
                slots.length = None
                tokens, is_undoable = ends[first] - first, first >= final
                for recurrent_layer in recurrent.values():
                    recurrent_layer.prepare_step(is_undoable)
                part = inputs if tokens == count else _part(inputs, first, tokens)
                hidden, undos = self._step(slots, layouts[size], part, is_undoable)
                slots.length = start + first + size
                parts.append(hidden if tokens == size else hidden[:, :tokens])
                for index, undo in undos.items():
                    recurrent[index].remember(undo, start + first, tokens)
        except vg.UnsupportedError:
            for layer, each in states.items():
                slots.set_states(layer, each)
            raise
        for each_layer in layers.values():
            each_layer.length, each_layer.is_replayed = start + count, True
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _step(self, slots: Slots, layout: Layout, inputs: Inputs, is_undoable: bool) -> _Step:
        room, key, lead = self._rooms[slots], (layout, slots.is_masked, is_undoable), lead_of(inputs)
        graphs, device, room.last_captured = room.graphs, as_array(lead).device, None
        if not (graph := graphs.get(key)):
            buffers = {name: lead.new_zeros(shape, dtype=dtype) for name, shape, dtype in layout}
            graph = graphs.add(key, device, buffers, others=[each for each in self._devices if each is not device])
        run_cached(_fill, list(graph.inputs.values()), **inputs)
        if lead_of(graph.inputs).shape[1] > 1:
            slots.set_counts(lead.shape[1])

        def work(buffers: Inputs) -> _Step:
            step = partial(self.runner.step, buffers, slots)
            return undoably(slots, step) if is_undoable else (step(), {})

        # A graph would keep its own room for the weights that cross the bus, and save a long step no time.
        if not self.runner.has_recorded(layout) or (self.runner.is_bound_by_bus and lead.shape[1] > FEWEST_STAGED):
            return work(graph.inputs)
        with flag_of(device):
            hidden, undos = graph.run(work)
        if not graph.is_captured:
            return hidden, undos
        room.last_captured = key, undos, lead.shape[1]
        return hidden.clone(), undos

    def take_back(self, layers: dict[int, StateLayer], count: int) -> None:
        """Drops the last step's last tokens, but not all. One graph takes the recurrent layers back, side by side."""
        lease, length = first_of(layers).lease, first_of(layers).token_count() - count
        room = self._rooms.get(lease.slots) if lease and all(each.lease is lease for each in layers.values()) else None
        key, undos, tokens = (count and room and room.last_captured) or (None, {}, 0)
        if lease and room and undos:
            slots, (device, *others) = lease.slots, self._devices

            def redo(undos: dict[int, Undo]) -> None:
                for index, undo in undos.items():
                    undo.redo(slots.states[index], slots.bounds_for(index, tokens))

            slots.set_counts(tokens - count)
            (room.redos.get(key) or room.redos.add(key, device, undos, others=others)).run(redo)
        for index, each in layers.items():
            if index in undos and isinstance(each, RecurrentLayer):
                each.settle_at(length)
            else:
                each.crop(-count)

    def _slots_for(self, layers: dict[int, StateLayer], lead: Tensor, needed: int) -> Slots:
        lease, batch = first_of(layers).lease, len(lead)
        is_whole = lease and lease.slots in self._rooms and all(each.lease is lease for each in layers.values())
        if lease and is_whole and lease.slots.batch == batch and lease.slots.capacity >= needed:
            return lease.slots
        capacity = max(next_power_of_two(needed), LEAST_CAPACITY // next_power_of_two(batch))
        longest = MOST_TOKENS * self.runner.stretch
        rings = {index: round_up(window, FEWEST_PADDED) + longest for index, window in windows_of(layers).items()}
        slots = self._spare.pop() if self._spare else None
        if not (
            slots
            and slots in self._rooms  # not if their cache was in a cycle: the collector has finalized what they held
            and (slots.batch, self._rooms[slots].rings) == (batch, rings)
            and capacity <= slots.capacity <= 4 * capacity
        ):
            del slots  # first, to make room
            devices = [device_at(index_of(each)) for each in self.runner.layer_devices]
            slots = Slots(devices, batch, capacity, rings, set(self.runner.latents))
            self._rooms[slots] = _Room(rings)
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


def _starts(count: int, most: int, stretch: int) -> Iterator[int]:
    """Of a prompt's parts. Those longer than `most` are never padded."""
    start = 0
    while start < count:
        yield start
        start += most * min(stretch, max(next_power_of_two((count - start) // most + 1) // 2, 1))


def _padded(tokens: int, fewest: int) -> int:
    return tokens if tokens == 1 else max(next_power_of_two(tokens), fewest)


def _part(inputs: Inputs, first: int, count: int) -> Inputs:
    return {name: each.narrow(token_axis(name, each), first, count) for name, each in inputs.items()}


def _fill(buffers: list[Tensor], **inputs: Tensor) -> None:
    for buffer, (name, given) in zip(map(as_array, buffers), inputs.items(), strict=True):
        axis = token_axis(name, given)
        rows, count = (slice(None),) * axis, given.shape[axis]
        if count < buffer.shape[axis]:
            buffer[(*rows, slice(count, None))] = 0
        buffer[(*rows, slice(count))] = as_array(given)
