"""`KVCache.attend`, both as one dispatch and as several, and that one dispatch on pages."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import BF16, F16, F32, expect_close, expect_equal
from vkgemm._conformance.layouts import ALIGNED, CONTIGUOUS, LAYOUTS, Layout, Output, upload
from vkgemm._conformance.products import normal
from vkgemm._ops.heads import HeadSteps
from vkgemm._ops.pages import Pages
from vkgemm._oracle import reference, small, tolerances

_STEPS, _PAGE = 3, 16
_BASE = 5e5
_APART = "this device takes the separate kernels"


@dataclass(frozen=True)
class _Steps:
    """A few calls on a cache whose sequences hold `starts` tokens, and NaN wherever a query does not look."""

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
    table: tuple[int, int] | None = None  # the elements that given cosines turn, and how many there are of those
    has_norms: bool = False
    has_sinks: bool = False
    has_mask: bool = False
    window: int | None = None
    ring: int | None = None
    latent_dim: int | None = None
    scale: float | None = None
    softcap: float | None = None
    layout: Layout = ALIGNED
    rare: bool = False

    def run(self, device: vg.Device) -> float:
        rng, batch, lengths = generator(self.name), len(self.starts), np.array(self.starts, np.int32)
        most = max(self.starts) + _STEPS * self.tokens + self.spare
        shape, places = (batch, self.kv_heads, self.ring or most, self.d), np.arange(most)
        options = self._options(rng, most)
        cache = vg.KVCache(
            *shape,
            k_format=self.format,
            v_format=self.format,
            ring=bool(self.ring),
            latent_dim=self.latent_dim,
            device=device,
        )
        is_held = (places[: shape[2]] < lengths[:, None])[:, None, :, None]
        if self.has_mask and not self.ring:
            is_held = is_held & options["mask"].swapaxes(2, 3)
        cache.append(*np.where(is_held, normal(rng, (1 if self.latent_dim else 2, *shape)), np.nan))
        cache.lengths.copy_from(lengths)

        worst = 0.0
        for _ in range(_STEPS):
            q, k, v = (
                normal(rng, (batch, heads, self.tokens, self.d)).astype(self.dtype)
                for heads in (self.heads, self.kv_heads, self.kv_heads)
            )
            steps = self._head_steps(rng)
            out = Output(device, (*q.shape[:3], self.latent_dim or self.d), self.dtype, self.layout)
            given = _moved(device, steps | options)
            new = (upload(device, each, self.layout) for each in ((q, k) if self.latent_dim else (q, k, v)))
            cache.attend(*new, out=out.view, **given)
            keys, values = (each.numpy()[:, :, places % shape[2]] for each in (cache.k, cache.v))
            queries, k = (self._prepared(x, steps, norm, lengths) for x, norm in ((q, "q_norm"), (k, "k_norm")))
            for held, wanted in ((keys, k), (values, k[..., : self.latent_dim] if self.latent_dim else v)):
                appended = np.stack([held[i, :, start : start + self.tokens] for i, start in enumerate(lengths)])
                expect_close(
                    appended.astype(F32), np.asarray(wanted, float), F32, 1e-3 if self.format == "F16" else 1e-2
                )
            lengths = lengths + self.tokens
            expect_equal(cache.lengths.numpy(), lengths, "lengths")
            keys, values = (np.nan_to_num(each.astype(F32)) for each in (keys, values))
            expected, _ = reference.attention(queries, keys, values, causal=True, kv_lengths=lengths, **options)
            worst = max(worst, expect_close(out.read(), expected, self.dtype, tolerances.ATTENTION))
        return worst

    def run_on_pages(self, device: vg.Device) -> float:
        """The pages are shuffled, and a sequence that starts at -1 is idle."""
        rng, batch, starts = generator(self.name), len(self.starts), np.array(self.starts, np.int32)
        width, is_busy = (max(self.starts) + self.spare) // _PAGE + 1, starts >= 0
        table = rng.permutation(batch * width).reshape(batch, width).astype(np.int32)
        pages = Pages(device, (table.size, self.kv_heads, _PAGE, self.d), "F16", "F16", self.latent_dim)
        held = normal(rng, (2, batch, self.kv_heads, width * _PAGE, self.d)).astype(F16)
        held = np.where((np.arange(width * _PAGE) < starts[:, None])[:, None, :, None], held, np.nan)
        slots = (table[..., None] * _PAGE + np.arange(_PAGE)).ravel()
        keys, values = held.swapaxes(1, 2).reshape(2, 1, self.kv_heads, -1, self.d)
        pages.writing(self.name, keys, None if self.latent_dim else values, slots).run()
        q, k, v = (normal(rng, (batch, heads, 1, self.d)) for heads in (self.heads, self.kv_heads, self.kv_heads))
        steps, options = self._head_steps(rng), self._options(rng, 0)
        moved = partial(vg.asarray, device=device)
        result = pages.attend_at_once(
            (moved(q), moved(k), None if self.latent_dim else moved(v)),
            moved(table),
            moved(starts + 1),
            HeadSteps(**_moved(device, steps)),
            _moved(device, options),
        )
        if result is None:
            raise vg.UnsupportedError(_APART)
        queries, k = (self._prepared(x, steps, norm, starts) for x, norm in ((q, "q_norm"), (k, "k_norm")))
        held[:, is_busy, :, starts[is_busy]] = np.stack([k, v], 1)[is_busy, :, :, 0]
        keys, values = (each.numpy()[table].swapaxes(1, 2).reshape(*held.shape[1:4], -1) for each in (pages.k, pages.v))
        for found, wanted in (
            (keys, held[0]),
            (values, held[0, ..., : self.latent_dim] if self.latent_dim else held[1]),
        ):
            expect_equal(np.isnan(found), np.isnan(wanted), "slots that were not written")
            expect_close(np.nan_to_num(found).astype(F32), np.nan_to_num(wanted).astype(float), F32, 1e-3)
        keys, values = (np.nan_to_num(each.astype(F32)) for each in (keys, values))
        expected, _ = reference.attention(queries, keys, values, causal=True, kv_lengths=starts + 1, **options)
        return expect_close(result.numpy(), expected, F32, tolerances.ATTENTION)

    def _options(self, rng: np.random.Generator, keys: int) -> dict[str, Any]:
        options: dict[str, Any] = {"scale": self.scale, "softcap": self.softcap}
        options |= {"window": (self.window - 1, 0)} if self.window else {}
        options |= {"sinks": 2 * normal(rng, (self.heads,))} if self.has_sinks else {}
        return options | ({"mask": rng.random((len(self.starts), 1, 1, keys)) < 0.7} if self.has_mask else {})

    def _head_steps(self, rng: np.random.Generator) -> dict[str, Any]:
        steps: dict[str, Any] = (
            {"q_norm": normal(rng, (self.d,)), "k_norm": normal(rng, (self.d,))} if self.has_norms else {}
        )
        if self.table:
            angles = rng.uniform(0, 7, (len(self.starts), 1, self.tokens, self.table[1]))
            steps |= {"cos": np.cos(angles).astype(F32), "sin": np.sin(angles).astype(F32), "rotary_dim": self.table[0]}
        elif self.style:
            steps |= {"rope_base": _BASE, "rope_style": self.style}
            steps |= {"rope_factors": rng.uniform(1, 8, self.d // 2).astype(F32)} if self.has_factors else {}
        return steps

    def _prepared(self, x: Any, steps: dict[str, Any], norm: str, lengths: Any) -> Any:
        x = small.rms_norm(x, steps[norm]) if norm in steps else x
        if self.table:
            return small.rotate(x, steps["cos"], steps["sin"], rotary_dim=self.table[0])
        positions, factors = lengths[:, None] + np.arange(self.tokens), steps.get("rope_factors")
        return small.rope(x, positions, base=_BASE, style=self.style, factors=factors) if self.style else x


def _moved(device: vg.Device, arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name: vg.asarray(each, device=device) if isinstance(each, np.ndarray) else each
        for name, each in arguments.items()
    }


def _of_models() -> Iterator[_Steps]:
    """Each as one token, as a few, and as so many that they take the general kernels."""
    usual = _Steps("", dtype=F32, table=(64, 64), layout=CONTIGUOUS)
    for each in (
        replace(usual, name="norms", has_norms=True),
        replace(usual, name="a-part-turned", d=256, has_norms=True, rare=True),
        replace(usual, name="window-sinks", table=(64, 32), window=15, has_sinks=True, softcap=3.0),
        replace(usual, name="ring", starts=(0, 22, 23, 1000), window=16, ring=24),
        replace(usual, name="ring-mask", starts=(5, 700), window=300, ring=320, has_mask=True, rare=True),
        replace(usual, name="ring", format="Q8_0", starts=(3, 46, 100), window=20, ring=48, rare=True),
        replace(usual, name="mask", has_mask=True, spare=5),
        replace(usual, name="norms-sinks", has_norms=True, has_sinks=True, rare=True),
        replace(usual, name="norms-rope-base", table=None, has_norms=True, rare=True),
        replace(usual, name="d512", d=512, kv_heads=1, has_norms=True, scale=0.04, rare=True),
        replace(usual, name="latent", d=40, latent_dim=32, kv_heads=1, heads=5, table=None, style=None),
        replace(usual, name="latent-576", d=576, latent_dim=512, kv_heads=1, heads=20, starts=(300,), rare=True),
    ):
        yield replace(each, name=f"step-{each.name}")
        is_rare = each.name not in ("ring", "norms") or each.rare
        yield replace(each, name=f"few-{each.name}", tokens=5, rare=is_rare)
        yield replace(each, name=f"prompt-{each.name}", tokens=9, rare=is_rare)


def _on_pages() -> Iterator[_Steps]:
    usual = _Steps("", starts=(0, 15, -1, 16, 130), table=(64, 64))
    yield replace(usual, name="norms", has_norms=True)
    yield replace(usual, name="window-sinks", table=(64, 32), window=15, has_sinks=True, softcap=3.0)
    yield replace(usual, name="long", starts=(1023, -1), heads=2, kv_heads=1, spare=100)
    yield replace(usual, name="latent", d=40, latent_dim=32, kv_heads=1, heads=5, table=None, style=None, rare=True)
    for batch, kv_heads, d in ((1, 8, 128), (8, 8, 128), (16, 4, 128), (4, 2, 256), (16, 2, 256)):
        sized = replace(usual, starts=tuple(range(250, -2, -16))[:batch], heads=4096 // d, kv_heads=kv_heads, d=d)
        yield replace(sized, name=f"{batch}x{kv_heads}x{d}", has_norms=True, rare=True)


def cases() -> Iterator[Case]:
    every = (
        _Steps("step"),
        _Steps("step-neox", d=128, style="neox", has_factors=True, dtype=F32, scale=0.2),
        _Steps("step-no-rope", heads=3, kv_heads=3, d=8, style=None, dtype=BF16),
        _Steps("step-d80", heads=6, d=80, style="neox", rare=True),
        _Steps("step-d256", heads=2, kv_heads=1, d=256, rare=True),
        _Steps("step-long", starts=(1022, 3, 700), heads=2, kv_heads=1, d=16, spare=100),
        _Steps("step-long-window", starts=(2000,), heads=2, kv_heads=1, d=16, window=1500, has_sinks=True, rare=True),
        _Steps("step-wide", starts=(3000,), heads=32, kv_heads=8, d=128, spare=3000, rare=True),
        _Steps("step-many", starts=tuple(range(0, 640, 10)), heads=8, rare=True),
        *(_Steps(f"step-{name}", layout=layout, rare=True) for name, layout in LAYOUTS.items()),
        _Steps("few", tokens=8, window=3),
        _Steps("few-long", tokens=4, starts=(1022, 3), heads=2, kv_heads=1, d=16, spare=100, rare=True),
        _Steps("few-wide", tokens=4, starts=(500,), heads=32, kv_heads=8, d=128, style="neox", rare=True),
        *(_Steps(f"few-{name}", tokens=2, layout=layout, rare=True) for name, layout in LAYOUTS.items()),
        _Steps("prompt", tokens=9),
        _Steps("step-spread", dtype=F32, style=None, scale=30),
        _Steps("prompt-spread", tokens=9, dtype=F32, style=None, scale=30, rare=True),
        _Steps("step", format="Q8_0"),
        *_of_models(),
    )
    yield from (Case("KVCache", each.format, f"attend-{each.name}", each.run, rare=each.rare) for each in every)
    for each in _on_pages():
        yield Case("PagedKVCache", "F16", f"attend-step-{each.name}", each.run_on_pages, rare=each.rare, excuse=_APART)
