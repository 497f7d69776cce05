"""The `vulkan` package's raw C interface, and the one place where Vulkan's results become exceptions."""

from collections.abc import Callable
from typing import Any

from vkgemm._core.driver_advice import install_advice
from vkgemm._core.errors import DeviceLostError, NoDeviceError, OutOfMemoryError, VkgemmError

try:
    import vulkan as vk
except OSError:
    raise NoDeviceError(f"no Vulkan loader was found. {install_advice()}") from None

__all__ = ["NULL", "Handle", "check", "create", "enumerated", "ffi", "lib", "struct"]

ffi: Any = vk.ffi
lib: Any = vk.lib
NULL = ffi.NULL
Handle = Any


def check(result: int, action: str) -> None:
    if result >= 0:
        return
    if result == lib.VK_ERROR_DEVICE_LOST:
        raise DeviceLostError(f"the device was lost while vkgemm tried to {action}; open a new Device")
    name = ffi.string(ffi.cast("VkResult", result))
    out_of_memory = result in (lib.VK_ERROR_OUT_OF_DEVICE_MEMORY, lib.VK_ERROR_OUT_OF_HOST_MEMORY)
    raise (OutOfMemoryError if out_of_memory else VkgemmError)(f"could not {action}: {name}")


def struct(name: str, tag: str, **fields: Any) -> Any:
    """A pointer to a new struct. cffi frees what its fields point to unless the caller keeps that in a variable."""
    return ffi.new(f"{name}*", {"sType": getattr(lib, f"VK_STRUCTURE_TYPE_{tag}"), **fields})


def create(kind: str, device: Handle, info: Any) -> Handle:
    handle = ffi.new(f"Vk{kind}*")
    check(getattr(lib, f"vkCreate{kind}")(device, info, NULL, handle), f"create a {kind}")
    return handle[0]


def enumerated(item_type: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Vulkan's two-call idiom. The items live only as long as the returned array."""
    count = ffi.new("uint32_t*")
    function(*arguments, count, NULL)
    items = ffi.new(f"{item_type}[]", count[0])
    function(*arguments, count, items)
    return items
