"""The general operations that NumPy lacks, in float64, and SplitMix64."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]
_erf, _erfc = (np.vectorize(function, otypes=[np.float64]) for function in (math.erf, math.erfc))


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-x)))


# By the array API standard's names, which NumPy 1 has only in part.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "pow": np.power,
    "bitwise_invert": np.invert,
    "bitwise_left_shift": np.left_shift,
    "bitwise_right_shift": np.right_shift,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: np.maximum(x, 0),
    "erf": _erf,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
}


def elementwise(name: str, *operands: NDArray[Any]) -> NDArray[Any]:
    """Floats are widened to float64, and integers stay as they are."""
    function = _ELEMENTWISE.get(name) or getattr(np, name)
    with np.errstate(all="ignore"):
        return np.asarray(function(*(x if x.dtype.kind in "iub" else x.astype(np.float64) for x in operands)))


def log_softmax(x: Floats, axis: int = -1) -> Floats:
    with np.errstate(all="ignore"):
        lowered = x.astype(np.float64) - x.astype(np.float64).max(axis, keepdims=True)
        return np.asarray(lowered - np.log(np.exp(lowered).sum(axis, keepdims=True)))


def softmax(x: Floats, axis: int = -1) -> Floats:
    return np.asarray(np.exp(log_softmax(x, axis)))


def layer_norm(x: Floats, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Floats:
    axes = tuple(range(-max(np.ndim(weight), np.ndim(bias), 1), 0))
    x, weight, bias = (
        np.asarray(absent if each is None else each).astype(np.float64)
        for each, absent in ((x, 0), (weight, 1), (bias, 0))
    )
    with np.errstate(all="ignore"):
        return np.asarray((x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps) * weight + bias)


def norm_backward(dy: Floats, x: Floats, weight: Floats, eps: float, is_centred: bool) -> tuple[Floats, Floats]:
    """The gradient of x through a layer norm or an RMS norm of its rows, and the normed x."""
    x, weighed = x.astype(np.float64), dy.astype(np.float64) * weight.astype(np.float64)
    x = x - x.mean(-1, keepdims=True) * is_centred
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    dx = scale * weighed - scale**3 * x * (weighed * x).mean(-1, keepdims=True)
    return dx - dx.mean(-1, keepdims=True) * is_centred, x * scale


def split_mix(state: int, count: int) -> NDArray[np.uint64]:
    """The scrambled values of `state`, and of the states that follow it."""
    bits = np.uint64(state % 2**64) + np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(bits ^ bits >> np.uint64(31))
