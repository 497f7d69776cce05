"""Pooled device memory. All work runs in order on one queue, so a freed block can be handed out again at once.

A freed block waits for another array of its size. Before the pool grows past twice its peak use, it merges such idle
blocks, gives back empty allocations, and moves arrays out of those that are mostly empty.
"""

import gc
import math
from collections import Counter
from operator import mul
from typing import TYPE_CHECKING

from vkgemm._core.caps import Caps
from vkgemm._core.errors import OutOfMemoryError
from vkgemm._core.warn import warn
from vkgemm._runtime.blocks import ALIGNMENT, Arena, Block, Buffer, size_class
from vkgemm._runtime.space import Space

if TYPE_CHECKING:
    from vkgemm._runtime.heaps import Allocation, Heaps
    from vkgemm._runtime.stream import Stream

SLAB_BYTES = 16 << 20  # small blocks share a slab, because drivers allow as few as 4096 allocations
SPARE_BYTES = 512 << 20  # more than this lying unused is given back before the pool grows
WORTH_EMPTYING = 0.75  # of an allocation; moving more would gain too little


class Pool:
    def __init__(self, heaps: "Heaps", caps: Caps, stream: "Stream", spills: bool = False) -> None:
        """With `spills`, all of it is in the host's memory."""
        self._heaps, self._caps, self._stream, self._spills = heaps, caps, stream, spills
        self._slab_bytes = min(SLAB_BYTES, caps.max_allocation_size, caps.max_memory // 16)
        self._space = Space()
        self._peak = 0
        self._given_back = Counter[int]()  # the sizes of allocations
        self._needed_again = 0  # bytes of those
        self._has_warned = False
        self.arena = Arena()
        self._most_in_use = self._until_count = 0

    @property
    def reserved(self) -> int:
        return sum(allocation.size for allocation in self._space.allocations)

    @property
    def in_use(self) -> int:
        free = self.arena.free.copy()
        return self._space.block_bytes - sum(map(mul, free, map(len, free.values())))

    def most_in_use(self, from_now: bool = False) -> int:
        """Counting is slow, so `take` does it only when the record may have been passed by 1 MiB and a hundredth."""
        in_use = self.in_use
        self._most_in_use = in_use if from_now else max(self._most_in_use, in_use)
        self._until_count = self._most_in_use - in_use + max(1 << 20, self._most_in_use // 100)
        return self._most_in_use

    def take(self, size: int, arena: Arena, is_lasting: bool = False) -> Buffer:
        """A lasting block, such as that of weights, is not rounded up for the sake of a later use."""
        rounded = max(-(-size // ALIGNMENT), 1) * ALIGNMENT if is_lasting else size_class(size)
        free = arena.free[rounded]
        buffer = Buffer(free.popleft(), arena) if free else self._take_new(size, rounded, arena)
        self._until_count -= rounded
        if self._until_count < 0:
            self.most_in_use()
        return buffer

    def _take_new(self, size: int, rounded: int, arena: Arena) -> Buffer:
        if rounded > self._caps.max_allocation_size:  # rounding must not push it past a limit
            rounded = -(-size // 4) * 4
            self._check_array_size(rounded)
        try:
            return Buffer(self._find_block(rounded, arena), arena)
        except OutOfMemoryError:
            gc.collect()  # dead reference cycles may hold arrays, and Python cannot know that the device is full
        try:
            return Buffer(self._find_block(rounded, arena), arena)
        except OutOfMemoryError:
            if block := self._spill(rounded):
                return Buffer(block, arena)
            raise

    def trim(self) -> None:
        """Give back every allocation whose blocks are all free, and forget what earlier work needed."""
        self._give_back_empty()
        self._given_back.clear()
        self._needed_again = 0

    def _give_back_empty(self) -> None:
        self._merge_idle_blocks()
        self._give_back([each for each in self._space.allocations if not self._space.blocks_in(each)])

    def _check_array_size(self, size: int) -> None:
        caps = self._caps
        if size > caps.max_array_size:
            raise OutOfMemoryError(
                f"an array of {size:,} bytes is over the {caps.max_array_size:,} that {caps.name} allows in one "
                "allocation or buffer; split it by rows. Only asarray can keep a larger one, in parts"
            )

    def _find_block(self, size: int, arena: Arena) -> Block:
        # The oldest block is the least likely to need a barrier.
        free = arena.free[size] or self.arena.free[size]
        return free.popleft() if free else self._carve(size) or self._new_block(size)

    def _carve(self, size: int) -> Block | None:
        """A small block in a large allocation would keep all of that from being given back."""
        return self._space.carve(size, max(self._slab_bytes, 2 * size))

    def _new_block(self, size: int) -> Block:
        growth = size if size > self._slab_bytes // 8 else self._slab_bytes
        self._peak = max(self._peak, self.in_use + size)
        for make_room in (self._merge_idle_blocks, self._give_back_empty, self._compact):
            if not (self._stays_lean(growth) and self._grow(growth)):
                make_room()
            if block := self._carve(size):
                return block
        if not self._grow(growth if self._stays_lean(growth) else max(size, self._slab_bytes // 8)):
            self._grow(size)
        if block := self._space.carve(size, math.inf):
            return block
        raise OutOfMemoryError(self._lack_of_room(size))

    def _stays_lean(self, growth: int) -> bool:
        """What was given back in vain may lie idle too, or each turn of a training loop would allocate it anew."""
        reserved, most_spare = self.reserved, min(SPARE_BYTES, self._caps.max_memory // 8) + self._needed_again
        return reserved + growth < 2 * self._peak + self._slab_bytes and reserved - self.in_use <= most_spare

    def _spill(self, size: int) -> Block | None:
        if not self._grow(max(size, self._slab_bytes), is_spill=True):
            return None
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"vkgemm: {self._caps.name} is full, so further arrays go to the host's memory, where they are read "
                "many times more slowly. A smaller format or context would avoid that"
            )
        return self._space.carve(size, math.inf)

    def _grow(self, size: int, is_spill: bool = False) -> bool:
        most, is_spill = self._caps.spill_memory if is_spill else self._caps.max_memory, is_spill or self._spills
        if size + sum(each.size for each in self._space.allocations if each.is_spill == is_spill) > most:
            return False
        if size > self._caps.max_allocation_size:
            self._stream.synchronize()  # binding its pieces waits for the queue, and Ctrl-C could not end that wait
        try:
            self._space.add(self._heaps.allocate(size, is_spill=is_spill))
        except OutOfMemoryError:
            return False
        if self._given_back[size]:
            self._given_back[size] -= 1
            self._needed_again += size
        return True

    def _give_back(self, allocations: list["Allocation"]) -> None:
        if allocations:
            self._stream.synchronize()
            self._space.remove(allocations)
        for allocation in allocations:
            self._heaps.free(allocation)
            self._given_back[allocation.size] += 1

    def _merge_idle_blocks(self) -> None:
        if any(list(self.arena.free.values())):
            self._stream.full_barrier()  # barriers go by blocks, and new blocks will overlap these
            self._space.dissolve([free.popleft() for free in list(self.arena.free.values()) for _ in range(len(free))])

    def _compact(self) -> None:
        """A graph holds the addresses of its blocks, so those stay."""
        space, fixed = self._space, self._stream.recorded_blocks()

        def filled(allocation: "Allocation") -> float:
            return sum(block.size for block in space.blocks_in(allocation)) / allocation.size

        for allocation in sorted(space.allocations, key=filled):
            if filled(allocation) <= WORTH_EMPTYING and fixed.isdisjoint(space.blocks_in(allocation)):
                self._empty(allocation)

    def _empty(self, allocation: "Allocation") -> None:
        """Move its blocks elsewhere and give it back, if they all fit."""
        space, blocks = self._space, sorted(self._space.blocks_in(allocation), key=lambda block: -block.size)
        space.close_gaps([allocation])
        places = list(filter(None, (self._carve(block.size) for block in blocks)))
        if len(places) < len(blocks):
            space.dissolve(places)
            space.find_gaps([allocation])
            return
        for block, place in zip(blocks, places, strict=True):
            self._stream.copy_block(block, place)
            space.move(block, place)
        self._give_back([allocation])

    def _lack_of_room(self, size: int) -> str:
        caps, gaps = self._caps, self._space.gap_bytes
        text = f"{caps.name} has no room for {size:,} more bytes: {self.in_use:,} of its {caps.max_memory:,} are in use"
        if in_graphs := sum(block.size for block in self._stream.recorded_blocks()):
            text += f". Graphs hold {in_graphs:,} of those in place, until they are deleted"
        if gaps >= self._slab_bytes:
            text += f". Another {gaps:,} lie in gaps between arrays that could not be moved"
        if self.reserved + size <= caps.max_memory:
            text += ". The driver refused more, so other programs may hold the rest"
        return text
