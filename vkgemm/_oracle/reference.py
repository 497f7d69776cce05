"""The right answers, in float64 NumPy on the weights as the host decodes them, and the measure of error."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vkgemm._weights.quantized import Quantized, dequantize

SCALE_BLOCK = 128  # the side of the blocks that scaled_mm's scales cover
_DECODED_WEIGHTS = 1 << 22  # held at once, so that a large matrix is never whole in float64
_SCORES = 1 << 22  # likewise


def _gelu(x: NDArray[Any]) -> NDArray[Any]:
    # erfc keeps its accuracy in the negative tail, where 1 + erf cancels.
    tails = np.fromiter(map(math.erfc, (-x / math.sqrt(2)).ravel().tolist()), np.float64, x.size)
    return np.asarray(0.5 * x * tails.reshape(x.shape))


ACTIVATIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def linear(
    x: ArrayLike,
    w: Quantized | NDArray[Any],
    bias: ArrayLike | None = None,
    activation: str | None = None,
    residual: ArrayLike | None = None,
) -> NDArray[np.float64]:
    """`activation(x @ w.T + bias) + residual`, for `x [..., k]` and `w [n, k]`."""
    n, k = w.shape
    step = max(1, _DECODED_WEIGHTS // max(1, k))
    with np.errstate(all="ignore"):
        wide = np.asarray(x, np.float64)
        y: NDArray[Any] = np.empty((*wide.shape[:-1], n))
        for first in range(0, n, step):
            y[..., first : first + step] = wide @ dequantize(w[first : first + step], np.float64).T
        if bias is not None:
            y += np.asarray(bias, np.float64)
        if activation is not None:
            y = ACTIVATIONS[activation](y)
        if residual is not None:
            y += np.asarray(residual, np.float64)
    return y


def matmul(a: ArrayLike, b: Quantized | ArrayLike) -> NDArray[np.float64]:
    """`a @ b`, by NumPy's rule."""
    with np.errstate(all="ignore"):
        return np.asarray(np.asarray(a, np.float64) @ dequantize(b, np.float64))


def moe_linear(
    x: ArrayLike,
    w: Quantized | NDArray[Any],
    expert_ids: ArrayLike,
    weights: ArrayLike | None = None,
    bias: ArrayLike | None = None,
) -> NDArray[np.float64]:
    """`[t, top, n]`, or with `weights` its sum over `top`. An id that names no expert adds nothing."""
    rows, ids, (experts, n, k) = np.asarray(x), np.asarray(expert_ids), w.shape
    rows = np.broadcast_to(rows[:, None] if rows.ndim == 2 else rows, (*ids.shape, k))
    y = np.zeros((*ids.shape, n))
    is_known = (ids >= 0) & (ids < experts)
    for expert in np.unique(ids[is_known]).tolist():
        y[ids == expert] = linear(rows[ids == expert], w[expert], None if bias is None else np.asarray(bias)[expert])
    return (
        y
        if weights is None
        else np.asarray(np.einsum("tj,tjn->tn", np.where(is_known, np.asarray(weights, np.float64), 0), y))
    )


def scaled_mm(a: ArrayLike, b: Quantized | ArrayLike, a_scale: ArrayLike, b_scale: ArrayLike) -> NDArray[np.float64]:
    """`(a * a_scale) @ (b * b_scale).T`, for `a [m, k]` and `b [n, k]`. Sums of integers are exact."""
    left, right = np.asarray(a).astype(np.float64), b if isinstance(b, Quantized) else np.asarray(b)
    (m, k), n = left.shape, right.shape[0]
    a_scales, b_scales = _scale_of_each_row(a_scale, m), _scale_of_each_row(b_scale, n)
    y = np.empty((m, n))
    step = max(1, _DECODED_WEIGHTS // max(1, k))
    with np.errstate(all="ignore"):
        left, a_factors = _scaled_in_blocks(left, a_scales)
        for first in range(0, n, step):
            rows = slice(first, first + step)
            weights, b_factors = _scaled_in_blocks(dequantize(right[rows], np.float64), b_scales[rows])
            y[:, rows] = left @ weights.T * a_factors * b_factors.T
    return y


def _scale_of_each_row(scale: ArrayLike, rows: int) -> NDArray[Any]:
    """`[rows, 1]` or `[rows, blocks]`."""
    scales = np.atleast_2d(np.asarray(scale).astype(np.float64))
    if len(scales) in (1, rows):
        return np.broadcast_to(scales, (rows, scales.shape[1]))
    return scales.repeat(SCALE_BLOCK, axis=0)[:rows]


def _scaled_in_blocks(values: NDArray[Any], scales: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The values, and a factor for each row. A row's one scale waits until after the sum, which keeps that exact."""
    if scales.shape[1] == 1:
        return values, scales
    return values * scales.repeat(SCALE_BLOCK, axis=1)[:, : values.shape[1]], np.ones((len(values), 1))


def attention(
    q: ArrayLike,
    k: Quantized | ArrayLike,
    v: Quantized | ArrayLike,
    *,
    scale: float | None = None,
    mask: ArrayLike | None = None,
    causal: bool | str = False,
    window: tuple[int | None, int | None] | None = None,
    kv_lengths: ArrayLike | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The output `[b, hq, lq, dv]` and the log-sum-exp `[b, hq, lq]`."""
    with np.errstate(all="ignore"):
        queries, keys, values = np.asarray(q, np.float64), dequantize(k, np.float64), dequantize(v, np.float64)
        (batch, heads, lq, d), (_, kv_heads, lk, dv) = queries.shape, values.shape
        lengths = np.broadcast_to(lk if kv_lengths is None else kv_lengths, batch)
        slopes = np.broadcast_to(np.asarray(0 if alibi_slopes is None else alibi_slopes, np.float64), (batch, heads))
        sink_logits = np.broadcast_to(np.asarray(-np.inf if sinks is None else sinks, np.float64), heads)
        masks = None if mask is None else np.broadcast_to(np.asarray(mask), (batch, heads, lq, lk))
        left, right = (math.inf if side is None else side for side in window or (None, None))
        out, lse = np.empty((batch, heads, lq, dv)), np.empty((batch, heads, lq))
        step = max(1, _SCORES // max(1, lk))
        for b, head, first in itertools.product(range(batch), range(heads), range(0, lq, step)):
            rows, length, kv_head = slice(first, first + step), int(lengths[b]), head // (heads // kv_heads)
            positions = np.arange(lq)[rows] + (0 if causal == "upper_left" else length - lq)
            ahead = np.arange(length) - positions[:, None]
            logits = queries[b, head, rows] @ keys[b, kv_head, :length].T * (d**-0.5 if scale is None else scale)
            if softcap:
                logits = softcap * np.tanh(logits / softcap)
            if alibi_slopes is not None:
                logits -= slopes[b, head] * np.abs(ahead)
            if masks is not None:
                part = masks[b, head, rows, :length]
                logits = np.where(part, logits, -np.inf) if part.dtype == bool else logits + part.astype(np.float64)
            logits[(ahead < -left) | (ahead > (0 if causal else right))] = -np.inf
            weights, lse[b, head, rows] = _softmax(logits, sink_logits[head])
            out[b, head, rows] = weights @ values[b, kv_head, :length]
    return out, lse


def attention_backward(
    grad_out: ArrayLike, q: ArrayLike, k: ArrayLike, v: ArrayLike, **options: Any
) -> list[NDArray[Any]]:
    """The gradients of q, k and v. For v = I, `attention` gives its weights."""
    dy, q, k, v = (np.asarray(each, np.float64) for each in (grad_out, q, k, v))
    (batch, heads, _, d), (_, kv_heads, lk, _) = q.shape, k.shape
    weights, _ = attention(q, k, np.broadcast_to(np.eye(lk), (batch, kv_heads, lk, lk)), **options)
    keys, values = (np.repeat(each, heads // kv_heads, 1) for each in (k, v))
    with np.errstate(all="ignore"):
        d_weights = dy @ values.swapaxes(2, 3)
        d_scores = weights * (d_weights - (weights * d_weights).sum(3, keepdims=True)) * options.get("scale", d**-0.5)
        if cap := options.get("softcap"):
            d_scores /= np.cosh(q @ keys.swapaxes(2, 3) * options.get("scale", d**-0.5) / cap) ** 2
        dk, dv = d_scores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ dy
        return [d_scores @ keys, *(each.reshape(batch, kv_heads, -1, *each.shape[2:]).sum(2) for each in (dk, dv))]


def merge_attention(
    out_a: ArrayLike, lse_a: ArrayLike, out_b: ArrayLike, lse_b: ArrayLike
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    with np.errstate(all="ignore"):
        weights, lse = _softmax(np.stack([np.asarray(each, np.float64) for each in (lse_a, lse_b)], -1), -math.inf)
        return weights[..., :1] * np.asarray(out_a, np.float64) + weights[..., 1:] * np.asarray(out_b, np.float64), lse


def _softmax(logits: NDArray[Any], sink: float) -> tuple[NDArray[Any], NDArray[Any]]:
    """The weights and the log-sum-exp of each row: zeros and -inf where all is masked."""
    peaks = logits.max(-1, initial=sink, keepdims=True)
    peaks[peaks == -np.inf] = 0
    weights = np.exp(logits - peaks)
    sums = weights.sum(-1, keepdims=True) + np.exp(sink - peaks)
    return weights / np.where(sums == 0, 1, sums), (peaks + np.log(sums))[..., 0]


def row_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The worst row's relative L2 error, along the last axis.

    It is infinite if the shapes differ, if NaN or infinity is in different places, or if a zero row is not zero.
    """
    found, wanted = (np.atleast_1d(np.asarray(values, np.float64)) for values in (actual, expected))
    if np.shape(actual) != np.shape(expected):
        return math.inf
    finite = np.isfinite(wanted)
    if not (np.array_equal(np.isfinite(found), finite) and np.array_equal(found[~finite], wanted[~finite], True)):
        return math.inf
    if not finite.all():
        found, wanted = np.where(finite, found, 0), np.where(finite, wanted, 0)
    errors, sizes = np.linalg.norm(found - wanted, axis=-1), np.linalg.norm(wanted, axis=-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.where(errors == 0, 0, errors / sizes).max(initial=0))
