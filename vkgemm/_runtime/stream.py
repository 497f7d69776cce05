"""The device's one queue. Commands are batched, submitted without waiting, and known by a rising ticket."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from vkgemm._core.errors import DeviceLostError
from vkgemm._runtime.binding import NULL, Handle, check, create, ffi, lib, struct
from vkgemm._runtime.blocks import Block
from vkgemm._runtime.recorder import Recorder
from vkgemm._runtime.submission import Submission

BATCH_US = 3000.0  # enough work to pay for a submission, and far too little for a watchdog
FIRST_BATCH_US = 400.0  # after a wait the GPU is idle, so batches start small, and grow with the work since
BATCH_GROWTH = 0.1
MOST_IN_FLIGHT = 32
WAIT_SLICE_NS = 100_000_000  # Python handles Ctrl-C between slices
POLL_S = 0.005  # waking from the driver's sleep takes up to 0.2 ms, which only a longer wait can afford
GRAPH_BATCH_US = 50_000.0


class Stream(Recorder):
    def __init__(self, device: Handle, queue_family: int, layout: Handle, polls: bool) -> None:
        """`polls` is false for a CPU driver, which needs the core itself."""
        super().__init__(layout)
        self.device, self._poll_s = device, POLL_S * polls
        self.lost = False
        self._batch_us = FIRST_BATCH_US
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(device, queue_family, 0, queue)
        self._queue = queue[0]
        pool = struct(
            "VkCommandPoolCreateInfo",
            "COMMAND_POOL_CREATE_INFO",
            flags=lib.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
            queueFamilyIndex=queue_family,
        )
        self._pool = create("CommandPool", device, pool)
        timeline = struct(
            "VkSemaphoreTypeCreateInfo", "SEMAPHORE_TYPE_CREATE_INFO", semaphoreType=lib.VK_SEMAPHORE_TYPE_TIMELINE
        )
        semaphore = create(
            "Semaphore", device, struct("VkSemaphoreCreateInfo", "SEMAPHORE_CREATE_INFO", pNext=timeline)
        )
        self._semaphore = ffi.new("VkSemaphore[]", [semaphore])
        self._value = ffi.new("uint64_t*")
        self._beginning = struct("VkCommandBufferBeginInfo", "COMMAND_BUFFER_BEGIN_INFO")
        self._nothing_more = Submission(self._semaphore)
        self._wait = struct(
            "VkSemaphoreWaitInfo",
            "SEMAPHORE_WAIT_INFO",
            semaphoreCount=1,
            pSemaphores=self._semaphore,
            pValues=self._value,
        )
        self.last_ticket = self._finished_ticket = 0
        self._retired: deque[tuple[int, Handle]] = deque()  # command buffers, reusable after their tickets
        self.on_close: list[Callable[[], None]] = []  # frees what unfinished commands may still name
        self.recordings: weakref.WeakSet[Recording] = weakref.WeakSet()

    def recorded_blocks(self) -> set[Block]:
        """Those whose addresses are in commands that may be submitted again."""
        return {block for recording in self.recordings for block in recording.blocks if block}

    def add_work(self, microseconds: float) -> None:
        self._work_us += microseconds
        if self._work_us > self._batch_us:
            self._batch_us = min(self._batch_us + self._work_us * BATCH_GROWTH, BATCH_US)
            self.flush()

    def flush(self) -> int:
        """Submit what has been recorded. The ticket covers all work so far."""
        if self._commands is not None:
            self.submit(self._nothing_more)
        return self.last_ticket

    def submission(self, *recordings: "Recording") -> Submission:
        return Submission(self._semaphore, [commands for recording in recordings for commands in recording.buffers])

    def submit(self, submission: Submission) -> None:
        """Submit what has been recorded, and then `submission`, in one call of the driver."""
        self.wait(self.last_ticket - MOST_IN_FLIGHT)
        commands, result = self._commands, 0
        count, batches = submission.prepare(commands, self.last_ticket)
        # Python raises Ctrl-C as a call returns. These commands must be submitted even then, or their results are lost.
        try:
            self._commands = None
            if commands is not None:
                result = lib.vkEndCommandBuffer(commands)
        finally:
            if result >= 0:
                self.last_ticket += count  # first, so that the same ticket is never signalled twice
                result = lib.vkQueueSubmit(self._queue, count, batches, NULL)
        if result < 0:
            self.lost = True  # whatever the cause, arrays now lack what these commands would have written
            name = ffi.string(ffi.cast("VkResult", result))
            raise DeviceLostError(f"the driver refused a submission ({name}); open a new Device")
        if commands is not None:
            self.retire(commands)

    def wait(self, ticket: int, poll_until: float = 0) -> None:
        while ticket > self._finished_ticket:
            self._value[0] = ticket
            result = lib.vkWaitSemaphores(
                self.device, self._wait, 0 if time.perf_counter() < poll_until else WAIT_SLICE_NS
            )
            self._check(result, "wait for results")
            if result == lib.VK_SUCCESS:
                self._finished_ticket = ticket

    def wait_eagerly(self, ticket: int) -> None:
        self._batch_us = FIRST_BATCH_US
        self.wait(ticket, time.perf_counter() + self._poll_s)

    def synchronize(self) -> None:
        self.wait_eagerly(self.flush())

    def begin(self, flags: int) -> Handle:
        self.wait(self.last_ticket - MOST_IN_FLIGHT + 1)  # so that the oldest command buffer can be used again
        if self._retired and self._retired[0][0] <= self._finished_ticket:
            commands = self._retired.popleft()[1]
        else:
            info = struct(
                "VkCommandBufferAllocateInfo",
                "COMMAND_BUFFER_ALLOCATE_INFO",
                commandPool=self._pool,
                commandBufferCount=1,
            )
            allocated = ffi.new("VkCommandBuffer*")
            self._check(lib.vkAllocateCommandBuffers(self.device, info, allocated), "allocate a command buffer")
            commands = allocated[0]
        self._beginning.flags = flags
        self._check(lib.vkBeginCommandBuffer(commands, self._beginning), "record commands")
        return commands

    def retire(self, commands: Handle) -> None:
        self._retired.append((self.last_ticket, commands))

    def close(self) -> None:
        while self.on_close:
            self.on_close.pop()()
        lib.vkDestroyCommandPool(self.device, self._pool, NULL)
        lib.vkDestroySemaphore(self.device, self._semaphore[0], NULL)

    def _begin(self) -> Handle:
        return self.begin(lib.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)

    def _check(self, result: int, action: str) -> None:
        self.lost |= result == lib.VK_ERROR_DEVICE_LOST
        check(result, action)


class Recording(Recorder):
    """Commands that are kept, to be submitted many times."""

    buffers: tuple[Handle, ...] = ()  # the finished ones; set here because Ctrl-C may cut `__init__` short

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream._layout)
        self._stream = stream
        self.blocks: set[Block] = set()
        self.history: list[list[tuple[str, tuple[Any, ...]]]] = []  # the calls behind each buffer, for a profile
        stream.recordings.add(self)
        self.barrier()  # both ends need only order dispatches, since a transfer has full barriers of its own

    def dispatch(
        self,
        pipeline: Handle,
        arguments: bytes,
        grid: tuple[int, ...],
        reads: Collection[Block],
        writes: Collection[Block],
        label: Any,
    ) -> None:
        self.blocks.update(reads, writes)
        super().dispatch(pipeline, arguments, grid, reads, writes, label)
        self.history[-1].append(("dispatch", (pipeline, arguments, grid, reads, writes, label)))

    def fill(self, block: Block, word: int) -> None:
        self.blocks.add(block)
        super().fill(block, word)
        self.history[-1].append(("fill", (block, word)))

    def copy_block(self, source: Block, target: Block) -> None:
        self.blocks.update((source, target))
        super().copy_block(source, target)

    def add_work(self, microseconds: float) -> None:
        self._work_us += microseconds
        if self._work_us > GRAPH_BATCH_US:
            self._end_buffer()

    def finish(self) -> None:
        self.barrier()
        self._end_buffer()

    def _begin(self) -> Handle:
        self.history.append([])
        return self._stream.begin(lib.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)

    def _end_buffer(self) -> None:
        commands, self._commands, self._work_us = self._commands, None, 0.0
        check(lib.vkEndCommandBuffer(commands), "record commands")
        self.buffers += (commands,)

    def __del__(self) -> None:
        for commands in self.buffers:
            self._stream.retire(commands)
