"""The candidates for an attention call."""

from vkgemm._core.caps import Caps
from vkgemm._plan.attention.candidate import Candidate
from vkgemm._plan.attention.cost import estimate_us
from vkgemm._plan.attention.direct_tilings import Direct, Wide
from vkgemm._plan.attention.matrix_tilings import Staged, Tensor
from vkgemm._plan.attention.plain_tiling import Plain
from vkgemm._plan.attention.problem import Problem
from vkgemm._plan.attention.tiling import MOST_LOADS, SMALL_SHARED_BYTES, Tiling, amd_registers
from vkgemm._plan.plan import ceil_div
from vkgemm._plan.rates import rates_of
from vkgemm._plan.selection import Family

TILINGS = (Tensor, Direct, Wide, Staged, Plain)

MOST_REGISTERS = 255
SPILLABLE = 45  # registers; a larger tile gains more than reloading these costs
# By our estimate, those left over and those for the next tile. Past either, RADV's figures show spills (scripts/radv).
SPARE_AMD_REGISTERS, MOST_AMD_FETCH_REGISTERS = 25, 32
MOST_PARTIAL_BYTES = 64 << 20


def rejection(problem: Problem, caps: Caps, path: str) -> str | None:
    return {
        "matvec": "attention has no matvec kernel; its other paths serve decoding too",
        "packed": "attention has no packed kernel, because float16 sums would spoil large scores",
    }.get(path)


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


def _fits(tiling: Tiling, problem: Problem, caps: Caps) -> bool:
    threads = tiling.threads(caps)
    most_registers = min(MOST_REGISTERS, rates_of(caps).registers // threads) + SPILLABLE
    if caps.vendor == "AMD":
        most_registers = min(most_registers, amd_registers(threads) - SPARE_AMD_REGISTERS)
        if tiling.fetch_registers(problem, caps) > MOST_AMD_FETCH_REGISTERS:
            return False
    return (
        threads <= caps.max_threads
        and tiling.shared_bytes(problem, caps) + SMALL_SHARED_BYTES <= caps.max_shared_memory
        and max(tiling.loads(problem, caps)) <= MOST_LOADS
        and (caps.kind == "cpu" or tiling.registers(problem, caps) <= most_registers)
    )


ATTENTION = Family(rejection, candidates, estimate_us)
