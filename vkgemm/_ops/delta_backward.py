"""The backward pass of `gated_delta_rule`. It keeps no token's state, and so runs through the tokens four times.

With S the state after a token's decay, the token adds `outer(k, beta * r)`, where `r = v - k @ S`. G is the gradient of
the state. The columns of S and G never meet, and nor do their rows once r and v's gradient are known. So one scan along
the columns of S finds r, one back along those of G finds v's gradient, and two along the rows find those of q and k.

A scan leaves out each token's own term. Under a fast decay those would cancel in g's gradient, and take its digits.
"""

from typing import NamedTuple

import numpy as np

from vkgemm._engine.array import Array, asarray, zeros
from vkgemm._ops.call import Call
from vkgemm._ops.general.along_lines import norm_backward
from vkgemm._ops.general.elementwise import rsqrt
from vkgemm._ops.general.expression import defer
from vkgemm._ops.general.reductions import cumulative_sum, vecdot
from vkgemm._plan.recurrent.delta_backward import OP, OPERANDS, plan_delta_scan

NORM_EPS = 1e-6  # as in shaders/recurrent/gates.glsl


class Operands(NamedTuple):
    """Those of `gated_delta_rule`, or their gradients."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    state: Array


def gated_delta_rule_backward(dy: Array, d_state: Array | None, given: Operands, normalize_qk: bool) -> Operands:
    """From the gradients of its result and of its last state. It had the usual scale, and some tokens in each row."""
    v, beta, state = given.v, given.beta, given.state
    heads, scale = v.shape[2], given.q.shape[3] ** -0.5
    q, k = (_for_each_head(each, heads, gain, normalize_qk) for each, gain in ((given.q, scale), (given.k, 1.0)))
    dy, d_last = asarray(dy, np.float32), zeros(state.shape, device=state.device) if d_state is None else d_state

    def scan(start: Array, **named: Array) -> tuple[Array, ...]:
        named |= {"g": given.g, "beta": beta}
        results: tuple[Array, ...] = Call(OP, plan_delta_scan, (start, *map(named.get, OPERANDS)), None, None).run()
        return results

    rates, values = beta[..., None], asarray(v, np.float32)
    last, recalled = scan(state, b=k, z=values)
    minus_own = dy * -vecdot(q, k)[..., None]  # of the gradient of `beta * r`, through the token's own answer
    d_first, later = scan(d_last, a=q, b=k, x=dy, z=minus_own)
    residuals, minus_du = values - recalled, minus_own - later
    d_beta, changes, minus_dv = -vecdot(residuals, minus_du), residuals * rates, minus_du * rates
    # g's gradient is the sum of G * S, which each token changes by so much.
    steps = (vecdot(minus_own, recalled) - vecdot(values, later)) * beta
    del values, recalled, minus_own, later, residuals, minus_du
    _, dk, dq = scan(state.mT, a=dy, b=minus_dv, c=changes, z=k)
    steps += vecdot(q, dq)
    own = defer(vecdot(changes, dy)[..., None])
    dq = (own * k + dq).evaluate()
    dk = (own * q + dk + scan(d_last.mT, a=dy, b=changes, c=minus_dv, x=q, z=k)[1]).evaluate()
    if d_state is not None:
        steps[:, -1] += (last * d_state).sum((2, 3))
    dg = cumulative_sum(steps[:, ::-1], axis=1)[:, ::-1]
    return Operands(
        _of_given_heads(dq, given.q, scale, normalize_qk),
        _of_given_heads(dk, given.k, 1.0, normalize_qk),
        (-defer(minus_dv)).astype(v.dtype).evaluate(),
        dg.astype(given.g.dtype),
        asarray(d_beta, beta.dtype),
        d_first,
    )


def _for_each_head(x: Array, heads: int, gain: float, normalizes: bool) -> Array:
    """Queries or keys as the state meets them, in float32."""
    batch, tokens, own_heads, size = x.shape
    wide = defer(x[:, :, :, None]).astype(np.float32) * gain
    if normalizes:
        wide = wide * rsqrt(defer(vecdot(x, x, dtype=np.float32)[..., None, None]) + NORM_EPS)
    repeated: Array = (wide + zeros((heads // own_heads, 1), device=x.device)).evaluate()
    return repeated.reshape(batch, tokens, heads, size)


def _of_given_heads(gradient: Array, x: Array, gain: float, normalizes: bool) -> Array:
    """Takes a gradient back through `_for_each_head`."""
    size = x.shape[3]
    gradient = gradient if gradient.shape == x.shape else gradient.reshape(*x.shape[:3], -1, size).sum(3)
    if not normalizes:
        return asarray(gradient * gain, x.dtype)
    # A unit vector is an RMS norm, over the root of its size.
    rows = (gradient * (gain * size**-0.5)).reshape(-1, size)
    return norm_backward(rows, x.reshape(-1, size), None, NORM_EPS / size, False)[0].reshape(x.shape)
