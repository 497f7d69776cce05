"""The small operations between a model's products. Each computes in float32, and `out` may be its input."""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vkgemm._core.dtypes import ELEMENT_TYPES, FLOAT_TYPES, element_type, named_type
from vkgemm._engine.array import Array, check_same_device
from vkgemm._engine.host import as_ndarray
from vkgemm._engine.split_array import SplitArray
from vkgemm._ops.call import Call, Immediate, as_indices, check_host_ids, is_number, is_writable, operation, require
from vkgemm._ops.general.expression import Deferred, apply
from vkgemm._ops.split_weights import EmbeddingByParts
from vkgemm._plan.checks import real_number, whole_number
from vkgemm._plan.rowwise.elementwise import LARGEST_EPS, plan_add, plan_rms_norm, plan_swiglu
from vkgemm._plan.rowwise.embedding import plan_embedding
from vkgemm._plan.rowwise.largest import plan_topk_softmax
from vkgemm._plan.rowwise.rope import Rotation, plan_rope


@operation
def rms_norm(
    x: Any, weight: Any, eps: float = 1e-5, *, residual: ArrayLike | None = None, out: Any = None, out_dtype: Any = None
) -> Call:
    """`x / sqrt(mean(x ** 2) + eps) * weight + residual`, over the last axis. `weight` broadcasts against x."""
    require("rms_norm", x=x, weight=weight)
    options = (out_dtype, real_number("rms_norm", "eps", eps, 0, LARGEST_EPS))
    return Call("rms_norm", plan_rms_norm, (x, weight, residual), out, options, in_place=(0, 2))


@operation
def rope(
    x: Any,
    positions: Any,
    *,
    base: float = 10000.0,
    style: str = "adjacent",
    factors: Any = None,
    out: Any = None,
    out_dtype: Any = None,
) -> Call:
    """Rotary position embedding of x `[..., tokens, d]`, at integer `positions` `[tokens]` or `[batch, tokens]`.

    Pair i turns by `position * base ** (-2i / d) / factors[i]`. It is elements 2i and 2i + 1, or for "neox", i and
    i + d / 2.
    """
    require("rope", x=x, positions=positions)
    options = (Rotation(real_number("rope", "base", base, 1), style), out_dtype)
    return Call("rope", plan_rope, (x, as_indices("rope", positions), factors), out, options, in_place=(0,))


@operation
def swiglu(gate: Any, up: Any, *, out: Any = None, out_dtype: Any = None) -> Call:
    """`silu(gate) * up`, with broadcasting."""
    require("swiglu", gate=gate, up=up)
    return Call("swiglu", plan_swiglu, (gate, up), out, out_dtype, in_place=(0, 1))


@operation
def add(a: Any, b: Any, *, out: Any = None, out_dtype: Any = None) -> Call:
    """`a + b`, with broadcasting. The sum of two float arrays has a's dtype, where the operator would promote."""
    if type(a) is type(b) is Array and a._layout.type in FLOAT_TYPES and b._layout.type in FLOAT_TYPES:
        return Call("add", plan_add, (a, b), out, (out_dtype, False), (0, 1))
    require("add", a=a, b=b)
    if not _suit_the_add_kernel(a, b):
        general: Call = apply("add", (a, b), out, None if out_dtype is None else named_type("add", out_dtype))
        return general
    is_whole = is_number(b) and isinstance(b, int | np.integer) and -(2**31) <= b < 2**31
    if is_number(b):
        b = Immediate("add", "fi", b, b if is_whole else 0)
    return Call("add", plan_add, (a, b), out, (out_dtype, is_whole), in_place=(0, 1))


def _suit_the_add_kernel(a: Any, b: Any) -> bool:
    """Both are floats or both int32, and b may be a number."""
    if isinstance(a, Deferred) or isinstance(b, Deferred):
        return False
    first = _type_of(a)
    if is_number(b):
        return first in FLOAT_TYPES or (first == "I32" and isinstance(b, int | np.integer))
    second = _type_of(b)
    return (first in FLOAT_TYPES and second in FLOAT_TYPES) or first == second == "I32"


def _type_of(operand: Any) -> str:
    return operand._layout.type if isinstance(operand, Array) else element_type("add", as_ndarray("add", operand).dtype)


@operation
def embedding(w: Any, ids: Any, *, out: Any = None, out_dtype: Any = None) -> Call:
    """`w[ids]` for a dense or quantized table `[n, k]`. Host ids give an ndarray, and an `Array` an `Array`."""
    require("embedding", w=w, ids=ids)
    kind = EmbeddingByParts if type(w) is SplitArray else Call
    call = kind("embedding", plan_embedding, (as_indices("embedding", ids), w), out, out_dtype)
    check_host_ids("embedding", "ids", call.inputs[0], call.inputs[1], rank=2)
    return call


class _IntoPair(Call):
    """Copies its two results, which are small, into `targets`."""

    __slots__ = ("targets",)
    targets: tuple[Any, ...]

    def run(self) -> tuple[Any, ...]:
        layouts = self.plan()._outputs
        for target, layout in zip(self.targets, layouts, strict=True):
            if (target.shape, _held_type(target)) != (layout.shape, ELEMENT_TYPES[layout.type]):
                raise ValueError(
                    f"topk_softmax: out must be float32 weights and int32 ids, both of shape {layout.shape}"
                )
        for target, result in zip(self.targets, super().run(), strict=True):
            target[...] = result
        return self.targets


def _held_type(target: Any) -> Any:
    return np.int32 if isinstance(target, Array) and target.format == "I64" else target.dtype


@operation
def topk_softmax(logits: Any, k: int, *, out: Any = None) -> Call:
    """The pair (weights, ids), each `[..., k]`: the softmax over each row's k largest, and their indices, in order."""
    require("topk_softmax", logits=logits)
    count = whole_number("topk_softmax", "k", k, 1, sys.maxsize)
    if out is None:
        return Call("topk_softmax", plan_topk_softmax, (logits,), None, count)
    is_pair = isinstance(out, tuple | list) and len(out) == 2
    if not is_pair or not all(map(is_writable, out)):
        raise TypeError("topk_softmax: out must be a pair of Arrays or writable ndarrays: the weights, and the ids")
    call = _IntoPair("topk_softmax", plan_topk_softmax, (logits,), None, count)
    call.targets, devices = tuple(out), [each.device for each in (logits, *out) if isinstance(each, Array)]
    for device in devices:
        call.device = devices[0]
        check_same_device("topk_softmax", call.device, device)
    return call
