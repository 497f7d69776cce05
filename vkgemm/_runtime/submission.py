"""The arguments of one vkQueueSubmit, built once and used many times."""

from collections.abc import Sequence

from vkgemm._runtime.binding import NULL, Handle, ffi, lib


class Submission:
    """A batch for each of `buffers`, after an optional first one that changes from call to call.

    Each of `buffers` signals a ticket. A driver may merge batches that signal nothing, and a watchdog would then time
    them as one. The first is short, and so is left to merge with the next, which spares the GPU a pause.
    """

    def __init__(self, semaphore: Handle, buffers: Sequence[Handle] = ()) -> None:
        self.batches = len(buffers)
        count = self.batches + 1
        self._semaphore = semaphore
        self._buffers = ffi.new("VkCommandBuffer[]", [NULL, *buffers])
        self._tickets = ffi.new("uint64_t[]", count)
        self._signals = ffi.new("VkTimelineSemaphoreSubmitInfo[]", count)
        self._infos = ffi.new("VkSubmitInfo[]", count)
        for i, (signal, info) in enumerate(zip(self._signals, self._infos, strict=True)):
            signal.sType = lib.VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO
            signal.signalSemaphoreValueCount, signal.pSignalSemaphoreValues = 1, self._tickets + i
            info.sType, info.pNext = lib.VK_STRUCTURE_TYPE_SUBMIT_INFO, self._signals + i
            info.commandBufferCount, info.pCommandBuffers = 1, self._buffers + i
            info.signalSemaphoreCount, info.pSignalSemaphores = 1, semaphore
        if buffers:
            self._infos[0].signalSemaphoreCount = self._signals[0].signalSemaphoreValueCount = 0

    def prepare(self, first: Handle, last_ticket: int) -> tuple[int, Handle]:
        """The number of batches and their descriptions, with the tickets that follow `last_ticket`."""
        skipped, end = int(first is None), self.batches + 1
        self._buffers[0] = first or NULL
        self._tickets[skipped:end] = range(last_ticket + 1, last_ticket + 1 + end - skipped)
        return end - skipped, self._infos + skipped
