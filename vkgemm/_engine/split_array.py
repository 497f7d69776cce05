"""Weights that are larger than any buffer of their device, held as runs of their first axis."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from vkgemm._core.errors import OutOfMemoryError, UnsupportedError
from vkgemm._engine.array import Array, stored_bytes, upload
from vkgemm._engine.device import Device
from vkgemm._engine.host import HostData
from vkgemm._plan.layout import Layout, contiguous


class SplitArray(Array):
    """It has no buffer of its own, so whatever does not go part by part is refused."""

    __slots__ = ("parts",)

    def __init__(self, device: Device, host: HostData, part_length: int) -> None:
        self._device, self._layout, self._offset = device, host.layout, 0
        if stored_bytes(host.layout) > device.caps.max_memory + device.caps.spill_memory:
            raise OutOfMemoryError(f"asarray: {self.nbytes:,} bytes are more than {device.caps.name} can hold")
        firsts = range(0, len(self), part_length)
        self.parts = {first: upload(device, host.part(first, first + part_length)) for first in firsts}

    @staticmethod
    def of(device: Device, layout: Layout, parts: dict[int, Array]) -> "SplitArray":
        other = object.__new__(SplitArray)
        other._device, other._layout, other._offset, other.parts = device, layout, 0, parts
        return other

    def refuse(self, action: str = "this") -> NoReturn:
        raise UnsupportedError(
            f"{self!r} is over the {self.device.caps.max_array_size:,} bytes that one buffer can hold, so it is kept "
            f"in parts of {len(self.parts[0]):,} along its first axis, and cannot be used for {action}. It can be the "
            "weights of linear, embedding and moe_linear, and an index that stays in one part gives an ordinary Array"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name == "_buffer":
            self.refuse()
        raise AttributeError(name)

    def __getitem__(self, key: Any) -> Array:
        self._layout.indexed(key)  # raises for a wrong key, as for any Array
        first_key, *others = key if isinstance(key, tuple) and key else (key,)
        if isinstance(first_key, int | np.integer | slice):
            chosen = range(len(self))[first_key]
            for first, part in self.parts.items():
                if isinstance(chosen, int) and 0 <= chosen - first < len(part):
                    return part[(chosen - first, *others)]
                if (
                    isinstance(chosen, range)
                    and chosen.step > 0
                    and first <= chosen.start <= chosen.stop <= first + len(part)
                ):
                    return part[(slice(chosen.start - first, chosen.stop - first, chosen.step), *others)]
        self.refuse(f"the index {key!r}")

    def astype(self, dtype: Any) -> NoReturn:
        self.refuse("astype")

    def to_device(self, device: Device) -> Array:
        return self if device is self._device else self.refuse("to_device")

    def numpy(self) -> NDArray[Any]:
        return np.concatenate([part.numpy() for part in self.parts.values()])


def part_length(layout: Layout, most_bytes: int) -> int:
    """Of the fewest equal parts of the first axis that each fit a buffer. 0 if it cannot be split so."""
    if len(layout.shape) < 2 or layout != contiguous(layout.type, layout.shape):
        return 0
    for count in range(stored_bytes(layout) // most_bytes + 1, layout.shape[0] + 1):
        length = -(-layout.shape[0] // count)
        if stored_bytes(contiguous(layout.type, (length, *layout.shape[1:]))) <= most_bytes:
            return length
    return 0
