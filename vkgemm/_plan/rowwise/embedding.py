"""`embedding` as a dispatch."""

from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._plan.checks import check_floats, check_integers, result_layout
from vkgemm._plan.copy import contiguous_as, deliver, is_aligned, unpack_rows
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import Builder, Operand, Plan
from vkgemm._plan.rowwise.views import run_on_rows, views_of


def plan_embedding(caps: Caps, ids: Layout, w: Layout, out: Layout | None, overlapping: bool, out_dtype: Any) -> Plan:
    check_integers("embedding", ids=ids)
    check_floats("embedding", w=None if w.quantized else w)
    if len(w.shape) != 2 or not w.shape[0] or w.transposed:
        mend = "; quantized weights give rows along their blocks only, so drop the .T" * w.transposed
        raise ValueError(f"embedding: w {w.shape} must be [n, k] with n at least 1{mend}")
    if w.quantized and w.shape[0] > 1 and w.strides[0] != 1:
        raise ValueError(f"embedding: the rows of w {w.shape} must be neighbours; upload a copy")
    builder = Builder("embedding", caps, inputs=2)
    shape, type = (*ids.shape, w.shape[1]), "F32" if w.quantized else w.type
    result = builder.output(result_layout("embedding", shape, type, out, out_dtype))
    if result.layout.size:
        (_decode if w.quantized else _gather)(builder, Operand(0, ids), Operand(1, w), result, overlapping)
    return builder.plan


def _decode(builder: Builder, ids: Operand, w: Operand, result: Operand, overlapping: bool) -> None:
    is_direct = result.layout.is_contiguous and not result.layout.misalignment and not overlapping
    staged = None if is_direct else builder.scratch(result.layout.type, result.layout.shape)
    unpack_rows(builder, w, staged or result, w.layout.shape[0], contiguous_as(builder, ids, "I32"))
    deliver(builder, staged, result)


def _gather(builder: Builder, ids: Operand, w: Operand, result: Operand, overlapping: bool) -> None:
    (rows, width), stride = w.layout.shape, w.layout.strides[0]
    # Flat ids and a flat result have one outer axis, so the table is never copied for having too many.
    flat = result.layout.reshaped((ids.layout.size, width))
    staged = None if flat and not overlapping else builder.scratch(result.layout.type, result.layout.shape)
    target = staged or result
    target = target.viewed(target.layout.reshaped((ids.layout.size, width)) or target.layout)
    ids = contiguous_as(builder, ids, "I32")
    column = ids.viewed(ids.layout._replace(shape=(ids.layout.size, 1), strides=(1, 1)))
    constants = {} if is_aligned(w.layout, [stride]) else {"A_ALIGNED": 0}
    views = views_of(builder, w.indexed(0), column, target, overlapping=False)
    run_on_rows(builder, "gather_rows", views, width, constants, {"tableRows": rows, "tableStride": stride})
    deliver(builder, staged, result)
