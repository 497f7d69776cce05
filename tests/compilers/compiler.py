"""The product's own pipelines on RADV or ANV, with what the compiler says of them. Nothing is ever submitted."""

import dataclasses
import time
from typing import NamedTuple

from tests.compilers.families import FAMILIES
from tests.support.driver_faults import replaced
from tests.support.lane_orders import HARDWARE
from vkgemm._core.caps import configured
from vkgemm._runtime import pipelines
from vkgemm._runtime.binding import enumerated, ffi, lib, struct
from vkgemm._runtime.context import create_device
from vkgemm._runtime.instance import Instance
from vkgemm._runtime.probe import PhysicalDevice

EXTENSION = "VK_KHR_pipeline_executable_properties"


class Compiled(NamedTuple):
    statistics: dict  # by the driver's own names
    assembly: str
    seconds: float  # of the CPU
    errors: list  # the validation layer's


def lane_values(statistics):
    """The most 32-bit values that a lane holds at once. ANV counts them in units of 32 bytes."""
    return statistics["Max live registers"] * 8 // statistics["Max dispatch width"]


class Compiler:
    def __init__(self, family, lanes=None):
        self._instance, self.family = Instance(validation=True), FAMILIES[family]
        (handle,) = enumerated("VkPhysicalDevice", lib.vkEnumeratePhysicalDevices, self._instance.handle)
        physical = PhysicalDevice(self._instance, handle)
        self.caps = configured(physical.caps(), (), lanes, None)
        # Nothing runs here, so the order cannot be probed. For AMD, scripts/radv-execute finds these very ones.
        if hardware := HARDWARE.get(self.family.lane_order.format(lanes=self.caps.subgroup_size)):
            self.caps = dataclasses.replace(self.caps, lane_orders=hardware.order())
        assert self.caps.driver_id == self.family.driver, self.caps.driver
        feature = struct(
            "VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR",
            "PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR",
            pipelineExecutableInfo=1,
        )
        self._device = create_device(physical, [EXTENSION], feature)

    def compile(self, dispatch, with_assembly=False):
        flags = lib.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
        flags |= lib.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR * with_assembly

        def create(real, device, cache, count, info, *rest):
            info.flags |= flags
            return real(device, cache, count, info, *rest)

        cache, start = pipelines.Pipelines(self._device, self.caps), time.thread_time()
        with replaced("vkCreateComputePipelines", create):
            pipeline = cache.get(dispatch.module, dispatch.threads, dispatch.constants, lanes=dispatch.lanes)
        seconds = time.thread_time() - start
        executable = struct("VkPipelineExecutableInfoKHR", "PIPELINE_EXECUTABLE_INFO_KHR", pipeline=pipeline)
        found = self._list("Statistic", "STATISTIC", executable)
        statistics = {ffi.string(each.name).decode(): each.value.u64 for each in found}
        assembly = self._assembly(executable) if with_assembly else ""
        cache.close()
        errors, self._instance.messages[:] = self._instance.messages[:], []
        return Compiled(statistics, assembly, seconds, errors)

    def _list(self, name, tag, executable):
        query = self._instance.function(f"vkGetPipelineExecutable{name}sKHR")
        blank = {"sType": getattr(lib, f"VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_{tag}_KHR")}
        return enumerated(f"VkPipelineExecutable{name}KHR", query, self._device, executable, blank=blank)

    def _assembly(self, executable):
        """Both drivers list it last, after their intermediate forms."""
        forms = self._list("InternalRepresentation", "INTERNAL_REPRESENTATION", executable)
        forms[len(forms) - 1].pData = text = ffi.new("char[]", forms[len(forms) - 1].dataSize + 1)
        query = self._instance.function("vkGetPipelineExecutableInternalRepresentationsKHR")
        query(self._device, executable, ffi.new("uint32_t*", len(forms)), forms)
        return ffi.string(text).decode()
