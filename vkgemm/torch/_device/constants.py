"""Small arrays that last as long as their device, so that a cached call may use them without being given them."""

from collections.abc import Hashable

import vkgemm as vg

DEVICE_CONSTANTS: dict[tuple[vg.Device, Hashable], vg.Array] = {}


def device_constant(device: vg.Device, values: Hashable) -> vg.Array:
    """An array that starts with these values. They are uploaded, since a graph would repeat a fill at each replay."""
    if (device, values) not in DEVICE_CONSTANTS:
        DEVICE_CONSTANTS.setdefault((device, values), vg.asarray(values, device=device))
    return DEVICE_CONSTANTS[device, values]
