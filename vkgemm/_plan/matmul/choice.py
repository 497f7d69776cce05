"""The candidates for a product."""

from vkgemm._core.caps import Caps
from vkgemm._core.quirks import longest_sum
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.matmul.cost import estimate_us
from vkgemm._plan.matmul.integer_tilings import (
    LONGEST_EXACT_SUM,
    IntegerMatvec,
    IntegerPlain,
    IntegerStaged,
    IntegerTensor,
)
from vkgemm._plan.matmul.matrix_tilings import Direct, Staged, Tensor, Workgroup
from vkgemm._plan.matmul.packed_tilings import Bytes, Packed
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.scalar_tilings import Matvec, Plain
from vkgemm._plan.paths import FLOAT16_PATHS, largest_matrix_shape
from vkgemm._plan.plan import ceil_div
from vkgemm._plan.selection import Family

TILINGS = (Tensor, Workgroup, Direct, Staged, Packed, Bytes, Plain, Matvec)
INTEGER_TILINGS = (IntegerTensor, IntegerStaged, IntegerPlain, IntegerMatvec)
SPLITS = (2, 4, 8, 16, 32)
SHORTEST_SPLIT = 256
MOST_PARTIAL_BYTES = 256 << 20


def candidates(problem: Problem, caps: Caps, path: str) -> list[Candidate]:
    """Those that can run, for a path that `rejection` lets through."""
    longest = min(longest_sum(caps), LONGEST_EXACT_SUM) if problem.integer else longest_sum(caps)
    fewest_splits = ceil_div(problem.k, longest)
    splits = [count for count in SPLITS if fewest_splits < count <= problem.k // SHORTEST_SPLIT]
    partial_bytes = 4 * problem.batches * problem.m * problem.n
    splits = [count for count in splits if count * partial_bytes <= min(MOST_PARTIAL_BYTES, caps.max_allocation_size)]
    every = (
        Candidate(tiling, count)
        for kind in (INTEGER_TILINGS if problem.integer else TILINGS)
        if kind.path == path
        for tiling in kind.options(problem, caps)
        for count in (fewest_splits, *splits)
    )
    return [candidate for candidate in every if candidate.fits(problem, caps)]


def rejection(problem: Problem, caps: Caps, path: str) -> str | None:
    if path in FLOAT16_PATHS and problem.x_type == problem.w_type == "F32" and not problem.half_sums:
        return "float32 × float32 keeps float32 accuracy, which float16 arithmetic cannot; cast an operand to float16"
    if (path == "packed" and not (problem.dense or problem.quantized)) or (path == "packed" and problem.integer):
        return "it has no kernel for float8 or int8 operands"
    if path.startswith("coopmat") and problem.integer and largest_matrix_shape(caps, "I32") is None:
        return "the device has no int8 matrices"
    if path != "plain" and problem.w_transposed:
        return "only the plain path sums across the rows of quantized weights"
    return None


PRODUCTS = Family(rejection, candidates, estimate_us)
