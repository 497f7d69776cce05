"""`rope`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import F32, expect_close
from vkgemm._conformance.layouts import TOKENS_FIRST, Shape, upload
from vkgemm._conformance.small_call import Maker, SmallCall, common_cases, normal
from vkgemm._oracle import small as reference
from vkgemm._oracle import tolerances


def _positions(shape: Shape, low: int = 0, high: int = 4096) -> Maker:
    return lambda rng: rng.integers(low, high, shape, np.int32)


def _call(style: str, shape: Shape, dtype: np.dtype[Any] = F32, positions: Maker | None = None) -> SmallCall:
    return SmallCall("rope", (normal(shape, dtype), positions or _positions(shape[-2:-1])), {"style": style})


def cases() -> Iterator[Case]:
    for style in ("adjacent", "neox"):
        for case in _cases_of(style):
            # The styles differ in which elements pair up, and CPU drivers check only that twice.
            repeated = style == "adjacent" and case.name not in ("whole-vectors", "ragged")
            yield replace(case, name=f"{style}-{case.name}", rare=case.rare or repeated)


def _cases_of(style: str) -> Iterator[Case]:
    heads = (2, 3, 5, 64)
    yield from common_cases(functools.partial(_call, style), ragged=42)
    yield _call(style, heads, positions=_positions((2, 5))).case("batches", out=TOKENS_FIRST)
    yield _call(style, heads, positions=_positions((2, 3, 1))).case("tokens-before-heads")
    yield _call(style, (3, 3, 3, 64), positions=_positions((3, 3))).case("as-many-batches-as-heads", rare=True)
    yield _call(style, heads, positions=_positions((5,), -4096, 0)).case("negative-positions")
    far = _call(style, heads, positions=_positions((5,), 10**6, 2 * 10**6))
    for base in (1e4, 5e5):
        yield far.case(f"far-base-{base:.0f}", options={"style": style, "base": base})
    yield Case("rope", "F32", "factors", functools.partial(_factors, style, 4096))
    yield Case("rope", "F32", "far-factors", functools.partial(_factors, style, 10**6))


def _factors(style: str, first: int, device: vg.Device) -> float:
    """Like Llama 3's: 1 for the high frequencies, rising to 8 for the low."""
    x, positions = normal((3, 5, 64))(generator("factors")), np.arange(first, first + 5, dtype=np.int32)
    factors = np.clip(np.linspace(-6, 14, 32), 1, 8).astype(F32)
    y = vg.rope(upload(device, x), upload(device, positions), base=5e5, style=style, factors=upload(device, factors))
    expected = reference.rope(x, positions, base=5e5, style=style, factors=factors)
    return expect_close(y.numpy(), expected, F32, tolerances.SMALL_OPERATION)
