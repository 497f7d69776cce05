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
MOST_ENUMERATIONS = 8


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


def enumerated(item_type: str, function: Callable[..., Any], *arguments: Any, blank: Any = None) -> Any:
    """Vulkan's two-call idiom. Each item starts as `blank`, and lives only as long as the returned array."""
    count, action = ffi.new("uint32_t*"), "read a list from the driver"
    for _ in range(MOST_ENUMERATIONS):
        check(function(*arguments, count, NULL) or 0, action)  # a function that cannot fail returns None
        items = ffi.new(ffi.getctype(item_type, "[]"), count[0] if blank is None else [blank] * count[0])
        result = function(*arguments, count, items) if count[0] else 0
        check(result or 0, action)
        if result != lib.VK_INCOMPLETE:  # or else the list grew between the calls
            return ffi.new(ffi.getctype(item_type, "[]"), list(items[0 : count[0]]))
    raise VkgemmError(f"could not {action}: its length keeps changing")
