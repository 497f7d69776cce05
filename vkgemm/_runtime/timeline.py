"""Records into the stream with a timestamp after each dispatch. It takes the stream's place while a profile is open."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from vkgemm._runtime.binding import Handle
from vkgemm._runtime.blocks import Block
from vkgemm._runtime.timestamps import Timestamps

if TYPE_CHECKING:
    from vkgemm._runtime.context import Context
    from vkgemm._runtime.stream import Recording

POOL_STAMPS = 4096


class Timeline:
    def __init__(self, context: "Context") -> None:
        self._context, self._stream = context, context.stream
        self._pools: list[Timestamps] = []
        self._stream.on_close.append(self.close)  # in case Ctrl-C keeps its profile from ending
        self._pools.append(Timestamps(context, POOL_STAMPS))
        self._used = 0  # of the last pool
        self._sizes: list[int] = []  # the stamps written in each earlier pool
        self._spans: list[tuple[Any, int]] = []  # each dispatch's label, and the number of the stamp after it
        self._place: tuple[int, int] | None = None

    def dispatch(
        self,
        pipeline: Handle,
        arguments: bytes,
        grid: tuple[int, ...],
        reads: Collection[Block],
        writes: Collection[Block],
        label: Any,
    ) -> None:
        stream = self._stream
        if self._used + 2 > POOL_STAMPS:
            self._pools.append(Timestamps(self._context, POOL_STAMPS))
            self._sizes.append(self._used)
            self._used, self._place = 0, None
        if not self._used:
            self._pools[-1].reset(stream)
        stream.barrier()  # or else independent dispatches would overlap, and share their times
        # A stamp takes time itself, so one's end is the next one's start unless a submission or transfer lies between.
        place = (stream.last_ticket, stream.full_barriers)
        if place != self._place:
            self._stamp()
        stream.dispatch(pipeline, arguments, grid, reads, writes, label)
        self._stamp()
        self._spans.append((label, sum(self._sizes) + self._used - 1))
        self._place = place

    def fill(self, block: Block, word: int) -> None:
        self._stream.fill(block, word)

    def add_work(self, microseconds: float) -> None:
        self._stream.add_work(microseconds)

    def replay(self, recording: "Recording") -> None:
        """Records its commands again, in the same batches, so that the device does not wait for the host in one."""
        self._stream.full_barrier()
        for batch in recording.history:
            for method, arguments in batch:
                getattr(self, method)(*arguments)
            self._stream.flush()
        self._stream.full_barrier()

    def spans(self) -> list[tuple[Any, float, float]]:
        """Waits for the work, and gives each dispatch's label, start and duration in microseconds."""
        self._stream.synchronize()
        sizes = [*self._sizes, self._used]
        ticks = [tick for pool, size in zip(self._pools, sizes, strict=True) for tick in pool.ticks(size)]
        times = self._pools[0].elapsed(ticks)
        return [(label, times[end - 1], times[end] - times[end - 1]) for label, end in self._spans]

    def close(self) -> None:
        while self._pools:
            self._pools.pop().close()
        if self.close in self._stream.on_close:
            self._stream.on_close.remove(self.close)

    def _stamp(self) -> None:
        self._pools[-1].stamp(self._stream, self._used)
        self._used += 1
