"""The operators that fill a tensor with random numbers."""

import numpy as np
from torch import Generator

import vkgemm as vg
from vkgemm._backend import fill_below
from vkgemm.torch._compat import Kernel
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.random import next_stream

MOST_FLOAT, MOST_INTEGERS = 1e38, 2**48  # the ranges of `vg.random`


def _require_floats(x: vg.Array, *numbers: float) -> None:
    require(x.dtype.kind not in "iub", "it draws floats, and the tensor holds none")
    require(all(abs(each) < MOST_FLOAT for each in numbers), "its range is near the ends of float32")


def _uniform(x: vg.Array, low: float = 0, high: float = 1, generator: Generator | None = None) -> None:
    _require_floats(x, low, high)
    require(low <= high, "its range is empty")
    drawn = next_stream(x.device, generator).uniform(low, high, x.shape, x.dtype)
    x.copy_from(vg.where(drawn < high, drawn, low))  # rounding can give `high`, which PyTorch leaves out


def _normal(x: vg.Array, mean: float = 0, std: float = 1, generator: Generator | None = None) -> None:
    _require_floats(x, mean, std)
    require(std >= 0, "its deviation is negative")
    x.copy_from(next_stream(x.device, generator).normal(mean, std, x.shape, x.dtype))


def _bernoulli(x: vg.Array, p: vg.Array | float = 0.5, generator: Generator | None = None) -> None:
    fill_below(next_stream(x.device, generator), x, p)


def _exponential(x: vg.Array, rate: float = 1, generator: Generator | None = None) -> None:
    # Half a step up, so that no number is zero: `multinomial` divides by them.
    x.copy_from(vg.log1p(-(2.0**-25) - next_stream(x.device, generator).random(x.shape) * (1 - 2.0**-23)) / -rate)


def _integers(x: vg.Array, low: int, high: int | None, generator: Generator | None = None) -> None:
    require(high is not None and 0 < high - low <= MOST_INTEGERS, "its range is empty, or has over 48 bits")
    x.copy_from(next_stream(x.device, generator).integers(low, high, x.shape, np.int64))


# By the full name, since the other overloads mean other things.
DRAWS: dict[str, Kernel] = {
    "uniform_": _uniform,
    "normal_": _normal,
    "bernoulli_.float": _bernoulli,
    "bernoulli_.Tensor": _bernoulli,
    "exponential_": _exponential,
    "random_.from": _integers,
}
