"""`attention` and its gradients where keys that a row does not see hold huge numbers, infinities or NaN."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.attention_call import BATCH, HEADS, KV_HEADS, QUERIES, ROUTES, D, attend
from vkgemm._conformance.case import AUTO, Case, Route, generator
from vkgemm._conformance.expect import F32, FLOATS, expect, expect_close, expect_log_sums
from vkgemm._conformance.layouts import upload
from vkgemm._conformance.products import normal
from vkgemm._oracle import reference, tolerances

KEYS, PAGE = 80, 16
_KEY = np.arange(KEYS)
_EVERY_SEVENTH = _KEY % 7 == 3
_HUGE = {"F32": (1e9, 1e30, 3e38), "BF16": (1e30,), "F16": (6e4,)}
_HUGE_QUANTIZED = (4e5,)  # which their float16 scales just hold


@dataclass(frozen=True)
class _Hidden:
    name: str
    spoiled: NDArray[np.bool_]  # of the keys
    options: Mapping[str, Any] = field(default_factory=dict)
    format: str = "F16"
    splits: int = 1
    is_paged: bool = False  # and ragged
    rare: bool = True

    @property
    def dtype(self) -> np.dtype[Any]:
        return FLOATS.get(self.format, F32)

    def forward(self, route: Route, device: vg.Device) -> float:
        q, k, v = self._operands()
        errors = []
        for keys, values in self._spoiled_pairs(k, v):
            arrays, (held_k, held_v) = self._cached(device, keys, values)
            out, lse = self._attend(route, upload(device, q), *arrays)
            cleared = (np.where(self.spoiled[:, None], 0, each) for each in (held_k, held_v))
            expected, log_sums = reference.attention(q, *cleared, **self.options)
            is_apart = ~self._sight()[..., self.spoiled].any(-1)
            errors.append(expect_close(out[is_apart], expected[is_apart], self.dtype, tolerances.ATTENTION))
            expect_log_sums(lse[is_apart], log_sums[is_apart], tolerances.ATTENTION)
            # What a row does see must still count.
            if keys is k and np.isfinite(held_v).all():
                expect_close(
                    out, reference.attention(q, held_k, held_v, **self.options)[0], self.dtype, tolerances.ATTENTION
                )
            elif keys is k:
                expect(not np.isfinite(out[~is_apart]).any(), "a value that is not finite was dropped where it is seen")
        return max(errors)

    def backward(self, route: Route, device: vg.Device) -> float:
        """Of the queries that see no spoiled key, and of the keys that only such queries see."""
        q, k, v = self._operands()
        dy, sight = normal(generator("dy"), q.shape).astype(self.dtype), self._sight()
        is_apart = np.asarray(~sight[..., self.spoiled].any(-1))
        is_key_apart = ~(sight & ~is_apart[..., None]).reshape(BATCH, KV_HEADS, -1, KEYS).any(2)
        expected = reference.attention_backward(dy, q, k, v, **self.options)
        tolerance, errors = tolerances.ATTENTION + tolerances.rounding(self.dtype), []
        for pair in self._spoiled_pairs(k, v):
            operands = [upload(device, each) for each in (q, *pair)]
            results = vg.attention(*operands, **self.options, return_lse=True, path="plain")
            found = vg.attention_backward(upload(device, dy), *operands, *results, **self.options, path=route.path)
            for ours, exact, rows in zip(found, expected, (is_apart, is_key_apart, is_key_apart), strict=True):
                errors.append(expect_close(ours.numpy()[rows].ravel(), exact[rows].ravel(), self.dtype, tolerance))
        return max(errors)

    def _operands(self) -> list[NDArray[Any]]:
        """Quantized ones are small, since their scales cannot be very large."""
        rng, size = generator(self.name), 1 if self.format in FLOATS else 1e-3
        q = normal(rng, (BATCH, HEADS, QUERIES, D)) / size
        return [each.astype(self.dtype) for each in (q, *normal(rng, (2, BATCH, KV_HEADS, KEYS, D)) * size)]

    def _spoiled_pairs(self, k: NDArray[Any], v: NDArray[Any]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        for number in (*_HUGE.get(self.format, _HUGE_QUANTIZED), -np.inf, np.nan):
            bad_k, bad_v = (np.where(self.spoiled[:, None], np.array(number, self.dtype), each) for each in (k, v))
            yield from ((bad_k, v), (k, bad_v), (bad_k, bad_v))

    def _sight(self) -> NDArray[np.bool_]:
        """`[b, hq, lq, lk]`: with q = 0 and v = I, the reference gives a weight to each key that a query sees."""
        q, v = np.zeros((BATCH, HEADS, QUERIES, KEYS)), np.broadcast_to(np.eye(KEYS), (BATCH, KV_HEADS, KEYS, KEYS))
        return reference.attention(q, v, v, **self.options)[0] > 0

    def _cached(self, device: vg.Device, *pair: NDArray[Any]) -> tuple[list[vg.Array], list[NDArray[Any]]]:
        """k and v on the device, and what they hold there."""
        length = PAGE if self.is_paged else KEYS
        entries = (each.reshape(BATCH, KV_HEADS, -1, length, D).swapaxes(1, 2) for each in pair)
        cache = vg.KVCache(
            BATCH * KEYS // length, KV_HEADS, length, D, k_format=self.format, v_format=self.format, device=device
        )
        cache.append(*(each.reshape(-1, KV_HEADS, length, D) for each in entries))
        held = (each.numpy().reshape(BATCH, -1, KV_HEADS, length, D).swapaxes(1, 2) for each in (cache.k, cache.v))
        return [cache.k, cache.v], [each.reshape(pair[0].shape).astype(F32) for each in held]

    def _attend(self, route: Route, q: vg.Array, k: vg.Array, v: vg.Array) -> list[NDArray[Any]]:
        options = {**self.options, "return_lse": True}
        if not self.is_paged:
            return [each.numpy() for each in attend(route, self.splits, q, k, v, **options)]
        options["block_table"] = np.arange(len(k)).reshape(BATCH, -1)
        options["q_offsets"] = QUERIES * np.arange(BATCH + 1)
        packed = q.transpose(1, 0, 2, 3).reshape(1, HEADS, -1, D)
        results = (each.numpy()[0] for each in attend(route, self.splits, packed, k, v, **options))
        return [each.reshape(HEADS, BATCH, QUERIES, *each.shape[2:]).swapaxes(0, 1) for each in results]


def _problems() -> Iterator[_Hidden]:
    rng = generator("hidden")
    # Every other head and row sees the spoiled keys, and the second row sees none at all.
    by_rows = ~_EVERY_SEVENTH | (rng.random((HEADS, QUERIES, 1)) < 0.5)
    by_rows[:, 1] = False
    documents = np.arange(QUERIES)[:, None] // 13 == _KEY // 27
    added = np.where(_EVERY_SEVENTH, -np.inf, normal(rng, (QUERIES, KEYS))).astype(F32)
    for format in ("F16", "F32"):
        hidden = functools.partial(_Hidden, format=format, rare=False)
        yield hidden("mask", _EVERY_SEVENTH, {"mask": ~_EVERY_SEVENTH})
        yield hidden("mask-by-rows", _EVERY_SEVENTH, {"mask": by_rows})
        yield hidden("mask-of-documents", _KEY == 30, {"mask": documents})
        yield hidden("causal", _KEY >= 70, {"causal": True})
        yield hidden("window", (_KEY == 40) | (_KEY == 77), {"window": (9, 2)})
        yield hidden("causal-split", _KEY >= 70, {"causal": True}, splits=3)
        yield hidden("added-mask", _EVERY_SEVENTH, {"mask": added}, rare=format != "F16")
        yield hidden("lengths", _KEY >= 50, {"kv_lengths": [50, 9]}, rare=True)
        yield hidden("paged", (_KEY == 35) | (_KEY == 77), {"window": (9, 0)}, is_paged=True, rare=True)
    for format, splits in (("BF16", 1), ("Q8_0", 3), ("Q4_1", 1)):
        yield _Hidden("mask-by-rows", _EVERY_SEVENTH, {"mask": by_rows}, format, splits)
    every = {"mask": added, "causal": True, "softcap": 3.0, "sinks": np.arange(6.0), "alibi_slopes": np.ones(6) / 16}
    yield _Hidden("every-option", _EVERY_SEVENTH | (_KEY == 75), every, "BF16", splits=3)


def cases() -> Iterator[Case]:
    for problem, route in itertools.product(_problems(), ROUTES):
        name, rare = f"hidden-by-{problem.name}", problem.rare or route is AUTO
        yield Case("attention", problem.format, name, functools.partial(problem.forward, route), route, rare=rare)
        has_gradients = problem.format in FLOATS and problem.splits == 1 and not problem.is_paged
        if has_gradients and route.path in ("plain", None):
            # Each type of mask costs the fused kernel four more pipelines.
            rare = problem.rare or route is not AUTO or (problem.format != "F32" and "mask" in problem.options)
            run = functools.partial(problem.backward, route)
            yield Case("attention_backward", problem.format, name, run, route, rare=rare)
