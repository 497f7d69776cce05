"""GPU timestamps between recorded commands."""

from vkgemm._errors import UnsupportedError
from vkgemm._runtime.binding import NULL, check, create, ffi, lib, struct
from vkgemm._runtime.context import Context
from vkgemm._runtime.recorder import Recorder


class Timestamps:
    def __init__(self, context: Context, count: int) -> None:
        if not context.physical.timestamp_bits:
            raise UnsupportedError(f"{context.physical.name} has no timestamps on its compute queue")
        self._context, self._count = context, count
        info = struct(
            "VkQueryPoolCreateInfo", "QUERY_POOL_CREATE_INFO", queryType=lib.VK_QUERY_TYPE_TIMESTAMP, queryCount=count
        )
        self._pool = create("QueryPool", context.handle, info)

    def write(self, recorder: Recorder, index: int) -> None:
        lib.vkCmdResetQueryPool(recorder.commands(), self._pool, index, 1)
        lib.vkCmdWriteTimestamp(recorder.commands(), lib.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._pool, index)

    def microseconds(self) -> list[float]:
        """Each stamp's distance from the first. The work must have finished."""
        ticks, physical = ffi.new("uint64_t[]", self._count), self._context.physical
        flags = lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT
        result = lib.vkGetQueryPoolResults(
            self._context.handle, self._pool, 0, self._count, 8 * self._count, ticks, 8, flags
        )
        check(result, "read timestamps")
        period_us = physical.properties.limits.timestampPeriod / 1000
        return [(tick - ticks[0]) % (1 << physical.timestamp_bits) * period_us for tick in ticks]

    def close(self) -> None:
        lib.vkDestroyQueryPool(self._context.handle, self._pool, NULL)
