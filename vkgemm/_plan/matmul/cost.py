from vkgemm._caps import Caps
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.plan import ceil_div
from vkgemm._plan.rates import rates_of


def estimate_us(problem: Problem, caps: Caps, candidate: Candidate) -> float:
    rates, tiling = rates_of(caps), candidate.tiling
    weights = ceil_div(candidate.groups(problem), rates.units) * tiling.tile_n * candidate.split_length(problem)
    rate = rates.matrix_products if tiling.uses_matrices else rates.instructions
    slow = {"matmul_direct": 1.0, "matvec": 1.0}.get(tiling.kernel, 2.0)
    passes = 1 + (tiling.narrowed_order(problem) is not None) + (candidate.splits > 1)
    return 3 * passes + slow * weights * (tiling.tile_m / rate + 3 / rates.instructions)
