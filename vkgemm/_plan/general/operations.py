"""The elementwise operations, and the types that each takes and gives. The rules are NumPy's, less float64."""

from functools import cache, reduce
from typing import NamedTuple

from vkgemm._core.dtypes import FLOAT_TYPES, INTEGER_TYPES, type_name

_LOGICAL = ("logical_and", "logical_or", "logical_xor", "logical_not")
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_TESTS = ("isnan", "isinf", "isfinite")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", "bitwise_left_shift", "bitwise_right_shift")
_ARITHMETIC = ("floor_divide", "remainder", "pow", "negative", "abs", "sign", "square", "relu")
_ROUNDINGS = ("floor", "ceil", "round", "trunc")
_ON_FLOATS = (
    *("divide", "atan2", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p", "log2", "log10"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("erf", "sigmoid", "silu", "gelu", "gelu_tanh"),
)
# In the order of their numbers in shaders/general/combine.glsl.
OPERATIONS = (
    *("cast", "where", "add", "subtract", "multiply", "maximum", "minimum"),
    *(*_LOGICAL, *COMPARISONS, *_TESTS, *_BITWISE, "scramble", *_ARITHMETIC, *_ROUNDINGS, *_ON_FLOATS),
)
COMPUTABLE = (*FLOAT_TYPES, *INTEGER_TYPES, "BOOL")
# Python's numbers have a kind but no width, and take the other operand's.
ANY_INTEGER, ANY_FLOAT = "int", "float"

_NOT_FOR_BOOL = ("subtract", "negative", "sign")
_INT8_FOR_BOOL = ("floor_divide", "remainder", "pow", "square", "bitwise_left_shift", "bitwise_right_shift")
_NARROW = ("I8", "U8")


class Signature(NamedTuple):
    operation: str
    operands: str  # the type that they are brought to
    result: str


def check_computable(op: str, type: str) -> None:
    if type not in (*COMPUTABLE, ANY_INTEGER, ANY_FLOAT):
        raise TypeError(f"{op}: there is no arithmetic in {type_name(type)}; convert it with astype(np.float32)")


def promoted(op: str, types: tuple[str, ...]) -> str:
    for type in types:
        check_computable(op, type)
    result = reduce(_promoted_pair, [type for type in types if type not in (ANY_INTEGER, ANY_FLOAT)], "BOOL")
    if ANY_FLOAT in types and result not in FLOAT_TYPES:
        return "F32"
    return "I32" if ANY_INTEGER in types and result == "BOOL" else result


def _promoted_pair(a: str, b: str) -> str:
    if a == b or "BOOL" in (a, b):
        return b if a == "BOOL" else a
    if a in INTEGER_TYPES and b in INTEGER_TYPES:
        return "I64" if "I64" in (a, b) else "I32"
    return a if b in _NARROW and a in FLOAT_TYPES else b if a in _NARROW else "F32"


@cache
def signature(operation: str, types: tuple[str, ...]) -> Signature:
    if operation == "where" and types[0] != "BOOL":
        raise TypeError(f"where: the condition must be bool, not {type_name(types[0])}; compare it with 0")
    common = promoted(operation, types)
    if operation in (*_LOGICAL, *COMPARISONS, *_TESTS):
        return Signature(operation, common, "BOOL")
    if operation in _BITWISE and common in FLOAT_TYPES:
        raise TypeError(f"{operation}: the operands must be integers or bool, not {type_name(common)}")
    if operation in _ON_FLOATS and common not in FLOAT_TYPES:
        return Signature(operation, "F32", "F32")
    if common == "BOOL" and operation in _NOT_FOR_BOOL:
        raise TypeError(f"{operation}: bool has no sign; use ^ or ~, or convert it with astype")
    if common == "BOOL" and operation in _INT8_FOR_BOOL:
        return Signature(operation, "I8", "I8")
    return Signature("logical_not" if (operation, common) == ("bitwise_invert", "BOOL") else operation, common, common)


def check_assignable(op: str, result: str, target: str) -> None:
    """NumPy's "same kind": a result may lose width on its way to `out`, but not its kind."""
    check_computable(op, target)
    needed, offered = ((type != "BOOL") + (type in FLOAT_TYPES) for type in (result, target))
    if offered < needed:
        raise TypeError(f"{op}: the result is {type_name(result)}, which an array of {type_name(target)} cannot hold")
