"""The candidates for an attention call, and their estimated times."""

from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._plan.attention.problem import Problem, element_bytes
from vkgemm._plan.attention.tilings import MOST_LOADS, SMALL_SHARED_BYTES, TILINGS, Tiling
from vkgemm._plan.plan import LAUNCH_US, ceil_div
from vkgemm._plan.rates import rates_of, resident_groups, slowest
from vkgemm._plan.selection import Family

MOST_REGISTERS = 255
SPILLABLE = 45  # registers; a larger tile gains more than reloading these costs
MOST_AMD_REGISTERS = 230  # by our estimate: RADV needs up to 20 more, and spills past 256
MOST_PARTIAL_BYTES = 64 << 20


class Candidate(NamedTuple):
    tiling: Tiling
    splits: int  # of the keys, among workgroups

    @property
    def kernel(self) -> str:
        return self.tiling.kernel

    @property
    def path(self) -> str:
        return self.tiling.path

    def groups(self, problem: Problem) -> int:
        tiles = ceil_div(problem.rows, self.tiling.tile_rows) * ceil_div(problem.dv, self.tiling.v_part)
        return problem.heads * tiles * self.splits

    def partial_bytes(self, problem: Problem) -> int:
        parts = self.splits * self.tiling.parts
        return 4 * problem.heads * problem.rows * parts * (problem.dv + 4) if parts > 1 else 0

    def __str__(self) -> str:
        split = f", keys in {self.splits}" * (self.splits > 1)
        return f"{self.kernel}, {self.tiling.tile_rows}x{self.tiling.tile_keys} tiles{split}"


class Factors(NamedTuple):
    """Fitted to times measured on an H100."""

    product: float  # times what the device's rate predicts
    score: float  # instructions for the softmax of one score
    decode: float  # instructions to stage one element of a key or value that is not float16
    tile_us: float  # the least that a tile takes: a wait for memory, and the barriers
    start_us: float
    starved: float  # how much slower arithmetic is with few subgroups to switch between


FACTORS = {
    "attention_direct": Factors(2.27, 1.14, 6.89, 0.954, 1.88, 2.15),
    "attention_coopmat": Factors(1.68, 15.9, 5.88, 0.753, 7.08, 6.85),
    "attention_coopmat2": Factors(3.23, 6.73, 40, 1.39, 6.21, 4.43),
    "attention_plain": Factors(1.56, 20, 19.3, 7.13, 11.1, 0.511),
}
MERGE_US = 3.0


def rejection(problem: Problem, caps: Caps, path: str) -> str | None:
    return "attention has no matvec kernel; its other paths serve decoding too" if path == "matvec" else None


def candidates(problem: Problem, caps: Caps, path: str) -> list[Candidate]:
    found = []
    for tiling in (tiling for kind in TILINGS if kind.path == path for tiling in kind.options(problem, caps)):
        if not _fits(tiling, problem, caps):
            continue
        # Splits that fill the device once, twice and so on.
        unsplit, tiles = Candidate(tiling, 1).groups(problem), ceil_div(problem.keys, tiling.tile_keys)
        counts = {1} | {min(rates_of(caps).units * fill // unsplit, tiles) for fill in (1, 2, 3, 4, 8)}
        every = (Candidate(tiling, count) for count in sorted(counts) if count)
        found += [
            each for each in every if each.partial_bytes(problem) <= min(MOST_PARTIAL_BYTES, caps.max_allocation_size)
        ]
    return found


def estimate_us(problem: Problem, caps: Caps, candidate: Candidate) -> float:
    tiling, rates, factors = candidate.tiling, rates_of(caps), FACTORS[candidate.kernel]
    threads, groups = tiling.threads(caps), ceil_div(candidate.groups(problem), rates.units)
    resident = resident_groups(rates, threads, tiling.registers(problem, caps), tiling.shared_bytes(problem, caps))
    resident = min(resident, groups)
    waves, tiles = ceil_div(groups, resident), ceil_div(problem.keys, tiling.tile_keys * candidate.splits)
    keys = groups * tiles * tiling.tile_keys  # on the busiest unit

    product_rate = rates.instructions if tiling.path == "plain" else rates.matrix_products
    decoded = problem.d * (problem.k_type != "F16") + tiling.v_part * (problem.v_type != "F16")
    arithmetic = tiling.tile_rows * factors.product * (problem.d + tiling.v_part) / product_rate
    arithmetic += (tiling.tile_rows * factors.score + decoded * factors.decode) / rates.instructions
    k_bytes, v_bytes = element_bytes(problem.k_type), element_bytes(problem.v_type)
    time = slowest(
        problem.heads * problem.keys * (problem.d * k_bytes + problem.dv * v_bytes) / rates.memory_bytes,
        keys * (problem.d * k_bytes + tiling.v_part * v_bytes) * rates.units / rates.cache_bytes,
        keys * arithmetic * (1 + factors.starved * 32 / (resident * threads)),
        waves * tiles * factors.tile_us,
    )
    if partial_bytes := candidate.partial_bytes(problem):
        time += MERGE_US + 2 * partial_bytes / rates.memory_bytes
    return time + LAUNCH_US + waves * factors.start_us


def _fits(tiling: Tiling, problem: Problem, caps: Caps) -> bool:
    threads = tiling.threads(caps)
    most_registers = min(MOST_REGISTERS, rates_of(caps).registers // threads) + SPILLABLE
    if caps.vendor == "AMD":
        most_registers = min(most_registers, MOST_AMD_REGISTERS)
    return (
        threads <= caps.max_threads
        and tiling.shared_bytes(problem, caps) + SMALL_SHARED_BYTES <= caps.max_shared_memory
        and max(tiling.loads(problem, caps)) <= MOST_LOADS
        and (caps.kind == "cpu" or tiling.registers(problem, caps) <= most_registers)
    )


ATTENTION = Family(rejection, candidates, estimate_us)
