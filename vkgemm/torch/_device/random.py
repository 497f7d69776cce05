"""Random numbers. The state is a seed and a count of draws, on the host, so saving it waits for nothing."""

import secrets
import threading
from typing import Any

import numpy as np
import torch

import vkgemm as vg
from vkgemm._engine.trace import forbid_repeats
from vkgemm.torch._compat import Kernel

_lock = threading.Lock()
_state = np.array([secrets.randbits(63), 0], np.uint64)


def manual_seed(seed: int) -> None:
    with _lock:
        _state[:] = int(seed) % 2**64, 0


def get_rng_state(device: Any = None) -> Any:
    with _lock:
        return torch.from_numpy(_state.view(np.uint8).copy())


def set_rng_state(state: Any, device: Any = None) -> None:
    with _lock:
        _state.view(np.uint8)[:] = state.numpy()


def _stream(x: Any, generator: Any) -> vg.random.Generator:
    """PyTorch cannot make a generator for this device, so one of the CPU's serves as a source of seeds."""
    forbid_repeats()
    if generator is not None:
        return vg.random.Generator(torch.randint(2**62, (), generator=generator, device="cpu").item(), device=x.device)
    with _lock:
        seed, draws = _state.tolist()
        _state[1] = draws + 1
    return vg.random.Generator(seed << 64 | draws, device=x.device)


def _uniform(x: Any, low: float = 0, high: float = 1, generator: Any = None) -> None:
    drawn = _stream(x, generator).uniform(low, high, x.shape, x.dtype)
    x.copy_from(vg.where(drawn < high, drawn, low))  # rounding can give `high`, which PyTorch leaves out


def _normal(x: Any, mean: float = 0, std: float = 1, generator: Any = None) -> None:
    x.copy_from(_stream(x, generator).normal(mean, std, x.shape, x.dtype))


def _bernoulli(x: Any, p: Any = 0.5, generator: Any = None) -> None:
    x.copy_from(_stream(x, generator).random(x.shape) < p)


def _exponential(x: Any, rate: float = 1, generator: Any = None) -> None:
    # Half a step up, so that no number is zero: `multinomial` divides by them.
    x.copy_from(vg.log1p(-(2.0**-25) - _stream(x, generator).random(x.shape) * (1 - 2.0**-23)) / -rate)


def _integers(x: Any, low: int, high: int | None, generator: Any = None) -> None:
    if high is None:
        raise NotImplementedError
    x.copy_from(_stream(x, generator).integers(low, high, x.shape, np.int64))


# By the full name, since the other overloads mean other things.
DRAWS: dict[str, Kernel] = {
    "uniform_": _uniform,
    "normal_": _normal,
    "bernoulli_.float": _bernoulli,
    "bernoulli_.Tensor": _bernoulli,
    "exponential_": _exponential,
    "random_.from": _integers,
}
