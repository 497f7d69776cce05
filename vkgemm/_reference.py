"""The right answers, in float64 NumPy on the weights that the `gguf` package decodes, and the measure of error."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vkgemm._quantized import Quantized, dequantize

_DECODED_WEIGHTS = 1 << 22  # held at once, so that a large matrix is never whole in float64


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
