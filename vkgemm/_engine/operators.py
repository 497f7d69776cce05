"""Python's operators and NumPy's methods. The layer of operations fills `FUNCTIONS` with what they call."""

from collections.abc import Callable
from numbers import Number
from typing import Any, TypeVar

Self = TypeVar("Self")

FUNCTIONS: dict[str, Callable[..., Any]] = {}


def _is_operand(value: Any) -> bool:
    return isinstance(value, Operators | Number | list | tuple | range) or hasattr(value, "__array__")


def _binary(name: str) -> Callable[[Self, object], Self]:
    def method(self: Any, other: Any) -> Any:
        return FUNCTIONS[name](self, other) if type(other) is type(self) or _is_operand(other) else NotImplemented

    return method


def _three_forms(name: str) -> tuple[Callable[[Self, object], Self], ...]:
    """Plain, reflected and in place."""
    return (
        _binary(name),
        lambda self, other: FUNCTIONS[name](other, self) if _is_operand(other) else NotImplemented,
        lambda self, other: FUNCTIONS[name](self, other, out=self) if _is_operand(other) else NotImplemented,
    )


def _unary(name: str) -> Callable[[Self], Self]:
    return lambda self: FUNCTIONS[name](self)


def along_axis(name: str) -> Callable[..., Any]:
    def method(self: Any, axis: Any = None, **options: Any) -> Any:
        if "ddof" in options:  # NumPy's name for it
            options["correction"] = options.pop("ddof")
        return FUNCTIONS[name](self, axis=axis, **options)

    method.__name__, method.__doc__ = name, f"`vkgemm.{name}` of this array."
    return method


class Operators:
    __slots__ = ()

    __add__, __radd__, __iadd__ = _three_forms("add")
    __sub__, __rsub__, __isub__ = _three_forms("subtract")
    __mul__, __rmul__, __imul__ = _three_forms("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _three_forms("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _three_forms("floor_divide")
    __mod__, __rmod__, __imod__ = _three_forms("remainder")
    __pow__, __rpow__, __ipow__ = _three_forms("pow")
    __matmul__, __rmatmul__, __imatmul__ = _three_forms("matmul")
    __and__, __rand__, __iand__ = _three_forms("bitwise_and")
    __or__, __ror__, __ior__ = _three_forms("bitwise_or")
    __xor__, __rxor__, __ixor__ = _three_forms("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _three_forms("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _three_forms("bitwise_right_shift")
    __eq__: Callable[..., Any] = _binary("equal")  # where `object`'s give a bool
    __ne__: Callable[..., Any] = _binary("not_equal")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")
    __hash__ = object.__hash__  # arrays stay usable as keys, by identity
