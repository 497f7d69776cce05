"""The memory that a model's weights take, and the room that the devices and `max_memory` leave for them."""

import gc
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from accelerate.utils import convert_file_size_to_int  # type: ignore[import-untyped]

import vkgemm as vg
from vkgemm._checkpoints.formats import encoded_bytes
from vkgemm._checkpoints.sizes import StoredTensors, bytes_by_layer, layer_of
from vkgemm.torch._compat import NAME
from vkgemm.torch._device.devices import index_of
from vkgemm.torch._quantization.quantize import matrices_of
from vkgemm.transformers._loading.towers import TOWER_FORMAT, tower_matrices

MaxMemory = str | int | Mapping[int | str | torch.device, str | int]
Sizes = dict[torch.Tensor, int]  # the bytes that each parameter will take on its device

_LADDER = ("Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K")
_WORKING_ROOM = 1.1  # times the weights, for a format to be worth advising
_OFF_DEVICE = ("cpu", "disk")


def sizes_in(model: torch.nn.Module, format: str | None) -> Sizes:
    """The sizes of a dense model, which may be on the meta device, once it is encoded in `format`."""
    sizes: Sizes = {each: each.nbytes for each in model.parameters()}
    towers = tower_matrices(model)
    for name, matrix in matrices_of(model):
        if chosen := format and matrix.format_for(TOWER_FORMAT if name in towers else format):
            weight = model.get_parameter(name)
            sizes[weight] = encoded_bytes(chosen, weight.numel())
    return sizes


def stored_sizes(model: torch.nn.Module, tensors: StoredTensors, format: str | None) -> Sizes:
    """The sizes of a model filled from `tensors`. Names differ, so a layer's bytes are shared among its parameters."""
    stored, counts = bytes_by_layer(tensors, format), Counter[str | None]()
    layers = {each: layer_of(name) for name, each in model.named_parameters() if each.numel()}
    for each, layer in layers.items():
        counts[layer] += each.numel()
    return {each: stored[layer] * each.numel() // counts[layer] for each, layer in layers.items()}


class Budget(NamedTuple):
    """The devices that may hold weights, and how many bytes of them."""

    limits: dict[torch.device, int | None]  # in bytes. None leaves only the device's own limit
    off_device: tuple[str, ...] = ()  # what else `max_memory` offers

    @classmethod
    def of(cls, max_memory: MaxMemory | None, devices: list[torch.device], may_leave_out: bool) -> "Budget":
        """`load`'s `max_memory` for these devices. With `may_leave_out`, those that a dict lacks are not used."""
        if not isinstance(max_memory, Mapping):
            return cls(dict.fromkeys(devices, None if max_memory is None else _bytes_in(max_memory)))
        stated = {key: _bytes_in(size) for key, size in max_memory.items()}
        try:
            limits = {device_named(key, "max_memory"): size for key, size in stated.items() if key not in _OFF_DEVICE}
        except RuntimeError as error:  # there is no such device
            raise ValueError(f"load: max_memory: {error}") from None
        lacking = [each for each in devices if each not in limits]
        if lacking == devices or (lacking and not may_leave_out):
            raise vg.UnsupportedError(
                f"load: max_memory has no entry for {lacking[0]}, which is to hold weights; none go to 'cpu' or 'disk'"
            )
        off_device = tuple(key for key in _OFF_DEVICE if stated.get(key))
        return cls({each: limits[each] for each in devices if each in limits}, off_device)

    def room_on(self, device: torch.device) -> int:
        vk, limit = torch.get_device_module(NAME), self.limits[device]
        free: int = vk.mem_get_info(device)[1] - vk.memory_allocated(device)
        return free if limit is None else min(free, limit)

    def check(self, model: torch.nn.Module, sizes: Sizes, is_quantized: bool = False) -> None:
        """Refuse a model that is too large for all the devices together, and name a format that would fit."""
        room, needed = sum(map(self.room_on, self.limits)), sum(sizes.values())
        if needed <= room:
            return
        ladder = {format: sum(sizes_in(model, format).values()) for format in _LADDER}
        format = next((format for format, size in ladder.items() if size * _WORKING_ROOM <= room), None)
        subject = "Its weights are quantized already. A checkpoint" if is_quantized else "It"
        advice = (
            f"{subject} would fit in the format {format}" if format else f"Even {_LADDER[-1]} leaves too little room"
        )
        raise torch.OutOfMemoryError(
            f"the model takes {_text(needed)}, and {self._describe(list(self.limits))}. "
            f"{advice}, at {_text(ladder[format or _LADDER[-1]])}"
        )

    def check_each(self, needs: Mapping[torch.device, int]) -> None:
        """Refuse a placement that gives any device more bytes than it has room for."""
        for device, needed in needs.items():
            if needed > self.room_on(device):
                raise torch.OutOfMemoryError(
                    f"the layers on {device} take {_text(needed)}, and {self._describe([device])}"
                )

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Refuse what was loaded meanwhile, if it passes a limit: sizes that are known beforehand are estimates."""
        allocated = torch.get_device_module(NAME).memory_allocated
        limited = {device: (allocated(device), limit) for device, limit in self.limits.items() if limit is not None}
        yield
        if limited:
            gc.collect()
        for device, (before, limit) in limited.items():
            if (taken := allocated(device) - before) > limit:
                raise torch.OutOfMemoryError(
                    f"the weights on {device} took {taken:,} bytes, and max_memory allows {limit:,}"
                )

    def _describe(self, devices: list[torch.device]) -> str:
        names = " with ".join(map(torch.get_device_module(NAME).get_device_name, devices))
        room = f"{names} has {_text(sum(map(self.room_on, devices)))} free"
        if any(self.limits[each] == self.room_on(each) for each in devices):
            room += " within max_memory"
        return room + "".join(f"; max_memory's {key!r} cannot hold weights" for key in self.off_device)


def device_named(place: object, argument: str) -> torch.device:
    """The device for an index or a name in one of `load`'s arguments. None is the default device."""
    if place is None or isinstance(place, int):
        return torch.device(NAME, index_of(place))
    if not isinstance(place, str | torch.device) or str(place).partition(":")[0] != NAME:
        auto = "be 'auto', or " * (argument == "device_map")
        raise ValueError(f"load: {argument} must {auto}name devices such as '{NAME}:1', not {place!r}")
    return torch.device(NAME, index_of(place))


def _bytes_in(size: object) -> int:
    mistake = ValueError(f"load: max_memory takes sizes such as '12GB', '12GiB' or a number of bytes, not {size!r}")
    if isinstance(size, bool) or not isinstance(size, str | int):
        raise mistake
    try:
        return int(convert_file_size_to_int(size))
    except (ValueError, OverflowError):
        raise mistake from None


def _text(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
