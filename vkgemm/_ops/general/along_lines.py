"""`softmax`, `layer_norm` and sorting: the operations that need a whole line for each element."""

from typing import Any

from vkgemm._engine.array import Array
from vkgemm._ops.call import Call, GeneralCall, operation, require, shape_of
from vkgemm._ops.general.host_operands import with_rank
from vkgemm._plan.checks import axis_of, real_number, whole_number
from vkgemm._plan.general.normalize import plan_layer_norm, plan_norm_backward, plan_softmax
from vkgemm._plan.general.sort import Sorting, plan_sort
from vkgemm._plan.rowwise.elementwise import LARGEST_EPS


def _softmax(op: str, x: Any, axis: int) -> Call:
    x, rank = with_rank(op, x)
    return GeneralCall(op, plan_softmax, (x,), None, (op, axis_of(op, axis, rank)))


@operation
def softmax(x: Any, axis: int = -1) -> Call:
    """`exp(x) / sum(exp(x))` along an axis, for floats of any size."""
    return _softmax("softmax", x, axis)


@operation
def log_softmax(x: Any, axis: int = -1) -> Call:
    """The logarithm of `softmax`, which stays finite where that is 0."""
    return _softmax("log_softmax", x, axis)


@operation
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, return_statistics: bool = False
) -> Call:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the axes that the weight or bias has, or the last.

    `return_statistics` adds the means, and one over the roots, in float32.
    """
    require("layer_norm", x=x)
    checked_eps = real_number("layer_norm", "eps", eps, 0, LARGEST_EPS)
    return GeneralCall("layer_norm", plan_layer_norm, (x, weight, bias), None, (checked_eps, bool(return_statistics)))


def norm_backward(
    dy: Array, x: Array, weight: Array | None, known: float | tuple[Array, Array], gives_normed: bool
) -> tuple[Array, Array | None]:
    """The gradient of a matrix that was normed by rows and, if asked for, the normed matrix in float32.

    `known` is an RMS norm's epsilon, or a layer norm's statistics in float32.
    """
    statistics, eps = (known, 0.0) if isinstance(known, tuple) else ((None, None), known)
    inputs = (dy, x, weight, *statistics)
    found = GeneralCall("norm_backward", plan_norm_backward, inputs, None, (eps, gives_normed)).run()
    return (found[0], found[1]) if gives_normed else (found, None)


def _sorted(op: str, x: Any, axis: int, descending: bool, k: Any = ...) -> tuple[Any, Any]:
    x, rank = with_rank(op, x)
    along = axis_of(op, axis, rank)
    length = shape_of(x)[along]
    sorting = Sorting(op, along, bool(descending), length if k is ... else whole_number(op, "k", k, 0, length))
    values, indices = GeneralCall(op, plan_sort, (x,), None, sorting).run()
    return values, indices


def sort(x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Any:
    """A sorted copy. NaN counts as the largest."""
    return _sorted("sort", x, axis, descending)[0]


def argsort(x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Any:
    """The int32 indices that sort x. Equal elements always keep their order."""
    return _sorted("argsort", x, axis, descending)[1]


def topk(x: Any, k: int, /, axis: int = -1, *, largest: bool = True) -> tuple[Any, Any]:
    """The k largest, or smallest, in order, and their int32 indices. Ties go to the lower index."""
    return _sorted("topk", x, axis, largest, k)
