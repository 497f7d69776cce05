"""Attention with dropout, or with a mask that needs a gradient. Both passes run on the backward pass's kernel."""

from vkgemm._core.caps import Caps
from vkgemm._plan.attention.arguments import Options
from vkgemm._plan.attention.backward import GRADIENTS, OP, Dropout, Result, add_dispatches, ordered_as
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.plan import Builder, Operand, Plan


def plan_training(
    caps: Caps,
    dy: Layout | None,
    y: Layout | None,
    q: Layout,
    k: Layout,
    v: Layout,
    mask: Layout | None,
    kept: Layout | None,
    _out: None,
    _overlapping: bool,
    options: tuple[Options, float, bool],
) -> Plan:
    """Without dy and y it gives y. With them it gives the gradients of q, k and v, and those of the logits if wanted.

    The operands have been checked. `kept` is contiguous, with a bool for each logit. After the options of attention
    come the factor of the weights that are kept, and whether the logits' gradients are wanted.
    """
    (usual, gain, wants_logits), builder = options, Builder(OP, caps, inputs=7)
    dropout = kept and Dropout(Operand(6, kept), gain)
    if not (dy and y):
        result = builder.output(ordered_as(q._replace(shape=(*q.shape[:3], v.shape[3]))))
        add_dispatches(builder, (None, None, q, k, v), mask, {Result.OUTPUTS: result}, usual, dropout)
        return builder.plan
    results = {kind: builder.output(ordered_as(each)) for kind, each in zip(GRADIENTS, (q, k, v), strict=True)}
    d_logits = builder.output(contiguous("F32", (*q.shape[:3], k.shape[2]))) if wants_logits else None
    add_dispatches(builder, (dy, y, q, k, v), mask, results, usual, dropout, d_logits)
    return builder.plan
