"""Compute pipelines, compiled on first use. Different threads compile different pipelines at the same time."""

import threading
from collections.abc import Mapping
from typing import Any

from vkgemm._core import modules
from vkgemm._core.caps import Caps
from vkgemm._core.errors import VkgemmError
from vkgemm._core.float_controls import with_float_controls
from vkgemm._core.quirks import packs_to_even
from vkgemm._runtime.binding import NULL, Handle, check, create, ffi, lib, struct

PUSH_CONSTANT_BYTES = 128


class Pipelines:
    def __init__(self, device: Handle, caps: Caps) -> None:
        self._device, self._caps = device, caps
        self._compiled: dict[Any, Handle] = {}
        self._locks: dict[Any, threading.Lock] = {}
        self._closed = False
        push_range = ffi.new("VkPushConstantRange*", [lib.VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_CONSTANT_BYTES])
        info = struct(
            "VkPipelineLayoutCreateInfo",
            "PIPELINE_LAYOUT_CREATE_INFO",
            pushConstantRangeCount=1,
            pPushConstantRanges=push_range,
        )
        self.layout = create("PipelineLayout", device, info)

    def __len__(self) -> int:
        return len(self._compiled)

    def get(
        self, module: str, threads: int, constants: Mapping[str, int], in_parts: bool = False, lanes: int = 0
    ) -> Handle:
        """`in_parts` lets a dispatch start past its first workgroup. `lanes` replaces the device's subgroup size."""
        key = self._key(module, threads, constants, in_parts, lanes)
        with self._locks.setdefault(key, threading.Lock()):
            if self._closed:
                raise VkgemmError("this Device is closed")
            if key not in self._compiled:
                self._compiled[key] = self._compile(module, dict(key[1]), threads, in_parts, lanes)
            return self._compiled[key]

    def has(self, module: str, threads: int, constants: Mapping[str, int], in_parts: bool, lanes: int) -> bool:
        return self._key(module, threads, constants, in_parts, lanes) in self._compiled

    def _key(
        self, module: str, threads: int, constants: Mapping[str, int], in_parts: bool, lanes: int
    ) -> tuple[Any, ...]:
        ids = modules.interface(module)["constants"]
        common = {
            "IN_PARTS": in_parts,
            "KEEPS_SUBNORMALS": ("DenormPreserve", 16) in self._caps.float_controls,
            "KEEPS_INFINITIES": ("SignedZeroInfNanPreserve", 32) in self._caps.float_controls,
            "PACKS_TO_EVEN": packs_to_even(self._caps),
        }
        constants = {**constants, **{name: value for name, value in common.items() if name in ids}}
        size = () if module in modules.own_modules else ((0, threads),)
        return module, (*size, *sorted((ids[name], int(value)) for name, value in constants.items())), in_parts, lanes

    def close(self) -> None:
        self._closed = True
        for key, lock in list(self._locks.items()):
            with lock:
                lib.vkDestroyPipeline(self._device, self._compiled.pop(key, NULL), NULL)
        lib.vkDestroyPipelineLayout(self._device, self.layout, NULL)

    def _compile(self, name: str, values: dict[int, int], threads: int, in_parts: bool, lanes: int) -> Handle:
        own = modules.own_modules.get(name)
        spirv = own[0] if own else with_float_controls(modules.spirv(name), self._caps.float_controls)
        code = ffi.from_buffer("uint32_t[]", spirv)
        source = struct("VkShaderModuleCreateInfo", "SHADER_MODULE_CREATE_INFO", codeSize=4 * len(code), pCode=code)
        module = create("ShaderModule", self._device, source)
        entries = ffi.new("VkSpecializationMapEntry[]", [(number, 4 * i, 4) for i, number in enumerate(values)])
        data = ffi.new("uint32_t[]", list(values.values()))
        specialization = ffi.new("VkSpecializationInfo*", [len(values), entries, 4 * len(values), data])
        size = lanes or self._caps.subgroup_size
        whole_subgroups = threads % size == 0 and threads <= self._caps.max_threads
        pin = struct(
            "VkPipelineShaderStageRequiredSubgroupSizeCreateInfo",
            "PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO",
            requiredSubgroupSize=size,
        )
        entry_point = ffi.new("char[]", b"main")
        stage = struct(
            "VkPipelineShaderStageCreateInfo",
            "PIPELINE_SHADER_STAGE_CREATE_INFO",
            pNext=pin if whole_subgroups and self._caps.subgroup_sizes else NULL,
            flags=lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            * (whole_subgroups and self._caps.full_subgroups),
            stage=lib.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=entry_point,
            pSpecializationInfo=specialization,
        )
        info = struct("VkComputePipelineCreateInfo", "COMPUTE_PIPELINE_CREATE_INFO", stage=stage[0], layout=self.layout)
        info.flags = lib.VK_PIPELINE_CREATE_DISPATCH_BASE_BIT * in_parts
        pipeline = ffi.new("VkPipeline*")
        result = lib.vkCreateComputePipelines(self._device, NULL, 1, info, NULL, pipeline)
        lib.vkDestroyShaderModule(self._device, module, NULL)
        check(result, f"compile the kernel {name}")
        return pipeline[0]
