"""Runs programs on a device: at once, or into the graph that this thread is capturing."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from vkgemm._core.errors import CacheFullError
from vkgemm._engine import trace
from vkgemm._engine.program import Program, Step
from vkgemm._plan.layout import Layout
from vkgemm._runtime.blocks import Arena, Buffer, Watch

if TYPE_CHECKING:
    from vkgemm._runtime.context import Context
    from vkgemm._runtime.recorder import Recorder, Target
    from vkgemm._runtime.stream import Recording
    from vkgemm._runtime.submission import Submission
    from vkgemm._runtime.timeline import Timeline

NAN_WORD = 0xFFFFFFFF
MOST_DERIVED = 256  # for one buffer; its views each have their own
# Using a block again makes a dispatch wait for the block's last reader. Small ones can be left for a while.
RESTING_BLOCKS, MOST_RESTING_BYTES = 32, 256 << 10
EVERY_THREAD = 0  # the key of a device's one profile

Result = tuple[Buffer, Layout]


class Operand(Protocol):
    """A place in a buffer. With no buffer, `_offset` is 64 bits that reach the kernel in place of an address."""

    @property
    def _buffer(self) -> Buffer | None: ...

    @property
    def _offset(self) -> int: ...


class Derived:
    """Scratch computed from one buffer, which stays right until that buffer is written."""

    def __init__(self, step: Step, target: Buffer, blocks: list[Any], offsets: list[int]) -> None:
        self.target = target
        self._step, self._blocks, self._offsets = step, blocks, offsets
        self._version = -1

    def refresh(self, source: Buffer, recorder: "Target") -> None:
        if source.volatile or source.version != self._version:
            self._step.record(recorder, self._blocks, self._offsets)
            self._version = source.version


class Capture:
    """What a graph needs in order to run again."""

    def __init__(self, recording: "Recording", shared_arena: Arena, reorders: bool) -> None:
        self.recording, self.arena = recording, Arena()
        # Not left to the arena's own death, which any one result of the graph would put off.
        weakref.finalize(self, self.arena.merge_into, shared_arena)
        self.kept: set[Buffer] = set()
        self.resting = deque[Buffer](maxlen=RESTING_BLOCKS * reorders)
        self.prerequisites: dict[Derived, Buffer] = {}
        self.seen_writes = -1  # the watch's count when the prerequisites were last checked
        self.volatile: list[Derived] = []  # those whose sources a graph writes, which every replay must derive
        self.recordings = [recording]  # after one that does so, if there are any
        self.submission: Submission | None = None

    def keep(self, buffer: Buffer) -> None:
        # The graph's own blocks stay in its arena, where later calls of the same capture can reuse them.
        if buffer.arena is not self.arena:
            self.kept.add(buffer)


class Executor:
    """Its methods need the device's lock."""

    def __init__(self, context: "Context") -> None:
        self.context = context
        self.captures: dict[int, Capture] = {}
        self.timelines: dict[int, Timeline] = {}
        self._hidden = False
        self.sources = Watch()  # of all that is derived

    def capture(self) -> Capture | None:
        return self.captures.get(threading.get_ident()) if self.captures else None

    def is_unobserved(self) -> bool:
        """Whether commands go straight to the queue, with no graph, profile or trace to note them."""
        return not (self.captures or self.timelines) and trace.thread.log is None

    def recorder(self) -> "Recorder":
        capture = self.capture()
        return capture.recording if capture else self.context.stream

    @contextmanager
    def unprofiled(self) -> Iterator[None]:
        """For the library's own work, which is no part of what the user times."""
        try:
            self._hidden = True
            yield
        finally:
            self._hidden = False

    def replay(self, capture: Capture) -> None:
        if capture.seen_writes != self.sources.writes:
            self._check_prerequisites(capture)
        timeline = self.timelines.get(EVERY_THREAD)
        if timeline and not capture.recording.times_itself:
            for recording in capture.recordings:
                timeline.replay(recording)
        else:
            capture.submission = capture.submission or self.context.stream.submission(*capture.recordings)
            self.context.stream.submit(capture.submission)

    def synchronize(self) -> None:
        if self.context.alarm.in_use:
            self.context.stream.full_barrier()  # lets the host see it
        self.context.stream.synchronize()
        self.check_alarm()

    def check_alarm(self) -> None:
        capacity, sequence = self.context.alarm.take()
        if capacity:
            raise CacheFullError(
                f"KVCache.append: sequence {sequence} would have passed the capacity of {capacity} tokens, so its new "
                "tokens were dropped, like those of any other full sequence; reset() the cache, or make a larger one"
            )

    def allocate(self, size: int, poison: bool = False, is_lasting: bool = False) -> Buffer:
        capture, pool = self.capture() if self.captures else None, self.context.pool
        buffer = pool.take(size, capture.arena if capture else pool.arena, is_lasting)
        if capture and size <= MOST_RESTING_BYTES:
            capture.resting.append(buffer)
        if poison:
            self.recorder().fill(buffer.block, NAN_WORD)
        return buffer

    def allocate_outside_capture(self, size: int, poison: bool) -> Buffer:
        """Memory that no call captured so far writes, so that what is put there survives a replay."""
        buffer = self.context.pool.take(size, self.context.pool.arena)
        if poison:
            self.context.stream.fill(buffer.block, NAN_WORD)
        return buffer

    def clear(self, buffer: Buffer) -> None:
        trace.note(None, [buffer], [0])
        self.recorder().fill(buffer.block, 0)
        buffer.version += 1
        if capture := self.capture():
            buffer.volatile = True
            capture.keep(buffer)

    def run(self, program: Program, operands: Sequence[Operand | None], poison: bool) -> list[Result]:
        """Only `launch.py` calls this."""
        # Plain loops, since this is most of an eager call's cost, and a comprehension is a call of its own.
        buffers, offsets = [], []
        for operand in operands:
            buffers.append(None if operand is None else operand._buffer)
            offsets.append(0 if operand is None else operand._offset)
        return self.run_on(program, buffers, offsets, poison)

    def run_on(self, program: Program, buffers: list[Any], offsets: list[int], poison: bool) -> list[Result]:
        """It adds the program's own buffers to the lists."""
        capture = self.capture() if self.captures else None
        recorder = capture.recording if capture else self._eager() if self.timelines else self.context.stream
        blocks: list[Any] = []
        given, results = len(buffers), []
        for buffer in buffers:
            blocks.append(buffer and buffer.block)
        for size, layout in program.allocations[given - program.inputs :]:
            buffers.append(buffer := self.allocate(size, poison))
            blocks.append(buffer.block)
            offsets.append(0)
            if layout:
                results.append((buffer, layout))
        if trace.thread.log is not None:
            trace.note(program, buffers[: given + len(results)], offsets)
        if program.table:
            program.table_buffer = program.table_buffer or self._upload_table(program.table)
            buffers.append(program.table_buffer)
            blocks.append(program.table_buffer.block)
            offsets.append(0)
        if program.derivation:
            self._derive(program, buffers, blocks, offsets)
        for slot in program.written_slots:
            if buffers[slot].watch:
                buffers[slot].version += 1
            if capture:
                buffers[slot].volatile = True
        for step in program.steps:
            step.record(recorder, blocks, offsets)
        if capture:
            for buffer in filter(None, buffers):
                capture.keep(buffer)
        recorder.add_work(program.estimate_us)
        return results

    def _eager(self) -> "Target":
        stream = self.context.stream
        return self.timelines.get(EVERY_THREAD, stream) if self.timelines and not self._hidden else stream

    def _check_prerequisites(self, capture: Capture) -> None:
        from vkgemm._runtime.stream import Recording

        volatile = [derived for derived, source in capture.prerequisites.items() if source.volatile]
        if volatile != capture.volatile:
            prologue = Recording(self.context.stream)
            for derived in volatile:
                derived.refresh(capture.prerequisites[derived], prologue)
            prologue.finish()
            capture.volatile, capture.recordings, capture.submission = volatile, [prologue, capture.recording], None
        for derived, source in capture.prerequisites.items():
            if not source.volatile:
                derived.refresh(source, self._eager())
        capture.seen_writes = self.sources.writes

    def _upload_table(self, table: bytes) -> Buffer:
        buffer = self.allocate_outside_capture(len(table), poison=False)
        self.context.staging.upload(np.frombuffer(table, np.uint8), buffer.block)
        return buffer

    def _derive(self, program: Program, buffers: list[Buffer | None], blocks: list[Any], offsets: list[int]) -> None:
        assert program.derivation
        assert program.deriving_step
        (source_slot, slot, recipe, _), capture = program.derivation, self.capture()
        source = buffers[source_slot]
        assert source
        if source.volatile or (capture and source.arena is capture.arena):
            program.deriving_step.record(capture.recording if capture else self._eager(), blocks, offsets)
            return
        if source.derived is None or len(source.derived) > MOST_DERIVED:
            source.derived, source.watch = {}, self.sources
        key = (offsets[source_slot], recipe)
        derived = source.derived.get(key)
        target = derived.target if derived else self.context.pool.take(blocks[slot].size, self.context.pool.arena)
        blocks[slot] = target.block
        derived = source.derived.setdefault(key, derived or Derived(program.deriving_step, target, blocks, offsets))
        if capture:
            capture.prerequisites[derived] = source
        else:
            derived.refresh(source, self._eager())
