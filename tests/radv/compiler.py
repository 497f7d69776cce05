"""The product's own pipelines on a RADV device, with the compiler's statistics. Nothing is ever submitted."""

import dataclasses

from tests.support.driver_faults import replaced
from tests.support.lane_orders import HARDWARE
from vkgemm._core.caps import configured
from vkgemm._runtime import pipelines
from vkgemm._runtime.binding import enumerated, ffi, lib, struct
from vkgemm._runtime.context import create_device
from vkgemm._runtime.instance import Instance
from vkgemm._runtime.probe import PhysicalDevice

STATISTICS = "VK_KHR_pipeline_executable_properties"
MOST_STATISTICS = 64


def keeping_statistics(real, device, cache, count, info, *rest):
    info.flags |= lib.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
    return real(device, cache, count, info, *rest)


class Compiler:
    def __init__(self, family, lanes=None):
        self._instance = Instance(validation=True)
        (handle,) = enumerated("VkPhysicalDevice", lib.vkEnumeratePhysicalDevices, self._instance.handle)
        physical = PhysicalDevice(self._instance, handle)
        self.caps = configured(physical.caps(), (), lanes, None)
        # Nothing runs here, so the order cannot be probed. scripts/radv-execute finds these very ones.
        if hardware := HARDWARE.get(f"{family}-{self.caps.subgroup_size}"):
            self.caps = dataclasses.replace(self.caps, lane_orders=hardware.order())
        assert self.caps.driver_id == "radv", self.caps.driver
        statistics = struct(
            "VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR",
            "PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR",
            pipelineExecutableInfo=1,
        )
        self._device = create_device(physical, [STATISTICS], statistics)
        self._pipelines = pipelines.Pipelines(self._device, self.caps)
        self._query = self._instance.function("vkGetPipelineExecutableStatisticsKHR")

    def compile(self, dispatch):
        """The statistics by name, and the validation layer's errors since the last call."""
        with replaced("vkCreateComputePipelines", keeping_statistics):
            pipeline = self._pipelines.get(dispatch.module, dispatch.threads, dispatch.constants)
        executable = struct("VkPipelineExecutableInfoKHR", "PIPELINE_EXECUTABLE_INFO_KHR", pipeline=pipeline)
        blank = {"sType": lib.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR}
        found = ffi.new("VkPipelineExecutableStatisticKHR[]", [blank] * MOST_STATISTICS)
        count = ffi.new("uint32_t*", MOST_STATISTICS)
        self._query(self._device, executable, count, found)
        errors, self._instance.messages[:] = self._instance.messages[:], []
        return {ffi.string(each.name).decode(): each.value.u64 for each in found[0 : count[0]]}, errors
