"""Which device holds each part of a model."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

import torch
from transformers import PreTrainedModel

from vkgemm.torch._compat import NAME
from vkgemm.transformers._compat.pretrained import unsplit_classes
from vkgemm.transformers._loading.memory_budget import Budget, MaxMemory, Sizes, device_named

Place = int | str | torch.device
DeviceMap = Place | Mapping[str, Place] | None  # as `load` takes it
Places = dict[str, torch.device]  # by modules' names, of which "" is the whole model

_SPREADING = ("auto", "balanced")


def budget_for(device_map: DeviceMap, max_memory: MaxMemory | None) -> Budget:
    """The devices that these two arguments of `load` allow, with their limits."""
    places: list[Place | None]
    if spreads := isinstance(device_map, str) and device_map in _SPREADING:
        places = list(range(max(torch.get_device_module(NAME).device_count(), 1)))
    else:
        places = list(device_map.values()) if isinstance(device_map, Mapping) else [device_map]
    devices = dict.fromkeys(device_named(each, "device_map") for each in places or [None])
    return Budget.of(max_memory, list(devices), may_leave_out=spreads)


def device_map_for(model: PreTrainedModel, asked: DeviceMap, sizes: Sizes, budget: Budget) -> dict[str, str]:
    """A device map that fits the budget. accelerate follows one, but cannot measure our devices' memory."""
    rooms = {device: budget.room_on(device) for device in budget.limits}
    if len(rooms) == 1:
        places = {"": next(iter(rooms))}
    elif isinstance(asked, Mapping):
        places = {name: device_named(place, "device_map") for name, place in asked.items()}
    else:
        places = _spread(model, sizes, rooms, sum(sizes.values()) / sum(rooms.values()))
        if any(needed > rooms[device] for device, needed in _needs(model, places, sizes).items()):
            places = _spread(model, sizes, rooms, 1.0)
    budget.check_each(_needs(model, places, sizes))
    return {name: str(device) for name, device in places.items()}


def _spread(model: PreTrainedModel, sizes: Sizes, rooms: Mapping[torch.device, int], fullness: float) -> Places:
    """Gives each device a run of whole layers, which fills about that share of its room."""
    devices, ends = list(rooms), [end * fullness for end in accumulate(rooms.values())]
    places: Places = {}
    owners: dict[torch.Tensor, torch.device] = {}
    used, index = Counter[torch.device](), 0
    for name, weights in _units(model, "", unsplit_classes(model)):
        size = sum(sizes.get(each, 0) for each in weights if each not in owners)
        middle = used.total() + size / 2
        while devices[index + 1 :] and (middle > ends[index] or used[devices[index]] + size > rooms[devices[index]]):
            index += 1
        places[name] = next((owners[each] for each in weights if each in owners), devices[index])  # tied ones
        owners |= dict.fromkeys(weights, places[name])
        used[places[name]] += size
    return places


def _units(module: torch.nn.Module, path: str, whole: set[str]) -> Iterator[tuple[str, list[torch.Tensor]]]:
    """The names of the parts that stay together, with their tensors. `whole` names classes that are never split."""
    if type(module).__name__ in whole or not any(True for _ in module.children()):
        yield path, list(module.parameters())
        return
    for name, tensor in (*module.named_parameters(path, recurse=False), *module.named_buffers(path, recurse=False)):
        yield name, [tensor]
    for name, child in module.named_children():
        yield from _units(child, f"{path}.{name}".lstrip("."), whole)


def _needs(model: PreTrainedModel, places: Places, sizes: Sizes) -> Counter[torch.device]:
    """The bytes that each device is to hold."""
    needs = Counter[torch.device]()
    for name, weight in model.named_parameters():
        while name and name not in places:
            name = name.rpartition(".")[0]
        if name in places:  # otherwise accelerate says what the map lacks
            needs[places[name]] += sizes.get(weight, 0)
    return needs
