"""Vulkan memory: each allocation is one buffer, in the heap that suits its use."""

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


@dataclass(eq=False)
class Allocation:
    buffer: Handle
    memory: Handle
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
    def __init__(self, device: Handle, properties: Any) -> None:
        self._device = device
        types = [properties.memoryTypes[i] for i in range(properties.memoryTypeCount)]
        self._types = [(kind.propertyFlags, properties.memoryHeaps[kind.heapIndex].size) for kind in types]
        self.allocations: set[Allocation] = set()

    def allocate(self, size: int, for_host: bool = False) -> Allocation:
        buffer = create(
            "Buffer", self._device, struct("VkBufferCreateInfo", "BUFFER_CREATE_INFO", size=size, usage=USAGE)
        )
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(self._device, buffer, needs)
        flags = struct(
            "VkMemoryAllocateFlagsInfo", "MEMORY_ALLOCATE_FLAGS_INFO", flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT
        )
        info = struct(
            "VkMemoryAllocateInfo",
            "MEMORY_ALLOCATE_INFO",
            pNext=flags,
            allocationSize=needs.size,
            memoryTypeIndex=best_memory_type(self._types, needs.memoryTypeBits, for_host),
        )
        memory = ffi.new("VkDeviceMemory*")
        result = lib.vkAllocateMemory(self._device, info, NULL, memory)
        if result < 0:
            lib.vkDestroyBuffer(self._device, buffer, NULL)
        check(result, f"allocate {size:,} bytes")
        check(lib.vkBindBufferMemory(self._device, buffer, memory[0], 0), "bind memory")
        query = struct("VkBufferDeviceAddressInfo", "BUFFER_DEVICE_ADDRESS_INFO", buffer=buffer)
        allocation = Allocation(buffer, memory[0], size, lib.vkGetBufferDeviceAddress(self._device, query))
        self.allocations.add(allocation)
        return allocation

    def map(self, allocation: Allocation) -> Any:
        pointer = ffi.new("void**")
        check(lib.vkMapMemory(self._device, allocation.memory, 0, allocation.size, 0, pointer), "map memory")
        return ffi.buffer(pointer[0], allocation.size)

    def free(self, allocation: Allocation) -> None:
        self.allocations.remove(allocation)
        lib.vkDestroyBuffer(self._device, allocation.buffer, NULL)
        lib.vkFreeMemory(self._device, allocation.memory, NULL)

    def close(self) -> None:
        for allocation in list(self.allocations):
            self.free(allocation)
