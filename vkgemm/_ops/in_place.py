"""Calls that write to some of their inputs."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from vkgemm._engine.array import Array, upload
from vkgemm._engine.host import HostData
from vkgemm._engine.services import require_no_capture
from vkgemm._ops.call import Call, is_writable


class InPlaceCall(Call):
    """`targets` are the written inputs as they were given, by slot. Those on the host get their new values back."""

    __slots__ = ("targets",)
    targets: Mapping[int, Any]

    def run(self) -> Any:
        on_host = [slot for slot in self.targets if type(self.inputs[slot]) is HostData]
        if on_host:
            self.plan()  # refuses bad input before any upload
            require_no_capture(self.device, "a call with host arrays")
        for slot in on_host:
            self.inputs[slot] = upload(self.device, self.inputs[slot])
        result = super().run()
        for slot in on_host:
            self.targets[slot][...] = self.inputs[slot].numpy()
        return None if isinstance(result, tuple) and not result else result


def check_targets(op: str, arrays: Mapping[str, object], written: tuple[str, ...]) -> None:
    for name in written:
        if not is_writable(arrays[name]):
            raise TypeError(f"{op}: {name} is updated in place, so it must be an Array or a writable ndarray")
    for one, other in itertools.combinations(arrays, 2):
        if (one in written or other in written) and _share_memory(arrays[one], arrays[other]):
            raise ValueError(f"{op}: {one} and {other} overlap; give each an array of its own")


def _share_memory(one: object, other: object) -> bool:
    if isinstance(one, Array) and isinstance(other, Array):
        is_dense = not (one._layout.quantized or other._layout.quantized)
        return is_dense and bool(one.nbytes and other.nbytes) and one._overlaps(other)
    return isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and np.may_share_memory(one, other)
