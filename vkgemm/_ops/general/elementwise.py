"""The elementwise functions. Each is one step of a chain."""

from collections.abc import Callable
from typing import Any

from vkgemm._ops.call import operation
from vkgemm._ops.general.expression import apply, fuse


def _named(describe: Callable[..., Any], name: str, result: str) -> Callable[..., Any]:
    describe.__name__ = describe.__qualname__ = name
    describe.__doc__ = f"{result}, element by element."
    return operation(describe)


def _unary(name: str, result: str) -> Callable[..., Any]:
    def describe(x: Any, /, *, out: Any = None) -> Any:
        return apply(name, (x,), out)

    return _named(describe, name, result)


def _binary(name: str, result: str) -> Callable[..., Any]:
    def describe(a: Any, b: Any, /, *, out: Any = None) -> Any:
        return apply(name, (a, b), out)

    return _named(describe, name, result)


subtract = _binary("subtract", "`a - b`")
multiply = _binary("multiply", "`a * b`")
divide = _binary("divide", "`a / b`")
floor_divide = _binary("floor_divide", "`a // b`")
remainder = _binary("remainder", "`a % b`, which has b's sign")
pow = _binary("pow", "`a ** b`")
maximum = _binary("maximum", "The larger, or NaN if either is")
minimum = _binary("minimum", "The smaller, or NaN if either is")
atan2 = _binary("atan2", "The angle of the point (b, a)")
equal = _binary("equal", "`a == b`")
not_equal = _binary("not_equal", "`a != b`")
less = _binary("less", "`a < b`")
less_equal = _binary("less_equal", "`a <= b`")
greater = _binary("greater", "`a > b`")
greater_equal = _binary("greater_equal", "`a >= b`")
logical_and = _binary("logical_and", "Whether neither is zero")
logical_or = _binary("logical_or", "Whether either is not zero")
logical_xor = _binary("logical_xor", "Whether just one is zero")
bitwise_and = _binary("bitwise_and", "`a & b`")
bitwise_or = _binary("bitwise_or", "`a | b`")
bitwise_xor = _binary("bitwise_xor", "`a ^ b`")
bitwise_left_shift = _binary("bitwise_left_shift", "`a << b`")
bitwise_right_shift = _binary("bitwise_right_shift", "`a >> b`")

negative = _unary("negative", "`-x`")
abs = _unary("abs", "`|x|`")
sign = _unary("sign", "-1, 0 or 1")
square = _unary("square", "`x * x`")
relu = _unary("relu", "`maximum(x, 0)`")
floor = _unary("floor", "x rounded down")
ceil = _unary("ceil", "x rounded up")
round = _unary("round", "x rounded to the nearest whole number, and ties to the even one")
trunc = _unary("trunc", "x rounded towards zero")
isnan = _unary("isnan", "Whether x is NaN")
isinf = _unary("isinf", "Whether x is infinite")
isfinite = _unary("isfinite", "Whether x is neither infinite nor NaN")
logical_not = _unary("logical_not", "Whether x is zero")
bitwise_invert = _unary("bitwise_invert", "`~x`")
sqrt = _unary("sqrt", "The square root")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`")
reciprocal = _unary("reciprocal", "`1 / x`")
exp = _unary("exp", "e to the x")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near 0")
log = _unary("log", "The natural logarithm")
log1p = _unary("log1p", "`log(1 + x)`, accurate near 0")
log2 = _unary("log2", "The logarithm to base 2")
log10 = _unary("log10", "The logarithm to base 10")
sin = _unary("sin", "The sine of radians")
cos = _unary("cos", "The cosine of radians")
tan = _unary("tan", "The tangent of radians")
asin = _unary("asin", "The inverse sine")
acos = _unary("acos", "The inverse cosine")
atan = _unary("atan", "The inverse tangent")
sinh = _unary("sinh", "The hyperbolic sine")
cosh = _unary("cosh", "The hyperbolic cosine")
tanh = _unary("tanh", "The hyperbolic tangent")
asinh = _unary("asinh", "The inverse of sinh")
acosh = _unary("acosh", "The inverse of cosh")
atanh = _unary("atanh", "The inverse of tanh")
erf = _unary("erf", "The error function")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`")
silu = _unary("silu", "`x * sigmoid(x)`")


@operation
def positive(x: Any, /, *, out: Any = None) -> Any:
    """`+x`: a copy."""
    return apply("cast", (x,), out)


@operation
def gelu(x: Any, /, *, approximate: str = "none", out: Any = None) -> Any:
    """x times the normal distribution's share below x or, with `approximate="tanh"`, GPT-2's form of that."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'gelu: approximate must be "none" or "tanh", not {approximate!r}')
    return apply("gelu" if approximate == "none" else "gelu_tanh", (x,), out)


@operation
def where(condition: Any, a: Any, b: Any, /, *, out: Any = None) -> Any:
    """a where the condition holds, and b elsewhere."""
    return apply("where", (condition, a, b), out)


@fuse
def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    """x, but no less than `min` and no more than `max`. Either may be None."""
    raised = positive(x) if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)
