"""`swiglu` and `add`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import BF16, F16, F32, expect_equal
from vkgemm._conformance.layouts import Output, Shape, upload
from vkgemm._conformance.small_call import SmallCall, common_cases, given, normal

_BROADCASTS = {
    "row": ((3, 5, 64), (64,)),
    "column": ((3, 5, 64), (5, 1)),
    "both": ((3, 1, 41), (5, 1)),
    "first": ((64,), (3, 5, 64)),
    "no-axes": ((5, 64), ()),
}


def _call(operation: str, shape: Shape, dtype: np.dtype[Any]) -> SmallCall:
    return SmallCall(operation, (normal(shape, dtype, 3.0), normal(shape, dtype)))


def cases() -> Iterator[Case]:
    for operation in ("swiglu", "add"):
        yield from common_cases(functools.partial(_call, operation))
        for name, (a, b) in _BROADCASTS.items():
            rare = operation == "swiglu" or name not in ("row", "both")
            yield SmallCall(operation, (normal(a), normal(b))).case(f"broadcast-{name}", rare=rare)
        yield SmallCall(operation, (normal((5, 64), BF16), normal((5, 64), F16))).case(
            "with-float16", "BF16", rare=True
        )
        yield _call(operation, (3, 5, 64), F32).case("in-place-second", in_place=1)

    # One value a row, so that each is held to its own size. exp(-gate) overflows for the lowest.
    gates = np.repeat([[-3e38], [-1e4], [-20], [-1e-20], [0], [20], [100], [23000], [1e30]], 8, axis=1)
    ups = np.where(gates < -100, 0.0, 1.5)
    yield SmallCall("swiglu", (given(gates), given(ups))).case("extreme-gates")
    yield SmallCall("swiglu", (given([[-100.0] * 8]), given([[1e38] * 8]))).case("least-sigmoid-largest-up")
    yield SmallCall("swiglu", (normal((5, 64), F16, 500.0),) * 2).case("past-float16", "F16", out_dtype=F32, rare=True)
    yield Case("add", "I32", "integers", _integers)
    yield Case("add", "F32", "number", _number)
    yield Case("add", "F32", "shifted-overlap", _shifted_overlap)


def _integers(device: vg.Device) -> float:
    """Past 2 ** 24, where float32 would round."""
    a, b = generator("integers").integers(-(2**30), 2**30, (2, 5, 41), np.int32)
    out = Output(device, a.shape, a.dtype, contents=a)
    vg.add(out.view, upload(device, b), out=out.view)
    vg.add(out.view, -3, out=out.view)
    return expect_equal(out.read(), a + b - 3)


def _number(device: vg.Device) -> float:
    a = normal((5, 41))(generator("number"))
    for number in (0.1, 2, -1e30):
        expect_equal(vg.add(upload(device, a), number).numpy(), a + np.float32(number))
    return 0.0


def _shifted_overlap(device: vg.Device) -> float:
    values = normal((5000,))(generator("overlap"))
    array = vg.asarray(values, device=device)
    vg.add(array[:-8], array[:1], out=array[8:])
    return expect_equal(array.numpy(), np.concatenate([values[:8], values[:-8] + values[0]]))
