"""`attention_backward`, on the fused kernels and as plain products."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import AUTO, Case, Route, generator
from vkgemm._conformance.expect import F32, FLOATS, expect_close
from vkgemm._conformance.layouts import ALIGNED, LAYOUTS, TOKENS_FIRST, Layout, upload
from vkgemm._conformance.products import normal
from vkgemm._conformance.routes import BFLOAT_ROUTE, STRIDED_ROUTE
from vkgemm._ops.attention_backward import training_attention
from vkgemm._oracle import reference, tolerances

ROUTES = (Route("plain"), AUTO)


@dataclass(frozen=True)
class _Backward:
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    queries: int = 75
    keys: int = 90
    d: int = 24
    dv: int = 24
    heads: tuple[int, int] = (4, 2)
    layout: Layout = ALIGNED
    mask: str | None = None
    dy_powers: tuple[float, float] = (0, 0)  # of two, from the first query to the last
    v_size: float = 1
    k_offset: float = 0
    formats: tuple[str, ...] = ("F16", "BF16")
    k_format: str | None = None  # and v's, if not as q
    rare: bool = True
    large: bool = False

    def cases(self) -> Iterator[Case]:
        for format in self.formats:
            for route in ROUTES:
                run, rare = functools.partial(self._run, FLOATS[format], route), self.rare or route is not AUTO
                yield Case(
                    "attention_backward", format, self.name, run, route, None, self.large, rare or format == "BF16"
                )

    def _run(self, dtype: np.dtype[Any], route: Route, device: vg.Device) -> float:
        rng, (heads, kv_heads) = generator(self.name), self.heads
        dy, q = (normal(rng, (2, heads, self.queries, size)) for size in (self.dv, self.d))
        k, v = (normal(rng, (2, kv_heads, self.keys, size)) for size in (self.d, self.dv))
        dy *= 2 ** np.linspace(*self.dy_powers, self.queries, dtype=np.float32)[:, None]
        dy, q = dy.astype(dtype), q.astype(dtype)
        k, v = (each.astype(FLOATS.get(self.k_format or "", dtype)) for each in (k + self.k_offset, v * self.v_size))
        options: dict[str, Any] = self.options | {"mask": self._mask(rng)}
        y, lse = reference.attention(q, k, v, **options)
        if dtype == F32:  # the forward pass's own result, which is further off than its rounding
            y = vg.attention(upload(device, q), k, v, **options).numpy()
        given = [upload(device, each, self.layout) for each in (dy, q, k, v, y.astype(dtype))]
        given.append(upload(device, lse.astype(np.float32)))
        found = vg.attention_backward(*given, path=route.path, **options)
        expected = reference.attention_backward(dy, q, k, v, **options)
        # A head counts as one row, since a query's gradient may cancel to nothing. `out` has been rounded too.
        tolerance = tolerances.ATTENTION + tolerances.rounding(dtype)
        return max(
            expect_close(_by_heads(ours.numpy()), _by_heads(exact), operand.dtype, tolerance)
            for ours, exact, operand in zip(found, expected, (q, k, v), strict=True)
        )

    def _mask(self, rng: np.random.Generator) -> NDArray[Any] | None:
        kept = rng.random((2, 1, self.queries, self.keys)) < 0.6
        kept[0, 0, 1:2] = False
        if self.mask == "floats":
            return np.where(kept, normal(rng, (self.heads[0], self.queries, self.keys)), -np.inf).astype(np.float32)
        if self.mask == "lowest":
            return np.where(kept, np.float32(0), np.finfo(np.float32).min)
        return kept if self.mask else None


def _by_heads(gradient: NDArray[Any]) -> NDArray[Any]:
    return gradient.reshape(*gradient.shape[:2], -1)


def _problems() -> Iterator[_Backward]:
    yield _Backward("all-keys", rare=False)
    yield _Backward("causal", {"causal": True, "scale": 0.3}, 150, 170, rare=False)
    yield _Backward("causal-more-queries", {"causal": True}, 170, 20, rare=False)
    yield _Backward("upper-left", {"causal": "upper_left"}, 20, 300, rare=False)
    yield _Backward("window", {"window": (19, 3)}, 150, 300, rare=False)
    yield _Backward("negative-scale", {"scale": -0.3}, rare=False)
    yield _Backward("one-query", queries=1, rare=False)
    yield _Backward("tokens-first", layout=TOKENS_FIRST, rare=False)
    yield _Backward("small-gradients", {"scale": 0.02}, 300, 300, dy_powers=(-8, -8), v_size=0.5, rare=False)
    yield _Backward("growing-gradients", dy_powers=(-12, 8), rare=False)
    for mask in ("booleans", "floats", "lowest"):
        yield _Backward(f"mask-of-{mask}", {"causal": True}, mask=mask)
    for name in ("misaligned", "transposed"):
        yield _Backward(name, layout=LAYOUTS[name])
    for d, dv in ((8, 8), (64, 64), (80, 16), (16, 128), (20, 20), (136, 8), (160, 160), (192, 128), (256, 256)):
        yield _Backward(f"d{d}-dv{dv}", {"causal": True}, 40, 50, d, dv, (3, 3))
    sinks = np.array([-30, 0, 2, 5], np.float32)
    yield _Backward("softcap", {"softcap": 2.0, "scale": 0.5, "causal": True}, rare=False)
    yield _Backward("sinks", {"sinks": sinks, "window": (19, 0)}, rare=False)
    yield _Backward("softcap-sinks-mask", {"softcap": 30.0, "sinks": sinks}, mask="booleans")
    single = functools.partial(_Backward, formats=("F32",))
    for k_format in ("F32", "F16"):
        yield single(f"spread-{k_format}-keys", {"scale": 20}, k_format=k_format, rare=False)
        yield single(f"offset-{k_format}-keys", {"causal": True}, k_offset=100, k_format=k_format, rare=False)
    for d in (64, 128, 256):
        yield _Backward(f"long-d{d}", {"causal": True}, 700, 700, d, d, (8, 2), TOKENS_FIRST, large=True)


def _with_dropout(dtype: np.dtype[np.generic], keys: int, has_mask: bool, device: vg.Device) -> float:
    """Both passes. With a mask that is added, the logits' gradients too, and with none it is causal."""
    rng, gain, scale = generator("dropout"), 1.25, 0.3
    dy, q, k, v = (
        normal(rng, (2, 3, rows, size)).astype(dtype) for rows, size in ((75, 16), (75, 24), (keys, 24), (keys, 16))
    )
    mask, kept = normal(rng, (3, 75, keys)) if has_mask else None, rng.random((2, 3, 75, keys)) < 1 / gain
    identity = np.broadcast_to(np.eye(keys), (2, 3, keys, keys))
    weights, _ = reference.attention(q, k, identity, mask=mask, scale=scale, causal=not has_mask and "upper_left")
    wide_dy, wide_q, wide_k, wide_v = (each.astype(np.float64) for each in (dy, q, k, v))
    used, d_weights = weights * kept * gain, wide_dy @ wide_v.swapaxes(2, 3) * kept * gain
    d_logits = weights * (d_weights - (weights * d_weights).sum(3, keepdims=True))
    expected = (
        used @ wide_v,
        d_logits @ wide_k * scale,
        d_logits.swapaxes(2, 3) @ wide_q * scale,
        used.swapaxes(2, 3) @ wide_dy,
    )

    def run(*first: vg.Array | None) -> list[vg.Array]:
        operands = *(upload(device, each) for each in (q, k, v)), None if mask is None else upload(device, mask)
        options = not has_mask, scale, gain, has_mask
        found = training_attention((*first, *operands, vg.asarray(kept, device=device)), *options).run()
        return list(found) if isinstance(found, tuple) else [found]

    (y,) = run(None, None)
    found, tolerance = (y, *run(upload(device, dy), y)), tolerances.ATTENTION + tolerances.rounding(dtype)
    return max(
        expect_close(_by_heads(ours.numpy()), _by_heads(exact), ours.dtype, tolerance)
        for ours, exact in zip(found, (*expected, *[d_logits] * has_mask), strict=True)
    )


def cases() -> Iterator[Case]:
    for format, route in (("F16", STRIDED_ROUTE), ("BF16", BFLOAT_ROUTE)):  # for the matrices that it needs
        for name, keys, has_mask in (("causal", 90, False), ("mask", 88, True), ("ragged-mask", 45, True)):
            run, route = (
                functools.partial(_with_dropout, FLOATS[format], keys, has_mask),
                Route("coopmat", None, route.obstacle),
            )
            yield Case("attention_backward", format, f"dropout-{name}", run, route, rare=True)
    for problem in _problems():
        yield from problem.cases()
