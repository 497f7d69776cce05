"""Estimates a candidate's time from the device's rates, so that a GPU never seen before gets a good choice.

A kernel is held up by the slowest of five things: memory, the cache, one unit's arithmetic, its operand reads, and
the chain of waits for memory. The factors are fitted to an H100 by bench/fit_cost_model.py.
"""

import math
from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ITEM_SIZES
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.plan import LAUNCH_US, ceil_div
from vkgemm._plan.rates import rates_of, resident_groups, slowest
from vkgemm._weights.formats import FORMATS


class Factors(NamedTuple):
    memory: float  # these four are multiples of the time that the device's rates predict
    product: float
    decode: float
    cache: float
    operand_read: float  # instructions
    round_us: float  # one wait for memory
    start_us: float  # of each wave of workgroups
    finish: float  # instructions for each sum
    starved: float  # how much slower arithmetic is with few subgroups to switch between
    tail: float  # of the last round's arithmetic, which no load overlaps
    own_rows: float  # instructions for each element of x that the kernel narrows


FACTORS = {
    "matmul_direct": Factors(1.09, 1, 0.737, 0.339, 0.3, 0.743, 0.375, 25.1, 1.65, 1.32, 11.5),
    "matmul_direct.dense": Factors(1.04, 1, 1.22, 0.395, 0.3, 0.674, 1.44, 8.46, 1.53, 2.41, 2.92),
    "matmul_coopmat": Factors(1.62, 1, 3.52, 0.3, 0.3, 0.524, 0.714, 15.3, 6.02, 0.3, 10),
    "matmul_coopmat.dense": Factors(1, 1, 0.301, 1.34, 6.01, 0.724, 5.08, 0.3, 0.3, 0.3, 10),
    "matmul_coopmat2": Factors(4.18, 1.81, 0.3, 1.34, 7.34, 0.811, 1.75, 26.7, 0.3, 0.3, 10),
    "matmul_coopmat2.dense": Factors(1.06, 2.27, 0.3, 0.51, 0.3, 1.65, 0.678, 100, 0.3, 0.586, 10),
    "matmul_plain": Factors(1, 1, 6.59, 0.3, 3.18, 0.518, 2.63, 0.3, 1.92, 0.3, 0.3),
    "matmul_plain.dense": Factors(2.64, 1, 0.3, 0.3, 4.02, 0.855, 0.3, 0.3, 1.15, 0.3, 0.3),
    "matvec": Factors(1.2, 1, 1.49, 0.3, 13.5, 1.21, 0.867, 0.3, 5.15, 0.621, 0.3),
    "matvec.dense": Factors(1, 1, 0.3, 0.3, 0.302, 0.3, 0.3, 0.3, 24.1, 4.57, 0.3),
    "integer_coopmat": Factors(1, 1, 1.97, 1.21, 0.3, 0.575, 0.381, 2.89, 2.84, 8.93, 0.303),
    "integer_coopmat.dense": Factors(1.39, 1, 0.3, 1.12, 0.3, 0.843, 0.3, 59, 0.3, 2.84, 0.303),
    # Tiles that reach past an edge are several times slower, which the model cannot see. So these two err high.
    "integer_coopmat2": Factors(17.2, 2.17, 4.47, 0.302, 1.22, 0.3, 0.302, 0.388, 0.303, 51, 0.303),
    "integer_coopmat2.dense": Factors(2.42, 1.5, 0.3, 0.681, 0.301, 1.78, 0.3, 0.3, 8.04, 4.89, 0.303),
    "integer_plain": Factors(1, 1.1, 2.15, 0.337, 3.2, 0.658, 2.15, 10.4, 2.15, 0.337, 0.303),
    "integer_plain.dense": Factors(1, 1.33, 0.3, 0.3, 0.301, 0.864, 0.3, 0.3, 1.54, 5.52, 0.303),
    "integer_matvec": Factors(2.63, 2.5, 1, 0.3, 0.3, 0.591, 0.3, 0.3, 12.3, 0.3, 0.303),
    "integer_matvec.dense": Factors(1, 1, 3.82, 0.3, 2.52, 0.581, 0.3, 0.3, 7.55, 0.3, 0.303),
}
NARROW_US, SUM_US = 3.0, 2.5  # the least that each extra pass takes
SUM_LAYER_US = 0.12
ELEMENT_DECODE_COST = {"F16": 1.0, "BF16": 2.5, "F32": 2.5, "E4M3": 3.3, "E5M2": 1.5, "I8": 1.0}


def factors_key(problem: Problem, candidate: Candidate) -> str:
    return candidate.kernel + (".dense" if problem.dense or problem.w_type == "I8" else "")


def estimate_us(problem: Problem, caps: Caps, candidate: Candidate) -> float:
    """Of all the passes."""
    tiling, rates, factors = candidate.tiling, rates_of(caps), FACTORS[factors_key(problem, candidate)]
    work, threads, length = (
        tiling.work(problem, caps),
        tiling.threads(caps),
        min(candidate.split_length(problem), problem.k),
    )
    is_narrowed = tiling.is_narrowed
    groups = ceil_div(candidate.groups(problem), rates.units)  # on the busiest unit
    resident = min(groups, resident_groups(rates, threads, work.registers, candidate.shared_bytes(problem, caps)))
    waves, rounds = ceil_div(groups, resident), ceil_div(length, work.round_length)
    terms, padded_terms = groups * length, groups * rounds * work.round_length

    decode_cost = FORMATS[problem.w_type].decode_cost if problem.quantized else ELEMENT_DECODE_COST[problem.w_type]
    product_rate = rates.matrix_products if tiling.uses_matrices else rates.instructions
    product_rate *= 2 if problem.integer else 1
    arithmetic = factors.product * tiling.tile_m * tiling.tile_n / product_rate
    arithmetic += factors.decode * decode_cost * work.decodes / rates.instructions
    arithmetic *= 1 + factors.starved * 32 / (resident * threads)
    rows, x_bytes = min(tiling.tile_m, problem.m), 2 if is_narrowed else ITEM_SIZES[problem.x_type]
    tile_bytes = tiling.tile_n * problem.bytes_per_weight + rows * x_bytes
    y_bytes = 4 * problem.batches * problem.m * problem.n
    time = slowest(
        factors.memory
        * (problem.batches * problem.n * problem.k * problem.bytes_per_weight + y_bytes)
        / rates.memory_bytes,
        factors.cache * terms * tile_bytes * rates.units / rates.cache_bytes,
        math.sqrt(terms * padded_terms) * arithmetic,
        terms * factors.operand_read * work.operand_reads / rates.instructions,
        waves * rounds * factors.round_us,
    )
    ends = groups * factors.finish * work.finished_sums + (
        0 if is_narrowed or problem.integer else terms * rows * factors.own_rows
    )
    time += LAUNCH_US + waves * factors.start_us + ends / rates.instructions
    time += factors.tail * resident * min(work.round_length, length) * arithmetic
    if is_narrowed:
        time += (
            NARROW_US + problem.batches * problem.m * problem.k * (ITEM_SIZES[problem.x_type] + 2) / rates.memory_bytes
        )
    if (layers := candidate.layers(problem)) > 1:
        time += SUM_US + layers * (SUM_LAYER_US + y_bytes / rates.memory_bytes)
    return time
