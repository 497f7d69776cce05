"""Reductions and running totals, along any axes."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from vkgemm._core.dtypes import FLOAT_TYPES, INTEGER_TYPES, named_type
from vkgemm._engine.array import Array
from vkgemm._ops.call import Call, GeneralCall, is_writable, operation
from vkgemm._ops.general import elementwise
from vkgemm._ops.general.creation import full, positions
from vkgemm._ops.general.expression import defer
from vkgemm._ops.general.host_operands import takes_host_arrays, with_rank
from vkgemm._ops.general.joining import concat
from vkgemm._plan.checks import axes_of, axis_of, real_number
from vkgemm._plan.general.operations import check_computable
from vkgemm._plan.general.totals import Total, plan_reduce, plan_scan, plan_vecdot
from vkgemm._plan.rowwise.largest import plan_argmax


def _total(name: str, x: Any, axis: Any, keepdims: bool, dtype: Any = None) -> Call:
    x, rank = with_rank(name, x)
    total = Total(name, axes_of(name, axis, rank), None if dtype is None else named_type(name, dtype), bool(keepdims))
    return GeneralCall(name, plan_reduce, (x,), None, total)


@operation
def sum(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Call:
    """Floats are added in float32, and keep their type. Integers and bool give int64."""
    return _total("sum", x, axis, keepdims, dtype)


@operation
def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1, dtype: DTypeLike | None = None) -> Call:
    """The sum of two arrays' products along an axis, for floats. The products are float32, and are never stored."""
    operands, ranks = zip(*(with_rank("vecdot", each) for each in (x1, x2)), strict=True)
    rank = builtins.min(ranks)
    total = Total(
        "vecdot", (axis_of("vecdot", axis, rank) - rank,), None if dtype is None else named_type("vecdot", dtype)
    )
    return GeneralCall("vecdot", plan_vecdot, operands, None, total)


@operation
def prod(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Call:
    """The product, of the type that `sum` gives."""
    return _total("prod", x, axis, keepdims, dtype)


@operation
def mean(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Call:
    """Floats keep their type, and the others give float32."""
    return _total("mean", x, axis, keepdims, dtype)


@operation
def max(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Call:
    """The largest, or NaN if there is one."""
    return _total("max", x, axis, keepdims)


@operation
def min(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Call:
    """The smallest, or NaN if there is one."""
    return _total("min", x, axis, keepdims)


@operation
def all(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Call:
    """Whether no element is zero."""
    return _total("all", x, axis, keepdims)


@operation
def any(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Call:
    """Whether some element is not zero."""
    return _total("any", x, axis, keepdims)


def _spread(op: str, finish: Callable[[Any], Any], x: Array, axis: Any, correction: Any, keepdims: bool) -> Any:
    check_computable(op, x.format)
    axes = axes_of(op, axis, x.ndim)
    freedom = math.prod(x.shape[each] for each in axes) - real_number(op, "correction", correction, 0)
    distances = defer(x).astype(np.float32) - mean(x, axes, dtype=np.float32, keepdims=True)
    unit = 2.0 ** -(int(builtins.max(freedom, 1)).bit_length() // 2 + 1)  # so that the sum is in range if the result is
    squares = sum(elementwise.square(distances * unit).evaluate(), axes, keepdims=keepdims)
    result = finish(defer(squares) / (builtins.max(freedom, 0.0) * unit**2))
    return result.astype(x.dtype if x.format in FLOAT_TYPES else np.float32).evaluate()


@takes_host_arrays
def var(x: Array, /, axis: Any = None, *, correction: float = 0, keepdims: bool = False) -> Any:
    """The sum of squared distances from the mean, over their number less `correction`."""
    return _spread("var", lambda variance: variance, x, axis, correction, keepdims)


@takes_host_arrays
def std(x: Array, /, axis: Any = None, *, correction: float = 0, keepdims: bool = False) -> Any:
    """The square root of `var`."""
    return _spread("std", elementwise.sqrt, x, axis, correction, keepdims)


class _FirstExtreme(Call):
    """`argmax` and `argmin` in the cases that are not one call of the kernel for rows of floats."""

    __slots__ = ("_options",)

    def __init__(self, op: str, x: Any, axis: Any, keepdims: bool, out: Any = None) -> None:
        self.inputs, self.out, self._options = [x], out, (op, axis, keepdims)

    def plan(self) -> Any:
        raise TypeError(f"explain: this {self._options[0]} is several calls, and has no one plan")

    def run(self) -> Any:
        found, out = _first_extreme(self.inputs[0], *self._options), self.out
        if out is None:
            return found
        if not is_writable(out) or out.shape != found.shape or out.dtype not in (np.int32, np.int64):
            raise ValueError(f"argmax: out must be a writable array of int32, with shape {found.shape}")
        out[...] = found
        return out


@takes_host_arrays
def _first_extreme(x: Array, op: str, axis: Any, keepdims: bool) -> Any:
    check_computable(op, x.format)
    axes = tuple(range(x.ndim)) if axis is None else (axis_of(op, axis, x.ndim),)
    others = [each for each in range(x.ndim) if each not in axes]
    length = math.prod(x.shape[each] for each in axes)
    if not length:
        raise ValueError(f"{op}: x {x.shape} has no elements along the axes {axes}")
    rows = x.transpose(*others, *axes).reshape(*(x.shape[each] for each in others), length)
    if x.format in FLOAT_TYPES:
        found = Call(op, plan_argmax, (rows if op == "argmax" else -rows,), None, None).run()
    else:
        is_extreme = defer(rows) == (max if op == "argmax" else min)(rows, -1, keepdims=True)
        found = min(elementwise.where(is_extreme, positions((length,)), length).astype(np.int32).evaluate(), -1)
    return found.reshape([1 if each in axes else size for each, size in enumerate(x.shape)]) if keepdims else found


@operation
def argmax(x: Any, axis: Any = -1, *, keepdims: bool = False, out: Any = None) -> Call:
    """The int32 index of the largest element along an axis, by default the last. Ties and NaN go as in NumPy."""
    operand, _ = with_rank("argmax", x)
    type = operand.format if isinstance(operand, Array) else operand.layout.type
    if axis == -1 and not keepdims and type not in ("BOOL", *INTEGER_TYPES):
        return Call("argmax", plan_argmax, (operand,), out, None)
    return _FirstExtreme("argmax", x, axis, keepdims, out)


def argmin(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The int32 index of the smallest element along an axis, by default of the flattened array."""
    return _FirstExtreme("argmin", x, axis, keepdims).run()


def _running(name: str, x: Array, axis: Any, dtype: Any, include_initial: bool) -> Any:
    if axis is None and x.ndim > 1:
        raise ValueError(f"{name}: x {x.shape} has several axes, so name one")
    x = x if x.ndim else x.reshape(1)
    along = axis_of(name, axis or 0, x.ndim)
    total = Total(name, (along,), None if dtype is None else named_type(name, dtype))
    running = GeneralCall(name, plan_scan, (x,), None, total).run()
    if not include_initial:
        return running
    shape = (*x.shape[:along], 1, *x.shape[along + 1 :])
    return concat([full(shape, name == "cumulative_prod", running.dtype, device=x.device), running], axis=along)


@takes_host_arrays
def cumulative_sum(x: Array, /, axis: Any = None, *, dtype: Any = None, include_initial: bool = False) -> Any:
    """The running `sum` along an axis, which must be named if there are several. `include_initial` puts 0 first."""
    return _running("cumulative_sum", x, axis, dtype, include_initial)


@takes_host_arrays
def cumulative_prod(x: Array, /, axis: Any = None, *, dtype: Any = None, include_initial: bool = False) -> Any:
    """The running `prod`, likewise."""
    return _running("cumulative_prod", x, axis, dtype, include_initial)


@takes_host_arrays
def cumsum(x: Array, /, axis: Any = None, *, dtype: Any = None) -> Any:
    """`cumulative_sum` by NumPy's name. With no axis, x is flattened."""
    return cumulative_sum(x.reshape(-1) if axis is None else x, axis, dtype=dtype)


@takes_host_arrays
def cumprod(x: Array, /, axis: Any = None, *, dtype: Any = None) -> Any:
    """`cumulative_prod` by NumPy's name. With no axis, x is flattened."""
    return cumulative_prod(x.reshape(-1) if axis is None else x, axis, dtype=dtype)
