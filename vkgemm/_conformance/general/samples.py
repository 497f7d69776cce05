"""Arrays of every type that has arithmetic, and views of them."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.layouts import Layout, Shape
from vkgemm._core.dtypes import ELEMENT_TYPES, FLOAT_TYPES
from vkgemm._plan.general.operations import COMPUTABLE

DTYPES = {name: ELEMENT_TYPES[name] for name in COMPUTABLE}
SPECIAL_FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.5, 3.0, -7.0, 1e-30, 3e38, -3e38, np.inf, -np.inf, np.nan)


def ordinary(rng: np.random.Generator, format: str, shape: Shape) -> NDArray[Any]:
    """Floats of about 1, or integers from the type's whole range."""
    dtype = DTYPES[format]
    if format in FLOAT_TYPES:
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    if format == "BOOL":
        return np.asarray(rng.random(shape) < 0.5)
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def hard_operands(rng: np.random.Generator, format: str, count: int) -> Iterator[NDArray[Any]]:
    """Every combination of a type's special values, and then values of every size."""
    dtype = DTYPES[format]
    special: tuple[Any, ...] = SPECIAL_FLOATS if format in FLOAT_TYPES else (False, True)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        special = tuple(
            each for each in (0, 1, -1, 2, 7, -7, 31, 32, 63, 64, limits.min, limits.max) if each >= limits.min
        )
    for column in zip(*itertools.product(special, repeat=count), strict=True):
        spread = [ordinary(rng, format, (999,))]
        with np.errstate(over="ignore"):
            if format in FLOAT_TYPES:
                spread += [rng.choice([-1, 1], 999) * 10 ** rng.uniform(-reach, reach, 999) for reach in (2, 37)]
                spread += [1 + rng.standard_normal(200) / 1000, np.arange(-100, 100) / 2]
            yield np.concatenate([np.array(each).astype(dtype) for each in (column, *spread)])


def on_device(device: vg.Device, values: NDArray[Any], layout: Layout | None = None) -> vg.Array:
    """Of the values' own type, int64 too. With a layout, it is a view among values that would spoil a result."""
    if layout is None:
        return vg.asarray(values, values.dtype, device=device)
    outer = np.full(layout.outer(values.shape), 113 if values.dtype.kind in "iub" else np.nan, values.dtype)
    layout.view(outer, values.shape)[...] = values
    view: vg.Array = layout.view(on_device(device, outer), values.shape)
    return view
