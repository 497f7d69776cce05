"""`rms_norm`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import BF16, F16, F32
from vkgemm._conformance.layouts import CONTIGUOUS, Shape
from vkgemm._conformance.small_call import SmallCall, common_cases, given, normal


def _call(shape: Shape, dtype: np.dtype[Any], scale: Any = 1.0) -> SmallCall:
    return SmallCall("rms_norm", (normal(shape, dtype, scale), normal(shape[-1:], dtype)))


def cases() -> Iterator[Case]:
    yield from common_cases(_call)
    # The squares of the large rows overflow float32, and those of the small ones vanish in it.
    sizes = np.array([[0], [1e-30], [1e-3], [23000], [1e20], [5e37]])
    yield _call((6, 64), F32, sizes).case("any-size")
    yield _call((5, 64), F32, sizes[1:]).case("any-size-no-eps", options={"eps": 0.0})
    yield _call((6, 5000), F32, sizes).case("any-size-long-rows")
    ends = np.array([[1e-40], [1e-38], [1e-36], [1e-22], [1e-15], [1e15], [1e19], [7e37]])
    for format, dtype in (("F32", F32), ("BF16", BF16)):
        yield _call((8, 1000), dtype, ends).case("ends-of-the-range", format, options={"eps": 0.0}, out_dtype=F32)
        yield _call((6, 1000), dtype, ends[2:]).case("ends-with-eps", format, out_dtype=F32)
    yield _call((5, 64), F16, 1e4).case("squares-past-float16", "F16", rare=True)
    yield _call((5, 64), F32).case("large-eps", options={"eps": 0.5})
    yield _call((2, 100003), F32).case("very-long-rows", rare=True)
    yield _call((300, 1000), F16).case("many-rows", "F16")
    yield _call((140, 20003), F32).case("many-long-rows", rare=True)
    yield _call((5, 1), F32).case("one-column", rare=True)
    yield SmallCall("rms_norm", (normal((3, 5, 64)), normal((5, 64), BF16))).case("weight-for-each-head")
    for name, shape in (("residual", (3, 5, 64)), ("residual-ragged", (3, 5, 41)), ("residual-long-rows", (300, 5000))):
        added = {"residual": normal(shape[-2:], F16)(generator(name))}
        yield _call(shape, F32).case(name, options=added, rare=len(shape) == 2)
        yield _call(shape, BF16).case(name, "BF16", options=added, out=CONTIGUOUS, rare=True)
    spoiled = np.ones((3, 64))
    spoiled[1, 17] = np.nan
    yield SmallCall("rms_norm", (given(spoiled), normal((64,)))).case("nan-spoils-its-row")
