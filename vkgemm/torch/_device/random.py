"""The random state: a seed and a count of draws. It is on the host, so saving it waits for nothing."""

import secrets
import threading

import numpy as np
import torch

import vkgemm as vg
from vkgemm._backend import forbid_repeats
from vkgemm.torch._device.devices import DeviceLike

_lock = threading.Lock()
_state = np.array([secrets.randbits(63), 0], np.uint64)  # all devices share it


def manual_seed(seed: int) -> None:
    with _lock:
        _state[:] = int(seed) % 2**64, 0


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    with _lock:
        return torch.from_numpy(_state.view(np.uint8).copy())


def set_rng_state(state: torch.Tensor, device: DeviceLike = None) -> None:
    with _lock:
        _state.view(np.uint8)[:] = state.numpy()


def next_stream(device: vg.Device, generator: torch.Generator | None) -> vg.random.Generator:
    """The numbers of one draw. PyTorch cannot make a generator for this device, so one of the CPU's gives a seed."""
    forbid_repeats()
    if generator is not None:
        return vg.random.Generator(int(torch.randint(2**62, (), generator=generator, device="cpu")), device=device)
    with _lock:
        seed, draws = _state.tolist()
        _state[1] = draws + 1
    return vg.random.Generator(seed << 64 | draws, device=device)
