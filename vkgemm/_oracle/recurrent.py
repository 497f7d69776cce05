"""Float64 answers for the recurrent layers. Each function gives the result and the new states."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._oracle.small import gated_rms_norm

Counts = Sequence[int] | None
Floats = NDArray[np.floating]
Wide = NDArray[np.float64]
Answer = tuple[Wide, Wide]


def _real_tokens(shape: tuple[int, ...], offsets: Counts, lengths: Counts) -> Iterator[tuple[int, int, int]]:
    """The sequence, row and token of each, in order."""
    if offsets is not None:
        for sequence in range(len(offsets) - 1):
            yield from ((sequence, 0, token) for token in range(offsets[sequence], offsets[sequence + 1]))
    else:
        for row in range(shape[0]):
            yield from ((row, row, token) for token in range(shape[1] if lengths is None else lengths[row]))


def gated_delta_rule(
    q: NDArray[Any],
    k: NDArray[Any],
    v: NDArray[Any],
    g: NDArray[Any],
    beta: NDArray[Any],
    state: NDArray[Any],
    *,
    offsets: Counts = None,
    lengths: Counts = None,
    scale: float | None = None,
    normalize_qk: bool = False,
) -> Answer:
    q, k, v, g, beta, state = (each.astype(np.float64) for each in (q, k, v, g, beta, state))
    if normalize_qk:
        q, k = (each / np.sqrt((each * each).sum(-1, keepdims=True) + 1e-6) for each in (q, k))
    q, k = (each.repeat(v.shape[2] // each.shape[2], axis=2) for each in (q, k))
    y = np.zeros(v.shape)
    for sequence, row, token in _real_tokens(v.shape, offsets, lengths):
        at, heads = (row, token), state[sequence]
        heads *= np.exp(g[at])[:, None, None]
        change = beta[at][:, None] * (v[at] - np.einsum("hk,hkv->hv", k[at], heads))
        heads += k[at][:, :, None] * change[:, None, :]
        y[at] = np.einsum("hk,hkv->hv", q[at], heads)
    return y * (q.shape[3] ** -0.5 if scale is None else scale), state


def gated_delta_rule_backward(
    dy: Floats, d_state: Floats, operands: Sequence[Floats], normalize_qk: bool
) -> list[Wide]:
    """The gradients of q, k, v, g, beta and the first state. It keeps every state, and undoes each step in turn."""
    given_q, given_k, v, g, beta, state = (each.astype(np.float64) for each in operands)
    group, scale = v.shape[2] // given_k.shape[2], given_k.shape[3] ** -0.5
    norms = [np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) ** normalize_qk for x in (given_q, given_k)]
    q, k = ((x / norm).repeat(group, 2) for x, norm in zip((given_q, given_k), norms, strict=True))
    steps = []
    for t in range(v.shape[1]):
        decayed = state * np.exp(g[:, t, :, None, None])
        residual = v[:, t] - np.einsum("bhk,bhkv->bhv", k[:, t], decayed)
        state = decayed + np.einsum("bhk,bh,bhv->bhkv", k[:, t], beta[:, t], residual)
        steps.append((t, decayed, residual, state))
    (dq, dk, dv, dg, d_beta), gradient = map(np.zeros_like, (q, k, v, g, beta)), d_state.astype(np.float64)
    for t, decayed, residual, state in reversed(steps):
        answer = scale * dy[:, t].astype(np.float64)
        dq[:, t] = np.einsum("bhkv,bhv->bhk", state, answer)
        gradient = gradient + q[:, t, :, :, None] * answer[:, :, None]
        d_change = np.einsum("bhk,bhkv->bhv", k[:, t], gradient)
        dv[:, t], d_beta[:, t] = beta[:, t, :, None] * d_change, (d_change * residual).sum(-1)
        dk[:, t] = np.einsum("bhkv,bh,bhv->bhk", gradient, beta[:, t], residual)
        dk[:, t] -= np.einsum("bhkv,bhv->bhk", decayed, dv[:, t])
        gradient = gradient - k[:, t, :, :, None] * dv[:, t, :, None]
        dg[:, t], gradient = (gradient * decayed).sum((2, 3)), gradient * np.exp(g[:, t, :, None, None])

    def of_given(found: Wide, x: Wide, norm: Wide) -> Wide:
        found = found.reshape(*x.shape[:3], group, -1).sum(3)
        return np.asarray(found / norm - normalize_qk * x * (found * x).sum(-1, keepdims=True) / norm**3)

    return [*map(of_given, (dq, dk), (given_q, given_k), norms), dv, dg, d_beta, gradient]


def causal_conv(
    x: NDArray[Any],
    weight: NDArray[Any],
    state: NDArray[Any],
    *,
    bias: NDArray[Any] | None = None,
    activation: str | None = None,
    offsets: Counts = None,
    lengths: Counts = None,
) -> Answer:
    x, weight, state = (each.astype(np.float64) for each in (x, weight, state))
    y = np.zeros(x.shape)
    for sequence, row, token in _real_tokens(x.shape, offsets, lengths):
        seen = np.column_stack([state[sequence], x[row, token]])
        y[row, token] = (seen[:, -weight.shape[1] :] * weight).sum(1) + (0 if bias is None else bias.astype(np.float64))
        state[sequence] = seen[:, 1:]
    return y * np.exp(-np.logaddexp(0, -y)) if activation == "silu" else y, state


def gated_delta_layer(
    x: Floats,
    z: Floats,
    a: Floats,
    b: Floats,
    conv_weight: Floats,
    rate: Floats,
    dt_bias: Floats,
    norm_weight: Floats,
    conv_state: Floats,
    state: Floats,
    *,
    conv_bias: Floats | None = None,
    eps: float = 1e-6,
    transpose_heads: bool = False,
    offsets: Counts = None,
    lengths: Counts = None,
) -> tuple[Wide, Wide, Wide]:
    (batch, tokens, heads, dv), dk = z.shape, state.shape[2]
    key_heads = (x.shape[2] - heads * dv) // (2 * dk)
    mixed, new_conv_state = causal_conv(
        x, conv_weight, conv_state, bias=conv_bias, activation="silu", offsets=offsets, lengths=lengths
    )
    q, k = np.split(mixed[..., : -heads * dv].reshape(batch, tokens, 2 * key_heads, dk), 2, axis=2)
    v = mixed[..., -heads * dv :].reshape(z.shape)
    g = rate.astype(np.float64) * np.logaddexp(0, a.astype(np.float64) + dt_bias.astype(np.float64))
    beta = np.exp(-np.logaddexp(0, -b.astype(np.float64)))
    answers, new_state = gated_delta_rule(q, k, v, g, beta, state, offsets=offsets, lengths=lengths, normalize_qk=True)
    y = gated_rms_norm(answers, z, norm_weight, eps)
    if transpose_heads:
        y = y.reshape(batch, tokens, key_heads, heads // key_heads, dv).swapaxes(2, 3).reshape(z.shape)
    return y, new_conv_state, new_state


def selective_scan(
    x: Floats,
    dt: Floats,
    a: Floats,
    b: Floats,
    c: Floats,
    state: Floats,
    *,
    d: Floats | None = None,
    dt_bias: Floats | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    offsets: Counts = None,
    lengths: Counts = None,
) -> Answer:
    inputs, new_state, heads = x.astype(np.float64), state.astype(np.float64), x.shape[2]
    steps = dt.astype(np.float64) + (0 if dt_bias is None else dt_bias.astype(np.float64))
    steps = np.clip(np.logaddexp(0, steps) if dt_softplus else steps, *(dt_limit or (-np.inf, np.inf)))
    rates = a.astype(np.float64).reshape(heads, 1, -1)
    writes, reads = (each.astype(np.float64).repeat(heads // each.shape[2], axis=2) for each in (b, c))
    skips, y = np.zeros(heads) if d is None else d.astype(np.float64), np.zeros(x.shape)
    for sequence, row, token in _real_tokens(x.shape, offsets, lengths):
        at, matrices = (row, token), new_state[sequence]
        matrices *= np.exp(steps[at][:, None, None] * rates)
        matrices += np.einsum("h,hp,hn->hpn", steps[at], inputs[at], writes[at])
        y[at] = np.einsum("hpn,hn->hp", matrices, reads[at]) + skips[:, None] * inputs[at]
    return y, new_state
