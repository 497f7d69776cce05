"""The kernels of recurrent layers: `gated_delta_rule` and `causal_conv`."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from vkgemm._engine.host import HostData
from vkgemm._ops.call import Call, as_indices, operation, require, shape_of
from vkgemm._ops.in_place import InPlaceCall, check_targets
from vkgemm._plan.checks import real_number
from vkgemm._plan.plan import Plan
from vkgemm._plan.recurrent.conv import plan_causal_conv
from vkgemm._plan.recurrent.delta_rule import plan_delta_rule


@operation
def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any,
    *,
    offsets: Any = None,
    lengths: Any = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    out: Any = None,
) -> Call:
    """Linear attention for q and k `[b, t, hk, dk]`, v `[b, t, hv, dv]`, and g and beta `[b, t, hv]`.

    Each token does `S *= exp(g)`, then `S += outer(k, beta * (v - k @ S))`, and gives `scale * q @ S`.
    S is a head of `state`, float32 `[sequences, hv, dk, dv]`, which is updated in place.
    """
    op, arrays = "gated_delta_rule", {"q": q, "k": k, "v": v, "g": g, "beta": beta, "state": state}
    require(op, **arrays)
    if not isinstance(normalize_qk, bool | np.bool_):
        raise TypeError(f"{op}: normalize_qk must be True or False, not {normalize_qk!r}")
    options = (None if scale is None else real_number(op, "scale", scale, -3e38), bool(normalize_qk))
    return _call(op, plan_delta_rule, arrays | {"offsets": offsets, "lengths": lengths}, out, options)


@operation
def causal_conv(
    x: Any,
    weight: Any,
    state: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    offsets: Any = None,
    lengths: Any = None,
    out: Any = None,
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


def _call(op: str, planner: Callable[..., Plan], arrays: Mapping[str, Any], out: Any, options: Hashable) -> Call:
    """The first of `arrays` has the tokens, and the last two are the offsets and the lengths."""
    state = arrays["state"]
    check_targets(op, {**arrays, "out": out}, ("state",))
    if isinstance(state, np.ndarray) and state.dtype != np.float32:
        raise TypeError(f"{op}: state must be float32, not {state.dtype}")
    *operands, offsets, lengths = arrays.values()
    call = InPlaceCall(op, planner, (*operands, as_indices(op, offsets), as_indices(op, lengths)), out, options)
    call.targets = {list(arrays).index("state"): state}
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
