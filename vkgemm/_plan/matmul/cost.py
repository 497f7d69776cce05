"""Estimates a candidate's time from the device's rates, so that a GPU never seen before gets a good choice.

A kernel is held up by the slowest of five things: memory, the cache, one unit's arithmetic, its operand reads, and
the chain of waits for memory. `terms_of` counts each, and `time_of` weighs them by fitted factors.
"""

import math
from itertools import repeat
from operator import mul
from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ITEM_SIZES
from vkgemm._plan.factors import Factors, factors_for
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.tiling import Tiling
from vkgemm._plan.plan import LAUNCH_US, ceil_div
from vkgemm._plan.rates import rates_of, resident_groups, slowest, spill_slowdown
from vkgemm._weights.formats import FORMATS

ELEMENT_DECODE_COST = {"F16": 1.0, "BF16": 2.5, "F32": 2.5, "E4M3": 3.3, "E5M2": 1.5, "I8": 1.0}
REBIASING_COST = 1.4  # of bfloat16, in the one kernel that has a loop for `rebiasedBfloats`
SAME_LOOP = {"matmul_bfloat": "matmul_strided"}
OTHER_LOOP_WHEN_DENSE = ("matmul_direct", "matmul_strided", "matvec")  # so these have a second row of factors


class Terms(NamedTuple):
    """Counts, or microseconds at the device's rates, on its busiest unit. Each has the factor of its name."""

    memory: float
    cache: float
    product: float
    decode: float
    operand_read: float  # at one instruction each; the factor is the true number
    finish: float  # likewise, for each sum
    own_rows: float  # likewise, for each element of x that the kernel narrows
    wait: float  # for memory, one after another; the factor is in microseconds
    start: float  # waves of workgroups; likewise
    starved: float  # 1 over the subgroups that a unit can switch between; arithmetic slows in proportion
    tail: float  # the share of the arithmetic that is in the last round, which no load overlaps
    narrowing: float  # the passes before the product; the factor is its least time
    summing: float  # likewise
    layer: float  # that the summing pass adds up
    other_passes_us: float  # to read and write, and any prologue; it has no factor


def factors_row(problem: Problem, candidate: Candidate) -> str:
    kernel = SAME_LOOP.get(candidate.kernel, candidate.kernel)
    return kernel + ".dense" * (problem.dense and kernel in OTHER_LOOP_WHEN_DENSE)


def estimate_us(problem: Problem, caps: Caps, candidate: Candidate) -> float:
    """Of all the passes."""
    factors = factors_for("products", factors_row(problem, candidate))
    return time_of(terms_of(problem, caps, candidate), factors) * candidate.tiling.caution


def tile_bytes(problem: Problem, tiling: Tiling) -> float:
    """For each element of k."""
    x_bytes = 2 if tiling.is_narrowed else ITEM_SIZES[problem.x_type]
    return tiling.tile_n * problem.bytes_per_weight + min(tiling.tile_m, problem.m) * x_bytes


def time_of(terms: Terms, factors: Factors) -> float:
    weighed = Terms._make(map(mul, terms, map(factors.get, Terms._fields, repeat(1))))
    arithmetic = (weighed.product + weighed.decode) * (1 + weighed.starved)
    # One wave's start and finish are waited for. Those of the others overlap with loads, as arithmetic does.
    ends = weighed.start + weighed.own_rows + weighed.finish
    exposed = ends / terms.start
    loop = slowest(weighed.memory, weighed.cache, arithmetic + ends - exposed, weighed.operand_read, weighed.wait)
    other_passes = weighed.narrowing + weighed.summing + weighed.layer + weighed.other_passes_us
    return LAUNCH_US + loop + exposed + weighed.tail * arithmetic + other_passes


def terms_of(problem: Problem, caps: Caps, candidate: Candidate) -> Terms:
    problem, tiling = candidate.tiling.as_priced(problem)
    candidate, rates = candidate._replace(tiling=tiling), rates_of(caps)
    work, threads, registers = tiling.work(problem, caps), tiling.threads(caps), tiling.registers(problem, caps)
    length, layers = min(candidate.split_length(problem), problem.k), candidate.layers(problem)
    groups = ceil_div(candidate.groups(problem), rates.units)
    shared_bytes = candidate.shared_bytes(problem, caps) - tiling.unused_shared_bytes(caps)
    resident = min(groups, resident_groups(rates, threads, registers, shared_bytes))
    waves, rounds = ceil_div(groups, resident), ceil_div(length, work.round_length)
    steps = groups * length  # along k
    worked = math.sqrt(steps * groups * rounds * work.round_length)  # padding costs, but less than real work
    slowed = worked * spill_slowdown(caps, registers, tiling.lanes(problem, caps), least=3)

    decode_cost = FORMATS[problem.w_type].decode_cost if problem.quantized else ELEMENT_DECODE_COST[problem.w_type]
    if problem.w_type == "BF16" and candidate.kernel == "matmul_direct" and not problem.half_sums:
        decode_cost = REBIASING_COST
    rows, x_bytes = min(tiling.tile_m, problem.m), ITEM_SIZES[problem.x_type]
    weight_bytes, depth = problem.bytes_per_weight, problem.batches * problem.k
    y_bytes, summed = 4 * problem.batches * problem.m * problem.n, layers * (layers > 1)
    x_size, w_size = problem.m * x_bytes * depth / max(problem.taps, 1), problem.n * weight_bytes * depth
    narrowed_bytes = tiling.is_narrowed * x_size * (x_bytes + 2) / x_bytes
    reads_x, reads_w = tiling.reads_across(problem)
    copied = [2 * x_size] * (problem.x_across and not reads_x) + [2 * w_size] * (problem.w_across and not reads_w)
    is_split = problem.is_float32 and tiling.uses_matrices  # which needs the exponents of x
    passes_us = (narrowed_bytes + summed * y_bytes + sum(copied) + is_split * x_size) / rates.memory_bytes
    return Terms(
        memory=(w_size + x_size * (not tiling.is_narrowed) + y_bytes) / rates.memory_bytes,
        cache=steps * tile_bytes(problem, tiling) * rates.units / rates.cache_bytes * rates.misses,
        product=slowed * tiling.tile_m * tiling.tile_n / tiling.product_rate(problem, caps),
        decode=slowed * decode_cost * work.decodes / rates.instructions,
        operand_read=steps * work.operand_reads / rates.instructions,
        finish=groups * work.finished_sums / rates.instructions,
        own_rows=tiling.narrows_own_rows * steps * rows / rates.instructions,
        wait=waves * rounds,
        start=waves,
        starved=8 * rates.schedulers / (resident * threads),
        tail=resident * min(work.round_length, length) / worked,
        narrowing=tiling.is_narrowed + is_split + len(copied),
        summing=layers > 1,
        layer=summed,
        other_passes_us=passes_us + waves * work.prologue_us,
    )
