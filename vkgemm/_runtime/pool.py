"""Pooled device memory. All work runs in order on one queue, so a freed block can be handed out again at once."""

import gc
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from vkgemm._core.caps import Caps
from vkgemm._core.errors import OutOfMemoryError

if TYPE_CHECKING:
    from vkgemm._runtime.heaps import Allocation, Heaps

ALIGNMENT = 256
SLAB_BYTES = 16 << 20  # small blocks share a slab, because drivers allow as few as 4096 allocations
IDLE_BYTES = 512 << 20  # more than this lying unused is given back before the pool grows


@lru_cache(maxsize=1024)
def size_class(size: int) -> int:
    """Rounded up by a 32nd at most, so that near sizes share their blocks."""
    step = max(ALIGNMENT, 1 << max(size.bit_length() - 6, 0))
    return max(-(-size // step), 1) * step


class Block:
    __slots__ = ("address", "allocation", "offset", "size")

    def __init__(self, allocation: "Allocation", offset: int, size: int) -> None:
        self.allocation, self.offset, self.size = allocation, offset, size
        self.address = allocation.address + offset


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

    __slots__ = ("_version", "arena", "block", "derived", "volatile", "watch")

    def __init__(self, block: Block, arena: Arena) -> None:
        self.block, self.arena = block, arena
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


class Pool:
    def __init__(self, heaps: "Heaps", caps: Caps, synchronize: Callable[[], None]) -> None:
        self._heaps, self._caps, self._synchronize = heaps, caps, synchronize
        self._slab_bytes = min(SLAB_BYTES, caps.max_allocation_size, caps.max_memory // 16)
        self._slab: Allocation | None = None
        self._carved: dict[Allocation, int] = {}  # the bytes of each allocation that are in blocks
        self.arena = Arena()

    @property
    def reserved(self) -> int:
        return sum(allocation.size for allocation in self._carved)

    @property
    def in_use(self) -> int:
        return sum(self._carved.values()) - self._idle_bytes()

    def take(self, size: int, arena: Arena) -> Buffer:
        rounded = size_class(size)
        if rounded > self._caps.max_allocation_size:  # rounding must not push it past a limit
            rounded = -(-size // 4) * 4
            self._check_array_size(rounded)
        try:
            return Buffer(self._find_block(rounded, arena), arena)
        except OutOfMemoryError:
            gc.collect()  # dead reference cycles may hold arrays, and Python cannot know that the device is full
        return Buffer(self._find_block(rounded, arena), arena)

    def trim(self) -> None:
        """Give back every allocation whose blocks are all free."""
        self._synchronize()
        blocks = [free.popleft() for free in list(self.arena.free.values()) for _ in range(len(free))]
        idle: Counter[Allocation] = Counter()
        for block in blocks:
            idle[block.allocation] += block.size
        for allocation, size in idle.items():
            if size == self._carved[allocation]:
                del self._carved[allocation]
                self._heaps.free(allocation)
        for block in blocks:
            if block.allocation in self._carved:
                self.arena.free[block.size].append(block)
        if self._slab not in self._carved:
            self._slab = None

    def _idle_bytes(self) -> int:
        return sum(size * len(free) for size, free in list(self.arena.free.items()))

    def _check_array_size(self, size: int) -> None:
        caps = self._caps
        if size > caps.max_array_size:
            raise OutOfMemoryError(
                f"an array of {size:,} bytes is over the {caps.max_array_size:,} that {caps.name} allows in one "
                "allocation or buffer; split it by rows"
            )

    def _find_block(self, size: int, arena: Arena) -> Block:
        # The oldest block is the least likely to need a barrier.
        free = arena.free[size] or self.arena.free[size]
        return free.popleft() if free else self._new_block(size)

    def _new_block(self, size: int) -> Block:
        if size > self._slab_bytes // 8:
            allocation = self._allocate(size)
        elif self._slab is None or self._carved[self._slab] + size > self._slab.size:
            allocation = self._slab = self._allocate(self._slab_bytes)
        else:
            allocation = self._slab
        block = Block(allocation, self._carved[allocation], size)
        self._carved[allocation] += size
        return block

    def _allocate(self, size: int) -> "Allocation":
        caps = self._caps
        if size > caps.max_allocation_size:
            self._synchronize()  # binding its pieces waits for the queue, and Ctrl-C could not interrupt that wait
        if self._idle_bytes() > min(IDLE_BYTES, caps.max_memory // 8):
            self.trim()
        for last_try in (False, True):
            if last_try:
                self.trim()
            if self.reserved + size <= caps.max_memory:
                try:
                    allocation = self._heaps.allocate(size)
                except OutOfMemoryError:
                    continue
                self._carved[allocation] = 0
                return allocation
        raise OutOfMemoryError(
            f"{caps.name} has no room for {size:,} more bytes: {self.in_use:,} of its {caps.max_memory:,} are in use"
        )
