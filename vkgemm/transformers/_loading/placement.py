"""Which device runs each part of a model, and which weights stay in the host's memory."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from vkgemm.torch._compat import NAME
from vkgemm.transformers._compat.pretrained import unsplit_classes
from vkgemm.transformers._loading.memory_budget import Budget, MaxMemory, Sizes, cache_bytes, device_named, size_text
from vkgemm.transformers._loading.offloading import Kind, least_read_first

Place = int | str | torch.device
DeviceMap = Place | Mapping[str, Place] | None  # as `load` takes it
Places = dict[str, torch.device]  # by modules' names, of which "" is the whole model

CONTEXT_TOKENS = 8192  # that a device keeps room for
TEMPORARY_BYTES = 512 << 20  # of a step; twice that for the longer ones of a model with products in the host
MOST_KEPT = 0.25  # of a device's room, for those two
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


class Placement(NamedTuple):
    device_map: dict[str, str]  # accelerate follows one, but cannot measure our devices' memory
    in_host: tuple[str, ...]  # the modules whose matrices are in the host's memory, where their device reads them


def placement_for(model: PreTrainedModel, asked: DeviceMap, sizes: Sizes, budget: Budget) -> Placement:
    """The fewest weights go to the host that leave the devices room to work, or failing that, room for the rest."""
    rooms = {device: budget.room_on(device) for device in budget.limits}
    cache = cache_bytes(model.config, CONTEXT_TOKENS) // len(rooms)
    for keeps_room in (budget.keeps_room, False):
        for in_host, left, staged in _offloads(model, sizes, budget.room_in_host()):
            working = (cache + TEMPORARY_BYTES + (staged and staged + TEMPORARY_BYTES)) * keeps_room
            usable = {device: room - min(working, int(room * MOST_KEPT)) for device, room in rooms.items()}
            if sum(left.values()) <= sum(usable.values()):
                places = _places_for(model, asked, left, usable)
                if all(needed <= usable[device] for device, needed in _needs(model, places, left).items()):
                    return Placement({name: str(device) for name, device in places.items()}, in_host)
    needs = _needs(model, _places_for(model, asked, left, rooms), left)
    device = max(needs, key=lambda each: needs[each] - rooms[each])
    raise torch.OutOfMemoryError(
        f"the layers on {device} take {size_text(needs[device])}, and {budget.describe([device])}"
    )


def _offloads(model: PreTrainedModel, sizes: Sizes, room: int) -> Iterator[tuple[tuple[str, ...], Sizes, int]]:
    """Ever more modules for the host, with the sizes that they leave, and the most that a product copies across."""
    names, left, staged = tuple[str, ...](), dict(sizes), 0
    yield names, left, staged
    for unit in least_read_first(model):
        size = sum(left.get(each, 0) for each in unit.weights)
        if 0 < size <= room:
            names, left, room = (*names, *unit.modules), left | dict.fromkeys(unit.weights, 0), room - size
            staged = max(staged, size * (unit.kind != Kind.EMBEDDINGS))
            yield names, left, staged


def _places_for(model: PreTrainedModel, asked: DeviceMap, sizes: Sizes, rooms: Mapping[torch.device, int]) -> Places:
    if len(rooms) == 1:
        return {"": next(iter(rooms))}
    if isinstance(asked, Mapping):
        return {name: device_named(place, "device_map") for name, place in asked.items()}
    places = _spread(model, sizes, rooms, sum(sizes.values()) / max(sum(rooms.values()), 1))
    fits = all(needed <= rooms[device] for device, needed in _needs(model, places, sizes).items())
    return places if fits else _spread(model, sizes, rooms, 1.0)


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
