"""Lists the machine's Vulkan devices, and picks one."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vkgemm._core.driver_advice import install_advice
from vkgemm._core.errors import NoDeviceError, VkgemmError

if TYPE_CHECKING:
    from vkgemm._runtime.instance import Instance
    from vkgemm._runtime.probe import PhysicalDevice

PREFERENCE = ("discrete", "integrated", "virtual", "other", "cpu")
AFTER_FORK = "a Vulkan driver cannot be used after fork(); start workers with multiprocessing's 'spawn' method"

_driver_process = 0  # the one that loaded the driver, whose threads a forked child lacks


@dataclass(frozen=True)
class DeviceInfo:
    """One Vulkan device. `problem` says why vkgemm cannot use it, and is None if it can."""

    index: int
    name: str
    kind: str
    driver: str
    problem: str | None


def devices() -> list[DeviceInfo]:
    """Every Vulkan device on this machine; none if there is no driver."""
    try:
        instance = open_instance(validation=False)
    except NoDeviceError:
        return []
    try:
        return [
            DeviceInfo(index, each.name, each.kind, "" if each.problem else each.caps().driver, each.problem)
            for index, each in enumerate(_physical_devices(instance))
        ]
    except NoDeviceError:
        return []
    finally:
        instance.close()


def other_gpus() -> list[int]:
    """The indices of the usable GPUs that are not the default device."""
    instance = open_instance(validation=False)
    try:
        default, found = choose(instance, None), enumerate(_physical_devices(instance))
        return [i for i, each in found if each.handle != default.handle and not each.problem and each.kind != "cpu"]
    finally:
        instance.close()


def open_instance(validation: bool) -> "Instance":
    global _driver_process
    _driver_process = _driver_process or os.getpid()
    if _driver_process != os.getpid():
        raise VkgemmError(AFTER_FORK)
    # Imported here, so that `import vkgemm` loads no driver.
    from vkgemm._runtime.instance import Instance

    return Instance(validation)


def choose(instance: "Instance", selector: int | str | None) -> "PhysicalDevice":
    request = repr(selector)
    if selector is None:
        selector = os.environ.get("VKGEMM_DEVICE", "").strip() or None
        request = f"VKGEMM_DEVICE={selector!r}"
    found = _physical_devices(instance)
    if not found:
        raise NoDeviceError(f"no Vulkan device was found. {install_advice()}")
    if isinstance(selector, str) and selector.isdecimal() and len(selector) <= 2:
        selector = int(selector)  # a longer number is part of a name, such as "4090"
    if isinstance(selector, str):
        matching = [each for each in found if selector.casefold() in each.name.casefold()]
    else:
        matching = [each for index, each in enumerate(found) if selector in (None, index)]
    if not matching:
        names = "; ".join(f"{index}: {each.name}" for index, each in enumerate(found))
        raise NoDeviceError(f"no device matches {request}. The devices are {names}")
    best = min(matching, key=lambda each: (each.problem is not None, PREFERENCE.index(each.kind)))
    if best.problem:
        raise NoDeviceError(f"{best.name} cannot be used: {best.problem}. {install_advice()}")
    return best


def _physical_devices(instance: "Instance") -> list["PhysicalDevice"]:
    from vkgemm._runtime.probe import PhysicalDevice

    return [PhysicalDevice(instance, handle) for handle in instance.physical_devices()]
