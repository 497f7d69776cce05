"""Which of a device's heaps suit arrays, which take what spills over, and which suits transfers."""

from typing import NamedTuple

from vkgemm._runtime.binding import Handle, ffi, lib

DEVICE_LOCAL = lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
MAPPABLE = lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED = lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT


class MemoryType(NamedTuple):
    number: int
    flags: int
    heap: int
    heap_bytes: int

    @property
    def is_local(self) -> bool:
        return bool(self.flags & DEVICE_LOCAL)

    @property
    def is_mappable(self) -> bool:
        return bool(self.flags & MAPPABLE == MAPPABLE)


def memory_types(physical_device: Handle) -> list[MemoryType]:
    memory = ffi.new("VkPhysicalDeviceMemoryProperties*")
    lib.vkGetPhysicalDeviceMemoryProperties(physical_device, memory)
    every = (
        MemoryType(number, kind.propertyFlags, kind.heapIndex, memory.memoryHeaps[kind.heapIndex].size)
        for number, kind in enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
    )
    # Higher bits mark protected, lazily allocated and uncached memory, which need features of their own.
    return [kind for kind in every if not kind.flags & ~(DEVICE_LOCAL | MAPPABLE | CACHED)]


def for_transfers(types: list[MemoryType]) -> list[MemoryType]:
    """Cached system memory, which the host reads quickly."""
    return [
        max(types, key=lambda kind: (kind.is_mappable, bool(kind.flags & CACHED), not kind.is_local, kind.heap_bytes))
    ]


def for_arrays(types: list[MemoryType], device_kind: str, is_spill: bool = False) -> list[MemoryType]:
    """One type of each heap, the best first. Only a discrete GPU is much slower in the host's memory."""
    best_of_heap: dict[int, MemoryType] = {}
    for kind in sorted(types, key=lambda kind: (not kind.is_local, -kind.heap_bytes, kind.flags)):
        best_of_heap.setdefault(kind.heap, kind)
    return [kind for kind in best_of_heap.values() if is_spill == (device_kind == "discrete" and not kind.is_local)]


def host_bytes(types: list[MemoryType], device_kind: str) -> int:
    """The host's memory that can take weights beside the device's own. An integrated GPU's own is the host's already.

    So is a CPU driver's, but it counts twice there, so that placement can be tried with no GPU.
    """
    return sum(kind.heap_bytes for kind in for_arrays(types, device_kind, is_spill=device_kind != "cpu"))


def usable_bytes(types: list[MemoryType], device_kind: str) -> tuple[int, int]:
    """The device's own, and what may spill over. Beyond half as much again, the CPU would serve as well."""
    own, host = (sum(kind.heap_bytes for kind in for_arrays(types, device_kind, each)) for each in (False, True))
    return own, min(own, host) // 2
