"""What the cases of the small operations share: one call on views, checked against its oracle."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import BF16, F16, F32, FLOATS, expect, expect_close
from vkgemm._conformance.layouts import ALIGNED, CONTIGUOUS, LAYOUTS, Layout, Output, Shape, upload
from vkgemm._oracle import small as reference
from vkgemm._oracle import tolerances

Maker = Callable[[np.random.Generator], NDArray[Any]]


def normal(shape: Shape, dtype: np.dtype[Any] = F32, scale: Any = 1.0) -> Maker:
    return lambda rng: (rng.standard_normal(shape) * scale).astype(dtype)


def given(values: Any, dtype: Any = F32) -> Maker:
    return lambda rng: np.array(values, dtype)


def placed(device: vg.Device, values: NDArray[Any], layout: Layout) -> vg.Array:
    """`upload` for any number of axes."""
    return (
        upload(device, values, layout)
        if values.ndim > 1
        else upload(device, values.reshape(1, -1), layout).reshape(values.shape)
    )


@dataclass(frozen=True)
class SmallCall:
    """A function of `vkgemm` with a float result, whose oracle has the same name and arguments."""

    operation: str
    inputs: tuple[Maker, ...]
    options: dict[str, Any] = field(default_factory=dict)
    layout: Layout = ALIGNED
    out: Layout | None = ALIGNED  # with none, the call makes its own result
    out_dtype: np.dtype[Any] | None = None
    in_place: int | None = None  # the input that is `out` too
    on_host: bool = False

    def case(self, name: str, format: str = "F32", *, rare: bool = False, **changes: Any) -> Case:
        run = functools.partial(replace(self, **changes).run, name)
        return Case(self.operation, format, name, run, rare=rare)

    def run(self, name: str, device: vg.Device) -> float:
        rng, function = generator(name), getattr(vg, self.operation)
        values = [make(rng) for make in self.inputs]
        expected = getattr(reference, self.operation)(*values, **self.options)
        dtype = self.out_dtype or values[0].dtype
        arrays = [placed(device, value, self.layout) for value in values]
        if self.on_host:
            # The last stays on the device, to name it.
            actual = function(*values[:-1], arrays[-1], **self.options, out_dtype=self.out_dtype)
            expect(isinstance(actual, np.ndarray), f"host input gave a {type(actual).__name__}")
        elif self.out is None:
            actual = function(*arrays, **self.options, out_dtype=self.out_dtype).numpy()
        else:
            contents = np.nan if self.in_place is None else values[self.in_place]
            out = Output(device, expected.shape, dtype, self.out, contents)
            if self.in_place is not None:
                arrays[self.in_place] = out.view
            expect(function(*arrays, **self.options, out=out.view) is out.view, "out was not returned")
            actual = out.read()
        return expect_close(actual, expected, dtype, tolerances.SMALL_OPERATION)


def common_cases(call: Callable[[Shape, np.dtype[Any]], SmallCall], ragged: int = 41) -> Iterator[Case]:
    """Dtypes, views, `out` and sizes, for a call whose first input has the given shape and dtype."""
    whole, odd = (3, 5, 64), (3, 5, ragged)
    for format, dtype in FLOATS.items():
        yield call(whole, dtype).case("whole-vectors", format, layout=CONTIGUOUS, out=CONTIGUOUS, rare=dtype != F32)
        yield call(odd, dtype).case("ragged", format, rare=dtype != F16)
    for (name, layout), (format, dtype) in product(LAYOUTS.items(), FLOATS.items()):
        rare = (name, format) != ("misaligned", "BF16")
        yield call(whole, dtype).case(f"from-{name}", format, layout=layout, rare=rare)
        yield call(whole, dtype).case(f"into-{name}", format, out=layout, rare=True)
    yield call(whole, F32).case("transposed-to-bfloat16", out=LAYOUTS["transposed"], out_dtype=BF16)
    yield call(whole, F32).case("in-place", in_place=0)
    yield call(odd, BF16).case("in-place", "BF16", in_place=0, out=LAYOUTS["misaligned"], rare=True)
    yield call((67, 4096), F32).case("in-place-wide", in_place=0, rare=True)
    yield call(whole, F32).case("to-float16", out=None, out_dtype=F16, rare=True)
    yield call(whole, F16).case("to-float32", "F16", out_dtype=F32, rare=True)
    yield call(whole, F32).case("host", on_host=True)
    yield call((3, 0, 64), F32).case("no-rows", out=None)
    for shape in ((1, 2), (1, 576), (7, 1000), (1, 4096), (512, 4096), (3, 14336), (70000, 8), (2, 3, 2, 3, 16)):
        yield call(shape, F32).case("x".join(map(str, shape)), rare=True)
