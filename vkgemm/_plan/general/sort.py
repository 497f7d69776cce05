"""Sorting, and the k first of a sort, as passes of shaders/general/sort.comp."""

import math
from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._plan.copy import contiguous_as, copy
from vkgemm._plan.general.operations import check_computable
from vkgemm._plan.general.walk import THREADS, TYPE_NUMBERS, check_strides
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, Plan, ceil_div
from vkgemm._plan.rates import rates_of

FIRST_WAYS = 32  # a subgroup reads the same element, so the first pass compares many at little cost
WAYS = 4


class Sorting(NamedTuple):
    name: str
    axis: int
    descending: bool
    kept: int


def plan_sort(caps: Caps, x: Layout, out: None, overlapping: bool, sorting: Sorting) -> Plan:
    """Its outputs are the values, and their int32 indices."""
    check_computable(sorting.name, x.type)
    builder, axis = Builder(sorting.name, caps, inputs=1), sorting.axis
    shape = (*x.shape[:axis], sorting.kept, *x.shape[axis + 1 :])
    outputs = [builder.output(contiguous(type, shape)) for type in (x.type, "I32")]
    if not math.prod(shape):
        return builder.plan
    check_strides(sorting.name, [x.shape[axis]])
    order = (*range(axis), *range(axis + 1, len(shape)), axis)
    source, *results = (each.viewed(each.layout.permuted(order)) for each in (Operand(0, x), *outputs))
    is_direct = results[0].layout.is_contiguous
    targets = results if is_direct else [builder.scratch(each.layout.type, each.layout.shape) for each in results]
    _sort_rows(builder, contiguous_as(builder, source, x.type), targets, sorting)
    for target, result in zip(targets, results, strict=True) if not is_direct else ():
        copy(builder, target, result)
    return builder.plan


def _sort_rows(builder: Builder, x: Operand, results: list[Operand], sorting: Sorting) -> None:
    layout, width = x.layout, x.layout.shape[-1]
    spans = [min(FIRST_WAYS, width)]
    while spans[-1] < width:
        spans.append(min(spans[-1] * WAYS, width))
    spare = [[builder.scratch(type, layout.shape) for type in (layout.type, "I32")] for _ in spans[1:3]]
    sources = [x, x]  # the first pass ignores its indices
    for number, (run, span) in enumerate(zip((1, *spans), spans, strict=False)):
        targets = results if span == width else spare[number % 2]
        arguments = {
            "x": sources[0].read(),
            "xIndices": sources[1].read(),
            "y": targets[0].write(),
            "yIndices": targets[1].write(),
            "width": width,
            "rows": layout.size // width,
            "run": run,
            "span": span,
            "kept": sorting.kept,
            "yWidth": targets[0].layout.shape[-1],
            "descending": sorting.descending,
        }
        reads = layout.size * span // run * run.bit_length()
        estimate = LAUNCH_US + 4 * reads / rates_of(builder.caps).cache_bytes
        constants = {"TYPE": TYPE_NUMBERS[layout.type]}
        builder.dispatch("sort", THREADS, ceil_div(layout.size, THREADS), constants, arguments, estimate)
        sources = targets
