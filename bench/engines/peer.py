"""What the peers share: the same data, warm-up, statistic and check as vkgemm's rows."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bench.jobs import Setup
from vkgemm._bench import Row
from vkgemm._bench.attention import ATTENTION, Sizes
from vkgemm._bench.pacing import COLD_WARMUP_S, Pacer
from vkgemm._bench.runner import copies_to_rotate, judged
from vkgemm._engine.timing import SAMPLES
from vkgemm._oracle import tolerances


@dataclass(frozen=True)
class Case:
    row: Row
    copies: int
    flops: int
    bytes_moved: int
    start: Callable[[], Callable[[], float]]  # spoils the output, and gives what takes one sample, in microseconds
    error: Callable[[], float]  # of the output as it is now


def copies_for(setup: Setup, weight_bytes: int, most: int | None = None) -> int:
    return 1 if setup.caps.kind == "cpu" else copies_to_rotate(weight_bytes, setup.caps.max_memory, most)


def attention_copies(setup: Setup, sizes: Sizes, format: str, ms: Sequence[int]) -> int:
    return copies_for(setup, sizes.kv_bytes(format), ATTENTION.most_copies(min(ms)))


def measure_cases(setup: Setup, cases: Sequence[Case]) -> Iterator[Row]:
    pacer = Pacer(setup.caps.kind != "cpu")
    for case in cases:
        time_us = pacer.time_us(partial(_median_us, case, case.start()))
        row = replace(case.row, copies=case.copies)
        yield judged(row, time_us, case.error(), tolerances.PEER, case.flops, case.bytes_moved)


def _median_us(case: Case, sample: Callable[[], float], warmup_s: float) -> float:
    warm_at = time.perf_counter() + warmup_s
    while time.perf_counter() < warm_at:
        sample()
    if warmup_s >= COLD_WARMUP_S:
        sample = case.start()  # one that was sized at an idle clock is too short
    return statistics.median(sample() for _ in range(SAMPLES))
