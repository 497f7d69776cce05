"""Estimates an attention candidate's time, as vkgemm/_plan/matmul/cost.py does a product's."""

from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._plan.attention.candidate import Candidate
from vkgemm._plan.attention.problem import Problem, element_bytes
from vkgemm._plan.factors import Factors, factors_for
from vkgemm._plan.plan import LAUNCH_US, ceil_div
from vkgemm._plan.rates import rates_of, resident_groups, slowest, spill_slowdown

# A tile that spills on Intel comes after plain arithmetic, but can still run when its path is asked for.
SPILLING = 20


class Terms(NamedTuple):
    """Counts, or microseconds at the device's rates, on its busiest unit. Each has the factor of its name."""

    memory: float
    cache: float
    product: float
    score: float  # at one instruction for the softmax of each; the factor is the true number
    decode: float  # likewise, to stage each element of a key or value that is not float16
    operand_read: float  # likewise, for each time that an element is read from shared memory
    rescale: float  # likewise, for each weighted sum at each tile
    wait: float  # for memory, one after another; the factor is in microseconds
    start: float  # waves of workgroups; likewise
    starved: float  # 1 over the subgroups that a unit can switch between; arithmetic slows in proportion
    merging: float  # 1 if there is such a pass; the factor is its least time
    partials: float  # to write and read them


def factors_row(problem: Problem, candidate: Candidate) -> str:
    return candidate.kernel


def estimate_us(problem: Problem, caps: Caps, candidate: Candidate) -> float:
    factors, tiling = factors_for("attention", candidate.kernel), candidate.tiling
    spilling = spill_slowdown(caps, tiling.registers(problem, caps), tiling.lanes(problem, caps), least=SPILLING)
    return time_of(terms_of(problem, caps, candidate), factors) * tiling.caution * spilling


def time_of(terms: Terms, factors: Factors) -> float:
    weighed = Terms(*(term * factors[name] for name, term in zip(Terms._fields, terms, strict=True)))
    steps = weighed.product + weighed.score + weighed.decode + weighed.operand_read + weighed.rescale
    arithmetic = steps * (1 + weighed.starved)
    loop = slowest(weighed.memory, weighed.cache, arithmetic, weighed.wait)
    return loop + LAUNCH_US + weighed.start + weighed.merging + weighed.partials


def terms_of(problem: Problem, caps: Caps, candidate: Candidate) -> Terms:
    tiling, rates = candidate.tiling, rates_of(caps)
    threads, groups = tiling.threads(caps), ceil_div(candidate.groups(problem), rates.units)
    registers = tiling.registers(problem, caps)
    resident = min(resident_groups(rates, threads, registers, tiling.shared_bytes(problem, caps)), groups)
    waves, tiles = ceil_div(groups, resident), ceil_div(problem.keys, tiling.tile_keys * candidate.splits)
    keys = groups * tiles * tiling.tile_keys

    product_rate = rates.instructions if tiling.path == "plain" else rates.matrix_products
    products, k_terms = (1, 1) if tiling.path == "plain" else (problem.score_products, problem.k_terms)
    decoded = k_terms * problem.d * (problem.k_type != "F16") + tiling.v_part * (problem.v_type != "F16")
    k_bytes, v_bytes = element_bytes(problem.k_type), element_bytes(problem.v_type)
    width, partial_bytes = k_terms * problem.d + tiling.v_part, candidate.partial_bytes(problem)
    return Terms(
        memory=problem.heads * problem.keys * (problem.d * k_bytes + problem.dv * v_bytes) / rates.memory_bytes,
        cache=keys * (problem.d * k_bytes + tiling.v_part * v_bytes) * rates.units / rates.cache_bytes,
        product=keys * tiling.tile_rows * (products * problem.d + tiling.v_part) / product_rate,
        score=keys * tiling.tile_rows * tiling.score_copies / rates.instructions,
        decode=keys * decoded / rates.instructions,
        operand_read=keys * width * tiling.tile_rows / tiling.rows_for_each_read(caps) / rates.instructions,
        rescale=keys / tiling.tile_keys * tiling.parts * tiling.tile_rows * tiling.v_part / rates.instructions,
        wait=waves * tiles * tiling.waits(problem),
        start=waves,
        starved=32 / (resident * threads),
        merging=partial_bytes > 0,
        partials=2 * partial_bytes / rates.memory_bytes,
    )
