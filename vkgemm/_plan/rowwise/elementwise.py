"""`add`, `swiglu` and `rms_norm` as dispatches."""

from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import SHADER_TYPES, type_name
from vkgemm._plan.checks import broadcast_shapes, broadcasts_to, check_floats, result_layout
from vkgemm._plan.copy import PIECE, contiguous_as, rows_are_aligned
from vkgemm._plan.layout import IMMEDIATE, Layout, merged_axes
from vkgemm._plan.loops import check_turns
from vkgemm._plan.plan import Builder, Operand, Plan, ceil_div
from vkgemm._plan.rates import rates_of
from vkgemm._plan.rowwise.views import row_threads, run_on_rows, views_of

GATES = ("silu", "gelu_tanh", "sigmoid")  # in the order of their numbers in shaders/lib/prologue.glsl
HELD_PIECES = 4
LARGEST_EPS = 1e20  # far below the mean square past which the kernels leave it out


def plan_add(
    caps: Caps, a: Layout, b: Layout, out: Layout | None, overlapping: bool, options: tuple[Any, bool]
) -> Plan:
    out_dtype, is_whole_number = options
    if a.type != "I32":
        check_floats("add", a=a, b=None if b == IMMEDIATE else b)
    elif b.type != "I32" and not is_whole_number:
        other = "this number" if b == IMMEDIATE else type_name(b.type)
        raise TypeError(f"add: to int32 only int32 can be added, not {other}; convert a with astype")
    return _plan_pairs("add", caps, a, b, out, overlapping, out_dtype)


def plan_swiglu(caps: Caps, gate: Layout, up: Layout, out: Layout | None, overlapping: bool, out_dtype: Any) -> Plan:
    check_floats("swiglu", gate=gate, up=up)
    return _plan_pairs("swiglu", caps, gate, up, out, overlapping, out_dtype)


def plan_rms_norm(
    caps: Caps,
    x: Layout,
    weight: Layout,
    residual: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: tuple[Any, float],
) -> Plan:
    out_dtype, eps = options
    check_floats("rms_norm", x=x, weight=weight, residual=residual)
    if not x.shape or weight.shape[-1:] != x.shape[-1:] or not broadcasts_to(weight.shape, x.shape):
        raise ValueError(f"rms_norm: x {x.shape} must be [..., d], and weight {weight.shape} [d] or x's last axes")
    if residual and not broadcasts_to(residual.shape, x.shape):
        raise ValueError(f"rms_norm: residual {residual.shape} does not broadcast to x {x.shape}")
    builder = Builder("rms_norm", caps, inputs=3)
    result = builder.output(result_layout("rms_norm", x.shape, x.type, out, out_dtype))
    added = None
    if residual and x.size:  # the kernel finds its rows as it does the result's
        added = contiguous_as(builder, Operand(2, residual.broadcast(x.shape)), residual.type)
        overlapping |= not result.layout.is_contiguous
    normalize(builder, Operand(0, x), Operand(1, weight), result, eps, overlapping, added)
    return builder.plan


def normalize(
    builder: Builder,
    x: Operand,
    weight: Operand,
    result: Operand,
    eps: float,
    overlapping: bool = False,
    residual: Operand | None = None,
) -> None:
    if x.layout.size:
        views, width = views_of(builder, x, weight, result, overlapping), x.layout.shape[-1]
        # A few rows are a matter of latency, and get all the threads that they can use.
        is_few = views.rows <= rates_of(builder.caps).units and not builder.for_any_size
        held = 1 if is_few or width <= 16 * PIECE else HELD_PIECES
        threads = row_threads(builder, ceil_div(width, held))
        check_turns(builder, 2 * width // (PIECE * threads), f"the norm of {width:,} elements")
        constants = {"ROW_THREADS": threads, "HELD": held}
        if residual:
            constants["RESIDUAL_TYPE"] = SHADER_TYPES[residual.layout.type]
            constants["RESIDUAL_ALIGNED"] = rows_are_aligned(residual.layout)
        arguments = {"eps": eps, "residual": residual.read() if residual else 0}
        run_on_rows(builder, "rms_norm", views, width, constants, arguments)


def combine_pairs(
    builder: Builder, a: Operand, b: Operand, result: Operand, gate: str | None, overlapping: bool = False
) -> None:
    """a + b or, if `gate` names an activation, that of a times b."""
    if not result.layout.size:
        return
    # Contiguous axes become one long row, whatever their sizes.
    operands, shape = (a, b, result), result.layout.shape
    axes = merged_axes(shape, *(each.layout.broadcast(shape).strides for each in operands)) or [[1] * 4]
    merged, *strides = zip(*axes, strict=True)
    a, b, result = (
        each if each.layout == IMMEDIATE else each.viewed(each.layout._replace(shape=merged, strides=own))
        for each, own in zip(operands, strides, strict=True)
    )
    constants = {"GATES": True, "GATE_ACTIVATION": GATES.index(gate)} if gate else {}
    run_on_rows(builder, "elementwise", views_of(builder, a, b, result, overlapping), merged[-1], constants)


def _plan_pairs(op: str, caps: Caps, a: Layout, b: Layout, out: Layout | None, overlapping: bool, dtype: Any) -> Plan:
    shape = broadcast_shapes(a.shape, b.shape)
    if shape is None:
        raise ValueError(f"{op}: the shapes {a.shape} and {b.shape} do not broadcast")
    builder = Builder(op, caps, inputs=2)
    result = builder.output(result_layout(op, shape, a.type, out, dtype))
    combine_pairs(builder, Operand(0, a), Operand(1, b), result, "silu" if op == "swiglu" else None, overlapping)
    return builder.plan
