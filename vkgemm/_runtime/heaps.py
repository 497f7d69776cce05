"""Vulkan memory: each allocation is one buffer, in the heap that suits its use.

A buffer larger than the driver will allocate at once is bound sparsely to several pieces of memory. Its addresses
are contiguous all the same, so no kernel knows.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._core.errors import OutOfMemoryError
from vkgemm._runtime.binding import NULL, Handle, check, create, ffi, lib, struct
from vkgemm._runtime.memory_types import MemoryType, for_arrays, for_transfers

USAGE = (
    lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)
PIECE_BYTES = 1 << 30


@dataclass(eq=False)
class Allocation:
    buffer: Handle
    memories: list[Handle]
    size: int
    address: int
    heap: int = 0
    is_spill: bool = False


class Heaps:
    def __init__(self, device: Handle, types: list[MemoryType], queue_family: int, caps: Caps) -> None:
        self._device, self._types, self._queue_family = device, types, queue_family
        self._device_kind, self._most_bytes = caps.kind, caps.max_allocation_size
        self.allocations: set[Allocation] = set()

    def allocate(self, size: int, for_host: bool = False, is_spill: bool = False) -> Allocation:
        kinds = self._kinds(self._types, for_host, is_spill)
        for heap in (kind.heap for kind in kinds if for_host or self._used(kind.heap) + size <= kind.heap_bytes):
            with suppress(OutOfMemoryError):  # other programs may hold much of it
                return self._allocate_in(heap, size, for_host, is_spill)
        raise OutOfMemoryError(f"could not allocate {size:,} bytes: the driver has no more memory")

    def map(self, allocation: Allocation) -> Any:
        pointer = ffi.new("void**")
        check(lib.vkMapMemory(self._device, allocation.memories[0], 0, allocation.size, 0, pointer), "map memory")
        return ffi.buffer(pointer[0], allocation.size)

    def free(self, allocation: Allocation) -> None:
        self.allocations.remove(allocation)
        lib.vkDestroyBuffer(self._device, allocation.buffer, NULL)
        for memory in allocation.memories:
            lib.vkFreeMemory(self._device, memory, NULL)

    def close(self) -> None:
        for allocation in list(self.allocations):
            self.free(allocation)

    def _kinds(self, types: list[MemoryType], for_host: bool, is_spill: bool) -> list[MemoryType]:
        return for_transfers(types) if for_host else for_arrays(types, self._device_kind, is_spill)

    def _used(self, heap: int) -> int:
        return sum(allocation.size for allocation in self.allocations if allocation.heap == heap)

    def _allocate_in(self, heap: int, size: int, for_host: bool, is_spill: bool) -> Allocation:
        is_sparse = size > self._most_bytes and not for_host
        flags = lib.VK_BUFFER_CREATE_SPARSE_BINDING_BIT * is_sparse
        info = struct("VkBufferCreateInfo", "BUFFER_CREATE_INFO", flags=flags, size=size, usage=USAGE)
        allocation = Allocation(create("Buffer", self._device, info), [], size, 0, heap, is_spill)
        self.allocations.add(allocation)
        try:
            needs = ffi.new("VkMemoryRequirements*")
            lib.vkGetBufferMemoryRequirements(self._device, allocation.buffer, needs)
            allowed = [kind for kind in self._types if kind.heap == heap and needs.memoryTypeBits >> kind.number & 1]
            kinds = allowed and self._kinds(allowed, for_host, is_spill)
            if not kinds:
                raise OutOfMemoryError("this heap cannot hold such a buffer")
            if is_sparse:
                self._bind_pieces(allocation, needs, kinds[0].number)
            else:
                memory = self._add_memory(allocation, needs.size, kinds[0].number)
                check(lib.vkBindBufferMemory(self._device, allocation.buffer, memory, 0), "bind memory")
        except BaseException:
            self.free(allocation)
            raise
        query = struct("VkBufferDeviceAddressInfo", "BUFFER_DEVICE_ADDRESS_INFO", buffer=allocation.buffer)
        allocation.address = lib.vkGetBufferDeviceAddress(self._device, query)
        return allocation

    def _add_memory(self, allocation: Allocation, size: int, kind: int) -> Handle:
        flags = struct(
            "VkMemoryAllocateFlagsInfo", "MEMORY_ALLOCATE_FLAGS_INFO", flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT
        )
        info = struct(
            "VkMemoryAllocateInfo", "MEMORY_ALLOCATE_INFO", pNext=flags, allocationSize=size, memoryTypeIndex=kind
        )
        memory = ffi.new("VkDeviceMemory*")
        check(lib.vkAllocateMemory(self._device, info, NULL, memory), f"allocate {size:,} bytes")
        allocation.memories.append(memory[0])
        return memory[0]

    def _bind_pieces(self, allocation: Allocation, needs: Any, kind: int) -> None:
        step = max(min(self._most_bytes, PIECE_BYTES) // needs.alignment, 1) * needs.alignment  # whole pages
        pieces = [(start, min(step, needs.size - start)) for start in range(0, needs.size, step)]
        binds = ffi.new(
            "VkSparseMemoryBind[]",
            [(start, size, self._add_memory(allocation, size, kind), 0, 0) for start, size in pieces],
        )
        of_buffer = ffi.new("VkSparseBufferMemoryBindInfo*", [allocation.buffer, len(pieces), binds])
        info = struct("VkBindSparseInfo", "BIND_SPARSE_INFO", bufferBindCount=1, pBufferBinds=of_buffer)
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(self._device, self._queue_family, 0, queue)
        # Binding is not ordered with later submissions, so it has to finish first.
        check(lib.vkQueueBindSparse(queue[0], 1, info, NULL) or lib.vkQueueWaitIdle(queue[0]), "bind memory")
