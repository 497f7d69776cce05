"""Runs and times a call's programs on operands of its own."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from vkgemm._core.errors import OutOfMemoryError, UnsupportedError
from vkgemm._engine.array import Array, upload
from vkgemm._engine.device import Device
from vkgemm._engine.host import HostData
from vkgemm._engine.launch import Request, launch, prepare
from vkgemm._engine.services import poison_buffer
from vkgemm._engine.timing import MOST_REPEATS, measure
from vkgemm._ops.call import Call
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import ceil_div
from vkgemm._tuning import stand_ins

ROTATED_BYTES = 300_000_000  # several times the largest GPU caches
LONGEST_ROUND_US = 20_000.0  # calls that take longer to go round the copies are not waiting for memory
COLD_WARMUP_S = 0.2  # an idle GPU drops its clock
WARMUP_S = 0.005
IDLE_S = 0.1


class Rig:
    """Floats and weights are random, because the caller's may be zeros or NaN, on which a wrong kernel looks right."""

    def __init__(self, call: Call, outputs: Sequence[Layout]) -> None:
        self._device = device = call.device
        self._outputs = [stand_ins.empty_like(device, layout) for layout in outputs]
        inputs: list[Any] = [
            _stand_in(device, value, slot) if isinstance(value, Array | HostData) else value
            for slot, value in enumerate(call.inputs)
        ]
        self._borrowed = {slot for slot, array in enumerate(inputs) if array is call.inputs[slot]}
        self._rotation = [inputs]
        self._busy_at = -float("inf")

    def add_copies(self) -> None:
        """A model reads each weight once a step, so its largest operand comes from memory and not from the cache."""
        inputs, memory = self._rotation[0], self._device.memory()
        largest = max((array for array in inputs if isinstance(array, Array)), key=lambda array: array.nbytes)
        room = (memory.limit - memory.in_use) // 4 // largest._buffer.block.size
        wanted = min(ceil_div(ROTATED_BYTES, max(largest.nbytes, 1)), MOST_REPEATS)
        with suppress(OutOfMemoryError):  # other requests may hold much of the memory
            for _ in range(min(wanted - 1, room)):
                self._rotation.append([stand_ins.clone(array) if array is largest else array for array in inputs])

    def results(self, request: Request) -> list[NDArray[Any]]:
        """Whatever the program leaves unwritten is NaN, and not an earlier program's right answer."""
        for output in self._outputs:
            poison_buffer(output)
        self._run(request, poison=True)
        return [output.numpy() for output in self._outputs]

    def wall_us(self, request: Request) -> float:
        """One run by the host's clock: rough, but it costs only that run."""
        self._device.synchronize()
        start = time.perf_counter()
        self._run(request)
        self._device.synchronize()
        return (time.perf_counter() - start) * 1e6

    def time_us(self, request: Request, about_us: float) -> float:
        copies = max(1, min(len(self._rotation), int(LONGEST_ROUND_US / max(about_us, 1))))
        warmup_s = COLD_WARMUP_S if time.monotonic() - self._busy_at > IDLE_S else WARMUP_S
        if self._device.caps.kind == "cpu":
            warmup_s = 0
        result = measure(self._device, lambda i: self._run(request, i % copies), min_repeats=copies, warmup_s=warmup_s)
        self._busy_at = time.monotonic()
        return result

    def _run(self, request: Request, copy: int = 0, poison: bool = False) -> None:
        if self._borrowed.intersection(prepare(self._device, request).written_slots):
            raise UnsupportedError("it would write to one of the caller's arrays")
        launch(self._device, request, [*self._rotation[copy], *self._outputs], poison)


def _stand_in(device: Device, value: Array | HostData, seed: int) -> Array:
    layout = value._layout if isinstance(value, Array) else value.layout
    if stand_ins.can_be_random(layout):
        # Where there is no room for a second one, the caller's own array has to do.
        with suppress(MemoryError):
            return stand_ins.random_like(device, layout, seed)
    return value if isinstance(value, Array) else upload(device, value)
