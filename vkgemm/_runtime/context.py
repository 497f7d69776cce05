"""A logical device and the parts that live as long as it does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._runtime.alarm import Alarm
from vkgemm._runtime.binding import NULL, Handle, create, ffi, lib, struct
from vkgemm._runtime.features import FeatureChain
from vkgemm._runtime.heaps import Heaps
from vkgemm._runtime.instance import c_strings
from vkgemm._runtime.memory_types import host_bytes
from vkgemm._runtime.pipelines import Pipelines
from vkgemm._runtime.pool import Pool
from vkgemm._runtime.probe import PhysicalDevice
from vkgemm._runtime.staging import Staging
from vkgemm._runtime.stream import Stream


def create_device(physical: PhysicalDevice, more_extensions: Sequence[str] = (), more_features: Any = None) -> Handle:
    """With one compute queue. `more_features` is a struct that enables those of `more_extensions`."""
    keep: list[Any] = []
    extensions = [*physical.extensions_to_enable(), *more_extensions]
    features = FeatureChain(physical.api_version, extensions)
    features.enable(physical.features)
    if more_features:
        more_features.pNext = features.head
    priority = ffi.new("float[]", [1.0])
    queue = struct(
        "VkDeviceQueueCreateInfo",
        "DEVICE_QUEUE_CREATE_INFO",
        queueFamilyIndex=physical.queue_family,
        queueCount=1,
        pQueuePriorities=priority,
    )
    info = struct(
        "VkDeviceCreateInfo",
        "DEVICE_CREATE_INFO",
        pNext=more_features or features.head,
        queueCreateInfoCount=1,
        pQueueCreateInfos=queue,
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=c_strings([name.encode() for name in extensions], keep),
    )
    return create("Device", physical.handle, info)


class Context:
    def __init__(self, physical: PhysicalDevice, caps: Caps) -> None:
        self.physical = physical
        self.handle = create_device(physical)
        self.pipelines = Pipelines(self.handle, caps)
        self.stream = Stream(self.handle, physical.queue_family, self.pipelines.layout, polls=caps.kind != "cpu")
        self.heaps = Heaps(self.handle, physical.memory_types, physical.queue_family, caps)
        self.alarm = Alarm(self.heaps)
        self.pool = Pool(self.heaps, caps, self.stream)
        self.host_bytes = host_bytes(physical.memory_types, caps.kind)
        of_host = replace(caps, name=f"the host of {caps.name}", max_memory=self.host_bytes, spill_memory=0)
        self.host_pool = Pool(self.heaps, of_host, self.stream, spills=caps.kind == "discrete")
        try:
            self.staging = Staging(self.heaps, self.stream, caps.max_allocation_size)
        except BaseException:
            self._destroy()  # the caller closes the instance
            raise

    def close(self) -> None:
        self._destroy()
        self.physical.instance.close()

    def _destroy(self) -> None:
        lib.vkDeviceWaitIdle(self.handle)
        self.stream.close()
        self.pipelines.close()
        self.heaps.close()
        lib.vkDestroyDevice(self.handle, NULL)
