"""What the layers above need of a `Device` beside `launch` and its public methods."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._engine.array import Array
from vkgemm._engine.device import Device
from vkgemm._engine.executor import NAN_WORD
from vkgemm._plan.layout import contiguous
from vkgemm._runtime.blocks import Buffer, Watch


def require_no_capture(device: Device, action: str) -> None:
    """Raise unless the device can do now what a graph cannot hold."""
    device._ready(action)


def is_capturing(device: Device) -> bool:
    return bool(device._executor.capture())


def alarm_of(device: Device) -> Array:
    """Where an append says which sequence had no room. The next readback or synchronization raises it."""
    with device._lock:
        return Array(device, device._ready().context.alarm.buffer(), contiguous("I32", (2,)))


def read_later(array: Array) -> Callable[[], NDArray[Any]]:
    """For a small, contiguous array. The function gives its present contents, and waits for no later work."""
    device, result = array.device, np.empty(array.shape, array.dtype)
    with device._lock:
        staging = device._ready("reading an Array back").context.staging
        ticket = staging.start_download(array._buffer.block, array._offset, result.reshape(-1).view(np.uint8))

    def read() -> NDArray[Any]:
        with device._lock:
            device._ready().context.staging.finish_downloads(ticket)
        return result

    return read


def adopt_tuned_choice(device: Device, key: str, candidate: str) -> None:
    device._tuned[key] = candidate
    device._programs = {}


@contextmanager
def poisoning(device: Device) -> Iterator[None]:
    """Scratch and new results start as NaN, which exposes elements that no kernel wrote."""
    was_poisoned, device._poison = device._poison, True
    try:
        yield
    finally:
        device._poison = was_poisoned


def poison_buffer(array: Array) -> None:
    """Fill the whole buffer behind `array` with NaN."""
    with array.device._lock:
        array.device._ready().recorder().fill(array._buffer.block, NAN_WORD)


def copy_buffer(source: Array, target: Array) -> None:
    """Copy the whole buffer behind `source` with the driver's own command."""
    with source.device._lock:
        source.device._ready().recorder().copy_block(source._buffer.block, target._buffer.block)


def validation_messages(device: Device) -> list[str]:
    return device._validation_messages


def trim_pool(device: Device) -> None:
    with device._lock:
        context = device._ready("giving memory back").context
        context.pool.trim()
        context.host_pool.trim()


def free_bytes(device: Device) -> int:
    """What the pool may still take from the driver, now that other programs, such as a desktop, have theirs."""
    from vkgemm._runtime.memory_types import for_arrays

    physical, memory = device._executor.context.physical, device.memory()
    free = memory.limit - memory.reserved
    if heaps := physical.heap_use():
        own = [heaps[kind.heap] for kind in for_arrays(physical.memory_types, physical.kind)]
        free = min(free, sum(each.budget - each.used for each in own))
    return max(free, 0)


def driver_bytes(device: Device) -> int | None:
    """This process's use of every heap, if the driver counts it."""
    heaps = device._executor.context.physical.heap_use()
    return None if heaps is None else sum(each.used for each in heaps)


def most_in_use(device: Device, from_now: bool = False) -> int:
    with device._lock:
        return device._ready().context.pool.most_in_use(from_now)


def may_replace(array: Array) -> bool:
    """Whether a copy made now can take its place: this thread captures no graph, and none holds its address."""
    with array.device._lock:
        executor = array.device._ready()
        return not executor.capture() and array._buffer.block not in executor.context.stream.recorded_blocks()


class Changes:
    """Tells whether any of some arrays has been written. Where none has, that takes one comparison for each device."""

    def __init__(self) -> None:
        self._versions: dict[Buffer, int] = {}
        self._writes: dict[Watch, int] = {}
        self._is_volatile = False

    def watch(self, array: Array) -> None:
        watch = array._buffer.watch = array.device._executor.sources
        self._versions.setdefault(array._buffer, array._buffer.version)
        self._writes[watch] = -1

    def take(self) -> bool:
        """Whether one may have been, since the last call."""
        if all(watch.writes == writes for watch, writes in self._writes.items()):
            return self._is_volatile
        self._writes = {watch: watch.writes for watch in self._writes}
        earlier, self._versions = self._versions, {each: each.version for each in self._versions}
        self._is_volatile = any(each.volatile for each in earlier)
        return self._is_volatile or earlier != self._versions


def pipeline_count(device: Device) -> int:
    return len(device._executor.context.pipelines)
