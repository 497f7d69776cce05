"""A word of host memory through which a kernel reports what only the device can know."""

import numpy as np

from vkgemm._runtime.heaps import Heaps
from vkgemm._runtime.pool import ALIGNMENT, Arena, Block, Buffer


class Alarm:
    def __init__(self, heaps: Heaps) -> None:
        self._heaps = heaps
        self._buffer: Buffer | None = None
        self._word = np.zeros(1, np.uint32)

    @property
    def in_use(self) -> bool:
        return self._buffer is not None

    def buffer(self) -> Buffer:
        if self._buffer is None:
            allocation = self._heaps.allocate(ALIGNMENT, for_host=True)
            self._word = np.frombuffer(self._heaps.map(allocation), np.uint32)
            self._word[0] = 0
            self._buffer = Buffer(Block(allocation, 0, ALIGNMENT), Arena())
        return self._buffer

    def take(self) -> int:
        """What was written since the last call, or 0. The device must be idle."""
        value, self._word[0] = int(self._word[0]), 0
        return value
