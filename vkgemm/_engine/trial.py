"""Runs a small plan on host arrays, for the engine's own checks of a driver."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._engine.host import HostData
from vkgemm._engine.launch import Request, launch, prepare
from vkgemm._plan.pack import plan_pack
from vkgemm._runtime.blocks import Buffer
from vkgemm._weights.formats import FORMATS

if TYPE_CHECKING:
    from vkgemm._engine.device import Device

TIMED_S = 0.02  # long enough to drown the cost of a submission, and for an idle GPU to raise its clock


class _Uploaded:
    _offset = 0

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer


def run_trial(device: "Device", request: Request, inputs: Sequence[Any], blank: NDArray[Any]) -> NDArray[Any]:
    """What the plan leaves in its last operand, which starts as `blank`. No profile sees it, and no alarm is taken."""
    request, result = request._replace(on_trial=True), blank.copy()
    with _operands(device, request, (*inputs, blank)) as operands:
        launch(device, request, operands)
        target = operands[-1]
        assert target
        device._executor.context.staging.download(target._buffer.block, 0, result.reshape(-1).view(np.uint8))
    return result


def time_trial_us(device: "Device", request: Request, inputs: Sequence[Any]) -> float:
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
def _operands(device: "Device", request: Request, values: Sequence[Any]) -> Iterator[list[_Uploaded | None]]:
    prepare(device, request)
    with device._lock, device._ready().unprofiled():
        yield [None if value is None else _upload(device, HostData("a check", value)) for value in values]


def _upload(device: "Device", host: HostData) -> _Uploaded:
    executor, data = device._executor, np.ascontiguousarray(host.data)
    raw = _Uploaded(executor.allocate(data.nbytes))
    executor.context.staging.upload(data.reshape(-1).view(np.uint8), raw._buffer.block)
    if not host.layout.quantized:
        return raw
    packed = _Uploaded(executor.allocate(FORMATS[host.layout.type].device_bytes(*host.layout.shape)))
    launch(device, Request(plan_pack, (host.layout, 0, len(data))), (raw, packed))
    return packed
