"""Seeded random numbers, made on the device. A seed gives the same stream on every device."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vkgemm._core.dtypes import ELEMENT_TYPES, FLOAT_TYPES, INTEGER_TYPES, named_type, type_name
from vkgemm._engine.array import Array, asarray, device_or_default, new_layout
from vkgemm._engine.device import Device
from vkgemm._ops.general import elementwise
from vkgemm._ops.general.creation import positions
from vkgemm._ops.general.expression import Deferred, apply
from vkgemm._plan.checks import real_number, whole_number
from vkgemm._plan.layout import Shape

__all__ = ["Generator", "default_rng"]

_GOLDEN_STEP = 0x9E3779B97F4A7C15 - 2**64  # SplitMix64's, as an int64
_SIGNIFICANT_BITS = {"F32": 24, "F16": 11, "BF16": 8}
_MOST_INTEGERS = 2**48  # 63 bits taken modulo this are uniform to one part in 32,768


class Generator:
    """A stream of SplitMix64. Its state is on the device, so each replay of a graph draws new numbers."""

    def __init__(self, seed: int | None = None, *, device: Device | None = None) -> None:
        if seed is not None:
            seed = whole_number("default_rng", "seed", seed, 0, 2**128 - 1)
        # Hashed, so that the streams of near seeds lie far apart.
        state = np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)[0]
        self._state = asarray(state, np.int64, device=device_or_default("default_rng", device))

    def random(self, size: Any = (), dtype: DTypeLike = np.float32) -> Array:
        """Uniform from 0 up to but without 1."""
        type = _type_among("random", dtype, FLOAT_TYPES)
        return self._drawn(_fraction(self._bits("random", size), _SIGNIFICANT_BITS[type]), type)

    def uniform(self, low: float = 0.0, high: float = 1.0, size: Any = (), dtype: DTypeLike = np.float32) -> Array:
        """Uniform between `low` and `high`. Rounding can give `high` itself."""
        type, low = _type_among("uniform", dtype, FLOAT_TYPES), real_number("uniform", "low", low, -1e38, 1e38)
        width = real_number("uniform", "high", high, low, 1e38) - low
        return self._drawn(_fraction(self._bits("uniform", size), 24) * width + low, type)

    def standard_normal(self, size: Any = (), dtype: DTypeLike = np.float32) -> Array:
        """Normal, with mean 0 and standard deviation 1."""
        return self.normal(0.0, 1.0, size, dtype)

    def normal(self, loc: float = 0.0, scale: float = 1.0, size: Any = (), dtype: DTypeLike = np.float32) -> Array:
        """Normal, by the transform of Box and Muller on the two halves of 64 bits."""
        type = _type_among("normal", dtype, FLOAT_TYPES)
        loc, scale = real_number("normal", "loc", loc, -3e38), real_number("normal", "scale", scale, 0)
        bits = self._bits("normal", size)
        radius = elementwise.sqrt(elementwise.log(((bits & 0xFFFFFFFF) + 0.5) * 2.0**-32) * -2.0)
        return self._drawn(radius * elementwise.cos((bits >> 40) * (math.pi / 2**23)) * scale + loc, type)

    def integers(self, low: int, high: int | None = None, size: Any = (), dtype: DTypeLike = np.int32) -> Array:
        """Uniform from `low` up to but without `high`, or from 0 up to `low`."""
        type = _type_among("integers", dtype, INTEGER_TYPES)
        limits, (low, high) = np.iinfo(ELEMENT_TYPES[type]), (0, low) if high is None else (low, high)
        low = whole_number("integers", "low", low, limits.min, limits.max)
        high = whole_number("integers", "high", high, low + 1, min(limits.max + 1, low + _MOST_INTEGERS))
        return self._drawn((self._bits("integers", size) & 2**63 - 1) % (high - low) + low, type)

    def _fill_below(self, out: Array, p: Array | float) -> None:
        (_fraction(self._bits("random", out.shape), 24) < p).astype(out.dtype).call(out).run()
        self._advance(out.size)

    def _bits(self, op: str, size: Any) -> Any:
        shape: Shape = new_layout(op, () if size is None else size, np.int64).shape
        return apply("scramble", (positions(shape) * _GOLDEN_STEP + self._state,))

    def _drawn(self, values: Deferred, type: str) -> Array:
        result: Array = values.astype(ELEMENT_TYPES[type]).evaluate()
        self._advance(result.size)
        return result

    def _advance(self, count: int) -> None:
        self._state += (count * _GOLDEN_STEP + 2**63) % 2**64 - 2**63


def default_rng(seed: int | None = None, *, device: Device | None = None) -> Generator:
    """A new `Generator`. With no seed, the operating system gives one."""
    return Generator(seed, device=device)


def _type_among(op: str, dtype: DTypeLike, types: tuple[str, ...]) -> str:
    type = named_type(op, dtype)
    if type not in types:
        raise TypeError(f"{op}: dtype must be one of {', '.join(map(type_name, types))}, not {type_name(type)}")
    return type


def _fraction(bits: Any, places: int) -> Any:
    """Few enough of the top bits that the type holds them exactly, and so cannot round up to 1."""
    return (bits >> 64 - places & 2**places - 1) * 2.0**-places
