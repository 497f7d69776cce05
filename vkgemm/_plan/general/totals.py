"""Reductions and running totals. A long line goes in segments, whose totals form the next pass's line."""

from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import FLOAT_TYPES, type_name
from vkgemm._plan.checks import broadcast_shapes, check_floats
from vkgemm._plan.general.lines import Lines, as_lines, three_axes
from vkgemm._plan.general.operations import OPERATIONS, check_computable
from vkgemm._plan.layout import Layout, Shape, contiguous
from vkgemm._plan.plan import Builder, Operand, Plan

JOINED_BY = {
    **{"vecdot": "add", "sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"},
    **{"all": "logical_and", "any": "logical_or", "cumulative_sum": "add", "cumulative_prod": "multiply"},
}


class Total(NamedTuple):
    name: str
    axes: Shape  # in order
    type: str | None = None  # of the result, if it is not the usual one
    keepdims: bool = False

    def result_type(self, x: str) -> str:
        check_computable(self.name, self.type or x)
        if (
            self.type
            and self.type not in FLOAT_TYPES
            and (x in FLOAT_TYPES or self.name == "mean" or self.type == "BOOL")
        ):
            raise TypeError(f"{self.name}: it cannot give {type_name(self.type)} from {type_name(x)}; use astype")
        if self.name in ("all", "any"):
            return "BOOL"
        keeps_type = x in FLOAT_TYPES or self.name in ("max", "min")
        return self.type or (x if keeps_type else "F32" if self.name == "mean" else "I64")

    def constants(self, x: str) -> dict[str, int]:
        return {"OPERATION": OPERATIONS.index(JOINED_BY[self.name]), "ON_FLOATS": self.result_type(x) in FLOAT_TYPES}


def plan_reduce(caps: Caps, x: Layout, out: None, overlapping: bool, total: Total) -> Plan:
    check_computable(total.name, x.type)
    axes, kept = total.axes, [axis for axis in range(len(x.shape)) if axis not in total.axes]
    if total.name in ("max", "min") and any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{total.name}: x {x.shape} has no elements along the axes {axes}")
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if total.keepdims or axis in kept)
    builder = Builder(total.name, caps, inputs=1)
    result = builder.output(contiguous(total.result_type(x.type), shape))
    if not result.layout.size:
        return builder.plan
    # The axes go side by side, in the order in which they lie in memory, so that they merge into one if they can.
    first = sum(axis < max(axes, default=0) for axis in kept)
    x = x.permuted((*kept[:first], *sorted(axes, key=lambda axis: -abs(x.strides[axis])), *kept[first:]))
    outer, length, inner = three_axes(x.shape, first, first + len(axes))
    lines = Lines(caps, as_lines(builder, Operand(0, x), (outer, length, inner)), in_segments=True)
    _reduce(builder, lines, result, total.constants(x.type), total.name == "mean")
    return builder.plan


def plan_vecdot(caps: Caps, a: Layout, b: Layout, out: None, overlapping: bool, total: Total) -> Plan:
    """The total's one axis counts from the end."""
    check_floats("vecdot", x1=a, x2=b)
    (axis,), shape = total.axes, broadcast_shapes(a.shape, b.shape)
    if shape is None or a.shape[axis] != b.shape[axis]:
        raise ValueError(f"vecdot: {a.shape} and {b.shape} must broadcast, and have one length along axis {axis}")
    builder, axis = Builder("vecdot", caps, inputs=2), axis % len(shape)
    type = total.result_type(a.type if a.type == b.type else "F32")
    result = builder.output(contiguous(type, shape[:axis] + shape[axis + 1 :]))
    if result.layout.size:
        operands = (Operand(slot, each.broadcast(shape)) for slot, each in enumerate((a, b)))
        x, factors = (as_lines(builder, each, three_axes(shape, axis, axis + 1)) for each in operands)
        _reduce(builder, Lines(caps, x, in_segments=True, factors=factors), result, total.constants(type), False)
    return builder.plan


def _reduce(builder: Builder, lines: Lines, result: Operand, constants: dict[str, int], divides: bool) -> None:
    outer, length, inner = lines.x.layout.shape
    while lines.segments > 1:
        lines = Lines(builder.caps, _segment_totals(builder, lines, constants), in_segments=True)
    y = as_lines(builder, result, (outer, 1, inner))
    lines.dispatch(builder, "reduce", y, constants | {"DIVIDES": divides}, number=float(length))


def plan_scan(caps: Caps, x: Layout, out: None, overlapping: bool, total: Total) -> Plan:
    check_computable(total.name, x.type)
    builder, (axis,) = Builder(total.name, caps, inputs=1), total.axes
    result = builder.output(contiguous(total.result_type(x.type), x.shape))
    if x.size:
        source, target = (
            as_lines(builder, each, three_axes(x.shape, axis, axis + 1)) for each in (Operand(0, x), result)
        )
        _scan(builder, source, target, total.constants(x.type))
    return builder.plan


def _scan(builder: Builder, x: Operand, y: Operand, constants: dict[str, int]) -> None:
    lines = Lines(builder.caps, x, in_segments=True)
    if lines.segments == 1:
        lines.dispatch(builder, "scan", y, constants)
        return
    totals = _segment_totals(builder, lines, constants)
    running = builder.scratch(totals.layout.type, totals.layout.shape)
    _scan(builder, totals, running, constants)
    lines.dispatch(builder, "scan", y, constants | {"CARRIES": True}, first=running.read())


def _segment_totals(builder: Builder, lines: Lines, constants: dict[str, int]) -> Operand:
    outer, _, inner = lines.x.layout.shape
    totals = builder.scratch("F32" if constants["ON_FLOATS"] else "I64", (outer, lines.segments, inner))
    lines.dispatch(builder, "reduce", totals, constants)
    return totals
