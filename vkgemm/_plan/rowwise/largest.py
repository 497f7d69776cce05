"""`argmax` and `topk_softmax` as dispatches."""

from vkgemm._core.caps import Caps
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import check_floats, result_layout
from vkgemm._plan.copy import PIECE
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.plan import Builder, Operand, Plan, ceil_div
from vkgemm._plan.rowwise.router import MOST_EXPERTS, Router, route
from vkgemm._plan.rowwise.views import row_threads, run_on_rows, views_of

MOST_K = 256  # half of the shortest segment, so that each pass halves a long row


def plan_argmax(caps: Caps, x: Layout, out: Layout | None, overlapping: bool, unused: None) -> Plan:
    check_floats("argmax", x=x)
    if not x.shape or not x.shape[-1]:
        raise ValueError(f"argmax: x {x.shape} must have a last axis that is not empty")
    builder = Builder("argmax", caps, inputs=1)
    result = builder.output(result_layout("argmax", x.shape[:-1], "I32", out))
    _find_largest(builder, Operand(0, x), result.indexed((..., None)), None, overlapping)
    return builder.plan


def plan_topk_softmax(caps: Caps, logits: Layout, out: None, overlapping: bool, k: int) -> Plan:
    check_floats("topk_softmax", logits=logits)
    if not logits.shape or k > logits.shape[-1]:
        raise ValueError(f"topk_softmax: logits {logits.shape} must have a last axis of at least k = {k}")
    if k > MOST_K:
        raise UnsupportedError(f"topk_softmax: k is at most {MOST_K}, not {k}; sort on the host")
    builder = Builder("topk_softmax", caps, inputs=1)
    weights, ids = (builder.output(contiguous(type, (*logits.shape[:-1], k))) for type in ("F32", "I32"))
    if logits.shape[-1] <= MOST_EXPERTS:
        route(builder, Operand(0, logits), weights, ids, Router(k))
    else:
        _find_largest(builder, Operand(0, logits), ids, weights, overlapping)
    return builder.plan


def _find_largest(builder: Builder, source: Operand, ids: Operand, weights: Operand | None, overlapping: bool) -> None:
    (*outer, k), width, from_keys = ids.layout.shape, source.layout.shape[-1], False
    while ids.layout.size:
        threads = row_threads(builder, width)
        segments = ceil_div(width, PIECE * threads)
        is_last = segments == 1
        target = ids if is_last else builder.scratch("I32", (*outer, 2 * segments * k))
        # Without a softmax the kernel leaves b alone, and any array will do.
        softmax = weights if is_last else None
        views = views_of(builder, source, softmax or source, target, overlapping and is_last)
        constants = {"ROW_THREADS": threads, "FROM_KEYS": from_keys, "LAST": is_last, "SOFTMAX": softmax is not None}
        written = {"b": softmax.write()} if softmax else {}
        run_on_rows(builder, "top_keys", views, width, constants, {"k": k, "segments": segments, **written})
        if is_last:
            return
        source, width, from_keys = target, segments * k, True
