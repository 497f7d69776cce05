"""The kernels of recurrent layers."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np

from vkgemm._engine.host import HostData
from vkgemm._ops.call import Call, as_indices, is_number, operation, require, shape_of
from vkgemm._ops.in_place import InPlaceCall, check_targets
from vkgemm._plan.checks import real_number
from vkgemm._plan.paths import check_path
from vkgemm._plan.plan import Plan
from vkgemm._plan.recurrent import delta_layer, delta_rule
from vkgemm._plan.recurrent.conv import plan_causal_conv
from vkgemm._plan.recurrent.gated_norm import plan_gated_norm
from vkgemm._plan.recurrent.selective_scan import plan_selective_scan
from vkgemm._plan.rowwise.elementwise import LARGEST_EPS

_STATES = ("conv_state", "state")


@operation
def gated_delta_rule(
    q: object,
    k: object,
    v: object,
    g: object,
    beta: object,
    state: object,
    *,
    offsets: object = None,
    lengths: object = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    path: str | None = None,
    out: object = None,
) -> Call:
    """Linear attention for q and k `[b, t, hk, dk]`, v `[b, t, hv, dv]`, and g and beta `[b, t, hv]`.

    Each token does `S *= exp(g)`, then `S += outer(k, beta * (v - k @ S))`, and gives `scale * q @ S`.
    S is a head of `state`, float32 `[sequences, hv, dk, dv]`, which is updated in place.
    """
    op, arrays = "gated_delta_rule", {"q": q, "k": k, "v": v, "g": g, "beta": beta, "state": state}
    require(op, **arrays)
    check_path(op, path)
    scale = None if scale is None else real_number(op, "scale", scale, -3e38)
    options = delta_rule.Options(scale, _flag(op, "normalize_qk", normalize_qk), path)
    return _call(op, delta_rule.plan_delta_rule, arrays | {"offsets": offsets, "lengths": lengths}, out, options)


@operation
def gated_delta_layer(
    x: object,
    z: object,
    a: object,
    b: object,
    conv_weight: object,
    rate: object,
    dt_bias: object,
    norm_weight: object,
    conv_state: object,
    state: object,
    *,
    conv_bias: object = None,
    eps: float = 1e-6,
    transpose_heads: bool = False,
    offsets: object = None,
    lengths: object = None,
    path: str | None = None,
    out: object = None,
) -> Call:
    """All of a delta-rule layer between its projections, which is one dispatch for a token.

    `causal_conv` with SiLU turns x `[batch, t, channels]` into q, k and v. `gated_delta_rule` takes those, normalized,
    with `g = rate * softplus(a + dt_bias)` and `beta = sigmoid(b)`. The result is `gated_rms_norm` of its
    answers and z `[batch, t, hv, dv]`. Both states are updated in place.
    """
    op, arrays = "gated_delta_layer", {"x": x, "z": z, "a": a, "b": b, "conv_weight": conv_weight, "rate": rate}
    arrays |= {"dt_bias": dt_bias, "norm_weight": norm_weight, "conv_state": conv_state, "state": state}
    require(op, **arrays)
    check_path(op, path)
    eps = real_number(op, "eps", eps, 0, LARGEST_EPS)
    options = delta_layer.Options(eps, _flag(op, "transpose_heads", transpose_heads), path)
    arrays |= {"conv_bias": conv_bias, "offsets": offsets, "lengths": lengths}
    return _call(op, delta_layer.plan_delta_layer, arrays, out, options)


@operation
def selective_scan(
    x: object,
    dt: object,
    a: object,
    b: object,
    c: object,
    state: object,
    *,
    d: object = None,
    dt_bias: object = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    offsets: object = None,
    lengths: object = None,
    out: object = None,
) -> Call:
    """The scan of Mamba and Mamba-2, for x `[batch, t, heads, p]`, dt `[batch, t, heads]`, and b and c.

    Each token does `S = S * exp(a * dt) + outer(dt * x, b)`, and gives `S @ c + d * x`. b and c are
    `[batch, t, groups, n]`, and a `[heads]` or `[heads, n]`. S is a head of `state`, float32
    `[sequences, heads, p, n]`, which is updated in place.
    """
    op, arrays = "selective_scan", {"x": x, "dt": dt, "a": a, "b": b, "c": c, "state": state}
    require(op, **arrays)
    options = (_flag(op, "dt_softplus", dt_softplus), None if dt_limit is None else _limits(op, dt_limit))
    arrays |= {"d": d, "dt_bias": dt_bias, "offsets": offsets, "lengths": lengths}
    return _call(op, plan_selective_scan, arrays, out, options)


@operation
def gated_rms_norm(
    x: object,
    gate: object,
    weight: object,
    eps: float = 1e-5,
    *,
    gate_first: bool = False,
    out: object = None,
    out_dtype: object = None,
) -> Call:
    """`rms_norm(x, weight, eps) * silu(gate)`, or with `gate_first`, `rms_norm(x * silu(gate), weight, eps)`."""
    op = "gated_rms_norm"
    require(op, x=x, gate=gate, weight=weight)
    options = (out_dtype, real_number(op, "eps", eps, 0, LARGEST_EPS), _flag(op, "gate_first", gate_first))
    return Call(op, plan_gated_norm, (x, gate, weight), out, options, in_place=(0, 1))


@operation
def causal_conv(
    x: object,
    weight: object,
    state: object,
    *,
    bias: object = None,
    activation: str | None = None,
    offsets: object = None,
    lengths: object = None,
    out: object = None,
) -> Call:
    """Each channel of x `[b, t, channels]` convolved with its row of `weight` `[channels, taps]`, the newest tap last.

    `state`, float32 `[sequences, channels, n]`, holds the last n inputs, oldest first, and is updated in place.
    """
    op, arrays = "causal_conv", {"x": x, "weight": weight, "state": state}
    require(op, **arrays)
    if not isinstance(activation, str | None) or activation not in (None, "silu"):
        raise ValueError(f'{op}: activation must be None or "silu", not {activation!r}')
    arrays |= {"bias": bias, "offsets": offsets, "lengths": lengths}
    return _call(op, plan_causal_conv, arrays, out, activation == "silu")


def _flag(op: str, name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{op}: {name} must be True or False, not {value!r}")
    return bool(value)


def _limits(op: str, limits: object) -> tuple[float, float]:
    """Finite ones, since a driver need not keep an infinity."""
    if not (isinstance(limits, tuple | list) and len(limits) == 2 and all(map(is_number, limits))):
        raise TypeError(f"{op}: dt_limit must be two numbers, not {limits!r}")
    if not limits[0] <= limits[1]:
        raise ValueError(f"{op}: dt_limit must be the least dt and then the greatest, not {limits!r}")
    least, most = (float(min(max(each, -3e38), 3e38)) for each in limits)
    return least, most


def _call(op: str, planner: Callable[..., Plan], arrays: Mapping[str, object], out: object, options: Hashable) -> Call:
    """The first of `arrays` has the tokens, and the last two are the offsets and the lengths."""
    states = {name: arrays[name] for name in _STATES if name in arrays}
    check_targets(op, {**arrays, "out": out}, tuple(states))
    for name, state in states.items():
        if isinstance(state, np.ndarray) and state.dtype != np.float32:
            raise TypeError(f"{op}: {name} must be float32, not {state.dtype}")
    *operands, offsets, lengths = arrays.values()
    call = InPlaceCall(op, planner, (*operands, as_indices(op, offsets), as_indices(op, lengths)), out, options)
    call.targets = {list(arrays).index(name): state for name, state in states.items()}
    if call.on_host:
        _check_host_counts(op, call)
    return call


def _check_host_counts(op: str, call: Call) -> None:
    call.plan()  # checks the shapes and types
    tokens, (offsets, lengths) = shape_of(call.inputs[0])[1], call.inputs[-2:]
    if isinstance(lengths, HostData) and ((lengths.data < 0) | (lengths.data > tokens)).any():
        raise ValueError(f"{op}: lengths must lie in 0..{tokens}, not {lengths.data}")
    if isinstance(offsets, HostData) and (np.diff(offsets.data.astype(np.int64), prepend=0, append=tokens) < 0).any():
        raise ValueError(f"{op}: offsets must rise from 0 to at most the {tokens} tokens, not {offsets.data}")
