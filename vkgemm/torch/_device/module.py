"""The module `torch.vk`, and the claim on PyTorch's one added device."""

import types
from contextlib import nullcontext

import torch

import vkgemm as vg
from vkgemm._backend import free_bytes, most_in_use, trim_pool
from vkgemm.torch._compat import NAME, claim_backend, serve_bare_storages
from vkgemm.torch._device import random
from vkgemm.torch._device.devices import (
    DeviceLike,
    device_at,
    device_count,
    devices_in_use,
    index_of,
    is_available,
    set_device,
)
from vkgemm.torch._device.faults import raise_faults
from vkgemm.torch._device.storages import new_storage


def _device(device: DeviceLike) -> vg.Device:
    return device_at(index_of(device))


def _synchronize(device: DeviceLike = None) -> None:
    _device(device).synchronize()
    raise_faults(_device(device))


def _on_device(device: DeviceLike) -> nullcontext[int]:
    """PyTorch enters this round calls that name their device too."""
    return nullcontext(index_of(device))


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    return free_bytes(_device(device)), _device(device).memory().limit


def _reset_peak(device: DeviceLike = None) -> None:
    most_in_use(_device(device), from_now=True)


def _empty_cache() -> None:
    for device in devices_in_use():
        trim_pool(device)


MEMBERS = {
    "is_available": is_available,
    "is_initialized": lambda: True,
    "device_count": device_count,
    "current_device": lambda: 0,
    "set_device": set_device,
    "device": _on_device,
    "get_device_name": lambda device=None: _device(device).caps.name,
    "synchronize": _synchronize,
    "memory_allocated": lambda device=None: _device(device).memory().in_use,
    "max_memory_allocated": lambda device=None: most_in_use(_device(device)),
    "reset_peak_memory_stats": _reset_peak,
    "memory_reserved": lambda device=None: _device(device).memory().reserved,
    "mem_get_info": mem_get_info,
    "empty_cache": _empty_cache,
    "manual_seed": random.manual_seed,
    "manual_seed_all": random.manual_seed,
    "get_rng_state": random.get_rng_state,
    "set_rng_state": random.set_rng_state,
    "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
    "is_bf16_supported": lambda: True,
}


def claim() -> None:
    module = types.ModuleType(f"torch.{NAME}", "vkgemm's device. Each member is like the one of `torch.cuda`.")
    vars(module).update(MEMBERS)
    claim_backend(module)
    serve_bare_storages(lambda nbytes, device: new_storage(nbytes, index_of(device)))
