"""Runs a small plan on host arrays, for the engine's own checks of a driver."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vkgemm._engine.host import HostData
from vkgemm._engine.launch import Request, launch, prepare
from vkgemm._plan.layout import IMMEDIATE, Layout
from vkgemm._plan.pack import plan_pack
from vkgemm._runtime.blocks import Buffer
from vkgemm._weights.formats import FORMATS
from vkgemm._weights.quantized import Quantized

if TYPE_CHECKING:
    from vkgemm._engine.device import Device

TIMED_S = 0.02  # long enough to drown the cost of a submission, and for an idle GPU to raise its clock

Value = NDArray[np.generic] | Quantized | bytes | None  # bytes reach the kernel in place of an address


@dataclass
class _Uploaded:
    _buffer: Buffer | None
    _offset: int = 0


def layout_of(value: Value) -> Layout | None:
    return None if value is None else IMMEDIATE if isinstance(value, bytes) else HostData("a check", value).layout


def run_trial(
    device: "Device", request: Request, values: Sequence[Value], read: Iterable[int]
) -> list[NDArray[np.generic]]:
    """What the plan leaves in the slots `read` of its operands. No profile sees it, and no alarm is taken."""
    request, results = request._replace(on_trial=True), []
    with _operands(device, request, values) as operands:
        launch(device, request, operands)
        for slot in read:
            result, source = np.array(values[slot], order="C"), operands[slot]._buffer
            assert source
            device._executor.context.staging.download(source.block, 0, result.reshape(-1).view(np.uint8))
            results.append(result)
    return results


def time_trial_us(device: "Device", request: Request, inputs: Sequence[Value]) -> float:
    """By the host's clock, which every device has."""
    request, repeats = request._replace(on_trial=True), 1
    with _operands(device, request, inputs) as operands:
        stream = device._executor.context.stream
        while True:
            stream.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                launch(device, request, operands)
            stream.synchronize()
            seconds = time.perf_counter() - start
            if seconds > TIMED_S:
                return seconds / repeats * 1e6
            repeats *= 4


@contextmanager
def _operands(device: "Device", request: Request, values: Sequence[Value]) -> Iterator[list[_Uploaded]]:
    prepare(device, request)
    with device._lock, device._ready().unprofiled():
        yield [_upload(device, value) for value in values]


def _upload(device: "Device", value: Value) -> _Uploaded:
    if value is None or isinstance(value, bytes):
        return _Uploaded(None, int.from_bytes(value or b"", "little"))
    executor, host = device._executor, HostData("a check", value)
    data = np.ascontiguousarray(host.data)
    raw = executor.allocate(data.nbytes)
    executor.context.staging.upload(data.reshape(-1).view(np.uint8), raw.block)
    if not host.layout.quantized:
        return _Uploaded(raw)
    stored = host.layout.swapped() if host.layout.transposed else host.layout
    packed = _Uploaded(executor.allocate(FORMATS[stored.type].device_bytes(*stored.shape), poison=True))
    launch(device, Request(plan_pack, (stored, 0, len(data)), on_trial=True), (_Uploaded(raw), packed))
    return packed
