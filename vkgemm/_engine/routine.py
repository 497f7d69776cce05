"""Traced work, queued again on other buffers with no checks and no planning.

A graph replays the same addresses. A routine takes new ones, so it costs the host one dispatch for each of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vkgemm._engine.array import Array
from vkgemm._engine.device import Device
from vkgemm._engine.program import Program, Step
from vkgemm._engine.trace import Place, Trace, place_of
from vkgemm._runtime.blocks import Block, Buffer

_NO_BUFFER = 0  # the slot of immediate and absent operands

Start = tuple[Buffer, int]


class ForeignBufferError(Exception):
    """The work used a buffer that was neither an input nor its own."""


class _Call(NamedTuple):
    program: Program | None
    places: list[tuple[int, int]]  # a slot, and an offset from its start
    new: list[tuple[int, int]]  # the slots that it is the first to use, and their sizes
    done: list[int]  # the temporaries that it is the last to use
    steps: list[Step]  # the program's, on the routine's own slots; none if it needs the executor
    written: list[int]


class Routine:
    def __init__(self, device: Device, trace: Trace, inputs: Sequence[Start], outputs: Sequence[Array]) -> None:
        """Later inputs must have the layouts of these, and share buffers just as these do."""
        self.device, self._programs = device, device._programs
        slots: dict[int | None, tuple[int, int]] = {None: (_NO_BUFFER, 0)}
        for slot, (buffer, start) in enumerate(inputs, 1):
            slots.setdefault(buffer.serial, (slot, start))
        self._blocks: list[Any] = [None] * (1 + len(inputs))  # of each slot; only those of tables are known

        def slot_of(place: Place, new: list[tuple[int, int]]) -> tuple[int, int]:
            if place.serial is not None and place.serial not in slots:
                if place.serial < trace.first_serial:
                    raise ForeignBufferError
                slots[place.serial] = self._new_slot(), 0
                new.append((slots[place.serial][0], place.size))
            slot, start = slots[place.serial]
            return slot, place.offset - start

        self.calls: list[_Call] = []
        for program, places in trace.events:
            call = _Call(program, [], [], [], [], [])
            call.places.extend(slot_of(each, call.new) for each in places)
            if program and not program.derivation:
                self._add_steps(call, program)
            self.calls.append(call)
        self._unwritten: list[tuple[int, int]] = []
        self._outputs = [
            (*slot_of(place_of(each._buffer, each._offset), self._unwritten), each._layout) for each in outputs
        ]
        last_users = {slot: call for call in self.calls for slot, _ in call.places if slot > len(inputs)}
        for slot in last_users.keys() - {slot for slot, *_ in self._outputs}:
            last_users[slot].done.append(slot)

    def _new_slot(self, block: Block | None = None) -> int:
        self._blocks.append(block)
        return len(self._blocks) - 1

    def _add_steps(self, call: _Call, program: Program) -> None:
        for size, _ in program.allocations[len(call.places) - program.inputs :]:  # its scratch
            call.places.append((self._new_slot(), 0))
            call.new.append((call.places[-1][0], size))
        table = self._new_slot(program.table_buffer.block) if program.table_buffer else _NO_BUFFER
        call.steps.extend(step.renumbered([*call.places, (table, 0)]) for step in program.steps)
        call.written.extend(call.places[slot][0] for slot in program.written_slots)

    @property
    def is_current(self) -> bool:
        """The device drops its programs when it finds better ones, or distrusts a kernel.

        Once it is closed or lost, the same call may mean the device that takes its place.
        """
        return self._programs is self.device._programs and self.device._is_usable

    def run(self, inputs: Sequence[Start]) -> list[Array]:
        # Plain loops, since this is most of an eager operator's cost, and a comprehension is a call of its own.
        device, blocks = self.device, self._blocks.copy()
        buffers: list[Any] = [None] * len(blocks)
        starts = [0] * len(blocks)
        for slot, (buffer, start) in enumerate(inputs, 1):
            buffers[slot], blocks[slot], starts[slot] = buffer, buffer.block, start
        with device._lock:
            executor, poison = device._ready(), device._poison
            stream = executor.context.stream if executor.is_unobserved() else None
            for program, places, new, done, steps, written in self.calls:
                for slot, size in new:
                    buffers[slot] = executor.allocate(size, poison)
                    blocks[slot] = buffers[slot].block
                if not program:
                    executor.clear(buffers[places[0][0]])
                elif stream and steps:
                    for slot in written:
                        if buffers[slot].watch:
                            buffers[slot].version += 1
                    for step in steps:
                        step.record(stream, blocks, starts)
                    stream.add_work(program.estimate_us)
                else:
                    offsets = [starts[slot] + offset for slot, offset in places]
                    executor.run_on(program, [buffers[slot] for slot, _ in places], offsets, poison)
                for slot in done:
                    buffers[slot] = None
            for slot, size in self._unwritten:
                buffers[slot] = executor.allocate(size, poison)
        arrays = []
        for slot, offset, layout in self._outputs:
            arrays.append(Array(device, buffers[slot], layout, offset))
        return arrays
