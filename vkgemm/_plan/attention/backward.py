"""`attention_backward` as one fused kernel (shaders/attention/attention_backward.comp), for the calls that it takes."""

from enum import IntEnum
from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ABSENT, SHADER_TYPES
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.attention.arguments import Options
from vkgemm._plan.attention.masks import broadcast_mask
from vkgemm._plan.copy import PIECE, aligned_rows, contiguous_as
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.loops import check_turns
from vkgemm._plan.paths import has_bfloat_matrices, largest_matrix_shape, shape_constants
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, Plan, ceil_div
from vkgemm._plan.rates import has_few_registers, rates_of
from vkgemm._plan.selection import Family

OP = "attention_backward"
KERNELS = {"F16": "attention_backward", "BF16": "attention_backward_bfloat"}
BLOCK, MOST_HEAD_SIZE, MOST_COLUMNS, MOST_LOADS = 16, 256, 128, 8  # the shader's
SUBGROUPS = (8, 4, 16, 6, 2, 1)  # the first that fits
NVIDIA_SUBGROUPS = (4, 8)  # 4 is up to a fifth faster on an H100
MOST_THREADS = 256  # with more, RADV spills registers
MOST_JOINED_SIZES = {"NVIDIA": 2 * MOST_COLUMNS}  # of both heads, for one dispatch to hold both of their gradients
MOST_INTEL_SUMS = 32  # of a gradient, in a lane; Intel's compiler finds about 75 other values live (scripts/anv)
SHARE_OF_MATRIX_RATE = 0.2  # on an H100
TURNS_FOR_A_BLOCK = 4  # for each column, should a driver unroll nothing


class Result(IntEnum):
    SOFTMAXES = 0
    QUERIES = 1
    KEYS = 2
    VALUES = 3
    OUTPUTS = 4  # of the forward pass


GRADIENTS = Result.QUERIES, Result.KEYS, Result.VALUES


class Dropout(NamedTuple):
    kept: Operand  # contiguous, with a bool for each logit
    gain: float


class Problem(NamedTuple):
    type: str
    d: int
    dv: int

    @property
    def tuning_key(self) -> str:
        return f"Problem(type='{self.type}', d={self.d}, dv={self.dv})"


class Candidate(NamedTuple):
    kernel: str
    subgroups: int
    spares_registers: bool
    path: str = "coopmat"
    splits: int = 1

    def __str__(self) -> str:
        return self.kernel


def _rejection(problem: Problem, caps: Caps, path: str) -> str | None:
    if path != "coopmat" or not (problem.type == "F16" or (problem.type == "BF16" and has_bfloat_matrices(caps))):
        return "the fused kernel needs matrices of the operands' own type"
    if max(problem.d, problem.dv) > MOST_HEAD_SIZE or problem.d % PIECE or problem.dv % PIECE:
        return f"the fused kernel needs head sizes that are multiples of {PIECE}, up to {MOST_HEAD_SIZE}"
    if max(problem.d, problem.dv) > MOST_COLUMNS and caps.kind == "cpu":
        return f"a CPU driver takes minutes to compile the fused kernel for heads over {MOST_COLUMNS}"
    return None


def _candidates(problem: Problem, caps: Caps, path: str) -> list[Candidate]:
    shape = largest_matrix_shape(caps, "F32")
    line_pieces = 2 * (ceil_div(problem.d, BLOCK) + ceil_div(problem.dv, BLOCK)) + 1
    tile_pieces, own_pieces = BLOCK * line_pieces, BLOCK // 2 + 1
    # AMD's matrices of operands take twice the registers of NVIDIA's.
    must_spare = has_few_registers(caps) or (caps.vendor == "AMD" and max(problem.d, problem.dv) > MOST_COLUMNS)
    return [
        Candidate(KERNELS[problem.type], subgroups, spares)
        for spares in (False, True)[must_spare:]
        for subgroups in (NVIDIA_SUBGROUPS if caps.vendor == "NVIDIA" else SUBGROUPS)
        if shape
        if 16 * (tile_pieces + subgroups * shape.m * (own_pieces + spares * line_pieces) + 1) <= caps.max_shared_memory
        if (not spares) * tile_pieces / MOST_LOADS
        <= subgroups * caps.subgroup_size
        <= min(MOST_THREADS, caps.max_threads)
    ][:1]


BACKWARD = Family(_rejection, _candidates, lambda problem, caps, candidate: LAUNCH_US)


def plan_backward(
    caps: Caps,
    dy: Layout,
    y: Layout,
    q: Layout,
    k: Layout,
    v: Layout,
    mask: Layout | None,
    sinks: Layout | None,
    _out: None,
    _overlapping: bool,
    options: Options,
) -> Plan:
    """The operands have been checked. Each gradient has tokens before heads in memory if its operand has."""
    builder = Builder(OP, caps, inputs=7)
    gradients = [builder.output(ordered_as(each)) for each in (q, k, v)]
    results = dict(zip(GRADIENTS, gradients, strict=True))
    add_dispatches(builder, (dy, y, q, k, v), mask, results, options, sinks=sinks and Operand(6, sinks))
    return builder.plan


def ordered_as(operand: Layout) -> Layout:
    _, heads, rows, size = operand.shape
    layout = contiguous(operand.type, operand.shape)
    has_tokens_first = abs(operand.strides[1]) < abs(operand.strides[2])
    return layout._replace(strides=(rows * heads * size, size, heads * size, 1)) if has_tokens_first else layout


def add_dispatches(
    builder: Builder,
    inputs: tuple[Layout | None, Layout | None, Layout, Layout, Layout],
    mask: Layout | None,
    results: dict[Result, Operand],
    options: Options,
    dropout: Dropout | None = None,
    d_logits: Operand | None = None,
    sinks: Operand | None = None,
) -> None:
    """The inputs are dy, y, q, k and v, in the first slots. The forward pass lacks the first two."""
    caps, (_, _, q, k, v) = builder.caps, inputs
    (batch, heads, queries, d), (_, kv_heads, keys, dv) = q.shape, v.shape
    if len({each.type for each in inputs if each}) > 1 or not (q.size and k.size):
        raise UnsupportedError(f"{OP}: the fused kernel needs operands of one type, and some rows")
    candidate = builder.choose(BACKWARD, Problem(q.type, d, dv), options.path)
    blocks = ceil_div(max(keys, queries * heads // kv_heads), BLOCK) + heads // kv_heads
    check_turns(builder, TURNS_FOR_A_BLOCK * blocks * (d + dv), f"q {q.shape}")

    operands = {
        name: aligned_rows(builder, Operand(slot, layout))
        for slot, (name, layout) in enumerate(zip(("dy", "y", "q", "k", "v"), inputs, strict=True))
        if layout
    }
    masks = mask and broadcast_mask(builder, Operand(5, mask), (batch, heads, queries, keys))
    softmaxes = builder.scratch("F32", (batch, heads, queries, 4))
    arguments: dict[str, object] = {"dy": 0, "y": 0, "mask": masks.read() if masks else 0}
    arguments |= {name: each.read() for name, each in operands.items()}
    arguments |= {
        "kept": dropout.kept.read() if dropout else 0,
        "sinks": contiguous_as(builder, sinks, "F32").read() if sinks else 0,
    }
    sizes = {"batches": batch, "heads": heads, "group": heads // kv_heads, "queries": queries, "keys": keys}
    sizes_and_scale = sizes | {"scale": d**-0.5 if options.scale is None else options.scale}
    constants = shape_constants(caps, "F32") | {"D": d, "DV": dv, "LANES": caps.subgroup_size}
    constants["MASK_TYPE"] = SHADER_TYPES[mask.type] if mask else ABSENT
    constants |= {"DROPS": bool(dropout), "IS_FORWARD": Result.OUTPUTS in results}
    constants |= {"HAS_SOFTCAP": bool(options.softcap), "HAS_SINKS": bool(sinks)}
    constants["SPARES_REGISTERS"] = candidate.spares_registers
    is_narrow_amd, is_wide = caps.vendor == "AMD" and caps.subgroup_size == 32, max(d, dv) > MOST_COLUMNS
    constants["KEEPS_SOURCES"] = not (
        candidate.spares_registers or is_wide or (is_narrow_amd and d + dv > MOST_COLUMNS)
    )
    strided = dict.fromkeys(("dy", "y", "mask"), softmaxes) | operands | ({"mask": masks} if masks else {})
    table: dict[str, object] = {f"{name}Strides": each.strides for name, each in strided.items()}
    table |= {"softcap": options.softcap or 1.0, "keptGain": dropout.gain if dropout else 1.0}

    shift, rates = 0 if options.upper_left else keys - queries, rates_of(caps)
    reach = options.reach_left - shift, options.reach_right + shift
    products = batch * heads * queries * min(keys, sum(reach) + BLOCK) * (d + dv)
    estimate = LAUNCH_US + products / (SHARE_OF_MATRIX_RATE * rates.matrix_products * rates.units)
    joins = not (candidate.spares_registers or is_wide) and d + dv <= MOST_JOINED_SIZES.get(caps.vendor, MOST_COLUMNS)
    targets = {Result.SOFTMAXES: softmaxes} | results
    seconds = {Result.KEYS: targets.pop(Result.VALUES, None) if joins else None, Result.QUERIES: d_logits}
    # The keys' workgroups run the longest, so the queries' fill the units that they leave.
    for result, target in sorted(targets.items(), key=lambda each: each[0] == Result.QUERIES):
        second = seconds.get(result)
        before, after = reach[::-1] if result in (Result.KEYS, Result.VALUES) else reach
        tiles = ceil_div(target.layout.shape[2], candidate.subgroups * constants["SHAPE_M"])
        own = {"result": target.write(), "softmaxes": softmaxes.read(), "before": before, "after": after}
        own["second"] = second.write() if second else 0
        columns = (
            MOST_INTEL_SUMS * caps.subgroup_size // constants["SHAPE_M"] if has_few_registers(caps) else MOST_COLUMNS
        )
        parts = ceil_div(target.layout.shape[3], min(columns, MOST_COLUMNS))
        builder.dispatch(
            candidate.kernel,
            candidate.subgroups * caps.subgroup_size,
            batch * target.layout.shape[1] * tiles * parts,
            constants | {"PARTS": parts, "RESULT": result, "HAS_SECOND": bool(second)},
            arguments | sizes_and_scale | own,
            estimate * parts,
            table | {"resultStrides": target.strides, "secondStrides": (second or target).strides},
        )
