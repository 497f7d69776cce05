"""`merge_attention`: on given values, and on the two halves of a real call."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm._conformance.attention_call import BATCH, HEADS, KEYS, KV_HEADS, QUERIES, ROUTES, D, attend
from vkgemm._conformance.case import Case, Route, generator
from vkgemm._conformance.expect import F16, F32, FLOATS, expect_close, expect_log_sums
from vkgemm._conformance.layouts import ALIGNED, LAYOUTS, Layout, Shape, upload
from vkgemm._conformance.products import normal
from vkgemm._oracle import reference, tolerances

_TOLERANCE = 1e-5


def cases() -> Iterator[Case]:
    def given(format: str, name: str, b_dtype: np.dtype[Any], shape: Shape, layout: Layout = ALIGNED) -> Case:
        return Case("merge_attention", format, name, functools.partial(_given, FLOATS[format], b_dtype, shape, layout))

    for format, dtype in FLOATS.items():
        yield given(format, "ragged", dtype, (2, 5, 7, 41))
    yield given("F32", "with-float16", F16, (2, 5, 7, 41))
    yield given("F32", "no-rows", F32, (2, 5, 0, 41))
    for name, layout in LAYOUTS.items():
        yield given("F16", name, F16, (5, 7, 41), layout)
    for route in ROUTES:
        yield Case("merge_attention", "F16", "halves", functools.partial(_halves, route), route)


def _given(a_dtype: np.dtype[Any], b_dtype: np.dtype[Any], shape: Shape, layout: Layout, device: vg.Device) -> float:
    rng = generator(f"{shape}")
    a, b = normal(rng, shape).astype(a_dtype), normal(rng, shape).astype(b_dtype)
    a_lse, b_lse = normal(rng, shape[:-1]), normal(rng, shape[:-1])
    # No keys on one side, on the other and on both; then sums that exp() cannot hold.
    a_lse[..., :3, :1] = np.array([[-np.inf], [0], [-np.inf]])
    b_lse[..., :3, :1] = np.array([[0], [-np.inf], [-np.inf]])
    a_lse[..., 3, :] += 1000
    b_lse[..., 3:, :] += 1000
    # A side with no keys may hold anything.
    given = [
        np.where(np.isneginf(sums)[..., None], np.array(np.nan, x.dtype), x) for x, sums in ((a, a_lse), (b, b_lse))
    ]
    out, lse = vg.merge_attention(*(upload(device, values, layout) for values in (given[0], a_lse, given[1], b_lse)))
    expected, expected_lse = reference.merge_attention(a, a_lse, b, b_lse)
    expect_log_sums(lse.numpy(), expected_lse, _TOLERANCE)
    return expect_close(out.numpy(), expected, a_dtype, _TOLERANCE)


def _halves(route: Route, device: vg.Device) -> float:
    """A shared prefix, which every query sees, and then each query's causal part."""
    rng, prefix = generator("halves"), KEYS - QUERIES
    q = normal(rng, (BATCH, HEADS, QUERIES, D)).astype(F16)
    k, v = normal(rng, (2, BATCH, KV_HEADS, KEYS, D)).astype(F16)
    halves = [
        attend(route, 1, *(upload(device, x) for x in (q, k[part], v[part])), causal=causal, return_lse=True)
        for part, causal in ((np.s_[:, :, :prefix], False), (np.s_[:, :, prefix:], True))
    ]
    out, lse = vg.merge_attention(*halves[0], *halves[1])
    expected, expected_lse = reference.attention(q, k, v, causal=True)
    expect_log_sums(lse.numpy(), expected_lse, tolerances.ATTENTION)
    return expect_close(out.numpy(), expected, F16, tolerances.ATTENTION)
