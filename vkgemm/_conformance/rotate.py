"""`rotate`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import BF16, F16, F32
from vkgemm._conformance.layouts import LAYOUTS, Shape
from vkgemm._conformance.small_call import SmallCall, normal


def _call(shape: Shape, table: Shape, dtype: np.dtype[np.generic] = F32, **options: object) -> SmallCall:
    return SmallCall("rotate", (normal(shape, dtype), normal(table, dtype), normal(table, dtype)), options)


def cases() -> Iterator[Case]:
    def norm(d: int) -> object:
        return generator("norm").standard_normal(d).astype(F32)

    whole = _call((2, 3, 5, 64), (2, 1, 5, 64))
    yield whole.case("whole")
    yield whole.case("host", on_host=True)
    for name, layout in LAYOUTS.items():
        yield whole.case(f"from-{name}", layout=layout, rare=name != "misaligned")
        yield whole.case(f"into-{name}", out=layout, rare=True)
    yield whole.case("in-place", in_place=0)
    yield _call((3, 5, 64), (5, 32), F16, rotary_dim=64).case("one-for-each-pair", "F16", out_dtype=F32)
    yield _call((3, 5, 256), (5, 64), BF16, norm=norm(256)).case("a-quarter-after-a-norm", "BF16")
    yield _call((7, 88), (16,), rotary_dim=32, norm=norm(88), norm_eps=0.5).case("odd-pieces")
    yield _call((2, 1024), (2, 1024), norm=norm(1024)).case("widest", rare=True)
    yield _call((2, 3, 2, 3, 16), (3, 1, 3, 16)).case("five-axes", layout=LAYOUTS["transposed"], rare=True)
    yield _call((3, 0, 64), (0, 64)).case("no-rows", out=None)
    sizes = np.array([[0], [1e-30], [23000], [5e37]])
    yield SmallCall("rotate", (normal((4, 64), F32, sizes), *[normal((4, 64))] * 2), {"norm": norm(64)}).case(
        "any-size"
    )
