"""Questions for the kernels in shaders/rowwise/."""

import math
import struct
from functools import partial

import numpy as np

from vkgemm._engine.self_test_cases.question import ROWS, Question, Questions, Results, integers, shuffled, waves
from vkgemm._oracle import small
from vkgemm._plan.adamw import plan_adamw
from vkgemm._plan.copy import plan_copy
from vkgemm._plan.rowwise.elementwise import plan_rms_norm, plan_swiglu
from vkgemm._plan.rowwise.embedding import plan_embedding
from vkgemm._plan.rowwise.largest import plan_topk_softmax
from vkgemm._plan.rowwise.rope import Rotation, plan_rope
from vkgemm._plan.rowwise.rotate import plan_rotate
from vkgemm._plan.rowwise.sampling import plan_sample

WIDTH = 1000  # several subgroups share a row, and the last is not full


def _copy(is_transposed: bool) -> Question:
    x = waves(136, 40).T if is_transposed else waves(9, ROWS)
    return Question(plan_copy, (x,), "F16", lambda: [x])


def _swiglu() -> Question:
    gate, up = waves(2, 9, ROWS, size=3)
    return Question(plan_swiglu, (gate, up), None, lambda: [small.swiglu(gate, up)])


def _embedding() -> Question:
    ids, w = integers(3, 0, 19, 3, 7), waves(20, ROWS, dtype=np.float16)
    return Question(plan_embedding, (ids, w), None, lambda: [w[ids]])


def _rms_norm() -> Question:
    x, weight = waves(5, WIDTH), waves(WIDTH) + 2
    return Question(plan_rms_norm, (x, weight, None), (None, 1e-5), lambda: [small.rms_norm(x, weight)])


def _rope() -> Question:
    x, positions = waves(2, 5, 64), integers(0, 1, 7, 300, 20_000)
    options = (Rotation(1e4, "neox"), None)
    return Question(plan_rope, (x, positions, None), options, lambda: [small.rope(x, positions, style="neox")])


def _rotate() -> Question:
    x, (cos, sin), norm = waves(2, 5, 64), waves(2, 5, 64), waves(64) + 2
    options = (None, 1e-5, None)
    return Question(plan_rotate, (x, cos, sin, norm), options, lambda: [small.rotate(x, cos, sin, norm=norm)])


def _largest(width: int) -> Question:
    """The router takes a short row. A long one goes in segments, whose best meet in a second pass."""
    logits = shuffled(5, width)
    return Question(plan_topk_softmax, (logits,), 4, lambda: small.topk_softmax(logits, 4))


def _sample(is_penalized: bool) -> Question:
    """Each row has another way to leave one token to draw. A penalty rules out the likeliest, which was seen."""
    logits = shuffled(4, 40_000)
    second, first = np.argsort(logits)[:, -2:].T.astype(np.int32)
    temperature, top_p, min_p = np.array([[0, 1, 1, 1e-3], [1, 1, 1e-6, 1], [0, 0, 0, 0.9]], np.float32)
    drawing = (temperature, integers(0, 1, 0, 0), top_p, min_p, struct.pack("<i", 7), struct.pack("<i", 0))
    penalties = (struct.pack("<f", each) for each in (1.5, 0.5, 0.5))
    inputs = (logits, first[:, None] if is_penalized else None, *drawing, *penalties)
    return Question(plan_sample, inputs, None, lambda: [second if is_penalized else first])


def _adamw() -> Question:
    (params, grads, m), v, lr, beta, eps = waves(3, 9, 35), waves(9, 35) + 2, 0.5, 0.9, 1e-8
    pairs = (lr, 1), (1 - beta, 1 - beta), (math.log(beta), math.log(beta)), (eps, 0)
    numbers = (struct.pack("<I", 3), bytes(8), *(struct.pack("<2f", *pair) for pair in pairs))

    def answer() -> Results:
        return small.adamw_step(params, grads, m, v, step=3, lr=lr, betas=(beta, beta), eps=eps)

    return Question(plan_adamw, (params, grads, m, v, *numbers), None, answer, updated=(0, 2, 3))


QUESTIONS: Questions = {
    "copy": partial(_copy, is_transposed=False),
    "transpose": partial(_copy, is_transposed=True),
    "elementwise": _swiglu,
    "gather_rows": _embedding,
    "rms_norm": _rms_norm,
    "rope": _rope,
    "rotate": _rotate,
    "router": partial(_largest, 60),
    "top_keys": partial(_largest, 9000),
    "sample": partial(_sample, is_penalized=False),
    "penalize": partial(_sample, is_penalized=True),
    "adamw": _adamw,
}
