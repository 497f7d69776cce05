"""`KVCache.attend`, both as one dispatch and as several."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import BF16, F16, F32, expect_close, expect_equal
from vkgemm._conformance.layouts import ALIGNED, LAYOUTS, Layout, Output, upload
from vkgemm._conformance.products import normal
from vkgemm._oracle import reference, small, tolerances

_STEPS = 3
_BASE = 5e5


@dataclass(frozen=True)
class _Steps:
    """A few calls on a cache whose sequences hold `starts` tokens, and NaN after them."""

    name: str
    starts: tuple[int, ...] = (0, 14, 126)
    heads: int = 4
    kv_heads: int = 2
    d: int = 64
    tokens: int = 1
    spare: int = 0  # slots that stay empty
    format: str = "F16"
    dtype: np.dtype[Any] = F16
    style: str | None = "adjacent"
    has_factors: bool = False
    scale: float | None = None
    layout: Layout = ALIGNED
    rare: bool = False

    def run(self, device: vg.Device) -> float:
        rng, batch, lengths = generator(self.name), len(self.starts), np.array(self.starts, np.int32)
        shape = (batch, self.kv_heads, max(self.starts) + _STEPS * self.tokens + self.spare, self.d)
        cache = vg.KVCache(*shape, k_format=self.format, v_format=self.format, device=device)
        is_held = np.arange(shape[2])[:, None] < lengths[:, None, None, None]
        cache.append(*np.where(is_held, normal(rng, (2, *shape)), np.nan))
        cache.lengths.copy_from(lengths)
        factors = rng.uniform(1, 8, self.d // 2).astype(F32) if self.has_factors else None
        rope: dict[str, Any] = {"rope_base": _BASE, "rope_style": self.style} if self.style else {}
        rope |= {} if factors is None else {"rope_factors": upload(device, factors)}

        def turned(x: Any) -> Any:
            positions = lengths[:, None] + np.arange(self.tokens)
            return small.rope(x, positions, base=_BASE, style=self.style, factors=factors) if self.style else x

        worst = 0.0
        for _ in range(_STEPS):
            q, k, v = (
                normal(rng, (batch, heads, self.tokens, self.d)).astype(self.dtype)
                for heads in (self.heads, self.kv_heads, self.kv_heads)
            )
            out = Output(device, q.shape, self.dtype, self.layout)
            cache.attend(
                *(upload(device, each, self.layout) for each in (q, k, v)), scale=self.scale, out=out.view, **rope
            )
            keys, values = cache.k.numpy(), cache.v.numpy()
            for held, new in ((keys, turned(k)), (values, v)):
                appended = np.stack([held[i, :, start : start + self.tokens] for i, start in enumerate(lengths)])
                expect_close(appended.astype(F32), np.asarray(new, float), F32, 1e-3 if self.format == "F16" else 1e-2)
            queries, lengths = turned(q), lengths + self.tokens
            expect_equal(cache.lengths.numpy(), lengths, "lengths")
            expected, _ = reference.attention(queries, keys, values, causal=True, kv_lengths=lengths, scale=self.scale)
            worst = max(worst, expect_close(out.read(), expected, self.dtype, tolerances.ATTENTION))
        return worst


def cases() -> Iterator[Case]:
    every = (
        _Steps("step"),
        _Steps("step-neox", d=128, style="neox", has_factors=True, dtype=F32, scale=0.2),
        _Steps("step-no-rope", heads=3, kv_heads=3, d=8, style=None, dtype=BF16),
        _Steps("step-d80", heads=6, d=80, style="neox", rare=True),
        _Steps("step-d256", heads=2, kv_heads=1, d=256, rare=True),
        _Steps("step-long", starts=(1022, 3, 700), heads=2, kv_heads=1, d=16, spare=100),
        _Steps("step-wide", starts=(3000,), heads=32, kv_heads=8, d=128, spare=3000, rare=True),
        _Steps("step-many", starts=tuple(range(0, 640, 10)), heads=8, rare=True),
        *(_Steps(f"step-{name}", layout=layout, rare=True) for name, layout in LAYOUTS.items()),
        _Steps("prompt", tokens=5),
        _Steps("step-spread", dtype=F32, style=None, scale=30),
        _Steps("prompt-spread", tokens=5, dtype=F32, style=None, scale=30, rare=True),
        _Steps("step", format="Q8_0"),
    )
    return (Case("KVCache", each.format, f"attend-{each.name}", each.run, rare=each.rare) for each in every)
