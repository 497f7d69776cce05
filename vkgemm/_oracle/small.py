"""The right answers for the small operations and the optimizer, in float64 NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vkgemm._weights.quantized import Quantized, dequantize


def _wide(values: ArrayLike) -> NDArray[np.float64]:
    return np.asarray(values).astype(np.float64)


def rms_norm(x: ArrayLike, weight: ArrayLike, eps: float = 1e-5, residual: ArrayLike = 0) -> NDArray[np.float64]:
    x = _wide(x)
    return np.asarray(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * _wide(weight) + _wide(residual))


def rotate(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    rotary_dim: int | None = None,
    norm: ArrayLike | None = None,
    norm_eps: float = 1e-5,
) -> NDArray[np.float64]:
    x, width = _wide(x) if norm is None else rms_norm(x, norm, norm_eps), np.shape(cos)[-1]
    turned = rotary_dim or width
    cos, sin = (np.tile(_wide(each), turned // width) for each in (cos, sin))
    first, second = np.split(x[..., :turned], 2, axis=-1)
    return np.concatenate([x[..., :turned] * cos + np.concatenate([-second, first], -1) * sin, x[..., turned:]], -1)


def gated_rms_norm(
    x: NDArray[np.floating],
    gate: NDArray[np.floating],
    weight: NDArray[np.floating],
    eps: float = 1e-5,
    *,
    gate_first: bool = False,
) -> NDArray[np.float64]:
    return rms_norm(swiglu(gate, x), weight, eps) if gate_first else swiglu(gate, rms_norm(x, weight, eps))


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    base: float = 10000.0,
    style: str = "adjacent",
    factors: ArrayLike | None = None,
) -> NDArray[np.float64]:
    x, positions = _wide(x), _wide(positions)
    half = x.shape[-1] // 2
    if (x.ndim, positions.ndim) == (4, 2):
        positions = positions[:, None]
    frequencies = base ** (-np.arange(half) / half) / (1.0 if factors is None else _wide(factors))
    real, imaginary = (
        (np.s_[..., ::2], np.s_[..., 1::2]) if style == "adjacent" else (np.s_[..., :half], np.s_[..., half:])
    )
    turned = (x[real] + 1j * x[imaginary]) * np.exp(1j * positions[..., None] * frequencies)
    result = np.empty_like(x)
    result[real], result[imaginary] = turned.real, turned.imag
    return result


def swiglu(gate: ArrayLike, up: ArrayLike, activation: str = "silu") -> NDArray[np.float64]:
    gate = _wide(gate)
    if activation == "gelu_tanh":
        return np.asarray(gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * _wide(up))
    with np.errstate(over="ignore"):
        return np.asarray((gate if activation == "silu" else 1) / (1 + np.exp(-gate)) * _wide(up))


def add(a: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    return np.asarray(_wide(a) + _wide(b))


def embedding(w: Quantized | NDArray[Any], ids: ArrayLike) -> NDArray[np.float64]:
    """An id out of range gives zeros."""
    table, ids = _wide(dequantize(w, np.float64)), np.asarray(ids)
    valid = (ids >= 0) & (ids < len(table))
    return np.where(valid[..., None], table[np.where(valid, ids, 0)], 0.0)


def topk_softmax(logits: ArrayLike, k: int) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    logits = _wide(logits)
    ids = np.argsort(-logits, axis=-1, kind="stable")[..., :k]
    chosen = np.take_along_axis(logits, ids, axis=-1)
    weights = np.exp(chosen - chosen[..., :1])
    return weights / weights.sum(axis=-1, keepdims=True), ids.astype(np.int32)


def moe_route(
    logits: ArrayLike,
    k: int,
    *,
    scoring: str,
    bias: ArrayLike | None,
    groups: int,
    top_groups: int,
    group_top: int,
    normalize: bool,
    eps: float,
    scale: float,
    expert_scales: ArrayLike | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    powers = np.exp(_wide(logits))
    scores = powers / (1 + powers if scoring == "sigmoid" else powers.sum(-1, keepdims=True))
    choice = (scores + (0 if bias is None else _wide(bias))).reshape(*scores.shape[:-1], groups, -1)
    group_scores = np.sort(choice)[..., -group_top:].sum(-1)
    is_offered = np.argsort(np.argsort(-group_scores, kind="stable")) < top_groups
    ids = np.argsort(-np.where(is_offered[..., None], choice, -np.inf).reshape(scores.shape), kind="stable")[..., :k]
    weights = np.take_along_axis(scores, ids, axis=-1)
    scales = scale * (1 if expert_scales is None else _wide(expert_scales)[ids])
    return scales * weights / (weights.sum(-1, keepdims=True) + eps if normalize else 1), ids.astype(np.int32)


def adamw_step(
    params: ArrayLike,
    grads: ArrayLike,
    m: ArrayLike,
    v: ArrayLike,
    *,
    step: int,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> tuple[NDArray[np.float64], ...]:
    """The new params, m and v, by PyTorch's formula."""
    grads = _wide(grads)
    m = betas[0] * _wide(m) + (1 - betas[0]) * grads
    v = betas[1] * _wide(v) + (1 - betas[1]) * grads * grads
    change = lr / (1 - betas[0] ** step) * m / (np.sqrt(v / (1 - betas[1] ** step)) + eps)
    return _wide(params) * (1 - lr * weight_decay) - change, m, v


def sampling_odds(
    logits: ArrayLike,
    *,
    temperature: float = 1,
    top_k: int = 0,
    top_p: float = 1,
    min_p: float = 0,
    history: ArrayLike = (),
    repetition_penalty: float = 1,
    frequency_penalty: float = 0,
    presence_penalty: float = 0,
) -> NDArray[np.float64]:
    """Each token's chance, for one row and a temperature above 0."""
    x, seen = np.asarray(logits, np.float64), np.asarray(history, int)
    counts = np.bincount(seen[(seen >= 0) & (seen < len(x))], minlength=len(x))
    lowered = np.where(x > 0, x / repetition_penalty, x * repetition_penalty)
    x = np.where(counts, lowered - counts * frequency_penalty - presence_penalty, x)
    weights = np.exp((x - x.max()) / temperature)
    if 0 < top_k < len(x):
        weights *= x >= np.sort(x)[-top_k]
    if top_p < 1:
        falling = np.sort(weights)[::-1]
        weights *= weights >= falling[np.searchsorted(falling.cumsum(), top_p * falling.sum())]
    weights *= weights >= min_p
    return np.asarray(weights / weights.sum())
