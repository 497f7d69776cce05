"""Answer one question about this machine's Vulkan through the exit status.

Usage: probe_vulkan.py loader | device | validation | libraries NAME...

It uses ctypes alone, so that set-up works even while the package does not import.
"""

import ctypes
import sys

LOADER = "libvulkan.dylib" if sys.platform == "darwin" else "libvulkan.so.1"
VULKAN_1_2 = 1 << 22 | 2 << 12
STRUCTURE_TYPE_INSTANCE_CREATE_INFO = 1
ENUMERATE_PORTABILITY_BIT = 1
PROPERTIES_WORDS = 256  # VkPhysicalDeviceProperties has 824 bytes, and begins with the API version.


class InstanceCreateInfo(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("next", ctypes.c_void_p),
        ("flags", ctypes.c_uint32),
        ("application", ctypes.c_void_p),
        ("layer_count", ctypes.c_uint32),
        ("layers", ctypes.POINTER(ctypes.c_char_p)),
        ("extension_count", ctypes.c_uint32),
        ("extensions", ctypes.POINTER(ctypes.c_char_p)),
    )


def can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def has_device(layer: bytes | None = None) -> bool:
    if not can_load(LOADER):
        return False
    loader = ctypes.CDLL(LOADER)
    info = InstanceCreateInfo(type=STRUCTURE_TYPE_INSTANCE_CREATE_INFO)
    if layer:
        info.layer_count, info.layers = 1, (ctypes.c_char_p * 1)(layer)
    if sys.platform == "darwin":  # The loader hides MoltenVK from programs that do not ask for it.
        info.flags = ENUMERATE_PORTABILITY_BIT
        info.extension_count, info.extensions = 1, (ctypes.c_char_p * 1)(b"VK_KHR_portability_enumeration")
    instance = ctypes.c_void_p()
    if loader.vkCreateInstance(ctypes.byref(info), None, ctypes.byref(instance)) < 0:
        return False
    try:
        devices = (ctypes.c_void_p * 64)()
        count = ctypes.c_uint32(len(devices))
        if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) < 0:
            return False
        return any(api_version(loader, device) >= VULKAN_1_2 for device in devices[: count.value])
    finally:
        loader.vkDestroyInstance(instance, None)


def api_version(loader: ctypes.CDLL, device: int | None) -> int:
    properties = (ctypes.c_uint32 * PROPERTIES_WORDS)()
    loader.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
    return int(properties[0])


def answer(question: list[str]) -> bool:
    match question:
        case ["loader"]:
            return can_load(LOADER)
        case ["device"]:
            return has_device()
        case ["validation"]:
            return has_device(b"VK_LAYER_KHRONOS_validation")
        case ["libraries", *names]:
            return all(map(can_load, names))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    sys.exit(0 if answer(sys.argv[1:]) else 1)
