"""Reads a physical device's features and limits into `Caps`."""

from typing import Any, NamedTuple

from vkgemm._core.caps import Caps, MatrixShape, preferred_subgroup_size
from vkgemm._core.float_controls import CONTROLS, declarable
from vkgemm._core.quirks import driver_problem
from vkgemm._runtime.binding import NULL, Handle, enumerated, ffi, lib, struct
from vkgemm._runtime.features import (
    BFLOAT,
    COOPMAT,
    COOPMAT2,
    COOPMAT2_FEATURES,
    REQUIRED,
    SIZE_CONTROL,
    FeatureChain,
    NewerStruct,
    link,
)
from vkgemm._runtime.instance import Instance
from vkgemm._runtime.memory_types import memory_types, usable_bytes

KINDS = ("other", "integrated", "discrete", "virtual", "cpu")
VENDORS = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x8086: "Intel", 0x106B: "Apple", 0x10005: "Mesa"}
DRIVERS = {
    1: "amd_proprietary",
    2: "amd_open_source",
    3: "radv",
    4: "nvidia",
    5: "intel_windows",
    6: "anv",
    13: "llvmpipe",
    14: "moltenvk",
}
COMPONENT_TYPES = {0: "F16", 1: "F32", 3: "I8", 5: "I32", 1000141000: "BF16"}
FEATURE_FOR_OPERANDS = {"I8": "shaderInt8", "BF16": "shaderBFloat16CooperativeMatrix"}
WORKGROUP_SCOPE, SUBGROUP_SCOPE = 2, 3
SHAPE_WORDS = 14  # both kinds of matrix properties: a 16-byte header and up to ten fields
SUBGROUP_OPS = (
    lib.VK_SUBGROUP_FEATURE_BASIC_BIT
    | lib.VK_SUBGROUP_FEATURE_VOTE_BIT
    | lib.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT
    | lib.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
)


def _text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


class HeapUse(NamedTuple):
    used: int  # by this process
    budget: int  # the most that other programs leave it


class PhysicalDevice:
    """One GPU. `problem` says why vkgemm cannot use it, if it cannot."""

    def __init__(self, instance: Instance, handle: Handle) -> None:
        self.instance, self.handle = instance, handle
        self.properties = ffi.new("VkPhysicalDeviceProperties*")
        lib.vkGetPhysicalDeviceProperties(handle, self.properties)
        self.memory_types = memory_types(handle)
        self.name, self.kind = _text(self.properties.deviceName), KINDS[self.properties.deviceType]
        self.api_version = (self.properties.apiVersion >> 22 & 127, self.properties.apiVersion >> 12 & 1023)
        extensions = enumerated("VkExtensionProperties", lib.vkEnumerateDeviceExtensionProperties, handle, NULL)
        self.extensions = {_text(extension.extensionName) for extension in extensions}
        families = enumerated("VkQueueFamilyProperties", lib.vkGetPhysicalDeviceQueueFamilyProperties, handle)
        computing = [index for index, family in enumerate(families) if family.queueFlags & lib.VK_QUEUE_COMPUTE_BIT]
        self.problem: str | None = None
        if self.api_version < (1, 2) or not computing:
            self.problem = "it has no Vulkan 1.2 compute queue; update its driver"
            return
        self.queue_family = computing[0]
        self._queue_flags = families[self.queue_family].queueFlags
        self.timestamp_bits = int(families[self.queue_family].timestampValidBits)
        self.features = FeatureChain(self.api_version, self.extensions).query(handle)
        if missing := [name for name in REQUIRED if name not in self.features]:
            self.problem = f"it lacks {', '.join(missing)}; update its driver"
        else:
            self.problem = driver_problem(self.caps())

    def caps(self) -> Caps:
        core11 = struct("VkPhysicalDeviceVulkan11Properties", "PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES")
        core12 = struct("VkPhysicalDeviceVulkan12Properties", "PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES")
        core13 = struct("VkPhysicalDeviceVulkan13Properties", "PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES")
        sizes = struct(
            "VkPhysicalDeviceSubgroupSizeControlProperties", "PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES"
        )
        nvidia = struct(
            "VkPhysicalDeviceShaderSMBuiltinsPropertiesNV", "PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV"
        )
        amd = struct("VkPhysicalDeviceShaderCoreProperties2AMD", "PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD")
        coopmat2 = NewerStruct(1000593002, ("max_invocations", "max_dimension", "reserved_shared_memory"))
        modern = self.api_version >= (1, 3)
        wanted = [
            (struct("VkPhysicalDeviceProperties2", "PHYSICAL_DEVICE_PROPERTIES_2"), True),
            (core11, True),
            (core12, True),
            (core13, modern),
            (sizes, not modern and SIZE_CONTROL in self.extensions),
            (nvidia, "VK_NV_shader_sm_builtins" in self.extensions),
            (amd, "VK_AMD_shader_core_properties2" in self.extensions),
            (coopmat2.pointer, COOPMAT2 in self.extensions),
        ]
        lib.vkGetPhysicalDeviceProperties2(self.handle, link([item for item, offered in wanted if offered]))

        limits, compute = self.properties.limits, lib.VK_SHADER_STAGE_COMPUTE_BIT
        sizes = core13 if modern else sizes
        can_pin = "subgroupSizeControl" in self.features and sizes.requiredSubgroupSizeStages & compute
        pinnable = tuple(
            1 << i for i in range(8) if can_pin and sizes.minSubgroupSize <= 1 << i <= sizes.maxSubgroupSize
        )
        missing = tuple(name for name in (*COOPMAT2_FEATURES, "maintenance4") if name not in self.features)
        has_matrices = {"cooperativeMatrix", "vulkanMemoryModel"} <= self.features
        binds_sparsely = "sparseBinding" in self.features and self._queue_flags & lib.VK_QUEUE_SPARSE_BINDING_BIT
        vendor = VENDORS.get(self.properties.vendorID, hex(self.properties.vendorID))
        own_bytes, spill_bytes = usable_bytes(self.memory_types, self.kind)
        controls = {
            (name, width) for name in CONTROLS for width in (16, 32, 64) if getattr(core12, f"shader{name}Float{width}")
        }
        return Caps(
            name=self.name,
            kind=self.kind,
            vendor=vendor,
            driver=f"{_text(core12.driverName)} {_text(core12.driverInfo)}".strip(),
            driver_id=DRIVERS.get(core12.driverID, str(core12.driverID)),
            api_version=self.api_version,
            compute_units=nvidia.shaderSMCount or amd.activeComputeUnitCount,
            subgroup_size=preferred_subgroup_size(core11.subgroupSize, pinnable, vendor, has_matrices),
            subgroup_sizes=pinnable,
            full_subgroups="computeFullSubgroups" in self.features,
            subgroup_ops=bool(core11.subgroupSupportedStages & compute)
            and core11.subgroupSupportedOperations & SUBGROUP_OPS == SUBGROUP_OPS
            and core11.subgroupSize >= 4,
            float16="shaderFloat16" in self.features,
            fast_mixed_dot=bool(core13.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
            matrix_shapes=self._shapes("PropertiesKHR", 1000506001, SUBGROUP_SCOPE) if has_matrices else (),
            workgroup_shapes=()
            if missing
            else self._shapes("FlexibleDimensionsPropertiesNV", 1000593001, WORKGROUP_SCOPE),
            coopmat2_missing=missing if COOPMAT2 in self.extensions else (COOPMAT2,),
            coopmat2_reserved_shared_memory=coopmat2["reserved_shared_memory"],
            coopmat2_max_dimension=coopmat2["max_dimension"],
            max_invocations=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
            max_workgroup_subgroups=sizes.maxComputeWorkgroupSubgroups,
            max_shared_memory=limits.maxComputeSharedMemorySize,
            max_workgroup_count=min(limits.maxComputeWorkGroupCount),
            max_allocation_size=min(core11.maxMemoryAllocationSize, core13.maxBufferSize or 1 << 63),
            max_memory=own_bytes,
            integer_dot="shaderIntegerDotProduct" in self.features,
            max_sparse_size=min(core13.maxBufferSize, limits.sparseAddressSpaceSize) if binds_sparsely else 0,
            fast_integer_dot=bool(core13.integerDotProduct4x8BitPackedSignedAccelerated),
            float_controls=declarable(controls, core12.denormBehaviorIndependence),
            spill_memory=spill_bytes,
        )

    def heap_use(self) -> list[HeapUse] | None:
        """Of each heap, by the driver's count. A CPU driver's is of no use, since it counts the whole machine's."""
        if self.kind == "cpu" or "VK_EXT_memory_budget" not in self.extensions:
            return None
        use = struct("VkPhysicalDeviceMemoryBudgetPropertiesEXT", "PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT")
        properties = struct("VkPhysicalDeviceMemoryProperties2", "PHYSICAL_DEVICE_MEMORY_PROPERTIES_2", pNext=use)
        lib.vkGetPhysicalDeviceMemoryProperties2(self.handle, properties)
        return list(map(HeapUse, use.heapUsage, use.heapBudget))

    def extensions_to_enable(self) -> list[str]:
        wanted = [COOPMAT, BFLOAT, "VK_KHR_portability_subset"]
        wanted += [SIZE_CONTROL] * (self.api_version < (1, 3))
        wanted += [COOPMAT2] * self.features.issuperset(COOPMAT2_FEATURES)
        return [name for name in wanted if name in self.extensions]

    def _shapes(self, query: str, tag: int, wanted_scope: int) -> tuple[MatrixShape, ...]:
        signature = "int(*)(VkPhysicalDevice, uint32_t*, void*)"
        function = self.instance.function(f"vkGetPhysicalDeviceCooperativeMatrix{query}", signature)
        blank = [tag, *[0] * (SHAPE_WORDS - 1)]
        shapes = []
        for words in enumerated(f"uint32_t[{SHAPE_WORDS}]", function, self.handle, blank=blank):
            m, n, k, a, b, c, result, saturating, scope, invocations = words[4:SHAPE_WORDS]
            if scope == wanted_scope and a == b and c == result and not saturating and {a, c} <= set(COMPONENT_TYPES):
                invocations *= scope == WORKGROUP_SCOPE  # only padding in the KHR struct
                shapes.append(MatrixShape(m, n, k, COMPONENT_TYPES[a], COMPONENT_TYPES[c], invocations))
        unusable = {operands for operands, feature in FEATURE_FOR_OPERANDS.items() if feature not in self.features}
        return tuple(shape for shape in shapes if shape.operands not in unusable)
