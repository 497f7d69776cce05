"""Two words of host memory through which a kernel reports what only the device can know."""

import numpy as np

from vkgemm._runtime.blocks import ALIGNMENT, Arena, Block, Buffer
from vkgemm._runtime.heaps import Heaps


class Alarm:
    def __init__(self, heaps: Heaps) -> None:
        self._heaps = heaps
        self._buffer: Buffer | None = None
        self._words = np.zeros(2, np.uint32)

    @property
    def in_use(self) -> bool:
        return self._buffer is not None

    def buffer(self) -> Buffer:
        if self._buffer is None:
            allocation = self._heaps.allocate(ALIGNMENT, for_host=True)
            self._words = np.frombuffer(self._heaps.map(allocation), np.uint32, 2)
            self._words[:] = 0
            self._buffer = Buffer(Block(allocation, 0, ALIGNMENT), Arena())
        return self._buffer

    def take(self) -> list[int]:
        """What was written since the last call, or zeros. The device must be idle."""
        values, self._words[:] = self._words.tolist(), 0
        return list(values)
