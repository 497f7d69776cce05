"""From an elementwise function's operands to a chain of steps. Inside `fuse`, the steps are gathered first."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from vkgemm._core.dtypes import ELEMENT_TYPES, FLOAT_TYPES, element_type, named_type, type_name
from vkgemm._engine.array import Array
from vkgemm._engine.device import Device
from vkgemm._engine.host import HostData, as_ndarray
from vkgemm._engine.operators import Operators
from vkgemm._ops.call import GeneralCall, Immediate
from vkgemm._plan.checks import broadcast_shapes
from vkgemm._plan.general.chain import MOST_STEPS, Step
from vkgemm._plan.general.fused import plan_chain
from vkgemm._plan.general.operations import (
    ANY_FLOAT,
    ANY_INTEGER,
    COMPARISONS,
    COMPUTABLE,
    Signature,
    check_assignable,
    check_computable,
    signature,
)
from vkgemm._plan.general.walk import FLOAT_NUMBER, MOST_INPUTS, WHOLE_NUMBER
from vkgemm._plan.layout import Shape

_PYTHON_KINDS = {bool: "BOOL", int: ANY_INTEGER, float: ANY_FLOAT}
_RANGES = {"BOOL": range(2), "U8": range(256), "I8": range(-128, 128)}
_RANGES |= {"I32": range(-(2**31), 2**31), "I64": range(-(2**63), 2**63)}
_IN_PLACE = tuple(range(MOST_INPUTS))


class Deferred(Operators):
    """A value inside `fuse`: an input, or a step that has not run yet."""

    __slots__ = ("_inputs", "_operands", "_signature", "_steps", "shape", "type")

    def __init__(self, step: Signature | None, operands: Sequence[Any], type: str, shape: Shape) -> None:
        self._signature, self._operands, self.type, self.shape = step, operands, type, shape
        self._inputs: dict[int, Any] = {}  # both by identity, in the order in which the chain needs them
        self._steps: dict[int, tuple[Signature, Sequence[Any]]] = {}
        for operand in operands:
            is_deferred = isinstance(operand, Deferred)
            self._inputs |= operand._inputs if is_deferred else {id(operand): operand}
            self._steps |= operand._steps if is_deferred else {}
        if step:
            self._steps[id(operands)] = (step, operands)

    @property
    def dtype(self) -> np.dtype[Any]:
        return ELEMENT_TYPES[self.type]

    def astype(self, dtype: Any) -> "Deferred":
        type = named_type("astype", dtype)
        check_computable("astype", type)
        return _deferred(Signature("cast", self.type, type), [self])

    def run(self) -> "Deferred":
        """In a `Call`'s place, it stays as it is."""
        return self

    def evaluate(self, device: Device | None = None) -> Any:
        """`device` is for a chain whose inputs are all numbers."""
        return self.call(device=device).run() if self._signature else self._operands[0]

    def call(self, out: Array | None = None, device: Device | None = None) -> GeneralCall:
        if not self._signature:
            return self.astype(self.dtype).call(out, device)
        places = {key: place for place, key in enumerate(self._inputs)}
        places |= {key: MOST_INPUTS + place for place, key in enumerate(self._steps)}
        steps = tuple(
            Step(step, tuple(places[_key(each)] for each in operands)) for step, operands in self._steps.values()
        )
        return GeneralCall("fuse", plan_chain, tuple(self._inputs.values()), out, steps, _IN_PLACE, device)

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("fuse: only elementwise functions and astype take its values; do the rest outside it")

    def __bool__(self) -> NoReturn:
        raise TypeError("fuse: its values are not known yet, so Python cannot branch on them; use where")

    __array_ufunc__ = None  # so that NumPy's operators leave the work to ours


def _key(operand: Any) -> int:
    if not isinstance(operand, Deferred):
        return id(operand)
    return id(operand._operands if operand._signature else operand._operands[0])


def defer(value: Any, type: str | None = None) -> Deferred:
    """`type` is for an `Immediate`."""
    layout = value.layout if isinstance(value, HostData) else value._layout
    return Deferred(None, [value], type or layout.type, layout.shape)


def _deferred(step: Signature, operands: list[Any]) -> Deferred:
    shapes = [(each if isinstance(each, Deferred) else defer(each)).shape for each in operands]
    shape = broadcast_shapes(*shapes)
    if shape is None:
        raise ValueError(f"{step.operation}: the shapes {' and '.join(map(str, shapes))} do not broadcast")
    while True:
        result = Deferred(step, operands, step.result, shape)
        if len(result._inputs) <= MOST_INPUTS and len(result._steps) <= MOST_STEPS:
            return result
        # Too long for one dispatch, so the longest operand runs now, and becomes an input.
        longest = max((each for each in operands if isinstance(each, Deferred)), key=lambda each: len(each._steps))
        ready = longest.evaluate()
        ready = defer(ready if isinstance(ready, Array) else HostData("fuse", ready, longest.dtype))
        operands = [ready if each is longest else each for each in operands]


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make the elementwise steps of `function` one dispatch, with the same results. It is traced on each call."""

    def argument(value: Any) -> Any:
        return defer(value) if type(value) is Array and value.format in COMPUTABLE else value

    def result(value: Any) -> Any:
        return value.evaluate() if isinstance(value, Deferred) else value

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        found = function(*map(argument, args), **{name: argument(value) for name, value in kwargs.items()})
        if any(isinstance(value, Deferred) for value in (*args, *kwargs.values())):
            return found  # to the fused function that called this one
        return tuple(map(result, found)) if isinstance(found, tuple) else result(found)

    return fused


def apply(operation: str, operands: Sequence[Any], out: Any = None, result_type: str | None = None) -> Any:
    """The `Call` for one step, or a `Deferred` if an operand is one."""
    values = list(operands)
    types = tuple(
        [
            value._layout.type if type(value) is Array else _type_of(operation, values, slot)
            for slot, value in enumerate(values)
        ]
    )
    step, is_deferred = signature(operation, types), False
    if result_type:
        check_assignable(operation, step.result, result_type)
        step = step._replace(result=result_type)
    for slot, value in enumerate(values):
        kind = type(value)
        if kind is Deferred:
            is_deferred = True
        elif kind in _PYTHON_KINDS:
            values[slot] = _operand_number(step, slot, value)
    if not is_deferred:
        return GeneralCall(operation, plan_chain, tuple(values), out, _one_step(step, len(values)), _IN_PLACE)
    if out is not None:
        raise TypeError(f"{operation}: nothing is written in place inside fuse; write a = a + b, and return the result")
    return _deferred(step, values)


@functools.cache
def _one_step(step: Signature, operands: int) -> tuple[Step]:
    return (Step(step, tuple(range(operands))),)


def _type_of(op: str, values: list[Any], slot: int) -> str:
    """Host values are replaced by a Python number or `HostData`."""
    value = values[slot]
    if kind := _PYTHON_KINDS.get(type(value)):
        return kind
    if isinstance(value, Deferred | Array):
        return value.type if isinstance(value, Deferred) else value.format
    if isinstance(value, np.generic) and np.can_cast(value.dtype, np.float64, "same_kind"):
        values[slot] = value.item()
        held = element_type(op, value.dtype)
        return "I64" if held == "I32" and values[slot] not in _RANGES[held] else held
    if value is None:
        raise TypeError(f"{op}: an operand must be an array or a number, not None")
    array = as_ndarray(op, value)
    is_wide = (
        array.dtype.kind in "iu"
        and array.dtype.itemsize > 2
        and any(isinstance(each, Array | Deferred) and each.dtype == np.int64 for each in values)
    )
    values[slot] = HostData(op, array, np.int64 if is_wide else None)
    return str(values[slot].layout.type)


def _operand_number(step: Signature, slot: int, value: Any) -> Immediate:
    op, type = step.operation, step.operands
    if op == "pow" and slot == 1 and type not in FLOAT_TYPES and value < 0:
        raise ValueError("pow: an integer has no negative powers; convert it to a float first")
    is_exact = op in COMPARISONS and type not in FLOAT_TYPES  # the kernel compares integers in 64 bits
    return number(op, value, "I64" if is_exact else type)


def number(op: str, value: Any, type: str) -> Immediate:
    """As an operand of this type. As in NumPy, a float is rounded to it, and an integer must fit."""
    if type not in FLOAT_TYPES:
        if value not in _RANGES[type]:
            raise OverflowError(f"{op}: {value} does not fit {type_name(type)}; convert the array with astype")
        return Immediate(op, "q", value, layout=WHOLE_NUMBER)
    if type != "F32" or not math.fabs(value) < 3e38:
        with np.errstate(over="ignore"):
            value = float(ELEMENT_TYPES[type].type(float(value)))
    return Immediate(op, "f", value, layout=FLOAT_NUMBER)
