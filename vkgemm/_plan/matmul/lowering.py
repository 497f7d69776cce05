"""Turns one product into its passes: narrow x, multiply, and add up the splits."""

from typing import Any, NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ABSENT, SHADER_TYPES
from vkgemm._core.errors import UnsupportedError
from vkgemm._core.modules import manifest
from vkgemm._plan.checks import check_row_lengths
from vkgemm._plan.copy import aligned_rows, rows_are_aligned
from vkgemm._plan.loops import check_turns
from vkgemm._plan.matmul import narrowing
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.matmul.choice import PRODUCTS, fewest_splits
from vkgemm._plan.matmul.cost import estimate_us
from vkgemm._plan.matmul.narrowing import Narrowed
from vkgemm._plan.matmul.over_the_bus import brought_across, bus_us
from vkgemm._plan.matmul.problem import ACTIVATIONS, Problem
from vkgemm._plan.matmul.routing import Mode, Routing, can_rank, choose_experts, sort_pairs
from vkgemm._plan.matmul.rows import Rows, transposed_copy, view_as_rows
from vkgemm._plan.matmul.strided_tilings import Strided
from vkgemm._plan.matmul.tiling import Tiling
from vkgemm._plan.plan import INDEXED_BYTES, Builder, Operand, Pointer, bucket, ceil_div, round_up
from vkgemm._weights.formats import BAND_ROWS, FORMATS

SUM_THREADS = 128
UNROUTED = Routing()
STAND_IN_SIZES: dict[str, Any] = {"m": 64, "n": 16384, "k": 16384}  # small tiles compile soonest
# Below this many weights, a pipeline for this very k costs more to compile than it can save.
FIXED_K_WEIGHTS = 1 << 18


class Epilogue(NamedTuple):
    """y = activation(sums + bias) + residual. All three are [rows, n] with neighbouring columns.

    With experts, or a convolution's groups, the bias is contiguous and has n elements for each.
    """

    y: Operand
    bias: Operand | None = None
    residual: Operand | None = None
    activation: str | None = None
    is_across: bool = False  # y is images with their channels first, and its stride is their pixels

    def constants(self) -> dict[str, int]:
        present = [operand for operand in (self.y, self.bias, self.residual) if operand]
        return {
            "Y_TYPE": SHADER_TYPES[self.y.layout.type],
            "BIAS_TYPE": SHADER_TYPES[self.bias.layout.type] if self.bias else ABSENT,
            "RESIDUAL_TYPE": SHADER_TYPES[self.residual.layout.type] if self.residual else ABSENT,
            "ACTIVATION": ACTIVATIONS.index(self.activation),
            "Y_ALIGNED": all(rows_are_aligned(operand.layout, 4) for operand in present),
            **({"Y_ACROSS": True} if self.is_across else {}),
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
    candidate, problem, x = _settle_kernel(builder, problem, x, w, epilogue, path)
    if problem.k == 0:
        sum_splits(builder, epilogue.y, 0, epilogue)
        return

    tiling, layers, problem = candidate.tiling, candidate.layers(problem), candidate.tiling.as_seen(problem)
    crossing_us, w = bus_us(problem, w), brought_across(builder, w, problem.m, tiling.tile_m, routing)
    reads_x, reads_w = tiling.reads_across(problem)
    if problem.x_across and not reads_x:
        x, problem = transposed_copy(builder, x), problem._replace(x_across=False)
    if problem.w_across and not reads_w:
        w, problem = transposed_copy(builder, w), problem._replace(w_across=False)
    m, batches, groups = problem.m, problem.batches, candidate.groups(problem)
    form = None if x.patches else tiling.narrowed(problem, caps)
    if routing.scores and not (tiling.ranks_experts and can_rank(routing, tiling.least_lanes(problem, caps))):
        routing = choose_experts(builder, routing)
    if routing.mode == Mode.SORTED:
        routing = sort_pairs(builder, routing, w.batches, tiling.tile_m, form.row_multiple if form else 1)
        m, batches = routing.pairs, routing.most_tiles
        groups = candidate.groups(problem._replace(m=1, batches=batches))
    x, arguments = _prepare_operands(builder, problem, tiling, x, w, routing, form)
    target = epilogue if layers == 1 else _partial_sums(builder, problem, layers, epilogue)
    if (routing.mode or (x.patches and batches > 1)) and layers > 1:  # only the product knows each row's bias
        target, epilogue = target._replace(bias=epilogue.bias), epilogue._replace(bias=None)
    arguments |= {"m": m, "n": problem.n, "k": problem.k, "batches": batches}
    arguments["splitLength"] = candidate.split_length(problem)
    constants = _kernel_constants(caps, problem, candidate, x, w, routing) | target.constants()
    constants["BATCHED"] = batches > 1 or bool(routing.mode)
    table = _batch_table(problem, x, w, routing) if constants["BATCHED"] or x.patches else None
    if x.patches and isinstance(tiling, Strided):
        constants["STORES_DOWN"] = (
            target.is_across and target.y.layout.strides[0] % 4 == 0 and not target.y.layout.misalignment
        )
    if x.patches:
        constants |= x.patches.constants(builder.for_any_size) | {"IMAGE_TYPE": SHADER_TYPES[x.type]}
        constants["SCALES_PATCHES"] = bool(arguments["xExponents"])
    if builder.for_any_size:
        constants |= dict.fromkeys(constants.keys() & {"WHOLE_K"}, False)
    elif caps.kind != "cpu":  # there, a pipeline for each shape costs more than it saves
        constants |= _known_shape(problem, candidate, w)
    module, estimate = _module(caps, problem, tiling), estimate_us(problem, caps, candidate) + crossing_us
    declared = _declared_by(module, arguments | target.arguments())
    builder.dispatch(
        module, tiling.threads(caps), groups, constants, declared, estimate, table, tiling.lanes(problem, caps)
    )
    if layers > 1 and problem.integer:
        module, groups = f"integer_finish.{problem.module_suffix}", m * ceil_div(problem.n, SUM_THREADS)
        declared = _declared_by(module, arguments | epilogue.arguments() | {"totals": target.y.read()})
        constants = _operand_constants(problem, x, w) | epilogue.constants() | {"ONE_LAYER": True}
        builder.dispatch(module, SUM_THREADS, groups, constants, declared)
    elif layers > 1:
        sum_splits(builder, target.y, layers, epilogue)


def _settle_kernel(
    builder: Builder, problem: Problem, x: Rows, w: Rows, epilogue: Epilogue, path: str | None
) -> tuple[Candidate, Problem, Rows]:
    """The kernel, with the problem and the x that it gets. A prologue that no pass of its can take is run here."""
    has_half_sums = any(shape.sums == "F16" for shape in builder.caps.matrix_shapes)
    problem = problem._replace(half_sums=problem.half_sums and has_half_sums)
    problem = problem._replace(prologue=x.prologue.kind) if x.prologue else problem
    check_row_lengths(builder.operation, x.operand.layout, w.operand.layout, epilogue.y.layout)
    candidate = _choose(builder, problem, path)
    if _tile_span(candidate, x, w, epilogue) >= 2 * INDEXED_BYTES:
        if path:
            raise UnsupportedError(f"{builder.operation}: these rows are too far apart for the {path} path")
        path = "plain"
        candidate = _choose(builder, problem, path)
    if x.prologue and not _takes_prologue(builder.caps, problem, candidate):
        applied = aligned_rows(builder, x.prologue.applied(builder, x.operand))
        x, problem = view_as_rows(applied, x.batches, x.height) or x, problem._replace(x_type="F32", prologue=0)
        candidate = _choose(builder, problem, path)
    return candidate, problem, x


def _takes_prologue(caps: Caps, problem: Problem, candidate: Candidate) -> bool:
    """In the kernel itself, or in the pass that narrows x."""
    tiling = candidate.tiling
    if tiling.narrowed(tiling.as_seen(problem), caps):
        return not (problem.w_transposed or problem.w_across)
    return tiling.takes_prologue(problem, caps) and candidate.layers(problem) == 1


def _choose(builder: Builder, problem: Problem, path: str | None) -> Candidate:
    problem = problem._replace(m=bucket(problem.m), k=max(problem.k, 1))
    sizes = STAND_IN_SIZES if builder.for_any_size else {}
    candidate: Candidate = builder.choose(PRODUCTS, problem._replace(**sizes), path)
    if not builder.for_any_size:
        return candidate
    splits = max(
        fewest_splits(problem, builder.caps), ceil_div(problem.k, candidate.tiling.longest_split(builder.caps))
    )
    return candidate._replace(splits=splits)


def _tile_span(candidate: Candidate, x: Rows, w: Rows, epilogue: Epilogue) -> int:
    """At most how many bytes a matrix kernel indexes from a tile's first row. The others address each row."""
    tiling = candidate.tiling
    if candidate.path == "coopmat2" or not tiling.gains_from_fixed_k:
        y_stride = 0 if epilogue.is_across else epilogue.y.layout.strides[0]
        return 4 * max(tiling.tile_m, tiling.tile_n, tiling.k_multiple) * max(x.k, x.stride, w.stride, y_stride)
    return 2 * tiling.tile_m * round_up(x.k, tiling.k_multiple) if tiling.uses_matrices or tiling.is_narrowed else 0


def _prepare_operands(
    builder: Builder, problem: Problem, tiling: Tiling, x: Rows, w: Rows, routing: Routing, form: Narrowed | None
) -> tuple[Rows, dict[str, Any]]:
    """The passes before the product. Gives the x that it reads, and the arguments that describe its operands."""
    suffix = tiling.narrowing_suffix(problem)
    arguments: dict[str, Any] = dict.fromkeys(("table", "xExponents", "wExponents", "totals"), 0)
    arguments["xSums"] = _row_sums(builder, x).read() if problem.integer and problem.quantized else 0
    if not problem.integer and (tiling.uses_matrices or tiling.is_narrowed or problem.quantized):
        arguments["wExponents"] = _weight_exponents(builder, w, problem, tiling.path == "packed")
    if form and (problem.w_transposed or problem.w_across) and problem.w_type != "F16":
        x, exponents = narrowing.narrow_weighed(
            builder, x, w, arguments["wExponents"], round_up(x.k, tiling.k_multiple), routing
        )
        arguments["xExponents"] = exponents.read()
    elif form:
        how = (form, round_up(x.k, tiling.k_multiple), tiling.tile_m, suffix)
        is_sorted = routing.mode == Mode.SORTED
        x, exponents = (
            narrowing.narrow_sorted(builder, x, routing, *how) if is_sorted else narrowing.narrow(builder, x, *how)
        )
        arguments["xExponents"] = exponents.read()
    elif (problem.is_float32 and tiling.uses_matrices) or (x.patches and _scales_patches(problem, tiling)):
        arguments["xExponents"] = narrowing.find_exponents(builder, x).read()
    elif routing.weights:
        arguments["xExponents"] = routing.weights.read()
    return x, arguments | {
        "x": x.operand.read(),
        "w": w.operand.read(),
        "xStride": x.stride,
        "wStride": w.stride,
        "wFirstRow": w.operand.layout.first_row,
        "routes": routes.read() if (routes := routing.routes or routing.scores) else 0,
        "prologue": x.prologue.extra.read() if x.prologue else 0,
        "xScales": x.scales.operand.read() if x.scales else 0,
        "wScales": w.scales.operand.read() if w.scales else 0,
    }


def _scales_patches(problem: Problem, tiling: Tiling) -> bool:
    return tiling.path == "packed" or (tiling.uses_matrices and problem.x_type != "F16")


def _batch_table(problem: Problem, x: Rows, w: Rows, routing: Routing) -> dict[str, object]:
    rows = {"xBatchRows": x.batch_rows, "wBatchRows": w.batch_rows, "wBatches": w.batches}
    return {**rows, "pairsPerRow": routing.pairs_per_row, **(x.patches.table(problem.k) if x.patches else {})}


def _declared_by(module: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """A module has only the arguments that its kind of weights can need (shaders/matmul/matmul.glsl)."""
    return {name: arguments[name] for name in manifest()[module]["arguments"]}


def _partial_sums(builder: Builder, problem: Problem, layers: int, epilogue: Epilogue) -> Epilogue:
    check_turns(builder, layers, f"k = {problem.k:,}")
    width = problem.n if problem.integer else round_up(problem.n, 4)
    return Epilogue(builder.scratch("F32", (layers * epilogue.y.layout.shape[0], width)))


def _module(caps: Caps, problem: Problem, tiling: Tiling) -> str:
    has_dots = problem.integer and caps.integer_dot and not tiling.uses_matrices
    return (
        f"{tiling.kernel}.{problem.module_suffix}{tiling.module_suffix(problem, caps)}"
        + ".half" * tiling.sums_in_half(problem)
        + ".dot" * has_dots
        + ".patches" * bool(problem.taps)
    )


def _kernel_constants(
    caps: Caps, problem: Problem, candidate: Candidate, x: Rows, w: Rows, routing: Routing
) -> dict[str, int]:
    split_length = candidate.split_length(problem)
    constants = candidate.tiling.constants(problem, caps, split_length) | _operand_constants(problem, x, w)
    constants |= {"PARTIAL": candidate.layers(problem) > 1} if problem.integer else {"ROUTING": routing.mode}
    if routing.scores:
        constants |= {"RANKED": w.batches, "TOP": routing.top}
    if routing.weights:
        constants["WEIGHT_TYPE"] = SHADER_TYPES[routing.weights.layout.type]
    if x.prologue:
        constants |= x.prologue.constants()
    return constants


def _operand_constants(problem: Problem, x: Rows, w: Rows) -> dict[str, int]:
    scalings = {"X_SCALING": x.scales.scaling, "W_SCALING": w.scales.scaling} if x.scales and w.scales else {}
    return problem.weight_constants | scalings


def _row_sums(builder: Builder, x: Rows) -> Operand:
    assert x.scales
    sums = builder.scratch("F32", (x.height, 2))
    arguments = {"x": x.operand.read(), "scales": x.scales.operand.read(), "sums": sums.write()}
    sizes = {"rows": x.height, "k": x.k, "xStride": x.stride}
    check_turns(builder, x.k // (16 * SUM_THREADS), f"k = {x.k:,}")
    builder.dispatch("integer_row_sums", SUM_THREADS, x.height, {"X_SCALING": x.scales.scaling}, arguments | sizes)
    return sums


def _weight_exponents(builder: Builder, w: Rows, problem: Problem, scales_float16: bool) -> Pointer | int:
    marks_nan = problem.w_type == "BF16" and not problem.w_across  # across k, it would spoil the other columns
    if w.type in FORMATS:
        return w.operand.read(FORMATS[w.type].exponents_offset(w.operand.layout.stored_rows, w.k))
    if w.scales and w.scales.blocked:
        source, exponents = w.scales.operand, narrowing.find_scale_exponents(builder, w)
    elif problem.w_type in ("F32", "BF16") or scales_float16:
        source, exponents = w.operand, narrowing.find_exponents(builder, w, marks_nan)
    else:
        return 0
    builder.keep_last_result(source, exponents, recipe=(w, marks_nan))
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
        "FIXED_K": problem.k if is_worth_fixing and candidate.tiling.gains_from_fixed_k else 0,
    }


def sum_splits(builder: Builder, partials: Operand, splits: int, epilogue: Epilogue) -> None:
    rows, n = epilogue.y.layout.shape
    arguments = epilogue.arguments() | {"partials": partials.read(), "rows": rows, "n": n, "splits": splits}
    groups = ceil_div(round_up(rows, 32 if epilogue.is_across else 1) * ceil_div(n, 4), SUM_THREADS)
    builder.dispatch(
        "sum_splits" + ".patches" * epilogue.is_across, SUM_THREADS, groups, epilogue.constants(), arguments
    )
