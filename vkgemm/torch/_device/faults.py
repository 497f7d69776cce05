"""Faults that only the device can see, such as an index out of range. They are raised with the next value read.

Graphs and cached calls hold the address of a device's one flag, so threads take turns with it: a thread that finds it
in another's use first queues a copy of it for that one. A fault is then raised in the thread that caused it, and in
one that reads what that thread has made since, as a pool's caller or the caller of `backward` does.
"""

import functools
import itertools
import threading
from collections.abc import Callable

import vkgemm as vg
from vkgemm._backend import Deferred, defer, is_capturing, read_later, untraced
from vkgemm.torch._compat import is_in_backward
from vkgemm.torch._device.constants import device_constant

Fault = tuple[type[Exception], str]
MOST_UNREAD = 8  # turns of one thread; the oldest is long over by then, so reading it costs no wait
_OUT_OF_RANGE = IndexError, "an earlier operator on vk had an index out of range, so its result is wrong"

_codes: dict[Fault, int] = {}
_serials = itertools.count()


class Flag:
    """One device's flag. Work that may raise it is queued inside `with flag:`."""

    def __init__(self, device: vg.Device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.turn: Turn | None = None

    @property
    def array(self) -> vg.Array:
        """0, or the code of the turn's first fault."""
        return device_constant(self.device, 0)

    def __enter__(self) -> None:
        self.lock.acquire()
        try:
            if self.turn and self.turn.thread is not this_thread.name:
                self.turn.end()
            if not self.turn:
                self.turn = Turn(self)
                this_thread.expect(self.turn)
        except BaseException:
            self.lock.release()
            raise

    def __exit__(self, *error: object) -> None:
        self.lock.release()


class Turn:
    """The checks that one thread queued on one device, until the flag was read or another thread took it."""

    def __init__(self, flag: Flag) -> None:
        self.flag, self.thread, self.serial = flag, this_thread.name, next(_serials)
        self.code: int | None = None  # until it is read
        self.was_raised = False
        self.thread_must_know = not is_in_backward()  # autograd's thread works for whoever reads the gradients
        self._read: Callable[[], int] | None = None

    def end(self) -> None:
        """Frees the flag for another thread, without waiting."""
        with self.flag.lock, untraced():
            if self.flag.turn is self and not is_capturing(self.flag.device):  # a capture runs nothing
                read = read_later(self.flag.array)
                self._read, self.flag.turn = lambda: int(read()), None
                self.flag.array[...] = 0

    def settle(self) -> None:
        """Waits for the checks, and reads their code."""
        with self.flag.lock:
            if self.flag.turn is self:
                self.code, self.flag.turn = self.flag.array.item(), None
                if self.code:
                    self.flag.array[...] = 0
            elif self.code is None and self._read:
                self.code = self._read()

    @property
    def is_due(self) -> bool:
        """Whether this thread may still have to raise its fault."""
        return self.code != 0 and (not self.was_raised or (self.thread_must_know and self.thread is this_thread.name))


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.name = object()  # a thread's number may be used again
        self.unread = frozenset[Turn]()  # each new storage notes these

    def expect(self, *turns: Turn) -> None:
        due = sorted((each for each in self.unread.union(turns) if each.is_due), key=lambda each: each.serial)
        for each in due[:-MOST_UNREAD]:
            if each is not each.flag.turn and not is_capturing(each.flag.device):
                with untraced():
                    each.settle()
        self.unread = frozenset(each for each in due if each.is_due)


this_thread = _ThisThread()
_flags: dict[vg.Device, Flag] = {}


@functools.cache
def flag_of(device: vg.Device) -> Flag:
    return _flags.setdefault(device, Flag(device))  # two threads may both miss the cache


def inherit_checks(notes: dict[str, object]) -> None:
    """This thread is using a storage, whose `vars` these are, and so must hear of any fault that went into it."""
    turns = notes.get("unread")
    if isinstance(turns, frozenset) and not turns <= this_thread.unread:
        notes["unread"] = turns = frozenset(each for each in turns if each.code != 0 and not each.was_raised)
        for each in turns:
            each.end()  # what its thread checks from now on is no part of this storage
        if turns:
            this_thread.expect(*turns)


def checked(indices: vg.Array, size: int, wraps: bool = False) -> vg.Array:
    """The indices, with a fault if any is out of range. `wraps` allows negative ones, which count from the end."""
    flag_any(indices, lambda each: (each < -size * wraps) | (each >= size), _OUT_OF_RANGE)
    return indices


def flag_any(values: vg.Array, is_wrong: Callable[[Deferred], Deferred], fault: Fault) -> None:
    flag, code = flag_of(values.device), _codes.get(fault) or _codes.setdefault(fault, next(_serials) + 1)
    found = is_wrong(defer(values.reshape(()) if values.size == 1 else values))
    found = found if values.size == 1 else defer(found.evaluate().any())
    with flag:
        vg.where(found & (defer(flag.array) == 0), code, defer(flag.array)).call(flag.array).run()


def raise_faults(device: vg.Device, is_flag_down: bool = False) -> None:
    """Raises this thread's first unread fault on a device. A caller that has seen the flag down is spared the wait."""
    if not this_thread.unread:
        return
    turns = [each for each in this_thread.unread if each.flag.device is device]
    turns = [each for each in turns if not (is_flag_down and each is each.flag.turn)]
    for each in turns:
        each.settle()
    faulty = sorted((each for each in turns if each.is_due), key=lambda each: each.serial)
    for each in faulty:
        each.was_raised = True
        each.thread_must_know &= each.thread is not this_thread.name
    if turns:
        this_thread.expect()
    if faulty:
        kind, message = next(fault for fault, code in list(_codes.items()) if code == faulty[0].code)
        raise kind(message)
