"""Turns one product into its passes: narrow x, multiply, and add up the splits."""

from typing import Any, NamedTuple

from vkgemm._dtypes import ABSENT, SHADER_TYPES
from vkgemm._formats import BAND_ROWS, FORMATS
from vkgemm._plan.copy import rows_are_aligned
from vkgemm._plan.matmul import narrowing
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.matmul.choice import PRODUCTS
from vkgemm._plan.matmul.cost import estimate_us
from vkgemm._plan.matmul.problem import ACTIVATIONS, Problem
from vkgemm._plan.matmul.routing import Mode, Routing, sort_pairs
from vkgemm._plan.matmul.rows import Rows
from vkgemm._plan.plan import Builder, Operand, Pointer, bucket, ceil_div, round_up

SUM_THREADS = 128
UNROUTED = Routing()
# Below this many weights, a pipeline for this very k costs more to compile than it can save.
FIXED_K_WEIGHTS = 1 << 18


class Epilogue(NamedTuple):
    """y = activation(sums + bias) + residual. All three are [rows, n] with neighbouring columns."""

    y: Operand
    bias: Operand | None = None
    residual: Operand | None = None
    activation: str | None = None

    def constants(self) -> dict[str, int]:
        present = [operand for operand in (self.y, self.bias, self.residual) if operand]
        return {
            "Y_TYPE": SHADER_TYPES[self.y.layout.type],
            "BIAS_TYPE": SHADER_TYPES[self.bias.layout.type] if self.bias else ABSENT,
            "RESIDUAL_TYPE": SHADER_TYPES[self.residual.layout.type] if self.residual else ABSENT,
            "ACTIVATION": ACTIVATIONS.index(self.activation),
            "Y_ALIGNED": all(rows_are_aligned(operand.layout, 4) for operand in present),
        }

    def arguments(self) -> dict[str, Any]:
        return {
            "y": self.y.write(),
            "yStride": self.y.layout.strides[0],
            "bias": self.bias.read() if self.bias else 0,
            "residual": self.residual.read() if self.residual else 0,
            "residualStride": self.residual.layout.strides[0] if self.residual else 0,
        }


def multiply(
    builder: Builder,
    problem: Problem,
    x: Rows,
    w: Rows,
    epilogue: Epilogue,
    path: str | None,
    routing: Routing = UNROUTED,
) -> None:
    caps = builder.caps
    has_half_sums = any(shape.sums == "F16" for shape in caps.matrix_shapes)
    problem = problem._replace(half_sums=problem.half_sums and has_half_sums)
    candidate: Candidate = builder.choose(PRODUCTS, problem._replace(m=bucket(problem.m), k=max(problem.k, 1)), path)
    if problem.k == 0:
        _sum_splits(builder, epilogue.y, 0, epilogue)
        return

    tiling, split_length, layers = candidate.tiling, candidate.split_length(problem), candidate.layers(problem)
    half_sums = problem.half_sums and tiling.uses_matrices
    m, batches, groups = problem.m, problem.batches, candidate.groups(problem)
    if routing.mode == Mode.SORTED:
        routing = sort_pairs(builder, routing, w.batches, tiling.tile_m)
        assert routing.routes is not None
        m, batches = routing.pairs, routing.routes.layout.shape[0]
        groups = candidate.groups(problem._replace(m=1, batches=batches))
    arguments = routing.arguments() | {
        "xExponents": 0,
        "wExponents": _weight_exponents(builder, w, half_sums) if tiling.uses_matrices else 0,
    }
    if (order := tiling.narrowed_order(problem)) is not None:
        how = (order, round_up(x.k, tiling.k_multiple), tiling.tile_m, half_sums)
        is_sorted = routing.mode == Mode.SORTED
        x, exponents = (
            narrowing.narrow_sorted(builder, x, routing, *how) if is_sorted else narrowing.narrow(builder, x, *how)
        )
        arguments["xExponents"] = exponents.read()

    target = epilogue
    if layers > 1:
        target = Epilogue(builder.scratch("F32", (layers * epilogue.y.layout.shape[0], round_up(problem.n, 4))))
    constants = tiling.constants(problem, caps, split_length) | target.constants() | {"ROUTING": routing.mode}
    if caps.kind != "cpu":  # there, a pipeline for each shape costs more than it saves
        constants |= _known_shape(problem, candidate, w)
    if not problem.quantized:
        constants["W_TYPE"] = SHADER_TYPES[w.type]
    arguments |= target.arguments() | {
        "x": x.operand.read(),
        "w": w.operand.read(),
        "m": m,
        "n": problem.n,
        "k": problem.k,
        "batches": batches,
        "xStride": x.stride,
        "wStride": w.stride,
        "xBatchRows": x.batch_rows,
        "wBatchRows": w.batch_rows,
        "wBatches": w.batches,
        "wFirstRow": w.operand.layout.first_row,
        "splitLength": split_length,
    }
    module = f"{tiling.kernel}.{problem.module_suffix}" + ".half" * half_sums
    estimate = estimate_us(problem, caps, candidate)
    builder.dispatch(module, tiling.threads(caps), groups, constants, arguments, estimate)
    if layers > 1:
        _sum_splits(builder, target.y, layers, epilogue)


def _weight_exponents(builder: Builder, w: Rows, half_sums: bool) -> Pointer | int:
    if w.type in FORMATS:
        return w.operand.read(FORMATS[w.type].exponents_offset(w.operand.layout.stored_rows, w.k))
    if w.type == "F16":
        return 0
    exponents = narrowing.find_exponents(builder, w, half_sums)
    builder.keep_last_result(w.operand, exponents, recipe=w)
    return exponents.read()


def _known_shape(problem: Problem, candidate: Candidate, w: Rows) -> dict[str, int]:
    """What the kernel may assume, to simplify its addressing."""
    off_band = w.operand.layout.first_row % BAND_ROWS or w.batch_rows % BAND_ROWS
    is_worth_fixing = problem.n * problem.k >= FIXED_K_WEIGHTS and (
        problem.quantized or (w.stride == w.k and w.k % 64 == 0)
    )
    return {
        "RAGGED": bool(problem.n % candidate.tiling.tile_n or off_band),
        "ONE_TILE_HIGH": bucket(problem.m) <= candidate.tiling.tile_m,
        "ONE_LAYER": candidate.layers(problem) == 1 and (problem.gathered or problem.batches == 1),
        "FIXED_K": problem.k if is_worth_fixing else 0,
    }


def _sum_splits(builder: Builder, partials: Operand, splits: int, epilogue: Epilogue) -> None:
    rows, n = epilogue.y.layout.shape
    arguments = epilogue.arguments() | {"partials": partials.read(), "rows": rows, "n": n, "splits": splits}
    groups = ceil_div(rows * ceil_div(n, 4), SUM_THREADS)
    builder.dispatch("sum_splits", SUM_THREADS, groups, epilogue.constants(), arguments)
