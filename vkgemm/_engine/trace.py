"""Notes the work that this thread queues, for a `Routine` to repeat."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from vkgemm._engine.program import Program
from vkgemm._runtime.blocks import Buffer, serials

Result = TypeVar("Result")


class Place(NamedTuple):
    """It names its buffer without keeping it alive, so temporaries are freed as they would be with no trace."""

    serial: int | None  # None if `offset` is an immediate operand, or the operand is absent
    size: int
    offset: int


class Event(NamedTuple):
    program: Program | None  # None clears the one place's buffer
    places: list[Place]


class Trace(NamedTuple):
    events: list[Event]
    first_serial: int  # buffers from this one on were allocated by the traced work


class _Thread(threading.local):
    log: list[Event | None] | None = None


thread = _Thread()


def place_of(buffer: Buffer | None, offset: int) -> Place:
    return Place(buffer.serial, buffer.block.size, offset) if buffer else Place(None, 0, offset)


def note(program: Program | None, buffers: Sequence[Buffer | None], offsets: Sequence[int]) -> None:
    if thread.log is not None:
        thread.log.append(Event(program, list(map(place_of, buffers, offsets))))


def forbid_repeats() -> None:
    """For what a second run would do differently, or what the log cannot hold."""
    if thread.log is not None:
        thread.log.append(None)


@contextmanager
def untraced() -> Iterator[None]:
    """For bookkeeping that is no part of the work, and that its caller does anew for each repeat."""
    outer, thread.log = thread.log, None
    try:
        yield
    finally:
        thread.log = outer


def traced(work: Callable[[], Result]) -> tuple[Result, Trace | None]:
    """Its result, and its trace unless that must not be repeated. Traces may nest."""
    outer = thread.log
    try:
        log = thread.log = [] if outer is None else outer
        start, first_serial = len(log), next(serials)
        result = work()
    finally:
        thread.log = outer
    events = [each for each in log[start:] if each]
    return result, Trace(events, first_serial) if len(events) == len(log) - start else None
