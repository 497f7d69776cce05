"""Which `Device` each of vk:0, vk:1 and so on is. The first is vkgemm's default one."""

import functools
import os
import threading

import torch

import vkgemm as vg
from vkgemm._backend import opened_default, other_gpus
from vkgemm.torch._compat import NAME

DeviceLike = torch.device | str | int | None

_further_selectors = functools.cache(other_gpus)
_opened: dict[int, vg.Device] = {}
_lock = threading.Lock()
_chosen = 0  # the index that is another name for vk:0


@functools.cache
def is_available() -> bool:
    return any(not each.problem for each in vg.devices())


def device_count() -> int:
    return 1 + len(_further_selectors()) if is_available() else 0


def index_of(device: DeviceLike) -> int:
    """The index of whatever PyTorch takes as a device. "vk" alone is vk:0."""
    index = device if isinstance(device, int | None) else torch.device(device).index
    if not index or index < 0 or index == _chosen:
        return 0
    if index >= device_count():
        raise RuntimeError(f"there is no {NAME}:{index}, since torch.{NAME}.device_count() is {device_count()}")
    return index


def set_device(device: DeviceLike) -> None:
    """PyTorch gives a backend in Python no current device but vk:0, so that becomes the chosen GPU."""
    global _chosen
    if index := index_of(device):
        if _chosen or devices_in_use():
            raise RuntimeError(f'call set_device once, before any work on "{NAME}"; or name "{NAME}:{index}" in full')
        os.environ["VKGEMM_DEVICE"], _chosen = str(_further_selectors()[index - 1]), index


def device_at(index: int) -> vg.Device:
    if not index:
        return vg.default_device()
    with _lock:
        if index not in _opened:
            _opened[index] = vg.Device(_further_selectors()[index - 1])
        return _opened[index]


def index_holding(array: vg.Array) -> int | None:
    if array.device is vg.default_device():
        return 0
    return next((index for index, device in _opened.items() if device is array.device), None)


def devices_in_use() -> list[vg.Device]:
    """The devices that are open. This opens none."""
    return [each for each in (opened_default(), *_opened.values()) if each]
