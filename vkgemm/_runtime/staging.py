"""Transfers through a ring of host memory, so that the host fills one segment while the device empties another."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from vkgemm._runtime.blocks import Block
from vkgemm._runtime.heaps import Heaps
from vkgemm._runtime.stream import Stream

SEGMENT_BYTES = 4 << 20
SEGMENTS = 4
COPY_US = 5.0


class Staging:
    def __init__(self, heaps: Heaps, stream: Stream, max_allocation_size: int) -> None:
        self._stream = stream
        self.segment_bytes = min(SEGMENT_BYTES, max(max_allocation_size // SEGMENTS, 256))
        self._ring = heaps.allocate(SEGMENTS * self.segment_bytes, for_host=True)
        self._host = np.frombuffer(heaps.map(self._ring), np.uint8)
        self._tickets = [0] * SEGMENTS  # after which each segment is free again
        self._segment = self._used = 0
        self._awaited: deque[tuple[int, int, NDArray[np.uint8]]] = deque()  # tickets, places and targets

    def upload(self, data: NDArray[np.uint8], block: Block, offset: int = 0) -> None:
        for start in range(0, len(data), self.segment_bytes):
            part = data[start : start + self.segment_bytes]
            at = self._reserve(len(part))
            self._host[at : at + len(part)] = part
            self._stream.copy(self._ring.buffer, at, block.allocation.buffer, block.offset + offset + start, len(part))
            self._stream.add_work(COPY_US)

    def download(self, block: Block, offset: int, data: NDArray[np.uint8]) -> None:
        for start in range(0, len(data), self.segment_bytes):
            part = data[start : start + self.segment_bytes]
            at = self._reserve(len(part))
            self._stream.copy(block.allocation.buffer, block.offset + offset + start, self._ring.buffer, at, len(part))
            self._stream.synchronize()
            part[:] = self._host[at : at + len(part)]

    def start_download(self, block: Block, offset: int, data: NDArray[np.uint8]) -> int:
        """Of at most a segment. Gives a ticket for `finish_downloads`, which fills `data`."""
        at = self._reserve(len(data))
        self._stream.copy(block.allocation.buffer, block.offset + offset, self._ring.buffer, at, len(data))
        self._awaited.append((ticket := self._stream.flush(), at, data))
        return ticket

    def finish_downloads(self, ticket: int) -> None:
        while self._awaited and self._awaited[0][0] <= ticket:
            self._stream.wait_eagerly(self._awaited[0][0])
            _, at, data = self._awaited.popleft()
            data[:] = self._host[at : at + len(data)]

    def _reserve(self, size: int) -> int:
        if self._used + size > self.segment_bytes:
            self.finish_downloads(self._stream.last_ticket)  # before the ring comes round to them
            following = (self._segment + 1) % SEGMENTS
            self._tickets[self._segment] = self._stream.flush()
            self._stream.wait(self._tickets[following])
            self._segment, self._used = following, 0
        at = self._segment * self.segment_bytes + self._used
        self._used += -(-size // 64) * 64
        return at
