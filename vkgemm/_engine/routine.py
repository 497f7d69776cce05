"""Traced work, queued again on other buffers with no checks and no planning.

A graph replays the same addresses. A routine takes new ones, so it costs the host one dispatch for each of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vkgemm._engine.array import Array
from vkgemm._engine.device import Device
from vkgemm._engine.program import Program
from vkgemm._engine.trace import Place, Trace, place_of
from vkgemm._runtime.blocks import Buffer

_NO_BUFFER = 0  # the slot of immediate and absent operands

Start = tuple[Buffer, int]


class ForeignBufferError(Exception):
    """The work used a buffer that was neither an input nor its own."""


class _Step(NamedTuple):
    program: Program | None
    places: list[tuple[int, int]]  # a slot, and an offset from its start
    new: list[tuple[int, int]]  # the slots that it is the first to use, and their sizes
    done: list[int]  # the temporaries that it is the last to use


class Routine:
    def __init__(self, device: Device, trace: Trace, inputs: Sequence[Start], outputs: Sequence[Array]) -> None:
        """Later inputs must have the layouts of these, and share buffers just as these do."""
        self.device, self._programs = device, device._programs
        slots: dict[int | None, tuple[int, int]] = {None: (_NO_BUFFER, 0)}
        for slot, (buffer, start) in enumerate(inputs, 1):
            slots.setdefault(buffer.serial, (slot, start))
        self._own_count = 0  # its own buffers' slots follow the inputs'

        def slot_of(place: Place, new: list[tuple[int, int]]) -> tuple[int, int]:
            if place.serial is not None and place.serial not in slots:
                if place.serial < trace.first_serial:
                    raise ForeignBufferError
                self._own_count += 1
                slots[place.serial] = len(inputs) + self._own_count, 0
                new.append((slots[place.serial][0], place.size))
            slot, start = slots[place.serial]
            return slot, place.offset - start

        self.steps: list[_Step] = []
        for program, places in trace.events:
            new: list[tuple[int, int]] = []
            self.steps.append(_Step(program, [slot_of(each, new) for each in places], new, []))
        self._unwritten: list[tuple[int, int]] = []
        self._outputs = [
            (*slot_of(place_of(each._buffer, each._offset), self._unwritten), each._layout) for each in outputs
        ]
        last_users = {slot: step for step in self.steps for slot, _ in step.places if slot > len(inputs)}
        for slot in last_users.keys() - {slot for slot, *_ in self._outputs}:
            last_users[slot].done.append(slot)

    @property
    def is_current(self) -> bool:
        """The device drops its programs when it finds better ones, or distrusts a kernel."""
        return self._programs is self.device._programs

    def run(self, inputs: Sequence[Start]) -> list[Array]:
        device = self.device
        buffers: list[Any] = [None]
        starts = [0]
        # Plain loops, since this is most of an eager operator's cost, and a comprehension is a call of its own.
        for buffer, start in inputs:
            buffers.append(buffer)
            starts.append(start)
        buffers += [None] * self._own_count
        starts += [0] * self._own_count
        with device._lock:
            executor, poison = device._ready(), device._poison
            for program, places, new, done in self.steps:
                for slot, size in new:
                    buffers[slot] = executor.allocate(size, poison)
                used, offsets = [], []
                for slot, offset in places:
                    used.append(buffers[slot])
                    offsets.append(starts[slot] + offset)
                if program:
                    executor.run_on(program, used, offsets, poison)
                else:
                    executor.clear(used[0])
                del used  # or it would hold the temporaries through the next allocation
                for slot in done:
                    buffers[slot] = None
            for slot, size in self._unwritten:
                buffers[slot] = executor.allocate(size, poison)
        return [Array(device, buffers[slot], layout, offset) for slot, offset, layout in self._outputs]
