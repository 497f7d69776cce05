"""Pieces of device memory, and who owns them."""

import itertools
from collections import defaultdict, deque
from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vkgemm._runtime.heaps import Allocation

ALIGNMENT = 256
serials = itertools.count()  # of buffers, in the order of their making


@lru_cache(maxsize=1024)
def size_class(size: int) -> int:
    """Rounded up by a 32nd at most, so that near sizes share their blocks."""
    step = max(ALIGNMENT, 1 << max(size.bit_length() - 6, 0))
    return max(-(-size // step), 1) * step


class Block:
    """The pool may move a block whenever it hands out another, so read `address` after the last allocation."""

    __slots__ = ("address", "allocation", "offset", "size")

    def __init__(self, allocation: "Allocation", offset: int, size: int) -> None:
        self.size = size
        self.place(allocation, offset)

    def place(self, allocation: "Allocation", offset: int) -> None:
        self.allocation, self.offset, self.address = allocation, offset, allocation.address + offset


FreeLists = defaultdict[int, deque[Block]]


class Arena:
    """Free blocks. A graph has an arena of its own, so that nothing else is given its temporaries."""

    def __init__(self) -> None:
        self.free: FreeLists = defaultdict(deque)

    def merge_into(self, other: "Arena") -> None:
        """Hand over the free blocks, and also those that come free later."""
        own, self.free = self.free, other.free
        for size, blocks in list(own.items()):
            other.free[size].extend(blocks)


class Watch:
    """Counts the writes to many buffers, so that one comparison shows that none of them has changed."""

    def __init__(self) -> None:
        self.writes = 0


class Buffer:
    """Owns a block until the last array that views it is gone."""

    __slots__ = ("__weakref__", "_version", "arena", "block", "derived", "serial", "volatile", "watch")

    def __init__(self, block: Block, arena: Arena) -> None:
        self.block, self.arena, self.serial = block, arena, next(serials)
        self._version = 0
        self.watch: Watch | None = None  # set once something is derived from it
        self.volatile = False  # a graph writes it, uncounted
        self.derived: dict[Any, Any] | None = None

    @property
    def version(self) -> int:
        """Rises with each write, at least from the time that the buffer is watched."""
        return self._version

    @version.setter
    def version(self, version: int) -> None:
        self._version = version
        if self.watch:
            self.watch.writes += 1

    def __del__(self) -> None:
        # The collector may call this from any thread, so it does one atomic append and no more.
        self.arena.free[self.block.size].append(self.block)
