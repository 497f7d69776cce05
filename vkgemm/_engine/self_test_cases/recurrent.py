"""Questions for the recurrent layers' kernels. The answers hold the new states too."""

from functools import partial

import numpy as np

from vkgemm._engine.self_test_cases.question import ROWS, Question, Questions, Results, waves
from vkgemm._oracle import recurrent, small
from vkgemm._plan.recurrent.conv import plan_causal_conv
from vkgemm._plan.recurrent.delta_backward import plan_delta_scan
from vkgemm._plan.recurrent.delta_layer import Options as LayerOptions
from vkgemm._plan.recurrent.delta_layer import plan_delta_layer
from vkgemm._plan.recurrent.delta_rule import Options, plan_delta_rule
from vkgemm._plan.recurrent.gated_norm import plan_gated_norm
from vkgemm._plan.recurrent.selective_scan import plan_selective_scan


def delta_rule(scale: int) -> Question:
    """A state of 32 by 64, over a few chunks."""
    outer = (1, ROWS // 2 * scale, 2 * scale**2)
    (q, k), beta = waves(2, *outer, 32), waves(*outer) ** 2
    operands = (q, k, waves(*outer, 64), -beta[:, ::-1] / 8, beta, waves(1, outer[2], 32, 64))

    def answer() -> Results:
        return recurrent.gated_delta_rule(*operands, normalize_qk=True)

    return Question(plan_delta_rule, (*operands, None, None), Options(normalizes=True), answer, updated=(5,))


def _delta_backward() -> Question:
    """The scan that finds the state again. For queries that are the next keys, the rule tells what it will recall."""
    outer = (1, ROWS // 4, 2)
    k, v, beta, state = waves(*outer, 32) / 5, waves(*outer, 40), waves(*outer) ** 2, waves(1, 2, 32, 40)
    g = -beta[:, ::-1] / 8

    def answer() -> Results:
        recalled, last = recurrent.gated_delta_rule(np.roll(k, -1, 1), k, v, g, beta, state, scale=1)
        recalled = np.concatenate([np.einsum("bthk,bhkv->bthv", k[:, :1], state), recalled[:, :-1]], 1)
        return last, np.exp(g)[..., None] * recalled

    return Question(plan_delta_scan, (state, None, k, None, None, v, g, beta), None, answer)


def _delta_layer(tokens: int) -> Question:
    """One token is a single dispatch, and more take the layer's parts in turn."""
    rows, heads, size = 3, 2, 32
    channels, (a, b) = 3 * heads * size, waves(2, rows, tokens, heads)
    x, z, conv_weight = waves(rows, tokens, channels), waves(rows, tokens, heads, size), waves(channels, 4)
    states = waves(rows, channels, 3), waves(rows, heads, size, size)
    operands = (x, z, a, b, conv_weight, waves(heads) - 2, waves(heads), waves(size) + 2, *states)
    options, inputs = LayerOptions(1e-6, path="plain"), (*operands, None, None, None)
    return Question(plan_delta_layer, inputs, options, lambda: recurrent.gated_delta_layer(*operands), updated=(8, 9))


def _convolution() -> Question:
    operands, bias = (waves(2, 11, ROWS), waves(ROWS, 4), waves(2, ROWS, 3)), waves(ROWS)

    def answer() -> Results:
        return recurrent.causal_conv(*operands, bias=bias, activation="silu")

    return Question(plan_causal_conv, (*operands, bias, None, None), True, answer, updated=(2,))


def _selective_scan() -> Question:
    (b, c), (d, dt_bias) = waves(2, 2, 11, 1, 16), waves(2, 3)
    operands = (waves(2, 11, 3, 24), waves(2, 11, 3), waves(3) - 2, b, c, waves(2, 3, 24, 16))

    def answer() -> Results:
        return recurrent.selective_scan(*operands, d=d, dt_bias=dt_bias, dt_softplus=True)

    return Question(plan_selective_scan, (*operands, d, dt_bias, None, None), (True, None), answer, updated=(5,))


def _gated_norm() -> Question:
    (x, gate), weight = waves(2, 9, ROWS), waves(ROWS) + 2
    options = (None, 1e-5, False)
    return Question(plan_gated_norm, (x, gate, weight), options, lambda: [small.gated_rms_norm(x, gate, weight)])


QUESTIONS: Questions = {
    "delta_step": partial(_delta_layer, 1),
    "delta_gates": partial(_delta_layer, 5),
    "delta_backward": _delta_backward,
    "causal_conv": _convolution,
    "selective_scan": _selective_scan,
    "gated_norm": _gated_norm,
}
