"""The kernels behind `Array`: conversions, copies between views, and decoding on the device."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import BF16, F16, F32, FLOATS, expect, expect_close, expect_equal
from vkgemm._conformance.layouts import ALIGNED, CONTIGUOUS, LAYOUTS, TRANSPOSED, Layout, Output, Shape, upload
from vkgemm._core.dtypes import ELEMENT_TYPES, FLOAT8_TYPES
from vkgemm._oracle import tolerances
from vkgemm._weights.formats import FORMATS, TYPICAL_FORMATS
from vkgemm._weights.samples import random_weights

# Ties, the ends of float16's range and its subnormals. Those of float32 are left out: drivers may flush them.
_AWKWARD = (
    *(0.0, np.inf, np.nan, 65504.0, 65519.0, 65520.0, 3.4e38),
    *(1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8),
    *(2.0**-14, 2.0**-24, 2.0**-25, 3 * 2.0**-25, 1e-30),
)


def _converted(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return values.astype(F32).astype(dtype)


def _values(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    rng = generator(f"{shape}")
    values = rng.standard_normal(shape) * 10 ** rng.uniform(-8, 6, shape)
    values.reshape(-1)[: 2 * len(_AWKWARD)] = [sign * value for value in _AWKWARD for sign in (1, -1)]
    return _converted(values, dtype)


def _turned(shape: Shape, dtype: np.dtype[np.generic], device: vg.Device) -> float:
    values, out = _values(shape, dtype), Output(device, (shape[0], shape[2], shape[1]), dtype, CONTIGUOUS)
    out.view.copy_from(upload(device, values, CONTIGUOUS).mT)
    return expect_equal(out.read(), values.swapaxes(1, 2))


def _sum_with_turned(device: vg.Device) -> float:
    values = generator("turned").integers(-9, 9, (3, 1, 600, 600)).astype(F16)
    x = upload(device, values, CONTIGUOUS)
    return expect_equal((x + x.mT).numpy(), values + values.swapaxes(2, 3))


def _astype(shape: Shape, source: np.dtype[Any], target: np.dtype[Any], layout: Layout, device: vg.Device) -> float:
    values = _values(shape, source)
    return expect_equal(upload(device, values, layout).astype(target).numpy(), _converted(values, target))


def _every_float8(source: np.dtype[Any], target: np.dtype[Any], device: vg.Device) -> float:
    values = np.arange(256, dtype=np.uint8).view(source).reshape(8, 32)
    return expect_equal(upload(device, values).astype(target).numpy(), _converted(values, target))


def _copy(dtype: np.dtype[Any], source: Layout | None, target: Layout, device: vg.Device) -> float:
    """With no `source` layout, the values come from the host."""
    values = _values((3, 17, 41), dtype)
    out = Output(device, values.shape, dtype, target)
    out.view.copy_from(upload(device, values, source) if source else values)
    return expect_equal(out.read(), values)


def _read_view(view: Callable[[Any], Any], device: vg.Device) -> float:
    values = _values((4, 5, 6, 7), F32)
    return expect_equal(view(vg.asarray(values, device=device)).numpy(), view(values))


def _dequantize(
    format: str, shape: Shape, dtype: np.dtype[Any], view: Callable[[Any], Any], device: vg.Device
) -> float:
    w = random_weights(format, shape)
    decoded: Any = vg.dequantize(view(upload(device, w)), dtype)
    expect(isinstance(decoded, vg.Array), f"an Array was decoded into a {type(decoded).__name__}")
    return expect_close(decoded.numpy(), vg.dequantize(view(w), np.float64), dtype, tolerances.DECODING)


_VIEWS: dict[str, Callable[[Any], Any]] = {
    "permuted": lambda array: array.transpose(2, 0, 3, 1),
    "sliced": lambda array: array[1:, ::2, 3, 1:6],
    "reshaped-slice": lambda array: array[:, 1:4].reshape((4, 18, 7)),
    "reshaped-permutation": lambda array: array.transpose(1, 0, 2, 3).reshape((20, 42)),
}


def cases() -> Iterator[Case]:
    def case(operation: str, format: str, name: str, check: Callable[..., float], *arguments: Any) -> Case:
        return Case(operation, format, name, functools.partial(check, *arguments))

    for format, source in FLOATS.items():
        for target in FLOATS.values():
            yield case("astype", format, f"to-{target.name}", _astype, (16, 64), source, target, CONTIGUOUS)
    for format in FLOAT8_TYPES:
        for target in FLOATS.values():
            yield case("astype", format, f"to-{target.name}", _every_float8, ELEMENT_TYPES[format], target)
    for name, layout in LAYOUTS.items():
        yield case("astype", "F32", f"{name}-to-float16", _astype, (3, 17, 41), F32, F16, layout)
        yield case("copy", "F16", f"from-{name}", _copy, F16, layout, CONTIGUOUS)
        yield case("copy", "F32", f"into-{name}", _copy, F32, ALIGNED, layout)
        yield case("copy", "BF16", f"host-into-{name}", _copy, BF16, None, layout)
    for format, source in FLOATS.items():
        for target in FLOATS.values():
            yield case("astype", format, f"turned-to-{target.name}", _astype, (3, 136, 72), source, target, TRANSPOSED)
    for format, (shape, name) in product(
        ("F16", "F32"), (((2, 49, 24), "pieces-read"), ((2, 24, 49), "pieces-written"), ((2, 37, 45), "no-pieces"))
    ):
        yield case("copy", format, f"turned-{name}", _turned, shape, FLOATS[format])
    yield dataclasses.replace(case("add", "F16", "large-turned", _sum_with_turned), rare=True)
    for name, view in _VIEWS.items():
        yield case("copy", "F32", f"read-{name}", _read_view, view)

    for format in FORMATS:
        ragged = case("dequantize", format, "ragged", _dequantize, format, (21, 768), F32, lambda w: w)
        yield dataclasses.replace(ragged, rare=format not in TYPICAL_FORMATS)
    yield case("dequantize", "INT2_ROW", "batches-k160", _dequantize, "INT2_ROW", (3, 21, 160), F32, lambda w: w)
    yield case("dequantize", "Q4_0", "from-row-1", _dequantize, "Q4_0", (21, 32), F32, lambda w: w[1:])
    yield case("dequantize", "Q4_0", "transposed-to-float16", _dequantize, "Q4_0", (21, 96), F16, lambda w: w.T)
    yield case("dequantize", "Q4_K", "batches-to-bfloat16", _dequantize, "Q4_K", (3, 21, 256), BF16, lambda w: w)
    yield case("dequantize", "Q4_K", "one-batch", _dequantize, "Q4_K", (3, 21, 256), F32, lambda w: w[1])
