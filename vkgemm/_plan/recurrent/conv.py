"""`causal_conv` as a dispatch."""

from vkgemm._core.caps import Caps
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import check_floats, result_layout
from vkgemm._plan.copy import THREADS, deliver
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import INDEXED_BYTES, LAUNCH_US, Builder, Operand, Plan, ceil_div
from vkgemm._plan.rates import rates_of
from vkgemm._plan.recurrent.sequences import (
    Bounds,
    check_state,
    count_sequences,
    lower_bounds,
    packed,
    staging_for,
    type_constants,
)

OP = "causal_conv"
RUN = 4  # tokens that an invocation loads together; on an H100, more help a prompt and slow a single token
MOST_RUNS = 16  # of one invocation, where a ragged batch's tokens all belong to one sequence
MOST_KEPT = 64  # an invocation holds them in registers


def plan_causal_conv(
    caps: Caps,
    x: Layout,
    weight: Layout,
    state: Layout,
    bias: Layout | None,
    offsets: Layout | None,
    lengths: Layout | None,
    out: Layout | None,
    overlapping: bool,
    silu: bool,
) -> Plan:
    check_convolution(OP, x, weight, state, bias)
    check_state(OP, state, (count_sequences(OP, x.shape, offsets, lengths), x.shape[2], state.shape[2]))
    builder = Builder(OP, caps, inputs=6)
    result = builder.output(result_layout(OP, x.shape, x.type, out))
    if x.size:
        staged, bounds = staging_for(builder, result, overlapping), lower_bounds(builder, x.shape, 4, offsets, lengths)
        operands = Operand(0, x), Operand(1, weight), Operand(2, state), bias and Operand(3, bias)
        convolve(builder, *operands, staged or result, bounds, silu)
        deliver(builder, staged, result)
    return builder.plan


def convolve(
    builder: Builder,
    x: Operand,
    weight: Operand,
    state: Operand,
    bias: Operand | None,
    y: Operand,
    bounds: Bounds,
    silu: bool,
) -> None:
    channels, taps = weight.layout.shape
    constants = bounds.constants | {"TAPS": taps, "KEPT": state.layout.shape[2], "RUN": RUN, "SILU": silu}
    constants |= type_constants(x=x, weight=weight, bias=bias, y=y)
    shares = ceil_div(bounds.tokens, RUN * (min(bounds.sequences, MOST_RUNS) if bounds.is_ragged else 1))
    arguments = {
        **bounds.arguments,
        "x": x.read(),
        "weight": packed(builder, weight),
        "state": state.write(),
        "bias": packed(builder, bias),
        "y": y.write(),
        "xStrides": x.strides[:2],
        "channelStride": x.strides[2],
        "channels": channels,
        "shares": shares,
    }
    estimate = LAUNCH_US + (x.layout.size * (8 + taps) + 2 * state.layout.nbytes) / rates_of(builder.caps).memory_bytes
    groups = bounds.sequences * shares * ceil_div(channels, THREADS)
    builder.dispatch("causal_conv", THREADS, groups, constants, arguments, estimate)


def check_convolution(op: str, x: Layout, weight: Layout, state: Layout, bias: Layout | None, prefix: str = "") -> None:
    """`prefix` is that of the names of the convolution's own arrays."""
    check_floats(op, **{"x": x, f"{prefix}weight": weight, f"{prefix}bias": bias})
    if len(x.shape) != 3 or len(weight.shape) != 2 or weight.shape[0] != x.shape[2] or not weight.shape[1]:
        raise ValueError(
            f"{op}: x {x.shape} and {prefix}weight {weight.shape} must be [b, t, channels] and [channels, taps]"
        )
    channels, taps = weight.shape
    if bias and bias.shape != (channels,):
        raise ValueError(f"{op}: {prefix}bias must have shape {(channels,)}, not {bias.shape}")
    if len(state.shape) != 3 or state.shape[2] < taps - 1:
        raise ValueError(
            f"{op}: for {taps} taps, {prefix}state {state.shape} must be [sequences, channels, {taps - 1} or more]"
        )
    if state.shape[2] > MOST_KEPT:
        raise UnsupportedError(f"{op}: the {prefix}state can keep {MOST_KEPT} inputs, not {state.shape[2]}")
    if 4 * weight.size > INDEXED_BYTES:
        raise UnsupportedError(f"{op}: {prefix}weight {weight.shape} is past the kernels' 32 bits; split the channels")
