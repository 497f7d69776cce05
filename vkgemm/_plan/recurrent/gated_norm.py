"""`gated_rms_norm` as a dispatch."""

import math

from vkgemm._core.caps import Caps
from vkgemm._plan.checks import broadcasts_to, check_floats, result_layout
from vkgemm._plan.copy import PIECE, THREADS, deliver, is_aligned, packed_copy
from vkgemm._plan.layout import Layout, merged_axes
from vkgemm._plan.loops import check_turns
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, Plan, ceil_div
from vkgemm._plan.rates import rates_of
from vkgemm._plan.recurrent.sequences import type_constants
from vkgemm._plan.rowwise.views import OUTER_AXES, row_threads

OP = "gated_rms_norm"


def plan_gated_norm(
    caps: Caps,
    x: Layout,
    gate: Layout,
    weight: Layout,
    out: Layout | None,
    overlapping: bool,
    options: tuple[object, float, bool],
) -> Plan:
    out_dtype, eps, gate_first = options
    check_floats(OP, x=x, gate=gate, weight=weight)
    if not x.shape or weight.shape[-1:] != x.shape[-1:] or not broadcasts_to(weight.shape, x.shape):
        raise ValueError(f"{OP}: x {x.shape} must be [..., d], and weight {weight.shape} [d] or x's last axes")
    if gate.shape != x.shape:
        raise ValueError(f"{OP}: gate must have x's shape {x.shape}, not {gate.shape}")
    builder = Builder(OP, caps, inputs=3)
    result = builder.output(result_layout(OP, x.shape, x.type, out, out_dtype))
    if x.size:
        staged = builder.scratch(result.layout.type, x.shape) if overlapping else None
        operands = Operand(0, x), Operand(1, gate), Operand(2, weight)
        add_gated_norm(builder, *operands, staged or result, eps, gate_first=gate_first)
        deliver(builder, staged, result)
    return builder.plan


def add_gated_norm(
    builder: Builder,
    x: Operand,
    gate: Operand,
    weight: Operand,
    y: Operand,
    eps: float,
    gate_first: bool = False,
    keeps_zeros: bool = False,
) -> None:
    """With `keeps_zeros`, a row of zeros gives zeros whatever its gate is."""
    *outer, width = shape = x.layout.shape
    inputs = {"a": x, "gate": gate, "b": weight.viewed(weight.layout.broadcast(shape))}

    def axes_with(target: Operand) -> list[list[int]]:
        return merged_axes(tuple(outer), *(each.layout.strides[:-1] for each in (*inputs.values(), target)))

    staged = None
    if len(axes_with(y)) > OUTER_AXES:
        inputs = {name: packed_copy(builder, each) for name, each in inputs.items()}
        staged = builder.scratch(y.layout.type, shape)
    operands, axes = inputs | {"y": staged or y}, axes_with(staged or y)
    counts, *all_strides = zip(*reversed(axes), *[[1, 0, 0, 0, 0]] * (OUTER_AXES - len(axes)), strict=True)
    lanes = row_threads(builder, width)
    check_turns(builder, 2 * width // (PIECE * lanes), f"the norm of {width:,} elements")
    constants = type_constants(**operands) | {"ROW_THREADS": lanes, "WHOLE_PIECES": width % PIECE == 0}
    constants |= {"GATE_FIRST": gate_first, "KEEPS_ZEROS": keeps_zeros}
    arguments: dict[str, object] = {"counts": (width, *counts), "eps": eps}
    for (name, operand), strides in zip(operands.items(), all_strides, strict=True):
        step = operand.strides[-1]
        arguments |= {name: operand.write() if name == "y" else operand.read(), f"{name}Strides": (step, *strides)}
        constants[f"{name.upper()}_ALIGNED"] = step == 1 and is_aligned(operand.layout, list(strides))
    threads, rows = max(lanes, min(THREADS, builder.caps.max_threads)), math.prod(outer)
    estimate = LAUNCH_US + 12 * rows * width / rates_of(builder.caps).memory_bytes
    builder.dispatch("gated_norm", threads, ceil_div(rows * lanes, threads), constants, arguments, estimate)
    deliver(builder, staged, y)
