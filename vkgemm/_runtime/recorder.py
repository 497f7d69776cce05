"""Records commands, with a barrier only where one command depends on an earlier one."""

from collections.abc import Collection
from typing import Any, Protocol

from vkgemm._runtime.binding import NULL, Handle, ffi, lib, struct
from vkgemm._runtime.blocks import Block

COMPUTE, TRANSFER = lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, lib.VK_PIPELINE_STAGE_TRANSFER_BIT
_BIND_POINT, _STAGE = lib.VK_PIPELINE_BIND_POINT_COMPUTE, lib.VK_SHADER_STAGE_COMPUTE_BIT
_SHADER_BARRIER = struct(
    "VkMemoryBarrier",
    "MEMORY_BARRIER",
    srcAccessMask=lib.VK_ACCESS_SHADER_WRITE_BIT,
    dstAccessMask=lib.VK_ACCESS_SHADER_READ_BIT | lib.VK_ACCESS_SHADER_WRITE_BIT,
)
_FULL_BARRIER = struct(
    "VkMemoryBarrier",
    "MEMORY_BARRIER",
    srcAccessMask=lib.VK_ACCESS_MEMORY_WRITE_BIT,
    dstAccessMask=lib.VK_ACCESS_MEMORY_READ_BIT | lib.VK_ACCESS_MEMORY_WRITE_BIT,
)
# Looking these up on `lib` for each dispatch would cost as much as calling them.
_bind, _push, _dispatch = lib.vkCmdBindPipeline, lib.vkCmdPushConstants, lib.vkCmdDispatch
_barrier = lib.vkCmdPipelineBarrier


class Target(Protocol):
    """What programs are recorded into."""

    def dispatch(
        self,
        pipeline: Handle,
        arguments: bytes,
        grid: tuple[int, ...],
        reads: Collection[Block],
        writes: Collection[Block],
        label: Any,
    ) -> None:
        """`grid` is three counts, or a first workgroup and three counts. `label` names the dispatch in a profile."""

    def fill(self, block: Block, word: int) -> None: ...

    def add_work(self, microseconds: float) -> None: ...


class Recorder:
    """A subclass says where command buffers come from, and what ends one."""

    def __init__(self, layout: Handle) -> None:
        self._layout = layout
        self._commands: Handle = None
        self._bound: Handle = None  # the pipeline of the open command buffer
        self._read: set[Block] = set()  # both since the last barrier
        self._written: set[Block] = set()
        self._work_us = 0.0  # in the open command buffer, by estimate
        self.full_barriers = 0
        self.times_itself = False  # holds timestamps that its owner will wait for

    def _begin(self) -> Handle:
        raise NotImplementedError

    def add_work(self, microseconds: float) -> None:
        """Account for the commands just recorded. This may end the command buffer."""
        raise NotImplementedError

    def commands(self) -> Handle:
        if self._commands is None:
            self._bound = None
            self._commands, self._work_us = self._begin(), 0.0
        return self._commands

    def dispatch(
        self,
        pipeline: Handle,
        arguments: bytes,
        grid: tuple[int, ...],
        reads: Collection[Block],
        writes: Collection[Block],
        label: Any,
    ) -> None:
        commands, read, written = self._commands or self.commands(), self._read, self._written
        if not (written.isdisjoint(reads) and written.isdisjoint(writes) and read.isdisjoint(writes)):
            self.barrier()
        read.update(reads)
        written.update(writes)
        if pipeline is not self._bound:
            self._bound = None  # in case Ctrl-C comes between the next two lines
            _bind(commands, _BIND_POINT, pipeline)
            self._bound = pipeline
        _push(commands, self._layout, _STAGE, 0, len(arguments), arguments)
        (_dispatch if len(grid) == 3 else lib.vkCmdDispatchBase)(commands, *grid)

    def barrier(self) -> None:
        _barrier(self._commands or self.commands(), COMPUTE, COMPUTE, 0, 1, _SHADER_BARRIER, 0, NULL, 0, NULL)
        self._read.clear()
        self._written.clear()

    def full_barrier(self) -> None:
        """Orders transfers and the host's reads too."""
        later = COMPUTE | TRANSFER | lib.VK_PIPELINE_STAGE_HOST_BIT
        _barrier(self.commands(), COMPUTE | TRANSFER, later, 0, 1, _FULL_BARRIER, 0, NULL, 0, NULL)
        self.full_barriers += 1
        self._read.clear()
        self._written.clear()

    def copy(self, source: Handle, source_offset: int, target: Handle, target_offset: int, size: int) -> None:
        self.full_barrier()
        region = ffi.new("VkBufferCopy*", [source_offset, target_offset, size])
        lib.vkCmdCopyBuffer(self._commands, source, target, 1, region)
        self.full_barrier()

    def copy_block(self, source: Block, target: Block) -> None:
        self.copy(source.allocation.buffer, source.offset, target.allocation.buffer, target.offset, source.size)

    def fill(self, block: Block, word: int) -> None:
        self.full_barrier()
        lib.vkCmdFillBuffer(self._commands, block.allocation.buffer, block.offset, block.size, word)
        self.full_barrier()
