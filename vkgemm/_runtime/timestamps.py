"""GPU timestamps between recorded commands."""

from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from vkgemm._core.errors import UnsupportedError
from vkgemm._runtime.binding import NULL, check, create, ffi, lib, struct
from vkgemm._runtime.recorder import Recorder

if TYPE_CHECKING:
    from vkgemm._runtime.context import Context


class Timestamps:
    def __init__(self, context: "Context", count: int) -> None:
        if not context.physical.timestamp_bits:
            raise UnsupportedError(f"{context.physical.name} has no timestamps on its compute queue")
        self._context, self._count = context, count
        info = struct(
            "VkQueryPoolCreateInfo", "QUERY_POOL_CREATE_INFO", queryType=lib.VK_QUERY_TYPE_TIMESTAMP, queryCount=count
        )
        self._pool = create("QueryPool", context.handle, info)

    def write(self, recorder: Recorder, index: int) -> None:
        """A stamp that may be written again and again, as a graph's is."""
        recorder.times_itself = True
        lib.vkCmdResetQueryPool(recorder.commands(), self._pool, index, 1)
        self.stamp(recorder, index)

    def reset(self, recorder: Recorder) -> None:
        lib.vkCmdResetQueryPool(recorder.commands(), self._pool, 0, self._count)

    def stamp(self, recorder: Recorder, index: int) -> None:
        """Once for each index, after `reset`."""
        lib.vkCmdWriteTimestamp(recorder.commands(), lib.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._pool, index)

    def ticks(self, count: int) -> list[int]:
        """The first `count` stamps. The work must have finished."""
        ticks = ffi.new("uint64_t[]", count)
        flags = lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT
        if count:
            result = lib.vkGetQueryPoolResults(self._context.handle, self._pool, 0, count, 8 * count, ticks, 8, flags)
            check(result, "read timestamps")
        return list(ticks)

    def elapsed(self, ticks: list[int]) -> list[float]:
        """Microseconds from the first of these, summed step by step because the counter may wrap."""
        physical = self._context.physical
        steps = ((later - earlier) % (1 << physical.timestamp_bits) for earlier, later in pairwise(ticks))
        period_us = physical.properties.limits.timestampPeriod / 1000
        return [total * period_us for total in accumulate(steps, initial=0)]

    def microseconds(self) -> list[float]:
        """Each stamp's distance from the first. The work must have finished."""
        return self.elapsed(self.ticks(self._count))

    def close(self) -> None:
        lib.vkDestroyQueryPool(self._context.handle, self._pool, NULL)
