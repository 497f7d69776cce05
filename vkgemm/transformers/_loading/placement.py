"""Which device holds each part of a model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from vkgemm.torch._compat import NAME
from vkgemm.torch._device.devices import index_of
from vkgemm.transformers._loading.memory_budget import free_bytes

_SPREADING = ("auto", "balanced")


def devices_in(device_map: Any) -> list[Any]:
    if isinstance(device_map, str) and device_map in _SPREADING:
        return list(dict.fromkeys(map(_device_at, range(max(torch.vk.device_count(), 1)))))
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    return list(dict.fromkeys(map(_device_at, places or [None])))


def _device_at(place: Any) -> Any:
    if not (place is None or isinstance(place, int) or str(place).startswith(NAME)):
        raise ValueError(f"load: device_map must be 'auto', or name devices such as '{NAME}:1', not {place!r}")
    return torch.device(NAME, index_of(place))


def device_map_for(model: Any, asked: Any) -> dict[str, str]:
    """accelerate follows it, but can count the memory of no device of ours. Each gets a run of whole layers."""
    devices = devices_in(asked)
    if len(devices) == 1:
        return {"": str(devices[0])}
    if isinstance(asked, dict):
        return {name: str(_device_at(place)) for name, place in asked.items()}
    ends = np.cumsum([free_bytes([each]) for each in devices], dtype=float)
    ends *= sum(each.numel() for each in model.parameters()) / ends[-1]
    places, owners, done = {}, dict[int, str](), 0
    for name, weights in _units(model, "", model._no_split_modules or ()):
        size = sum(each.numel() for each in weights if id(each) not in owners)
        place = str(devices[ends[:-1].searchsorted(done + size / 2)])
        places[name] = next((owners[id(each)] for each in weights if id(each) in owners), place)  # tied ones
        owners |= dict.fromkeys(map(id, weights), places[name])
        done += size
    return places


def _units(module: Any, path: str, whole: Any) -> Iterator[tuple[str, list[Any]]]:
    """The parts that stay together, with their parameters."""
    if type(module).__name__ in whole or not any(True for _ in module.children()):
        yield path, list(module.parameters())
        return
    for name, tensor in (*module.named_parameters(path, recurse=False), *module.named_buffers(path, recurse=False)):
        yield name, [tensor]
    for name, child in module.named_children():
        yield from _units(child, f"{path}.{name}".lstrip("."), whole)
