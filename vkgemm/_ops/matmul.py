"""`linear`, `matmul` and `scaled_mm`."""

from typing import Any

from vkgemm._engine.split_array import SplitArray
from vkgemm._ops.call import Call, Immediate, is_number, operation, require
from vkgemm._ops.split_weights import LinearByParts
from vkgemm._plan.checks import real_number
from vkgemm._plan.matmul.calls import Options, plan_linear, plan_matmul
from vkgemm._plan.matmul.scaled import plan_scaled
from vkgemm._plan.rowwise.elementwise import LARGEST_EPS

RESIDUAL_SLOT = 3


@operation
def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    norm: Any = None,
    norm_eps: float = 1e-5,
    gate: Any = None,
    gate_activation: str = "silu",
    out: Any = None,
    out_dtype: Any = None,
    accumulate: str = "float32",
    path: str | None = None,
) -> Call:
    """`activation(x @ w.T + bias) + residual`, for x `[..., k]` and dense or quantized w `[n, k]`.

    First, `norm` replaces x by `rms_norm(x, norm, norm_eps)`, or `gate` replaces it by `gate_activation(gate) * x`.
    A NumPy x gives a NumPy result. An `Array` gives an `Array`, without waiting for it.
    """
    if x is None or w is None:
        require("linear", x=x, w=w)
    eps = 0.0 if norm is None else real_number("linear", "norm_eps", norm_eps, 0, LARGEST_EPS)
    options = Options(out_dtype, accumulate, path, activation, eps, gate_activation)
    kind = LinearByParts if type(w) is SplitArray else Call
    return kind("linear", plan_linear, (x, w, bias, residual, norm, gate), out, options, (RESIDUAL_SLOT,))


@operation
def matmul(
    a: Any, b: Any, *, out: Any = None, out_dtype: Any = None, accumulate: str = "float32", path: str | None = None
) -> Call:
    """`a @ b` by NumPy's rule, with batches and broadcasting. b may be quantized weights, or their `.T`."""
    require("matmul", a=a, b=b)
    return Call("matmul", plan_matmul, (a, b), out, Options(out_dtype, accumulate, path))


@operation
def scaled_mm(
    a: Any,
    b: Any,
    a_scale: Any,
    b_scale: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    accumulate: str = "float32",
    path: str | None = None,
) -> Call:
    """`(a * a_scale) @ (b * b_scale).T` for a `[m, k]` and b `[n, k]`, both float8 or both int8. The result is float32.

    A scale is a scalar, `[rows, 1]` or `[rows, ceil(k / 128)]`; b's may also be `[ceil(n / 128), ceil(k / 128)]`.
    """
    require("scaled_mm", a=a, b=b, a_scale=a_scale, b_scale=b_scale)
    scales = (Immediate("scaled_mm", "f", scale) if is_number(scale) else scale for scale in (a_scale, b_scale))
    return Call("scaled_mm", plan_scaled, (a, b, *scales), out, Options(out_dtype, accumulate, path))
