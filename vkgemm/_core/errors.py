"""The exceptions that vkgemm raises beside `ValueError` and `TypeError`."""


class VkgemmError(Exception):
    """The base of vkgemm's own errors."""


class NoDeviceError(VkgemmError):
    """No usable Vulkan device was found, or none matches the selector."""


class UnsupportedError(VkgemmError):
    """The request is valid, but this device or path cannot run it."""


class DeviceLostError(VkgemmError):
    """The driver dropped the device. Its arrays are gone; open a new `Device`."""


class OutOfMemoryError(VkgemmError, MemoryError):
    """An allocation failed even after the pool was emptied. The device still works."""


class CacheFullError(VkgemmError, ValueError):
    """An append found no room for a sequence, and dropped its new tokens."""
