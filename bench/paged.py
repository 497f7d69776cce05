"""Paged and ragged attention beside contiguous attention, and `sample`: `python -m bench.paged`."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm._bench.pacing import WAKING_WARMUP_S
from vkgemm._engine.timing import measure

HEADS, KV_HEADS, D = 32, 8, 128
MOST_FOR_PAGES, MOST_FOR_IMBALANCE = 1.1, 1.3  # on an H100
ROTATED_BYTES = 200 << 20  # several times its cache
# Sequences, queries and keys of each.
SHAPES = ((1, 1, 8192), (1, 1, 32768), (4, 1, 2048), (16, 1, 2048), (64, 1, 1024), (1, 4096, 4096), (8, 512, 512))
UNEVEN = (32768, *[512] * 63)


def _random(*shape: int) -> vg.Array:
    return vg.empty(shape, np.float16).copy_from(np.random.default_rng(0).standard_normal(shape[-2:]))


def attention_us(lengths: Sequence[int], queries: int, page: int = 0, is_ragged: bool = False) -> float:
    count, options = len(lengths), dict[str, Any](kv_lengths=vg.asarray(lengths), causal=True)
    shape = (count, KV_HEADS, max(lengths), D)
    if page:
        pages = -(-np.array(lengths) // page)
        table = np.full((count, pages.max()), -1)
        table[np.arange(pages.max()) < pages[:, None]] = np.random.default_rng(0).permutation(pages.sum())
        shape, options["block_table"] = (int(pages.sum()), KV_HEADS, page, D), vg.asarray(table)
    if is_ragged:
        options["q_offsets"] = vg.asarray(np.arange(count + 1) * queries)
    q = _random(1, HEADS, count * queries, D) if is_ragged else _random(count, HEADS, queries, D)
    copies = min(ROTATED_BYTES // (4 * int(np.prod(shape))) + 1, 16)
    caches = [(_random(*shape), _random(*shape)) for _ in range(copies)]
    return measure(
        q.device,
        lambda i: vg.attention(q, *caches[i % copies], **options),
        warmup_s=WAKING_WARMUP_S,
        min_repeats=copies,
    )


def sample_us(rows: int, words: int, **options: Any) -> float:
    logits = _random(rows, words).astype(np.float32)
    return measure(logits.device, lambda i: vg.sample(logits, seed=i, **options), warmup_s=WAKING_WARMUP_S)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.paged", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny shapes, for a try on a CPU driver")
    is_small = parser.parse_args(argv).small
    print(f"Times contiguous attention's time (target {MOST_FOR_PAGES}), on {vg.default_device().caps.name}")
    for count, queries, keys in ((2, 1, 64),) if is_small else SHAPES:
        lengths = [keys] * count
        contiguous = attention_us(lengths, queries)
        ways = {"pages of 16": (16, False), "of 256": (256, False), "of 64, ragged": (64, True)}
        ratios = (f"{name} {attention_us(lengths, queries, *way) / contiguous:.2f}" for name, way in ways.items())
        print(f"{count} x {queries} x {keys}: {contiguous:.1f} us; {'; '.join(ratios)}", flush=True)
    uneven = (256, 16) if is_small else UNEVEN
    times = [attention_us(each, 1, 16) for each in (uneven, [sum(uneven) // len(uneven)] * len(uneven))]
    print(f"One long sequence: {times[0]:.1f} us, {times[0] / times[1]:.2f} times even (target {MOST_FOR_IMBALANCE})")
    rows, words = (2, 100) if is_small else (64, 128256)
    for options in ({"temperature": 0}, {}, {"top_k": 50, "top_p": 0.9}):
        print(f"sample, {rows} x {words}, {options}: {sample_us(rows, words, **options):.1f} us")


if __name__ == "__main__":
    main()
