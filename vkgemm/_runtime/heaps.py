"""Vulkan memory: each allocation is one buffer, in the heap that suits its use.

A buffer larger than the driver will allocate at once is bound sparsely to several pieces of memory. Its addresses
are contiguous all the same, so no kernel knows.
"""

from dataclasses import dataclass
from typing import Any

from vkgemm._runtime.binding import NULL, Handle, check, create, ffi, lib, struct

DEVICE_LOCAL = lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
MAPPABLE = lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED = lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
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


def best_memory_type(types: list[tuple[int, int]], allowed: int, for_host: bool) -> int:
    """Among (flags, heap size) rows: the largest device-local heap, or cached system memory for the host to read."""

    def merit(index: int) -> tuple[int, ...]:
        flags, heap_size = types[index]
        if for_host:
            return flags & MAPPABLE == MAPPABLE, bool(flags & CACHED), not flags & DEVICE_LOCAL, heap_size
        return bool(flags & DEVICE_LOCAL), heap_size, not flags & MAPPABLE

    # Higher bits mark protected, lazily allocated and uncached memory, which need features of their own.
    ordinary = DEVICE_LOCAL | MAPPABLE | CACHED
    return max((i for i, (flags, _) in enumerate(types) if allowed >> i & 1 and not flags & ~ordinary), key=merit)


class Heaps:
    def __init__(self, device: Handle, properties: Any, queue_family: int, most_bytes: int) -> None:
        self._device, self._queue_family, self._most_bytes = device, queue_family, most_bytes
        types = [properties.memoryTypes[i] for i in range(properties.memoryTypeCount)]
        self._types = [(kind.propertyFlags, properties.memoryHeaps[kind.heapIndex].size) for kind in types]
        self.allocations: set[Allocation] = set()

    def allocate(self, size: int, for_host: bool = False) -> Allocation:
        is_sparse = size > self._most_bytes and not for_host
        flags = lib.VK_BUFFER_CREATE_SPARSE_BINDING_BIT * is_sparse
        info = struct("VkBufferCreateInfo", "BUFFER_CREATE_INFO", flags=flags, size=size, usage=USAGE)
        allocation = Allocation(create("Buffer", self._device, info), [], size, 0)
        self.allocations.add(allocation)
        try:
            needs = ffi.new("VkMemoryRequirements*")
            lib.vkGetBufferMemoryRequirements(self._device, allocation.buffer, needs)
            kind = best_memory_type(self._types, needs.memoryTypeBits, for_host)
            if is_sparse:
                self._bind_pieces(allocation, needs, kind)
            else:
                memory = self._add_memory(allocation, needs.size, kind)
                check(lib.vkBindBufferMemory(self._device, allocation.buffer, memory, 0), "bind memory")
        except BaseException:
            self.free(allocation)
            raise
        query = struct("VkBufferDeviceAddressInfo", "BUFFER_DEVICE_ADDRESS_INFO", buffer=allocation.buffer)
        allocation.address = lib.vkGetBufferDeviceAddress(self._device, query)
        return allocation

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
