"""`linear` on values that float16 cannot hold, although the matrix units take nothing wider."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import Case
from vkgemm._conformance.expect import BF16, F32, FLOATS
from vkgemm._conformance.layouts import Shape
from vkgemm._conformance.products import Linear, M, N, Weights, is_rare, normal, typical_weights
from vkgemm._weights.formats import DENSE_FORMATS, FORMATS, TYPICAL_FORMATS

Rng = np.random.Generator

# Kernels for a few rows scale the activations in their own way. These are the shapes of the format cases.
_SHAPES = ((M, N), (1, 128))


def cases() -> Iterator[Case]:
    for group in (_activations, _weights, _ends_of_the_range, _float32, _overflows):
        for problem in group():
            yield from problem.cases()


def _activations() -> Iterator[Linear]:
    small_weights = functools.partial(typical_weights, size=1e-3)  # so that the true result fits float32
    for format in ("Q4_0", "Q4_K", "F16"):
        for m, n in _SHAPES:
            yield Linear(f"x-1e-30-m{m}", format, m, n, make_x=functools.partial(_uniform, 1e-30))
            yield Linear(f"x-3e38-m{m}", format, m, n, make_x=functools.partial(_uniform, 3e38), make_w=small_weights)
        yield Linear("x-rows-of-many-sizes", format, make_x=_rows_of_many_sizes)
        yield Linear("x-nan-row", format, make_x=_with_nan)
    yield Linear("x-bfloat16-rows-of-many-sizes", "BF16", x_dtype=BF16, make_x=_rows_of_many_sizes)
    yield Linear("x-rows-of-many-sizes-split", splits=2, make_x=_rows_of_many_sizes)
    yield Linear("x-rows-of-many-sizes-float16-sums", "Q4_K", accumulate="float16", make_x=_rows_of_many_sizes)
    yield Linear("x-nan-row-byte-products", accumulate="int32", make_x=_with_nan)
    yield Linear("x-nan-row-relu", make_x=_with_nan, bias=F32, activation="relu")
    yield Linear("x-rows-of-many-sizes-m5", "F16", m=5, n=129, k=255, make_x=_rows_of_many_sizes)
    yield Linear("x-nan-row-m5", "F16", m=5, n=129, k=255, make_x=_with_nan)


def _weights() -> Iterator[Linear]:
    for format in (*DENSE_FORMATS, *TYPICAL_FORMATS):
        problem = functools.partial(Linear, format=format, rare=is_rare(format))
        for name, size in zip(("tiny", "huge"), _weight_range(format), strict=True):
            yield problem(f"w-{name}", make_w=functools.partial(typical_weights, size=size))
        yield problem("w-rows-of-many-sizes", make_w=_weights_of_many_sizes, even_columns=True)
    for m, n in _SHAPES:
        yield Linear(f"w-nan-row-m{m}", "BF16", m, n, make_w=_weights_with_nan)
        yield Linear(f"w-outlier-meets-zeros-m{m}", "BF16", m, n, make_x=_without_first, make_w=_with_weight_outlier)
    for name, x_size, w_size in (("x-tiny-w-huge", 1e-30, 1e30), ("x-huge-w-tiny", 3e38, 1e-30)):
        make_x, make_w = functools.partial(_uniform, x_size), functools.partial(typical_weights, size=w_size)
        for format in ("BF16", "MXFP4"):
            yield Linear(name, format, make_x=make_x, make_w=make_w)


def _ends_of_the_range() -> Iterator[Linear]:
    """Many elements of an operand or the result are subnormal in float32, or partial sums pass its largest value."""
    for name, x_size, w_size in (("x-least", 1e-37, 1e37), ("w-least", 1e37, 1e-37), ("y-least", 1e-19, 1e-20)):
        make_x, make_w = functools.partial(_uniform, x_size), functools.partial(typical_weights, size=w_size)
        for format in ("F32", "BF16", "MXFP4", "INT8_G128_F32"):
            for m, n in _SHAPES:
                yield Linear(f"{name}-m{m}", format, m, n, make_x=make_x, make_w=make_w, splits=1, rare=m == 1)
        yield Linear(
            f"{name}-bfloats", "BF16", make_x=make_x, make_w=make_w, x_dtype=BF16, out_dtype=F32, splits=1, rare=True
        )
    fours = functools.partial(_constant_weights, 4.0)
    for format in ("Q8_0", "F32"):
        yield Linear("terms-past-float32", format, make_x=_cancelling, make_w=fours, splits=1)


def _float32() -> Iterator[Linear]:
    """What splitting into float16 numbers could spoil."""
    for name, x_first, w_first in (
        *((f"x-2^{power}", 2.0**power, 0) for power in (12, 24, 30, 40, 80)),
        ("w", 0, 1e15),
    ):
        make_x, make_w = functools.partial(_first_column, x_first, "F32"), functools.partial(_first_column, w_first)
        yield Linear(f"{name}-outlier-meets-zeros", "F32", make_x=make_x, make_w=make_w)
    yield Linear("x-rows-of-many-sizes", "F32", make_x=_rows_of_many_sizes)
    yield Linear("x-nan-row", "F32", make_x=_with_nan)
    yield Linear(
        "long-positive-sums", "F32", 16, 32, 8192, make_x=functools.partial(_positive, "F32"), make_w=_positive
    )


def _positive(format: str, rng: Rng, shape: Shape) -> NDArray[Any]:
    return rng.uniform(0.5, 1, shape).astype(F32)


def _first_column(value: float, format: str, rng: Rng, shape: Shape) -> NDArray[Any]:
    values = normal(rng, shape)
    values[:, 0] = value
    return values


def _cancelling(rng: Rng, shape: Shape) -> NDArray[Any]:
    """Each row adds up to 2 ** 124."""
    x = np.zeros(shape)
    x[:, :3] = 2.0**127, -(2.0**127), 2.0**124
    return x


def _overflows() -> Iterator[Linear]:
    # Every sum is 131072, twice float16's largest value.
    ones = functools.partial(_constant_weights, 1.0)
    yield Linear("sums-past-float16", "Q8_0", k=4096, make_x=_filled(32.0), make_w=ones)
    # Both peaks round up to a power of two, and every product is the largest possible.
    almost_ones = functools.partial(_constant_weights, 1 - 2.0**-13)
    yield Linear("all-at-the-peak", "F32", x_dtype=BF16, out_dtype=F32, make_x=_filled(0.999), make_w=almost_ones)
    yield Linear("all-at-the-peak", "Q8_0", make_x=_filled(1 - 2.0**-13), make_w=almost_ones)
    # Every result is about 1000, from an activation that float16 would make infinite.
    hundredths = functools.partial(_constant_weights, 0.01)
    for format in ("Q8_0", "F16"):
        for m, n in ((1, 128), (64, N)):
            yield Linear(f"x-outlier-m{m}", format, m, n, make_x=_with_outlier, make_w=hundredths)


def _weight_range(format: str) -> tuple[float, float]:
    """Sizes near the least and the greatest that the format can hold."""
    if format in ("F32", "BF16", "MXFP4") or format.endswith(("_F32", "_ROW")) or format.startswith(("FP8", "NF4")):
        return 1e-30, 1e30
    if format == "F16":
        return 1e-6, 1e4
    if format == "NVFP4":  # its scales are 8-bit floats
        return 1e-2, 1e3
    # At the low end the float16 scales are subnormal. Long blocks multiply theirs by sub-scales.
    return (1e-5 if FORMATS[format].block_weights == 32 else 2e-4), 1e6


def _filled(value: float) -> Callable[[Rng, Shape], NDArray[Any]]:
    return lambda rng, shape: np.full(shape, value)


def _uniform(peak: float, rng: Rng, shape: Shape) -> NDArray[Any]:
    return rng.uniform(-peak, peak, shape)


def _rows_of_many_sizes(rng: Rng, shape: Shape) -> NDArray[Any]:
    sizes = rng.permutation([0, *np.geomspace(1e-28, 1e28, shape[0] - 1)])
    return np.asarray(normal(rng, shape) * sizes[:, None])


def _with_nan(rng: Rng, shape: Shape) -> NDArray[Any]:
    """NaN at the start of one row and the end of another, where a neighbour that reads too far would meet it."""
    x = normal(rng, shape)
    x[1, 0] = x[-2, -1] = np.nan
    return x


def _weights_with_nan(format: str, rng: Rng, shape: Shape) -> NDArray[Any]:
    return _with_nan(rng, shape).astype(FLOATS[format])


def _without_first(rng: Rng, shape: Shape) -> NDArray[Any]:
    return _first_column(0, "F32", rng, shape)


def _with_weight_outlier(format: str, rng: Rng, shape: Shape) -> NDArray[Any]:
    """With zeros too, which have no exponent to move."""
    w = _first_column(1e4, format, rng, shape)
    w[:, 1::7] = 0
    return w.astype(FLOATS[format])


def _with_outlier(rng: Rng, shape: Shape) -> NDArray[Any]:
    x = normal(rng, shape)
    x[np.arange(len(x)), rng.integers(shape[-1], size=len(x))] = 1e5
    return x


def _constant_weights(value: float, format: str, rng: Rng, shape: Shape) -> Weights:
    return np.full(shape, value, FLOATS[format]) if format in FLOATS else vg.quantize(np.full(shape, value), format)


def _weights_of_many_sizes(format: str, rng: Rng, shape: Shape) -> Weights:
    sizes = rng.permutation(np.geomspace(*_weight_range(format), shape[0]))
    rows = [typical_weights(format, rng, shape[1:], size) for size in sizes]
    stacked = np.stack([row.blocks if isinstance(row, vg.Quantized) else row for row in rows])
    return stacked if format in FLOATS else vg.from_blocks(stacked, format, shape)
