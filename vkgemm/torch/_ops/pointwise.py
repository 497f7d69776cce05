"""The elementwise operators. A row serves every overload of its name, in place and with `out=` too."""

import math
from typing import Any

import vkgemm as vg
from vkgemm.torch._dispatch.pointwise import Pointwise


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _is_float(*operands: Any) -> bool:
    return any(each.dtype.kind not in "iub" for each in operands if hasattr(each, "dtype"))


def _fmod(a: Any, b: Any, /) -> Any:
    if _is_float(a, b):
        rest = abs(a) % abs(b)
        return vg.where(a < 0, -rest, rest)
    rest = a % b
    return vg.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _divide(a: Any, b: Any, /, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return vg.trunc(a / b) if _is_float(a, b) else (a - _fmod(a, b)) // b
    return a // b if rounding_mode == "floor" else a / b


def _power(a: Any, b: Any, /) -> Any:
    if isinstance(b, int | float) and b in (0.5, -0.5):  # PyTorch takes these as roots, which differ at -inf
        return vg.sqrt(a) if b > 0 else vg.rsqrt(a)
    return a * a if isinstance(b, int | float) and b == 2 else a**b


def _lerp(a: Any, b: Any, weight: Any, /) -> Any:
    if isinstance(weight, int | float):
        return a + (b - a) * weight if abs(weight) < 0.5 else b - (b - a) * (1 - weight)
    return vg.where(abs(weight) < 0.5, a + (b - a) * weight, b - (b - a) * (1 - weight))


def _silu_backward(gradient: Any, x: Any, /) -> Any:
    gate = vg.sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


def _gelu_backward(gradient: Any, x: Any, /, approximate: str = "none") -> Any:
    square = x * x
    if approximate == "none":
        return gradient * (vg.erf(x * 0.5**0.5) * 0.5 + 0.5 + x * vg.exp(square * -0.5) * (2 * math.pi) ** -0.5)
    first, third = 2 * (2 / math.pi) ** 0.5, 2 * (2 / math.pi) ** 0.5 * 0.044715
    gate = vg.sigmoid(x * (square * third + first))
    return gradient * gate * (1 + x * (1 - gate) * (square * (3 * third) + first))


def _unary(name: str, **options: Any) -> Pointwise:
    return Pointwise(lambda x, /: getattr(vg, name)(x), **options)


def _binary(name: str, **options: Any) -> Pointwise:
    return Pointwise(lambda a, b, /: getattr(vg, name)(a, b), **options)


_ON_FLOATS = "sqrt rsqrt reciprocal exp expm1 log log1p log2 log10 erf sigmoid silu sin cos tan asin acos atan"
_ON_FLOATS += " sinh cosh tanh asinh acosh atanh"
_EXACT = {name: name for name in ("abs", "floor", "ceil", "round", "trunc", "relu", "isnan", "logical_not")}
_EXACT |= {"neg": "negative", "bitwise_not": "bitwise_invert"}
_EXACT_PAIRS = {name: name for name in ("maximum", "minimum", "bitwise_left_shift", "bitwise_right_shift")}
_EXACT_PAIRS |= {f"{kind}_{name}": f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor")}
_EXACT_PAIRS |= {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_EXACT_PAIRS |= {"ge": "greater_equal", "clamp_min": "maximum", "clamp_max": "minimum"}

# A function of one step is computed in float32 whatever its type, so it needs no widening.
POINTWISE = {
    **{name: _unary(name, widens=False) for name in _ON_FLOATS.split()},
    **{name: _unary(ours, widens=False) for name, ours in _EXACT.items()},
    **{name: _binary(ours, widens=False) for name, ours in _EXACT_PAIRS.items()},
    "add": Pointwise(lambda a, b, /, alpha=1: a + _scaled(b, alpha)),
    "sub": Pointwise(lambda a, b, /, alpha=1: a - _scaled(b, alpha)),
    "rsub": Pointwise(lambda a, b, /, alpha=1: b - _scaled(a, alpha)),
    "mul": _binary("multiply"),
    "div": Pointwise(_divide),
    "floor_divide": _binary("floor_divide"),
    "remainder": _binary("remainder"),
    "fmod": Pointwise(_fmod),
    "pow": Pointwise(_power),
    "atan2": _binary("atan2"),
    "exp2": Pointwise(lambda x, /: 2.0**x),
    "fmax": Pointwise(lambda a, b, /: vg.where((a >= b) | (b != b), a, b), widens=False),
    "fmin": Pointwise(lambda a, b, /: vg.where((a <= b) | (b != b), a, b), widens=False),
    "silu_backward": Pointwise(_silu_backward),
    "gelu_backward": Pointwise(_gelu_backward),
    "sign": Pointwise(lambda x, /: vg.where(vg.isnan(x), 0, vg.sign(x)), widens=False),
    "clamp": Pointwise(lambda x, low=None, high=None, /: vg.clip(x, low, high)),
    "lerp": Pointwise(_lerp),
    "addcmul": Pointwise(lambda x, a, b, /, value=1: x + _scaled(a, value) * b),
    "addcdiv": Pointwise(lambda x, a, b, /, value=1: x + _scaled(a, value) / b),
    "where": Pointwise(lambda condition, a, b, /: vg.where(condition, a, b), widens=False, conditions=(0,)),
    "gelu": Pointwise(lambda x, /, approximate="none": vg.gelu(x, approximate=approximate), widens=False),
    "tanh_backward": Pointwise(lambda gradient, y, /: gradient * (1 - y * y)),
    "sigmoid_backward": Pointwise(lambda gradient, y, /: gradient * (1 - y) * y),
    "threshold_backward": Pointwise(lambda gradient, x, /, threshold: vg.where(x <= threshold, 0, gradient)),
}
