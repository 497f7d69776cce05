"""Brings operands into the form of shaders/rowwise/views.glsl: rows, over at most three outer axes."""

import math
from typing import Any, NamedTuple

from vkgemm._core.dtypes import ABSENT, SHADER_TYPES
from vkgemm._plan.copy import PIECE, THREADS, deliver, is_aligned, packed_copy
from vkgemm._plan.layout import IMMEDIATE, merged_axes
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, ceil_div, next_power_of_two
from vkgemm._plan.rates import rates_of

OUTER_AXES = 3
MOST_ROW_THREADS = 512
REDUCTION_BYTES = 32  # of shared memory, for each invocation


class Views(NamedTuple):
    """A kernel's a, b and y. They share their outer axes, and the last axis of each is its row."""

    a: Operand
    b: Operand
    y: Operand
    staged_for: Operand | None = None  # the result, if y is scratch

    @property
    def rows(self) -> int:
        return math.prod(self.y.layout.shape[:-1])

    def outer_axes(self) -> list[list[int]]:
        strides = (operand.layout.strides[:-1] or (0,) * (len(self.y.layout.shape) - 1) for operand in self[:3])
        return merged_axes(self.y.layout.shape[:-1], *strides)


def views_of(builder: Builder, a: Operand, b: Operand, result: Operand, overlapping: bool) -> Views:
    """a and b are broadcast over the result's outer axes. Each keeps its own row."""
    outer = result.layout.shape[:-1]
    a, b = (
        each if each.layout == IMMEDIATE else each.viewed(each.layout.broadcast((*outer, each.layout.shape[-1])))
        for each in (a, b)
    )
    is_ragged = len(Views(a, b, result).outer_axes()) > OUTER_AXES
    if is_ragged:
        a, b = (each if each.layout == IMMEDIATE else packed_copy(builder, each) for each in (a, b))
    if is_ragged or overlapping:
        return Views(a, b, builder.scratch(result.layout.type, result.layout.shape), result)
    return Views(a, b, result)


def row_threads(builder: Builder, width: int) -> int:
    """For a reduction: a piece each, as far as a workgroup goes."""
    caps = builder.caps
    most = min(MOST_ROW_THREADS, caps.max_threads, caps.max_shared_memory // REDUCTION_BYTES)
    most = 64 if caps.kind == "cpu" else max(most, 64)
    return min(max(next_power_of_two(ceil_div(width, PIECE)), 16), 1 << most.bit_length() - 1)


def run_on_rows(
    builder: Builder,
    module: str,
    views: Views,
    width: int,
    constants: dict[str, int] | None = None,
    arguments: dict[str, Any] | None = None,
    table: bytes | None = None,
) -> None:
    """With ROW_THREADS among the constants, that many take each row, or each of its `segments`. Else a piece each."""
    constants, arguments, axes = constants or {}, arguments or {}, views.outer_axes()
    counts, *outer_strides = zip(*reversed(axes), *[[1, 0, 0, 0]] * (OUTER_AXES - len(axes)), strict=True)
    placed: dict[str, Any] = {
        "a": views.a.read(),
        "b": views.b.read(),
        "y": views.y.write(),
        "counts": (width, *counts),
    }
    kinds: dict[str, int] = {"WHOLE_PIECES": width % PIECE == 0}
    for name, operand, outer in zip("aby", views[:3], outer_strides, strict=True):
        layout = operand.layout
        is_number, step = layout == IMMEDIATE, (0, *layout.strides)[-1]
        placed[f"{name}Strides"] = (step, *outer)
        kinds[f"{name.upper()}_TYPE"] = ABSENT if is_number else SHADER_TYPES[layout.type]
        kinds[f"{name.upper()}_ALIGNED"] = not is_number and step == 1 and is_aligned(layout, list(outer))
    each = constants.get("ROW_THREADS", ceil_div(width, PIECE)) * arguments.get("segments", 1)
    threads = max(constants.get("ROW_THREADS", 0), min(THREADS, builder.caps.max_threads))
    groups = ceil_div(views.rows * each, threads)
    estimate = LAUNCH_US + 12 * views.rows * width / rates_of(builder.caps).memory_bytes
    builder.dispatch(module, threads, groups, kinds | constants, placed | arguments, estimate, table)
    if views.staged_for:
        deliver(builder, views.y, views.staged_for)
