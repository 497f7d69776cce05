"""Reading and writing through arrays of indices."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import F32, expect_equal
from vkgemm._conformance.general.samples import DTYPES, on_device, ordinary
from vkgemm._conformance.layouts import Output

_SHAPE = (9, 7, 22)
_ROWS, _COLUMNS = np.array([[8, 0], [-2, 3]]), np.array([21, -22])
_KEYS: dict[str, tuple[Any, ...]] = {
    "rows": (_ROWS,),
    "last-axis": (..., _COLUMNS),
    "apart": (_ROWS, slice(1, None, 2), _COLUMNS),
    "with-an-integer": (slice(None, None, -1), 3, _COLUMNS),
}


def cases() -> Iterator[Case]:
    for format in DTYPES:
        for name, key in _KEYS.items():
            rare = (format, name) not in (("F16", "rows"), ("I64", "apart"), ("BOOL", "last-axis"))
            yield Case("index", format, name, functools.partial(_both_ways, format, key), rare=rare)
    yield Case("index", "F32", "out-of-range", _out_of_range)


def _both_ways(format: str, key: tuple[Any, ...], device: vg.Device) -> float:
    rng = generator(format)
    values = ordinary(rng, format, _SHAPE)
    array = on_device(device, values)
    device_key = tuple(vg.asarray(part, device=device) if isinstance(part, np.ndarray) else part for part in key)
    expect_equal(array[device_key].numpy(), values[key])
    values[key] = new = ordinary(rng, format, values[key].shape)
    array[device_key] = on_device(device, new)
    return expect_equal(array.numpy(), values)


def _out_of_range(device: vg.Device) -> float:
    """Such an index reads zeros and writes nothing, however far out it is."""
    values = ordinary(generator("range"), "F32", (5, 24))
    array, ids = (
        Output(device, values.shape, F32, contents=values),
        np.array([5, -6, 2, 2**32 + 1, -(2**63), 2**63 - 1]),
    )
    expect_equal(array.view[on_device(device, ids)].numpy(), np.where((ids == 2)[:, None], values[2], 0).astype(F32))
    array.view[on_device(device, ids)] = 7
    array.view[:, on_device(device, ids[3:])] = 9
    values[2] = 7
    return expect_equal(array.read(), values)
