"""Questions for attention's kernels, for the passes round them, and for the KV cache."""

from functools import partial
from itertools import pairwise

import ml_dtypes
import numpy as np

from vkgemm._core.caps import Caps
from vkgemm._core.errors import UnsupportedError
from vkgemm._engine.self_test_cases.question import ROWS, SUBNORMAL, Question, Questions, Results, integers, waves
from vkgemm._oracle import reference, small, tolerances
from vkgemm._plan.attention import backward
from vkgemm._plan.attention.append import LENGTHS_SLOT, plan_append
from vkgemm._plan.attention.arguments import Options, parse_options
from vkgemm._plan.attention.calls import plan_attention
from vkgemm._plan.attention.merge import plan_merge
from vkgemm._plan.attention.step import MOST_GROUP, SLOTS, StepOperands, StepOptions, plan_step, stepping_for
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.plan import Builder, Plan
from vkgemm._plan.selection import ANY_SIZE

_CAUSAL = parse_options(None, None, True, None, False, None)
_halves = partial(waves, dtype=np.float16)


def causal(scale: int) -> Question:
    """The causal mask gives scores of minus infinity, and some values are subnormal."""
    queries, keys = ROWS // 2 * scale, 70 * scale
    q, k = _halves(1, 2 * scale**2, queries, 64, size=3), _halves(1, 1, keys, 64)
    v = k[:, :, ::-1].copy()
    v[..., ::4] *= 3 * SUBNORMAL
    inputs = (q, k, v, *[None] * 6)
    return Question(plan_attention, inputs, _CAUSAL, lambda: reference.attention(q, k, v, causal=True)[:1])


def gradients(kernel: str, scale: int) -> Question:
    dtype = ml_dtypes.bfloat16 if kernel == backward.KERNELS["BF16"] else np.float16
    dy, q, k, v = waves(4, 1, 2 * scale**2, ROWS * scale // 2, 32, dtype=dtype)
    y = reference.attention(q, k, v, causal=True)[0].astype(dtype)

    def answer() -> Results:
        return [np.concatenate(reference.attention_backward(dy, q, k, v, causal=True), -1)]

    tolerance = tolerances.FIRST_USE + 2 * tolerances.rounding(dtype)
    return Question(_plan_gradients_side_by_side, (dy, y, q, k, v), _CAUSAL, answer, tolerance)


def _plan_gradients_side_by_side(
    caps: Caps, dy: Layout, y: Layout, q: Layout, k: Layout, v: Layout, out: None, overlapping: bool, options: Options
) -> Plan:
    """In one row, since the first query's own gradient is zero and so has no relative error."""
    builder, (*rows, size) = Builder(backward.OP, caps, inputs=5), dy.shape
    joined = builder.output(contiguous(dy.type, (*rows, 3 * size)))
    gradients = [joined.indexed((..., slice(first, first + size))) for first in range(0, 3 * size, size)]
    backward.add_dispatches(
        builder, (dy, y, q, k, v), None, dict(zip(backward.GRADIENTS, gradients, strict=True)), options
    )
    return builder.plan


def _masked() -> Question:
    """Each query sees a band of keys. A plan for any size looks for the bands however short the call is."""
    q, (k, v) = _halves(1, 2, 40, 32), _halves(2, 1, 1, 300, 32)
    mask = abs(np.arange(300) - 7 * np.arange(40)[:, None]) < 20
    options, inputs = parse_options(None, None, False, None, False, None), (q, k, v, mask, *[None] * 5)
    question = Question(plan_attention, inputs, options, lambda: reference.attention(q, k, v, mask=mask)[:1])
    return question._replace(restriction=ANY_SIZE)


def _ragged() -> Question:
    """Packed sequences always get a schedule, which cuts the long one into parts that are then merged."""
    offsets, lengths = integers(0, 3, 4, 9), integers(20, 700, 5)
    q, (k, v) = _halves(1, 2, 9, 32), _halves(2, 1, 1, lengths.sum(), 32)

    def answer() -> Results:
        spans = zip(pairwise(offsets), pairwise([0, *lengths.cumsum()]), strict=True)
        sequences = ((q[:, :, a:b], k[:, :, c:d], v[:, :, c:d]) for (a, b), (c, d) in spans)
        return [np.concatenate([reference.attention(*each, causal=True)[0] for each in sequences], 2)]

    inputs = (q, k, v, None, lengths, None, None, None, offsets)
    return Question(plan_attention, inputs, _CAUSAL, answer, restriction=ANY_SIZE)


def _two_results() -> Question:
    (a, b), (a_lse, b_lse) = waves(2, 5, 7, 40), 3 + waves(2, 5, 7)
    return Question(plan_merge, (a, a_lse, b, b_lse), None, lambda: reference.merge_attention(a, a_lse, b, b_lse))


def _append(tokens: int) -> Question:
    """With many tokens, a second kernel advances the lengths."""
    caches, (k, v), lengths = _halves(2, 2, 2, 40, 64), waves(2, 2, 2, tokens, 64), integers(3, 11)

    def answer() -> Results:
        keys, values = caches.astype(np.float64)
        for row, first in enumerate(lengths):
            keys[row, :, first : first + tokens], values[row, :, first : first + tokens] = k[row], v[row]
        return keys, values, lengths + tokens

    inputs = (*caches, k, v, lengths, integers(0, 0), None)
    return Question(plan_append, inputs, (None, False), answer, updated=(0, 1, LENGTHS_SLOT))


def _step() -> Question:
    """It turns q and k as a model does. The cache is long enough for several workgroups to share a head."""
    heads, length = 4, 700
    (q, k, v), caches = _halves(3, 1, heads, 1, 64, size=2), _halves(2, 1, heads, 1024, 64)
    cos, sin = waves(2, 1, 1, 1, 64)

    def answer() -> Results:
        keys, values = caches.astype(np.float64)
        turned, keys[:, :, length : length + 1] = small.rotate(np.stack([q, k]), cos, sin)
        values[:, :, length : length + 1] = v
        result, _ = reference.attention(turned, keys[:, :, : length + 1], values[:, :, : length + 1])
        return result, keys, values, integers(length + 1)

    counters = integers(length), integers(0, 0), np.zeros((1, 1 + heads * MOST_GROUP), np.int32)
    inputs = (q, k, v, *caches, *counters, None, cos, sin)
    absent = (None,) * (len(SLOTS) - len(inputs))
    updated = SLOTS["k_cache"], SLOTS["v_cache"], SLOTS["lengths"]
    return Question(_plan_step, inputs + absent, None, answer, updated=updated)


def _plan_step(caps: Caps, *arguments: object) -> Plan:
    given, options = StepOperands._make(arguments[: len(SLOTS)]), StepOptions(_CAUSAL, turned=64)
    if not (stepping := stepping_for(caps, given, options)):
        raise UnsupportedError(f"{caps.name} cannot run attention_step")
    return plan_step(caps, *given, None, False, (stepping, options))


QUESTIONS: Questions = {
    "mask_ranges": _masked,
    "attention_schedule": _ragged,
    "attention_merge": _ragged,
    "merge_two": _two_results,
    "kv_append": partial(_append, 3),
    "kv_advance": partial(_append, 20),
    "attention_step": _step,
}
