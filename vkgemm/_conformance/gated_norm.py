"""`gated_rms_norm`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vkgemm._conformance.case import Case
from vkgemm._conformance.expect import BF16, F32
from vkgemm._conformance.layouts import LAYOUTS, Shape
from vkgemm._conformance.small_call import SmallCall, common_cases, normal


def _call(shape: Shape, dtype: np.dtype[np.generic], scale: object = 1.0, gate_size: float = 2.0) -> SmallCall:
    inputs = (normal(shape, dtype, scale), normal(shape, dtype, gate_size), normal(shape[-1:], dtype))
    return SmallCall("gated_rms_norm", inputs)


def cases() -> Iterator[Case]:
    yield from (replace(each, rare=each.rare or "-" in each.name) for each in common_cases(_call))
    sizes = np.array([[0], [1e-30], [1e-3], [23000], [1e20], [1e35]])
    for name, options in {"gate-last": {}, "gate-first": {"gate_first": True}}.items():
        yield _call((6, 64), F32, sizes).case(f"{name}-any-size", options=options)
        yield _call((6, 64), F32, gate_size=1000).case(f"{name}-large-gates", options=options | {"eps": 0.5})
        yield _call((3, 5003), F32).case(f"{name}-long-rows", options=options, rare=not options)
        yield _call((6, 64), F32).case(f"{name}-onto-the-gate", options=options, in_place=1)
    by_groups = SmallCall("gated_rms_norm", (normal((3, 5, 64)), normal((3, 5, 64)), normal((5, 64), BF16)))
    yield by_groups.case("weight-for-each-group", options={"gate_first": True}, rare=True)
    yield _call((2, 3, 2, 3, 16), F32).case("five-axes-transposed", layout=LAYOUTS["transposed"], rare=True)
