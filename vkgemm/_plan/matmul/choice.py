"""The candidates for a product."""

from vkgemm._core.caps import Caps
from vkgemm._core.quirks import longest_sum
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.matmul.cost import estimate_us
from vkgemm._plan.matmul.direct_tiling import Direct, Resident
from vkgemm._plan.matmul.integer_tilings import (
    LONGEST_EXACT_SUM,
    IntegerMatvec,
    IntegerPlain,
    IntegerStaged,
    IntegerTensor,
)
from vkgemm._plan.matmul.intel_tiles import intel_registers
from vkgemm._plan.matmul.matrix_tilings import Staged, Tensor, Workgroup
from vkgemm._plan.matmul.packed_tilings import Bytes, Packed
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.scalar_tilings import Matvec, Plain
from vkgemm._plan.matmul.strided_tilings import Bfloat, Split, Strided
from vkgemm._plan.matmul.tiling import Tiling
from vkgemm._plan.paths import FLOAT16_PATHS, largest_matrix_shape
from vkgemm._plan.plan import ceil_div
from vkgemm._plan.selection import Family

TILINGS = (Tensor, Workgroup, Direct, Resident, Staged, Strided, Bfloat, Split, Packed, Bytes, Plain, Matvec)
INTEGER_TILINGS = (IntegerTensor, IntegerStaged, IntegerPlain, IntegerMatvec)
SPLITS = (2, 4, 8, 16, 32)
SHORTEST_SPLIT = 256
FEWEST_PACKED_CHANNELS = 16
MOST_PARTIAL_BYTES = 256 << 20


def candidates(problem: Problem, caps: Caps, path: str) -> list[Candidate]:
    """Those that can run, for a path that `rejection` lets through."""
    fewest = fewest_splits(problem, caps)
    splits = [count for count in SPLITS if fewest < count <= problem.k // SHORTEST_SPLIT]
    partial_bytes = 4 * problem.batches * problem.m * problem.n
    splits = [count for count in splits if count * partial_bytes <= min(MOST_PARTIAL_BYTES, caps.max_allocation_size)]
    every = (
        Candidate(tiling, count)
        for kind in _kinds(problem, path)
        for tiling in kind.options(problem, caps)
        if caps.vendor != "Intel" or intel_registers(kind.kernel, tuple(vars(tiling).values()))
        for count in (fewest, *splits)
    )
    return [candidate for candidate in every if candidate.fits(problem, caps)]


def fewest_splits(problem: Problem, caps: Caps) -> int:
    longest = min(longest_sum(caps), LONGEST_EXACT_SUM) if problem.integer else longest_sum(caps)
    return ceil_div(problem.k, longest)


def _kinds(problem: Problem, path: str) -> list[type[Tiling]]:
    kinds = [kind for kind in (INTEGER_TILINGS if problem.integer else TILINGS) if kind.path == path]
    kinds = [kind for kind in kinds if kind.convolves or not problem.taps]
    if problem.weighed:
        return [Direct] if Direct in kinds and not problem.is_float32 else []
    if path == "coopmat" and (problem.is_float32 or problem.w_transposed):
        return [Split if problem.is_float32 else Strided]
    return [kind for kind in kinds if kind is not Split]


def rejection(problem: Problem, caps: Caps, path: str) -> str | None:
    if path in FLOAT16_PATHS and path != "coopmat" and problem.is_float32:
        return "float32 × float32 keeps float32 accuracy, which float16 arithmetic cannot; cast an operand to float16"
    if (path == "packed" and not (problem.dense or problem.quantized)) or (path == "packed" and problem.integer):
        return "it has no kernel for float8 or int8 operands"
    if path.startswith("coopmat") and problem.integer and largest_matrix_shape(caps, "I32") is None:
        return "the device has no int8 matrices"
    if problem.taps and path == "matvec":
        return "it has no kernel for convolution"
    if problem.taps and path == "packed" and problem.n < FEWEST_PACKED_CHANNELS:
        return f"its float16 sums are too rough for a pixel of under {FEWEST_PACKED_CHANNELS} channels"
    if problem.w_transposed and path != "plain" and (path != "coopmat" or problem.has_plain_batches):
        return "only the plain path sums across the rows of quantized weights, and the coopmat path without batches"
    return None


PRODUCTS = Family(rejection, candidates, estimate_us)
