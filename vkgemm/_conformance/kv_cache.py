"""`KVCache`: what it stores, and attention over it.

Overflow is left to tests/ops/test_kv_cache.py: its error goes to whichever thread next waits for the device.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.attention_call import BATCH, HEADS, KEYS, KV_HEADS, QUERIES, ROUTES, D, attend
from vkgemm._conformance.case import Case, Route, generator
from vkgemm._conformance.expect import BF16, F16, F32, FLOATS, expect, expect_close, expect_equal
from vkgemm._conformance.layouts import ALIGNED, LAYOUTS, TOKENS_FIRST, Layout, upload
from vkgemm._conformance.products import normal
from vkgemm._oracle import reference, small, tolerances
from vkgemm._plan.attention.problem import KV_TYPES

# Vulkan's division is not exactly rounded, so a value halfway between two codes may take the other one.
_MOST_TIES = 0.01
_Q8_0_ERROR = 1e-2  # of normal values, whose peak is under 4.4 times their mean size
_SCALE_ROUNDING = 2.0**-10  # of a block's peak: how unequal the float16 scale makes the two codes' errors


def cases() -> Iterator[Case]:
    def appended(format: str, name: str, dtype: np.dtype[Any], size: int, layout: Layout = ALIGNED) -> Case:
        return Case("KVCache", format, name, functools.partial(_append, format, dtype, size, layout))

    for format in KV_TYPES:
        yield appended(format, "append", F32, 96)
    yield appended("Q8_0", "append-float16", F16, 32)
    yield appended("Q4_0", "append-bfloat16", BF16, 128)
    for size in (1, 40, 61):
        yield appended("F16", f"append-d{size}", F32, size)
    for name, layout in (LAYOUTS | {"tokens-first": TOKENS_FIRST}).items():
        yield appended("Q8_0", f"append-{name}", F32, 64, layout)
    for format, style, size, tokens in (("F32", "adjacent", 42, 3), ("F32", "neox", 128, 70), ("Q8_0", "neox", 64, 1)):
        run_rope = functools.partial(_append_with_rope, format, style, size, tokens)
        yield Case("KVCache", format, f"append-rope-{style}", run_rope)
    for k_format, v_format, size in (("F16", "F16", D), ("F16", "F16", D - 3), ("Q8_0", "Q4_0", D)):
        for route in ROUTES:
            run = functools.partial(_attend, k_format, v_format, size, route)
            yield Case("KVCache", k_format, f"attend-d{size}", run, route)


def _append(format: str, dtype: np.dtype[Any], size: int, layout: Layout, device: vg.Device) -> float:
    """Three appends to sequences of different lengths, of which one ends full."""
    rng, starts, tokens = generator(f"{format}/{size}"), (0, 7, 2), 14
    shape = (2, len(starts), 2, tokens, size)
    values = (normal(rng, shape) * 10 ** rng.uniform(-1, 3, (*shape[:-1], 1))).astype(dtype)
    values[:, :, :, 3] = 0
    cache = vg.KVCache(len(starts), 2, max(starts) + tokens, size, k_format=format, v_format=format, device=device)
    cache.lengths.copy_from(starts)
    for part in (np.s_[..., :9, :], np.s_[..., 9:10, :], np.s_[..., 10:, :]):
        cache.append(*(upload(device, each[part], layout) for each in values))
    expect_equal(cache.lengths.numpy(), np.array(starts, np.int32) + tokens, "lengths")

    slots, stored = np.stack([cache.k.numpy(), cache.v.numpy()]), []
    for sequence, start in enumerate(starts):
        stored.append(slots[:, sequence, :, start : start + tokens].copy())
        slots[:, sequence, :, start : start + tokens] = 0
    expect_equal(slots, np.zeros_like(slots), "the rest of the cache")
    return _expect_encoded(np.stack(stored, axis=1), values.astype(F32), format)


def _append_with_rope(format: str, style: str, size: int, tokens: int, device: vg.Device) -> float:
    rng, starts = generator(f"{format}/{style}"), np.array([0, 1000])
    k, v = normal(rng, (2, 2, 2, tokens, size))
    factors = rng.uniform(1, 8, size // 2).astype(F32) if style == "neox" else None
    cache = vg.KVCache(2, 2, 1000 + tokens, size, k_format=format, v_format="F32", device=device)
    cache.lengths.copy_from(starts)
    cache.append(k, v, rope_base=5e5, rope_style=style, rope_factors=factors)
    expect_equal(cache.lengths.numpy(), (starts + tokens).astype(np.int32), "lengths")
    keys, values = (
        np.stack([each[i, :, start : start + tokens] for i, start in enumerate(starts)])
        for each in (cache.k.numpy(), cache.v.numpy())
    )
    expect_equal(values, v, "the values")
    expected = small.rope(k, starts[:, None] + np.arange(tokens), base=5e5, style=style, factors=factors)
    return expect_close(keys, expected, F32, 1e-5 if format == "F32" else _Q8_0_ERROR)


def _expect_encoded(stored: NDArray[Any], values: NDArray[Any], format: str) -> float:
    if format in FLOATS:
        return expect_equal(stored, values.astype(FLOATS[format]))
    # `gguf` has no encoder for IQ4_NL, whose purpose is to beat Q4_0 at the same size.
    theirs = vg.dequantize(vg.quantize(values, "Q4_0" if format == "IQ4_NL" else format))
    peaks = np.maximum(np.abs(values).reshape(-1, 32).max(1, keepdims=True), 1e-30)
    our_errors, their_errors = (np.abs(each - values).reshape(-1, 32) / peaks for each in (stored, theirs))
    if format == "IQ4_NL":
        ratio = np.linalg.norm(our_errors) / np.linalg.norm(their_errors)
        expect(ratio < 1, f"the error is {ratio:.2f} times that of Q4_0")
        return 0.0
    differing = np.mean(np.abs(stored - theirs).reshape(-1, 32) > 1e-6 * peaks)
    expect(differing <= _MOST_TIES, f"{differing:.1%} of the values differ from gguf's")
    excess = float((our_errors - their_errors).max())
    expect(excess <= _SCALE_ROUNDING, f"a value is further off than gguf's by {excess:.2e} of its block's peak")
    return excess


def _attend(k_format: str, v_format: str, size: int, route: Route, device: vg.Device) -> float:
    """The slots past each length hold NaN from an earlier use."""
    rng = generator(f"{k_format}/{size}")
    cache = vg.KVCache(BATCH, KV_HEADS, KEYS, size, k_format=k_format, v_format=v_format, device=device)
    cache.append(*np.full((2, BATCH, KV_HEADS, KEYS, size), np.nan, F32))
    cache.reset()
    cache.append(*normal(rng, (2, BATCH, KV_HEADS, 11, size)))
    cache.lengths.copy_from([11, 4])
    cache.append(*normal(rng, (2, BATCH, KV_HEADS, QUERIES, size)))
    q = normal(rng, (BATCH, HEADS, QUERIES, size)).astype(F16)
    out = attend(route, 1, upload(device, q), cache.k, cache.v, causal=True, kv_lengths=cache.lengths)
    lengths = [11 + QUERIES, 4 + QUERIES]
    expected, _ = reference.attention(q, cache.k.numpy(), cache.v.numpy(), causal=True, kv_lengths=lengths)
    expect(np.isfinite(expected).all(), "the cache kept NaN in a slot that was written again")
    return expect_close(out.numpy(), expected, F16, tolerances.ATTENTION)
