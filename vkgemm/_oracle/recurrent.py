"""Float64 answers for the recurrent layers. Each function gives the result and the new state."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Counts = Sequence[int] | None
Answer = tuple[NDArray[np.float64], NDArray[np.float64]]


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
