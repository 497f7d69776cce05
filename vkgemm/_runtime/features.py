"""The chain of feature structs: filled in by the driver to probe, and by us to enable."""

from collections.abc import Iterable
from typing import Any

from vkgemm._runtime.binding import NULL, Handle, ffi, lib, struct

COOPMAT = "VK_KHR_cooperative_matrix"
COOPMAT2 = "VK_NV_cooperative_matrix2"
BFLOAT = "VK_KHR_shader_bfloat16"
SIZE_CONTROL = "VK_EXT_subgroup_size_control"

REQUIRED = (
    "shaderInt64",
    "storageBuffer16BitAccess",
    "storageBuffer8BitAccess",
    "bufferDeviceAddress",
    "timelineSemaphore",
)
COOPMAT2_FEATURES = (
    "cooperativeMatrixWorkgroupScope",
    "cooperativeMatrixFlexibleDimensions",
    "cooperativeMatrixReductions",
    "cooperativeMatrixConversions",
    "cooperativeMatrixPerElementOperations",
    "cooperativeMatrixTensorAddressing",
    "cooperativeMatrixBlockLoads",
)
BFLOAT_FEATURES = ("shaderBFloat16Type", "shaderBFloat16DotProduct", "shaderBFloat16CooperativeMatrix")
OPTIONAL = (
    "sparseBinding",
    "shaderFloat16",
    "shaderInt8",
    "shaderIntegerDotProduct",
    "vulkanMemoryModel",
    "vulkanMemoryModelDeviceScope",
    "subgroupSizeControl",
    "computeFullSubgroups",
    "maintenance4",
    "cooperativeMatrix",
)


class NewerStruct:
    """A struct that the binding's header (1.3.275) lacks: sType, pNext, then 32-bit fields."""

    def __init__(self, tag: int, fields: tuple[str, ...]) -> None:
        self._words = ffi.new("uint32_t[]", [tag, *[0] * (len(fields) + 4)])
        self.fields = fields
        self.pointer = ffi.cast("VkBaseOutStructure*", self._words)

    def __getitem__(self, field: str) -> int:
        return int(self._words[4 + self.fields.index(field)])

    def enable(self, features: set[str]) -> None:
        self._words[4 : 4 + len(self.fields)] = [name in features for name in self.fields]


def link(structs: list[Any]) -> Any:
    """Chain the structs through pNext, and return the first."""
    for item, following in zip(structs, [*structs[1:], NULL], strict=True):
        ffi.cast("void**", item)[1] = following
    return structs[0]


class FeatureChain:
    def __init__(self, api_version: tuple[int, int], extensions: Iterable[str]) -> None:
        extensions = set(extensions)
        self._structs = [
            struct("VkPhysicalDeviceFeatures2", "PHYSICAL_DEVICE_FEATURES_2"),
            struct("VkPhysicalDeviceVulkan11Features", "PHYSICAL_DEVICE_VULKAN_1_1_FEATURES"),
            struct("VkPhysicalDeviceVulkan12Features", "PHYSICAL_DEVICE_VULKAN_1_2_FEATURES"),
        ]
        if api_version >= (1, 3):
            self._structs.append(struct("VkPhysicalDeviceVulkan13Features", "PHYSICAL_DEVICE_VULKAN_1_3_FEATURES"))
        elif SIZE_CONTROL in extensions:
            self._structs.append(
                struct("VkPhysicalDeviceSubgroupSizeControlFeatures", "PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES")
            )
        if COOPMAT in extensions:
            self._structs.append(
                struct(
                    "VkPhysicalDeviceCooperativeMatrixFeaturesKHR", "PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR"
                )
            )
        newer = {COOPMAT2: (1000593000, COOPMAT2_FEATURES), BFLOAT: (1000141000, BFLOAT_FEATURES)}
        self._newer = [NewerStruct(*row) for extension, row in newer.items() if extension in extensions]
        self.head = link(self._structs + [each.pointer for each in self._newer])

    def query(self, physical_device: Handle) -> set[str]:
        lib.vkGetPhysicalDeviceFeatures2(physical_device, self.head)
        known = {name for name in REQUIRED + OPTIONAL if getattr(self._holder(name), name, False)}
        return known | {name for each in self._newer for name in each.fields if each[name]}

    def enable(self, features: set[str]) -> None:
        for name in features.intersection(REQUIRED + OPTIONAL):
            setattr(self._holder(name), name, 1)
        for each in self._newer:
            each.enable(features)

    def _holder(self, name: str) -> Any:
        return next((item for item in (self._structs[0].features, *self._structs) if hasattr(item, name)), None)
