"""Small arrays that last as long as their device, so that a shortcut may use them without being given them."""

from collections.abc import Hashable
from typing import Any

import vkgemm as vg

FIXTURES: dict[tuple[vg.Device, Hashable], vg.Array] = {}


def fixture(device: vg.Device, first_values: Any) -> vg.Array:
    """The values name it too. They are uploaded, since a graph would repeat a fill at each replay."""
    if (device, first_values) not in FIXTURES:
        FIXTURES.setdefault((device, first_values), vg.asarray(first_values, device=device))
    return FIXTURES[device, first_values]
