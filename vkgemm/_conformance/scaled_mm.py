"""`scaled_mm` over operand types, kinds of scale, shapes and views."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._conformance.case import Case
from vkgemm._conformance.expect import BF16, F16
from vkgemm._conformance.layouts import CONTIGUOUS, LAYOUTS, Shape
from vkgemm._conformance.scaled_call import A_SCALES, B_SCALES, Rng, Scaled, typical_operand
from vkgemm._core.dtypes import ELEMENT_TYPES, FLOAT8_TYPES

# The types of a and of b, one pair for each way that b is read.
_KINDS = (("E4M3", "E4M3"), ("I8", "I8"), ("I8", "INT2_ROW"))


def cases() -> Iterator[Case]:
    for group in (_large, _scales, _extreme_scales, _float8, _integers, _edges, _views):
        for problem in group():
            yield from problem.cases()


def _large() -> Iterator[Scaled]:
    """Enough work that the planner takes its big tiles."""
    for a, b in _KINDS:
        problem = functools.partial(Scaled, a=a, b=b, large=True)
        yield problem("large", m=2048, n=4096, k=512)
        yield problem("large-ragged", m=1031, n=2051, k=800)
        yield problem("large-few-rows", m=16, n=4096, k=4096)
        yield problem("large-one-row", m=1, n=1024, k=14336)
        if b != "INT2_ROW":
            yield problem("large-blocks", m=2048, n=4096, k=512, a_scale="strips", b_scale="blocks")
            yield problem("large-ragged-blocks", m=1031, n=2051, k=777, a_scale="strips", b_scale="blocks")
    yield Scaled("large-exact", "I8", "I8", 1031, 2051, 4099, "one", "one", exact=True, large=True)


def _scales() -> Iterator[Scaled]:
    usual = (("rows", "rows"), ("strips", "blocks"))
    for (a, b), scales in itertools.product(_KINDS, itertools.product(A_SCALES, B_SCALES)):
        if b == "INT2_ROW" and scales[1] in ("strips", "blocks"):
            continue
        problem = functools.partial(Scaled, a=a, b=b, a_scale=scales[0], b_scale=scales[1], rare=scales not in usual)
        yield problem("-by-".join(scales), own_pipelines=b == "INT2_ROW")
        yield problem("-by-".join(scales) + "-m1", m=1, own_pipelines=True)
    for a, b in _KINDS[:2]:
        problem = functools.partial(Scaled, a=a, b=b, a_scale="strips", b_scale="blocks")
        yield problem("bfloat16-scales", scale_dtype=BF16)
        yield problem("transposed-scales", scale_layout=LAYOUTS["transposed"])
        yield problem("tiny-a-scale-huge-b-scale", scale_sizes=(1e-25, 1e25))
        yield problem("huge-a-scale-tiny-b-scale", scale_sizes=(1e25, 1e-25))
        yield problem("blocks-split", splits=2, rare=True)
        yield problem("ragged-blocks", k=777, rare=True)
        yield problem("one-row-of-blocks", n=65, rare=True)


def _extreme_scales() -> Iterator[Scaled]:
    """Either scale alone would take the sums out of float32's range."""
    for (a, b), sizes in itertools.product(_KINDS, ((1e36, 1e-36), (1e-36, 1e36))):
        problem = functools.partial(Scaled, a=a, b=b, scale_sizes=sizes, own_pipelines=b == "INT2_ROW")
        yield problem(f"scales-{sizes[0]:g}-and-{sizes[1]:g}")
        # Block scales multiply their own operand, which has to stay inside the range.
        problem = functools.partial(problem, scale_sizes=(sizes[0] ** 0.96, sizes[1] ** 0.96), a_scale="strips")
        yield problem(f"strips-{sizes[0]:g}-by-rows", rare=True)
        if b != "INT2_ROW":
            yield problem(f"strips-{sizes[0]:g}-by-blocks", b_scale="blocks")
    for a, b in _KINDS:
        yield Scaled("product-of-scales-underflows", a, b, scale_sizes=(1e-20, 1e-21), own_pipelines=b == "INT2_ROW")


def _float8() -> Iterator[Scaled]:
    yield Scaled("mixed", "E4M3", "E5M2", rare=True)
    yield Scaled("mixed", "E5M2", "E4M3", rare=True)
    yield Scaled("mixed-m1", "E4M3", "E5M2", m=1, rare=True)
    yield Scaled("both", "E5M2", "E5M2", a_scale="strips", b_scale="blocks", rare=True)
    for m, name in ((33, ""), (1, "-m1")):
        yield Scaled(f"nan-rows-of-b{name}", m=m, make_b=_with_nan, own_pipelines=m == 1)
    yield Scaled("nan-rows-of-a", make_a=_with_nan)
    yield Scaled("nan-rows-of-a-blocks", a_scale="strips", b_scale="blocks", make_a=_with_nan)
    for type in FLOAT8_TYPES:
        problem = functools.partial(Scaled, a_scale="one", b_scale="one", exact=True, own_pipelines=True)
        yield problem("every-code-in-b", "E4M3", type, n=256, make_a=_ones, make_b=_every_code)
        yield problem(f"every-{type.lower()}-code-in-a", type, "E4M3", m=256, make_a=_every_code, make_b=_ones)


def _integers() -> Iterator[Scaled]:
    exact = functools.partial(Scaled, a="I8", a_scale="one", b_scale="one", exact=True)
    for b in ("I8", "INT2_ROW"):
        yield exact("exact", b=b, own_pipelines=b != "I8")
        yield exact("exact-m1", b=b, m=1, own_pipelines=True)
    # The sums pass 2**24, so one that was rounded to float32 on the way would show.
    extreme = functools.partial(
        exact, b="I8", make_a=_near_the_least, make_b=_near_the_least, m=3, n=9, own_pipelines=True
    )
    yield extreme("exact-split", k=8192, splits=2)
    yield extreme("exact-past-int32", k=140_001)
    yield extreme("exact-twice-past-int32", k=280_001)


def _edges() -> Iterator[Scaled]:
    for a, b in _KINDS:
        problem = functools.partial(Scaled, a=a, b=b, own_pipelines=b == "INT2_ROW")
        yield problem("m0", m=0)
        yield problem("n0", n=0)
        yield problem("k0", k=0)
        yield problem("out-float16", out_dtype=F16, rare=True)
        yield problem("float16-sums", accumulate="float16")
        yield problem("allocated", out_layout=None, rare=True)
        yield problem("split", splits=2, rare=True)
    for a, b in _KINDS[:2]:
        yield Scaled("k0-blocks", a, b, k=0, a_scale="strips", b_scale="blocks")
        for m, k in itertools.product((1, 2, 5, 9), (1, 127, 1057)):
            yield Scaled(
                f"m{m}-k{k}", a, b, m, 129, k, "strips", "blocks", own_pipelines=True, rare=(m, k) != (5, 1057)
            )


def _views() -> Iterator[Scaled]:
    for a, b in _KINDS[:2]:
        for name, layout in LAYOUTS.items():
            problem = functools.partial(Scaled, a=a, b=b, rare=name not in ("misaligned", "transposed"))
            yield problem(f"a-{name}", a_layout=layout)
            yield problem(f"b-{name}", b_layout=layout)
            yield problem(f"out-{name}", out_layout=layout, rare=True)
        yield Scaled("contiguous-odd-k", a, b, k=1057, a_layout=CONTIGUOUS, b_layout=CONTIGUOUS, rare=True)


def _with_nan(type: str, rng: Rng, shape: Shape) -> NDArray[Any]:
    """NaN at the start of one row and the end of another, where a neighbour that reads too far would meet it."""
    values = typical_operand(type, rng, shape)
    values[1, 0] = values[-2, -1] = np.nan
    return values


def _ones(type: str, rng: Rng, shape: Shape) -> NDArray[Any]:
    return np.ones(shape, ELEMENT_TYPES[type])


def _every_code(type: str, rng: Rng, shape: Shape) -> NDArray[Any]:
    """Row i holds code i once, so that each result is one code's value."""
    codes = np.zeros(shape, np.uint8)
    codes[np.arange(256), rng.integers(shape[-1], size=256)] = np.arange(256)
    return codes.view(ELEMENT_TYPES[type])


def _near_the_least(type: str, rng: Rng, shape: Shape) -> NDArray[Any]:
    values = rng.integers(-128, -124, shape, np.int8)
    values[0] = -128
    return values
