"""A Vulkan instance, with the validation layer on request."""

from typing import Any

from vkgemm._core.driver_advice import install_advice
from vkgemm._core.errors import NoDeviceError, UnsupportedError, VkgemmError
from vkgemm._runtime.binding import NULL, Handle, enumerated, ffi, lib, struct

API_VERSION = 1 << 22 | 3 << 12
VALIDATION_LAYER = b"VK_LAYER_KHRONOS_validation"
PORTABILITY = b"VK_KHR_portability_enumeration"  # without it, the loader hides MoltenVK


def c_strings(names: list[bytes], keep: list[Any]) -> Any:
    strings = [ffi.new("char[]", name) for name in names]
    keep += [strings, ffi.new("char*[]", strings)]
    return keep[-1]


class Instance:
    def __init__(self, validation: bool = False) -> None:
        self.messages: list[str] = []
        self._messenger: Handle = None
        keep: list[Any] = []
        offered = enumerated("VkExtensionProperties", lib.vkEnumerateInstanceExtensionProperties, NULL)
        portable = any(ffi.string(extension.extensionName) == PORTABILITY for extension in offered)
        extensions, layers, chain = [PORTABILITY] * portable, [], NULL
        if validation:
            layers = [VALIDATION_LAYER]
            extensions += [b"VK_EXT_debug_utils", b"VK_EXT_validation_features"]
            checks = ffi.new(
                "VkValidationFeatureEnableEXT[]", [lib.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
            )
            chain = struct(
                "VkValidationFeaturesEXT",
                "VALIDATION_FEATURES_EXT",
                enabledValidationFeatureCount=1,
                pEnabledValidationFeatures=checks,
            )
        application = struct("VkApplicationInfo", "APPLICATION_INFO", apiVersion=API_VERSION)
        info = struct(
            "VkInstanceCreateInfo",
            "INSTANCE_CREATE_INFO",
            pNext=chain,
            flags=lib.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * portable,
            pApplicationInfo=application,
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=c_strings(layers, keep),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=c_strings(extensions, keep),
        )
        handle = ffi.new("VkInstance*")
        result = lib.vkCreateInstance(info, NULL, handle)
        if result == lib.VK_ERROR_LAYER_NOT_PRESENT:
            raise UnsupportedError("validation needs the Khronos validation layer: install vulkan-validation-layers")
        if result < 0:
            raise NoDeviceError(f"no Vulkan driver was found. {install_advice()}")
        self.handle = handle[0]
        if validation:
            self._listen()

    def physical_devices(self) -> list[Handle]:
        try:
            return list(enumerated("VkPhysicalDevice", lib.vkEnumeratePhysicalDevices, self.handle))
        except VkgemmError as error:  # the loader fails when no driver finds its GPU
            raise NoDeviceError(f"no Vulkan device was found ({error}). {install_advice()}") from None

    def function(self, name: str, signature: str = "") -> Any:
        """An extension's function, which the loader does not export."""
        return ffi.cast(signature or f"PFN_{name}", lib.vkGetInstanceProcAddr(self.handle, name.encode()))

    def close(self) -> None:
        if self._messenger is not None:
            self.function("vkDestroyDebugUtilsMessengerEXT")(self.handle, self._messenger, NULL)
        lib.vkDestroyInstance(self.handle, NULL)

    def _listen(self) -> None:
        def receive(severity: int, kind: int, data: Any, user_data: Any) -> int:
            self.messages.append(ffi.string(data.pMessage).decode(errors="replace"))
            return 0

        self._callback = ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", receive)
        info = struct(
            "VkDebugUtilsMessengerCreateInfoEXT",
            "DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT",
            messageSeverity=lib.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=lib.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
            pfnUserCallback=self._callback,
        )
        messenger = ffi.new("VkDebugUtilsMessengerEXT*")
        self.function("vkCreateDebugUtilsMessengerEXT")(self.handle, info, NULL, messenger)
        self._messenger = messenger[0]
