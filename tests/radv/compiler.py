"""The product's own pipelines on a RADV device, with the compiler's statistics. Nothing is ever submitted."""

from unittest import mock

from vkgemm._caps import configured
from vkgemm._runtime import pipelines
from vkgemm._runtime.binding import create, enumerated, ffi, lib, struct
from vkgemm._runtime.features import FeatureChain
from vkgemm._runtime.instance import Instance, c_strings
from vkgemm._runtime.probe import PhysicalDevice

STATISTICS = "VK_KHR_pipeline_executable_properties"
MOST_STATISTICS = 64


class CapturingLibrary:
    """The Vulkan library, except that pipelines keep their statistics."""

    def __getattr__(self, name):
        return getattr(lib, name)

    def vkCreateComputePipelines(self, device, cache, count, info, allocator, pipeline):
        info.flags |= lib.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
        return lib.vkCreateComputePipelines(device, cache, count, info, allocator, pipeline)


class Compiler:
    def __init__(self, lanes=None):
        self._instance = Instance(validation=True)
        (handle,) = enumerated("VkPhysicalDevice", lib.vkEnumeratePhysicalDevices, self._instance.handle)
        physical = PhysicalDevice(self._instance, handle)
        self.caps = configured(physical.caps(), (), lanes, None)
        assert self.caps.driver_id == "radv", self.caps.driver
        self._device = _open(physical)
        self._pipelines = pipelines.Pipelines(self._device, self.caps)
        self._query = self._instance.function("vkGetPipelineExecutableStatisticsKHR")

    def compile(self, dispatch):
        """The statistics by name, and the validation layer's errors since the last call."""
        with mock.patch.object(pipelines, "lib", CapturingLibrary()):
            pipeline = self._pipelines.get(dispatch.module, dispatch.threads, dispatch.constants)
        executable = struct("VkPipelineExecutableInfoKHR", "PIPELINE_EXECUTABLE_INFO_KHR", pipeline=pipeline)
        blank = {"sType": lib.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR}
        found = ffi.new("VkPipelineExecutableStatisticKHR[]", [blank] * MOST_STATISTICS)
        count = ffi.new("uint32_t*", MOST_STATISTICS)
        self._query(self._device, executable, count, found)
        errors, self._instance.messages[:] = self._instance.messages[:], []
        return {ffi.string(each.name).decode(): each.value.u64 for each in found[0 : count[0]]}, errors


def _open(physical):
    keep, extensions = [], [*physical.extensions_to_enable(), STATISTICS]
    features = FeatureChain(physical.api_version, extensions)
    features.enable(physical.features)
    statistics = struct(
        "VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR",
        "PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR",
        pNext=features.head,
        pipelineExecutableInfo=1,
    )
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
        pNext=statistics,
        queueCreateInfoCount=1,
        pQueueCreateInfos=queue,
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=c_strings([name.encode() for name in extensions], keep),
    )
    return create("Device", physical.handle, info)
