"""Paged and ragged `attention`, and `PagedKVCache`. The reference takes one sequence at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.attention_call import HEADS, KV_HEADS, ROUTES, D, attend
from vkgemm._conformance.case import Case, Route, generator
from vkgemm._conformance.expect import BF16, F16, F32, expect_close, expect_equal, expect_log_sums
from vkgemm._conformance.layouts import ALIGNED, Output, upload
from vkgemm._conformance.products import normal
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.attention.problem import KV_TYPES

_EVERY_OPTION = {"window": (40, None), "softcap": 3.0, "sinks": np.linspace(-3, 5, HEADS), "scale": 0.2}


@dataclass(frozen=True)
class _Problem:
    name: str
    queries: Sequence[int]
    keys: Sequence[int]
    page: int = 16  # with 0, each sequence has a batch entry, unless they are packed
    is_ragged: bool = True
    is_packed: bool = False
    options: Mapping[str, Any] = field(default_factory=lambda: {"causal": True})
    has_mask: bool = False  # and ALiBi
    holes: Sequence[int] = ()  # page numbers, which replace a sequence's pages from the second on
    format: str = "F16"
    q_dtype: np.dtype[Any] = F16
    spread: float = 1  # of the logits
    heads: int = HEADS
    d: int = D
    splits: int | None = 3
    tallest_tile: bool = False
    rare: bool = True
    large: bool = False


def cases() -> Iterator[Case]:
    for problem in _problems():
        for route in ROUTES:
            run, rare = functools.partial(_attention, problem, route), problem.rare or route.path is None
            yield Case("attention", problem.format, problem.name, run, route, large=problem.large, rare=rare)
    for format in KV_TYPES:
        yield Case("PagedKVCache", format, "steps", functools.partial(_steps, format), rare=format != "Q8_0")


def _problems() -> Iterator[_Problem]:
    mixed = functools.partial(_Problem, queries=(1, 37, 0, 1, 5, 2), keys=(700, 37, 9, 1, 150, 0))
    even = functools.partial(_Problem, queries=(3, 3, 3), keys=(150, 0, 33), is_ragged=False)
    yield mixed("paged-ragged", rare=False)
    yield mixed("paged-ragged-holes", holes=(-1, 1 << 20, -(1 << 31), (1 << 31) - 1), rare=False)
    yield mixed("paged-ragged-upper-left", options={"causal": "upper_left"}, rare=False)
    yield mixed("paged-ragged-window", options={"window": (21, 3)}, rare=False)
    yield _Problem("paged-ragged-many", [i % 3 for i in range(300)], [i % 41 for i in range(300)])
    yield mixed("paged-ragged-whole", keys=(200, 37, 9, 1, 50, 0), options=_EVERY_OPTION, splits=1)
    yield mixed("paged-ragged-tall", tallest_tile=True)
    yield mixed("paged-ragged-every-option", options={"causal": True, **_EVERY_OPTION}, has_mask=True, q_dtype=BF16)
    for page in (16, 32, 256):
        yield even(f"paged-{page}", page=page, splits=1)
    yield even("paged-holes-split", holes=(-1,), has_mask=True, options=_EVERY_OPTION)
    for format in sorted(KV_TYPES.keys() - {"F16"}):
        yield mixed("paged-ragged-holes", holes=(-1,), format=format, q_dtype=F32)
    for format in ("F16", "F32", "Q8_0"):
        yield mixed("paged-ragged-spread", format=format, q_dtype=F32, spread=300)
    for d in (40, 128, 256):
        yield mixed(f"paged-ragged-d{d}", d=d, page=64, splits=None)
    yield mixed("ragged-batch", page=0)
    yield mixed("ragged-packed", page=0, is_packed=True, has_mask=True)
    yield _Problem("ragged-packed-self", (20, 1, 140), (20, 1, 140), page=0, is_packed=True)
    long = functools.partial(_Problem, heads=8, d=128, splits=None, large=True)
    yield long("paged-one-long", [1] * 64, [32768, *range(1, 1000, 16)], is_ragged=False)
    yield long("paged-ragged-prompts", (900, 1, 1, 300), (2000, 20000, 5, 300), page=64, tallest_tile=True)


def _attention(problem: _Problem, route: Route, device: vg.Device) -> float:
    """Every slot that no sequence has holds NaN, and a ragged batch has queries to spare at both ends."""
    rng, count = generator(problem.name), len(problem.keys)
    is_self = problem.queries == problem.keys
    offsets = np.cumsum([2 * (not is_self), *problem.queries])
    shape = (1, offsets[-1] + 3) if problem.is_ragged else (count, problem.queries[0])
    q = normal(rng, (shape[0], problem.heads, shape[1], problem.d))
    q = (q * problem.spread).astype(problem.q_dtype)
    slots, table = _slots(problem, rng, q.shape[2] if is_self else 0)
    entries, length = slots.pop()
    values = np.full((2, entries * length, KV_HEADS, problem.d), np.nan, F32)
    for own in slots:
        values[:, own[own >= 0]] = normal(rng, (2, (own >= 0).sum(), KV_HEADS, problem.d))
    formats: dict[str, Any] = {"k_format": problem.format, "v_format": problem.format}
    cache = vg.KVCache(entries, KV_HEADS, length, problem.d, device=device, **formats)
    cache.append(*values.reshape(2, entries, length, KV_HEADS, -1).transpose(0, 1, 3, 2, 4))
    k, v = (each.numpy().transpose(1, 0, 2, 3).reshape(1, KV_HEADS, -1, problem.d) for each in (cache.k, cache.v))

    kept = rng.random((q.shape[2], length * (table.shape[1] if problem.page else 1))) < (0.7 if problem.has_mask else 1)
    slopes = rng.random((count, problem.heads)) / 8 * problem.has_mask
    expected, log_sums = np.zeros(q.shape), np.empty(q.shape[:3])
    log_sums[...] = np.reshape(problem.options.get("sinks", -np.inf), (-1, 1))
    for each, own in enumerate(slots):
        rows = np.s_[:, :, offsets[each] : offsets[each + 1]] if problem.is_ragged else np.s_[each : each + 1, :, :]
        mask = kept[rows[2]][:, own if problem.is_packed else np.arange(len(own))] & (own >= 0)
        stored = (np.where((own >= 0)[:, None], array[:, :, own], 0) for array in (k, v))
        more = {"mask": mask, "alibi_slopes": slopes[each], **problem.options}
        expected[rows], log_sums[rows] = reference.attention(q[rows], *stored, **more)

    given = {"kv_lengths": None if is_self else problem.keys, "q_offsets": offsets if problem.is_ragged else None}
    given |= {"block_table": table if problem.page else None, **problem.options}
    given |= {"mask": kept, "alibi_slopes": slopes} if problem.has_mask else {}
    out = Output(device, q.shape, problem.q_dtype, ALIGNED)
    operands = (upload(device, q), cache.k, cache.v)
    _, lse = attend(
        route, problem.splits, *operands, tallest_tile=problem.tallest_tile, **given, return_lse=True, out=out.view
    )
    expect_log_sums(lse.numpy(), log_sums, tolerances.ATTENTION)
    return expect_close(out.read(), expected, problem.q_dtype, tolerances.ATTENTION)


def _slots(problem: _Problem, rng: np.random.Generator, least: int) -> tuple[list[Any], NDArray[Any]]:
    """Each sequence's slots, or -1 in a hole, and then the shape of them all. Also the block table."""
    keys, page = problem.keys, problem.page
    if not page:
        firsts: Any = np.cumsum([0, *keys]) if problem.is_packed else np.arange(len(keys)) * max(keys)
        shape = (1, least or sum(keys) + 5) if problem.is_packed else (len(keys), max(keys))
        return [*(first + np.arange(n) for first, n in zip(firsts, keys, strict=False)), shape], np.zeros(0)
    counts = [-(-n // page) for n in keys]
    pages, table = sum(counts) + 2, np.full((len(keys), max(counts) + 2), -1)
    table[np.arange(table.shape[1]) < np.array(counts)[:, None]] = 1 + rng.permutation(pages - 1)[: sum(counts)]
    table[-2, 0] = table[0, 0]  # a shared prefix
    table[0, 1 : 1 + 2 * len(problem.holes) : 2] = problem.holes
    table[0, 2] = pages if problem.holes else table[0, 2]
    firsts = np.where((table >= 0) & (table < pages), table * page, -page - 1)
    slots = [
        np.maximum(row[np.arange(n) // page] + np.arange(n) % page, -1) for row, n in zip(firsts, keys, strict=True)
    ]
    return [*slots, (pages, page)], table


def _steps(format: str, device: vg.Device) -> float:
    """Sequences grow, share pages, shrink and end, beside contiguous caches that hold the same tokens."""
    rng, errors = generator(format), []
    formats: dict[str, Any] = {"k_format": format, "v_format": format, "device": device}
    cache = vg.PagedKVCache(3, KV_HEADS, 80, D, pages=9, layers=2, **formats)
    tokens = [np.zeros((2, 1, KV_HEADS, 0, D), F32)] * 3

    def step(counts: dict[int, int]) -> None:
        positions = cache.extend(counts)
        q, new = normal(rng, (1, HEADS, 48, D)).astype(F16), normal(rng, (2, 1, KV_HEADS, 48, D))
        out, expected, first = cache.attend(q, *new, layer=1, path="plain"), np.zeros(q.shape), 0
        for each, count in sorted(counts.items()):
            rows = np.s_[..., first : first + count, :]
            expect_equal(positions[rows[1]], (tokens[each].shape[3] + np.arange(count)).astype(np.int32), "positions")
            tokens[each], first = np.concatenate([tokens[each], new[rows]], 3), first + count
            alone = vg.KVCache(1, KV_HEADS, tokens[each].shape[3], D, **formats)
            alone.append(*tokens[each])
            expected[rows] = reference.attention(q[rows], alone.k.numpy(), alone.v.numpy(), causal=True)[0]
        errors.append(expect_close(out, expected, F16, tolerances.ATTENTION))

    step({2: 5, 0: 37})
    cache.copy(0, 1)
    tokens[1] = tokens[0]
    step({0: 1, 1: 20, 2: 1})
    cache.truncate(1, 18)
    cache.free(2)
    tokens[1:] = tokens[1][..., :18, :], tokens[2][..., :0, :]
    step({0: 1, 1: 3, 2: 40})
    return max(errors)
