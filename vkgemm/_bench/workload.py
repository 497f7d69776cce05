"""What the runner needs to know about an operation.

Every operation has a large operand that is read from memory, such as weights or a KV cache. It is made once for each
format and shape, and serves every m, the number of activation rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from vkgemm import Device

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Sweep:
    """Every combination of these is one case."""

    formats: tuple[str, ...]
    shapes: tuple[Shape, ...]
    ms: tuple[int, ...]


@dataclass(frozen=True)
class Trial:
    """One case, ready to call as `function(*arguments(weights), **keywords)` with any copy of the weights."""

    function: Callable[..., Any]
    arguments: Callable[[Any], tuple[Any, ...]]
    keywords: Mapping[str, Any]
    flops: int
    bytes_moved: int  # each operand once, and the result
    tolerance: float
    poison: Callable[[], None]  # spoils the output, so that an earlier call's right answer cannot pass for this one's
    error: Callable[[], float]  # of the output as it is now
    # More positional arguments, which the calls take in turn. `error` expects the result of the first.
    variations: Sequence[tuple[Any, ...]] = ((),)
    read_weight_bytes: int | None = None  # if a call reads only some of the weights


@dataclass(frozen=True)
class Subject:
    """The weights of one format and shape."""

    upload: Callable[[], Any]  # each call makes one more copy on the device
    trial: Callable[[int], Trial]  # for a given m


class Footprint(Protocol):
    def __call__(self, format: str, shape: Shape, largest_m: int) -> tuple[int, int]:
        """The bytes of one copy of the weights, and of all else. `UnsupportedError` if there is no such case."""


class Prepare(Protocol):
    def __call__(self, device: Device, shape: Shape, largest_m: int) -> Callable[[str], Subject]:
        """Make the activations and the output, which the formats share, and return what makes each format's weights."""


@dataclass(frozen=True)
class Workload:
    name: str
    axes: tuple[str, ...]  # what the numbers of a shape mean
    gpu_defaults: Sweep
    cpu_defaults: Sweep
    footprint: Footprint
    prepare: Prepare
    orderless_kernel: str = "matmul_coopmat"  # the coopmat kernel that needs no lane order
    most_copies: Callable[[int], int | None] = lambda _: None  # of the weights, given a sweep's smallest m


def rotation(copies: Sequence[Any], variations: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Pairs that use each copy equally often, and every variation. The first variation comes last, to be checked."""
    calls = math.ceil(len(variations) / len(copies)) * len(copies)
    return [(copies[call % len(copies)], variations[(calls - 1 - call) % len(variations)]) for call in range(calls)]


def sampled_indices(size: int, count: int) -> list[int]:
    """Both ends, where tiles are partial, and random places between: even steps would hit the same lane each time."""
    between = np.random.default_rng(size).choice(size, min(size, count), replace=False)
    return sorted({0, size - 1, *between.tolist()})
