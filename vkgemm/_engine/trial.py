"""Runs a small plan on host arrays, for the engine's own checks of a driver."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._engine.launch import Request, launch, prepare
from vkgemm._runtime.blocks import Buffer

if TYPE_CHECKING:
    from vkgemm._engine.device import Device


class _Uploaded:
    _offset = 0

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer


def run_trial(
    device: "Device", request: Request, inputs: Sequence[NDArray[Any] | None], blank: NDArray[Any]
) -> NDArray[Any]:
    """What the plan leaves in its last operand, which starts as `blank`. No profile sees it, and no alarm is taken."""
    request, result = request._replace(on_trial=True), blank.copy()
    prepare(device, request)
    with device._lock, device._ready().unprofiled():
        executor = device._executor

        def uploaded(array: NDArray[Any]) -> _Uploaded:
            buffer = executor.allocate(array.nbytes)
            executor.context.staging.upload(array.reshape(-1).view(np.uint8), buffer.block)
            return _Uploaded(buffer)

        target = uploaded(blank)
        launch(device, request, [*(None if array is None else uploaded(array) for array in inputs), target])
        executor.context.staging.download(target._buffer.block, 0, result.reshape(-1).view(np.uint8))
    return result
