"""The memory that a model's weights take, and the room that the devices and `max_memory` leave for them."""

import gc
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch
from accelerate.utils import convert_file_size_to_int
from transformers import PreTrainedConfig

import vkgemm as vg
from vkgemm._backend import host_room
from vkgemm._checkpoints.formats import encoded_bytes
from vkgemm._checkpoints.sizes import StoredTensors, bytes_by_layer, layer_of
from vkgemm.torch._compat import NAME
from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.torch._quantization.quantize import matrices_of
from vkgemm.transformers._loading.towers import TOWER_FORMAT, tower_matrices

MaxMemory = str | int | Mapping[int | str | torch.device, str | int]
Sizes = dict[torch.Tensor, int]  # the bytes that each parameter will take on its device

CEILINGS = "_memory_ceilings"  # an attribute of a loaded model
_LADDER = ("Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K")
_WORKING_ROOM = 1.1  # times the weights, for a format to be worth advising
_OFF_DEVICE = ("cpu", "disk")
_HOST_SPARE = 2 << 30  # of its free memory, for this process's other needs


def sizes_in(model: torch.nn.Module, format: str | None) -> Sizes:
    """The sizes of a dense model, which may be on the meta device, once it is encoded in `format`."""
    sizes: Sizes = {each: each.nbytes for each in model.parameters()}
    towers = tower_matrices(model)
    for name, matrix in matrices_of(model):
        if chosen := format and matrix.format_for(TOWER_FORMAT if name in towers else format):
            weight = model.get_parameter(name)
            sizes[weight] = encoded_bytes(chosen, weight.numel())
    return sizes


def ceiling_of(model: torch.nn.Module, device: torch.device) -> int | None:
    """The bytes in use on a device at which the `max_memory` of a loaded model is reached."""
    ceilings: dict[torch.device, int] = vars(model).get(CEILINGS, {})
    return ceilings.get(device)


def cache_bytes(config: PreTrainedConfig, tokens: int) -> int:
    """Roughly, of 16-bit keys and values."""
    text = config.get_text_config(decoder=True)

    def size(name: str, default: int = 0) -> int:
        return value if isinstance(value := vars(text).get(text.attribute_map.get(name, name)), int) else default

    heads, tokens = size("num_attention_heads", 1), min(tokens, size("max_position_embeddings", tokens))
    width = 2 * size("num_key_value_heads", heads) * size("head_dim", size("hidden_size") // heads)
    width = size("kv_lora_rank") + size("qk_rope_head_dim") if size("kv_lora_rank") else width
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * size("num_hidden_layers")
    kept = {"full_attention": tokens, "sliding_attention": min(tokens, 2 * size("sliding_window", tokens))}
    return 2 * width * sum(kept.get(kind, 0) for kind in kinds)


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
    host_limit: int | None = None  # likewise, for the host's memory
    set_aside: int = 0  # bytes of the first device, for a draft model that loads later
    keeps_room: bool = True  # for the cache and the temporaries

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
            raise vg.UnsupportedError(f"load: max_memory has no entry for {lacking[0]}, which is to run layers")
        return cls({each: limits[each] for each in devices if each in limits}, stated.get("cpu", 0))

    def room_on(self, device: torch.device) -> int:
        vk, limit = torch.get_device_module(NAME), self.limits[device]
        free: int = vk.mem_get_info(device)[0] + vk.memory_reserved(device) - vk.memory_allocated(device)
        set_aside = self.set_aside * (device == next(iter(self.limits)))
        return max((free if limit is None else min(free, limit)) - set_aside, 0)

    def room_in_host(self) -> int:
        mapped = min(host_room(device_at(index_of(each))) for each in self.limits)
        free: int = min(mapped, max(psutil.virtual_memory().available - _HOST_SPARE, 0))
        return free if self.host_limit is None else min(free, self.host_limit)

    def check(self, model: torch.nn.Module, sizes: Sizes, is_quantized: bool = False) -> None:
        """Refuse a model that is too large for all the memory together, and name a format that would fit."""
        room, needed = sum(map(self.room_on, self.limits)) + self.room_in_host(), sum(sizes.values())
        if needed <= room:
            return
        ladder = {format: sum(sizes_in(model, format).values()) for format in _LADDER}
        format = next((format for format, size in ladder.items() if size * _WORKING_ROOM <= room), None)
        subject = "Its weights are quantized already. A checkpoint" if is_quantized else "It"
        advice = (
            f"{subject} would fit in the format {format}" if format else f"Even {_LADDER[-1]} leaves too little room"
        )
        host = f", and the host {size_text(self.room_in_host())}" * (self.room_in_host() > 0)
        raise torch.OutOfMemoryError(
            f"the model takes {size_text(needed)}, and {self.describe(list(self.limits))}{host}. "
            f"{advice}, at {size_text(ladder[format or _LADDER[-1]])}"
        )

    @contextmanager
    def enforced(self) -> Iterator[dict[torch.device, int]]:
        """Refuse what was loaded meanwhile, if it passes a limit: sizes that are known beforehand are estimates.

        Gives the bytes in use on each device at which its limit is reached.
        """
        allocated = torch.get_device_module(NAME).memory_allocated
        limited = {device: (allocated(device), limit) for device, limit in self.limits.items() if limit is not None}
        yield {device: before + limit for device, (before, limit) in limited.items()}
        if limited:
            gc.collect()
        for device, (before, limit) in limited.items():
            if (taken := allocated(device) - before) > limit:
                raise torch.OutOfMemoryError(
                    f"the weights on {device} took {taken:,} bytes, and max_memory allows {limit:,}"
                )

    def describe(self, devices: list[torch.device]) -> str:
        names = " with ".join(map(torch.get_device_module(NAME).get_device_name, devices))
        room = f"{names} has {size_text(sum(map(self.room_on, devices)))} free"
        return room + " within max_memory" * any(
            self.limits[each] in (self.room_on(each), self.room_on(each) + self.set_aside) for each in devices
        )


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


def size_text(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
