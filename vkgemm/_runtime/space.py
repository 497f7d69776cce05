"""Which bytes of the pool's allocations are in blocks, and which are gaps.

Each change is ordered so that Ctrl-C in the middle of it can lose a gap, but never hand out the same bytes twice.
"""

from bisect import bisect_left, insort
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from vkgemm._runtime.blocks import ALIGNMENT, Block

if TYPE_CHECKING:
    from vkgemm._runtime.heaps import Allocation


class Gap(NamedTuple):
    size: int
    address: int
    allocation: "Allocation"


class Space:
    def __init__(self) -> None:
        self._blocks: dict[Allocation, set[Block]] = {}
        self._gaps: list[Gap] = []  # the smallest first
        self._block_bytes: int | None = None

    @property
    def allocations(self) -> list["Allocation"]:
        return list(self._blocks)

    @property
    def gap_bytes(self) -> int:
        return sum(gap.size for gap in self._gaps)

    @property
    def block_bytes(self) -> int:
        """In no gap. A loop near its peak asks for this often, so it is kept until the next change."""
        if self._block_bytes is None:
            self._block_bytes = sum(allocation.size for allocation in self._blocks) - self.gap_bytes
        return self._block_bytes

    def blocks_in(self, allocation: "Allocation") -> list[Block]:
        return [block for block in self._blocks[allocation] if block.allocation is allocation]

    def add(self, allocation: "Allocation") -> None:
        self._blocks[allocation] = set()
        self._add_gap(allocation, 0, allocation.size)

    def remove(self, allocations: Collection["Allocation"]) -> None:
        self.close_gaps(allocations)
        for allocation in allocations:
            del self._blocks[allocation]

    def carve(self, size: int, largest_allocation: float) -> Block | None:
        """A new block, from the smallest gap that holds it."""
        for at in range(bisect_left(self._gaps, (size,)), len(self._gaps)):
            if self._gaps[at].allocation.size <= largest_allocation:
                length, address, allocation = self._gaps.pop(at)
                block = Block(allocation, address - allocation.address, size)
                self._blocks[allocation].add(block)
                self._add_gap(allocation, block.offset + size, block.offset + length)
                return block
        return None

    def dissolve(self, blocks: Collection[Block]) -> None:
        """Turn blocks into gaps, which merge with their neighbours."""
        for block in blocks:
            self._blocks[block.allocation].discard(block)
        self.find_gaps({block.allocation for block in blocks})

    def move(self, block: Block, place: Block) -> None:
        """`block` takes over the bytes of `place`."""
        self._blocks[place.allocation].add(block)
        block.place(place.allocation, place.offset)
        self._blocks[place.allocation].discard(place)

    def close_gaps(self, allocations: Iterable["Allocation"]) -> None:
        """Nothing is carved from these until `find_gaps`."""
        closed, self._block_bytes = set(allocations), None
        self._gaps = [gap for gap in self._gaps if gap.allocation not in closed]

    def find_gaps(self, allocations: Collection["Allocation"]) -> None:
        self.close_gaps(allocations)
        for allocation in allocations:
            start = 0
            for block in sorted(self.blocks_in(allocation), key=lambda block: block.offset):
                self._add_gap(allocation, start, block.offset)
                start = block.offset + block.size
            self._add_gap(allocation, start, allocation.size)

    def _add_gap(self, allocation: "Allocation", start: int, end: int) -> None:
        self._block_bytes = None
        start += -start % ALIGNMENT
        if start < end:
            insort(self._gaps, Gap(end - start, allocation.address + start, allocation))
