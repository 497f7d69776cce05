"""A recording that puts its dispatches in the order that needs the fewest barriers."""

from collections.abc import Collection
from typing import NamedTuple

from vkgemm._runtime.binding import Handle
from vkgemm._runtime.blocks import Block
from vkgemm._runtime.stream import Recording, Stream


class _Dispatch(NamedTuple):
    pipeline: Handle
    arguments: bytes
    grid: tuple[int, ...]
    reads: Collection[Block]
    writes: Collection[Block]
    label: object


class LeveledRecording(Recording):
    """Each dispatch goes in the first level after all that it depends on. Those of one level run side by side."""

    def __init__(self, stream: Stream) -> None:
        self._levels: list[list[_Dispatch]] = []
        # For each block, the first level that may read it, and the first that may write it.
        self._readable: dict[Block, int] = {}
        self._writable: dict[Block, int] = {}
        super().__init__(stream)

    def dispatch(
        self,
        pipeline: Handle,
        arguments: bytes,
        grid: tuple[int, ...],
        reads: Collection[Block],
        writes: Collection[Block],
        label: object,
    ) -> None:
        self.blocks.update(reads, writes)
        readable, writable = self._readable, self._writable
        level = max(*(readable.get(each, 0) for each in reads), *(writable.get(each, 0) for each in writes))
        for each in reads:
            writable[each] = max(writable.get(each, 0), level + 1)
        for each in writes:
            readable[each] = writable[each] = level + 1
        if level == len(self._levels):
            self._levels.append([])
        self._levels[level].append(_Dispatch(pipeline, arguments, grid, reads, writes, label))

    def commands(self) -> Handle:
        """Any other command comes after the dispatches so far."""
        levels, self._levels, self._readable, self._writable = self._levels, [], {}, {}
        for level in levels:
            for each in level:
                super().dispatch(*each)
        return super().commands()

    def _end_buffer(self) -> None:
        self.commands()
        super()._end_buffer()
