"""A plan made ready for one device: pipelines compiled, and arguments packed but for the buffers' addresses."""

import copy
import math
import struct
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from vkgemm._core import modules
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.layout import VECTOR_BYTES, Layout
from vkgemm._plan.plan import TRAILING_ZEROS, WRITTEN, Dispatch, Plan, Pointer
from vkgemm._runtime.blocks import Block, Buffer

if TYPE_CHECKING:
    from vkgemm._runtime.pipelines import Pipelines
    from vkgemm._runtime.recorder import Target

HOST_US = 5.0  # added to each estimate, so that a long run of tiny dispatches is submitted too
TABLE_SLOT = -1  # after the plan's own: the arguments that push constants cannot hold


def _packed(layout: Mapping[str, tuple[int, str]], values: Mapping[str, Any]) -> bytes:
    assert set(layout) == set(values) - {TRAILING_ZEROS}, set(layout) ^ set(values)
    packed = bytearray(max(offset + struct.calcsize(code) for offset, code in layout.values()))
    for name, (offset, code) in layout.items():
        value = values[name]
        try:
            struct.pack_into(code, packed, offset, *(value if isinstance(value, tuple) else (value,)))
        except struct.error:
            raise UnsupportedError(f"{name} = {value} is past the kernels' 32 bits; split the arrays") from None
    return bytes(packed) + bytes(values.get(TRAILING_ZEROS, 0))


def _parts(dispatch: Dispatch) -> list[tuple[int, ...]]:
    """The first workgroup and the counts of each part. The width is the grid's, so `groupIndex` is as without parts."""
    (width, height, _), step = dispatch.grid, dispatch.part_height
    return [(0, first, 0, width, min(step, height - first), 1) for first in range(0, height, step)] if step else []


class Step:
    def __init__(self, operation: str, dispatch: Dispatch, pipelines: "Pipelines", tables: bytearray) -> None:
        """Appends its table, if it has one, to `tables`."""
        self.pipeline = pipelines.get(
            dispatch.module, dispatch.threads, dispatch.constants, bool(dispatch.part_height), dispatch.lanes
        )
        self._parts = _parts(dispatch)
        self.module, self.grid, self.estimate_us = dispatch.module, dispatch.grid, dispatch.estimate_us + HOST_US
        entry, arguments = modules.interface(dispatch.module), dict(dispatch.arguments)
        self._label = (operation, dispatch.module, math.prod(dispatch.grid))  # for a profile
        if table := dispatch.table:
            tables += bytes(-len(tables) % VECTOR_BYTES)
            arguments["table"] = Pointer(TABLE_SLOT, len(tables), arguments.get("table") == WRITTEN)
            tables += table if isinstance(table, bytes) else _packed(entry["table"], table)
        # Every shader lists its addresses first.
        addresses = [name for name, (_, code) in entry["arguments"].items() if code == "Q"]
        pointers = [arguments[name] for name in addresses if arguments[name]]
        packed = _packed(entry["arguments"], arguments | dict.fromkeys(addresses, 0))
        self._scalars = packed[8 * len(addresses) :]
        codes = "".join("Q" if arguments[name] else "8x" for name in addresses)
        self._pack = struct.Struct(f"={codes}{len(self._scalars)}s").pack
        self._point_at(pointers)

    def renumbered(self, places: Sequence[tuple[int, int]]) -> "Step":
        """With another slot in the place of each, and a further offset."""
        step = copy.copy(self)
        step._point_at([Pointer(places[slot][0], places[slot][1] + at, written) for slot, at, written in self._given])
        return step

    def _point_at(self, pointers: list[Pointer]) -> None:
        self._given = pointers
        self._pointers = [(pointer.slot, pointer.offset) for pointer in pointers]
        reads = [pointer.slot for pointer in pointers if not pointer.written]
        self.writes = [pointer.slot for pointer in pointers if pointer.written]
        # What is written counts as read too, and is named twice, so that each getter gives a tuple.
        self._read_blocks = itemgetter(*reads, *self.writes[:1] * 2)
        self._written_blocks = itemgetter(*self.writes, self.writes[0])

    def record(self, recorder: "Target", blocks: Sequence[Block], offsets: Sequence[int]) -> None:
        """Each slot has a block, or None, and an offset into it."""
        addresses = []
        for slot, offset in self._pointers:
            addresses.append((block.address if (block := blocks[slot]) else 0) + offsets[slot] + offset)
        arguments = self._pack(*addresses, self._scalars)
        reads, writes = self._read_blocks(blocks), self._written_blocks(blocks)
        if not self._parts:
            recorder.dispatch(self.pipeline, arguments, self.grid, reads, writes, self._label)
            return
        for part in self._parts:
            if part[1]:  # the last part is counted with the rest of the program
                recorder.add_work(self.estimate_us / len(self._parts))
            recorder.dispatch(self.pipeline, arguments, part, reads, writes, (*self._label[:2], math.prod(part[3:])))


class Program:
    def __init__(self, plan: Plan, pipelines: "Pipelines") -> None:
        first_scratch, tables = plan._slots - len(plan._scratch_bytes), bytearray()
        self.inputs, self.outputs = first_scratch - len(plan._outputs), plan._outputs
        self.allocations: list[tuple[int, Layout | None]] = [(layout.nbytes, layout) for layout in plan._outputs]
        self.allocations += [(size, None) for size in plan._scratch_bytes]
        self.steps = [Step(plan._operation, dispatch, pipelines, tables) for dispatch in plan._dispatches]
        self.estimate_us = sum(step.estimate_us for step in self.steps)
        self.written_slots = sorted({slot for step in self.steps for slot in step.writes if 0 <= slot < first_scratch})
        self.derivation = plan._derivation
        self.deriving_step = plan._derivation and Step(plan._operation, plan._derivation.dispatch, pipelines, tables)
        self.table = bytes(tables)
        self.table_buffer: Buffer | None = None  # uploaded on the first run
