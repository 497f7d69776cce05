"""The elementwise operators. A row serves every overload of its name, in place and with `out=` too."""

import math
from collections.abc import Callable

import vkgemm as vg
from vkgemm._backend import Deferred
from vkgemm.torch._device.errors import require
from vkgemm.torch._dispatch.pointwise import Pointwise, Term

# `vg.where` gives whatever kind of array it is given. Here that is always a chain.
_where: Callable[[object, Term, Term], Deferred] = vg.where


def _scaled(x: Term, factor: float) -> Term:
    return x if factor == 1 else x * factor


def _is_float(*operands: Term) -> bool:
    return any(each.dtype.kind not in "iub" for each in operands if isinstance(each, Deferred))


def _is_bool(*operands: Term) -> bool:
    return any(each.dtype.kind == "b" for each in operands if isinstance(each, Deferred))


def _fmod(a: Term, b: Term, /) -> Term:
    if _is_float(a, b):
        rest: Term = vg.remainder(abs(a), abs(b))
        return _where(a < 0, -rest, rest)
    rest = a % b
    return _where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _divide(a: Term, b: Term, /, rounding_mode: str | None = None) -> Term:
    require(not rounding_mode or not _is_bool(a, b), "the device does not round a quotient of bool")
    if rounding_mode == "trunc":
        quotient: Term = vg.trunc(a / b) if _is_float(a, b) else (a - _fmod(a, b)) // b
        return quotient
    return a // b if rounding_mode == "floor" else a / b


def _power(a: Term, b: Term, /) -> Term:
    if isinstance(b, int | float) and b in (0.5, -0.5):  # PyTorch takes these as roots, which differ at -inf
        root: Term = vg.sqrt(a) if b > 0 else vg.rsqrt(a)
        return root
    require(not isinstance(b, int) or b >= 0 or _is_float(a), "an integer has no negative powers")
    return a * a if isinstance(b, int | float) and b == 2 else a**b


def _round(x: Deferred, /, decimals: int = 0) -> Term:
    require(not decimals, "the device rounds only to whole numbers")
    rounded: Deferred = vg.round(x)
    return rounded


def _softplus(x: Deferred, /, beta: float = 1, threshold: float = 20) -> Term:
    scaled = _scaled(x, beta)
    return _where(scaled > threshold, x, vg.log1p(vg.exp(scaled)) / beta if beta != 1 else vg.log1p(vg.exp(x)))


def _lerp(a: Term, b: Term, weight: Term, /) -> Term:
    if isinstance(weight, int | float):
        return a + (b - a) * weight if abs(weight) < 0.5 else b - (b - a) * (1 - weight)
    return _where(abs(weight) < 0.5, a + (b - a) * weight, b - (b - a) * (1 - weight))


def _silu_backward(gradient: Deferred, x: Deferred, /) -> Term:
    gate: Deferred = vg.sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


def _gelu_backward(gradient: Deferred, x: Deferred, /, approximate: str = "none") -> Term:
    square = x * x
    if approximate == "none":
        slope: Deferred = vg.erf(x * 0.5**0.5) * 0.5 + 0.5 + x * vg.exp(square * -0.5) / math.sqrt(2 * math.pi)
        return gradient * slope
    first, third = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715
    gate: Deferred = vg.sigmoid(x * (square * third + first))
    return gradient * gate * (1 + x * (1 - gate) * (square * (3 * third) + first))


_TAKES = {"negative": "if", **{f"bitwise_{name}": "bi" for name in ("and", "or", "xor", "invert")}}
_TAKES |= {"bitwise_left_shift": "i", "bitwise_right_shift": "i"}


def _unary(name: str, widens: bool = False) -> Pointwise:
    return Pointwise(lambda x, /: getattr(vg, name)(x), widens, takes=_TAKES.get(name, "bif"))


def _binary(name: str, widens: bool = False) -> Pointwise:
    return Pointwise(lambda a, b, /: getattr(vg, name)(a, b), widens, takes=_TAKES.get(name, "bif"))


_ON_FLOATS = "sqrt rsqrt reciprocal exp expm1 log log1p log2 log10 erf sigmoid silu sin cos tan asin acos atan"
_ON_FLOATS += " sinh cosh tanh asinh acosh atanh"
_EXACT = {name: name for name in ("abs", "floor", "ceil", "trunc", "relu", "isnan", "logical_not")}
_EXACT |= {"neg": "negative", "bitwise_not": "bitwise_invert"}
_EXACT_PAIRS = {name: name for name in ("maximum", "minimum", "bitwise_left_shift", "bitwise_right_shift")}
_EXACT_PAIRS |= {f"{kind}_{name}": f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor")}
_EXACT_PAIRS |= {f"__{i}{side[0]}shift__": f"bitwise_{side}_shift" for side in ("left", "right") for i in ("", "i")}
_EXACT_PAIRS |= {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_EXACT_PAIRS |= {"ge": "greater_equal", "clamp_min": "maximum", "clamp_max": "minimum"}

# A function of one step is computed in float32 whatever its type, so it needs no widening.
POINTWISE = {
    **{name: _unary(name) for name in _ON_FLOATS.split()},
    **{name: _unary(ours) for name, ours in _EXACT.items()},
    **{name: _binary(ours) for name, ours in _EXACT_PAIRS.items()},
    "add": Pointwise(lambda a, b, /, alpha=1: a + _scaled(b, alpha)),
    "sub": Pointwise(lambda a, b, /, alpha=1: a - _scaled(b, alpha), takes="if"),
    "rsub": Pointwise(lambda a, b, /, alpha=1: b - _scaled(a, alpha), takes="if"),
    "mul": _binary("multiply", widens=True),
    "div": Pointwise(_divide),
    "floor_divide": _binary("floor_divide", widens=True),
    "remainder": _binary("remainder", widens=True),
    "fmod": Pointwise(_fmod, takes="if"),
    "pow": Pointwise(_power),
    "round": Pointwise(_round, widens=False),
    "softplus": Pointwise(_softplus, takes="f"),
    "atan2": _binary("atan2", widens=True),
    "exp2": Pointwise(lambda x, /: 2.0**x),
    "fmax": Pointwise(lambda a, b, /: _where((a >= b) | (b != b), a, b), widens=False),
    "fmin": Pointwise(lambda a, b, /: _where((a <= b) | (b != b), a, b), widens=False),
    "silu_backward": Pointwise(_silu_backward),
    "gelu_backward": Pointwise(_gelu_backward),
    "sign": Pointwise(lambda x, /: _where(vg.isnan(x), 0, vg.sign(x)), widens=False, takes="if"),
    "clamp": Pointwise(lambda x, low=None, high=None, /: vg.clip(x, low, high)),
    "lerp": Pointwise(_lerp, takes="f"),
    "addcmul": Pointwise(lambda x, a, b, /, value=1: x + _scaled(a, value) * b),
    "addcdiv": Pointwise(lambda x, a, b, /, value=1: x + _scaled(a, value) / b),
    "where": Pointwise(lambda condition, a, b, /: _where(condition, a, b), widens=False, conditions=(0,)),
    "gelu": Pointwise(lambda x, /, approximate="none": vg.gelu(x, approximate=approximate), widens=False),
    "native_dropout_backward": Pointwise(lambda gradient, kept, /, scale: gradient * kept * scale, takes="f"),
    "tanh_backward": Pointwise(lambda gradient, y, /: gradient * (1 - y * y)),
    "sigmoid_backward": Pointwise(lambda gradient, y, /: gradient * (1 - y) * y),
    "threshold_backward": Pointwise(lambda gradient, x, /, threshold: _where(x <= threshold, 0, gradient)),
}
