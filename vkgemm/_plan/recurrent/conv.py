"""`causal_conv` as a dispatch."""

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ABSENT, SHADER_TYPES
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import check_floats, result_layout
from vkgemm._plan.copy import THREADS, contiguous_as, deliver
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import INDEXED_BYTES, LAUNCH_US, Builder, Operand, Plan, ceil_div
from vkgemm._plan.rates import rates_of
from vkgemm._plan.recurrent.sequences import check_state, count_sequences, lower_bounds, staging_for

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
    _check_operands(x, weight, state, bias)
    (_, tokens, channels), taps, kept = x.shape, weight.shape[1], state.shape[2]
    sequences = count_sequences(OP, x.shape, offsets, lengths)
    check_state(OP, state, (sequences, channels, kept))
    builder = Builder(OP, caps, inputs=6)
    result = builder.output(result_layout(OP, x.shape, x.type, out))
    if not x.size:
        return builder.plan

    staged, source = staging_for(builder, result, overlapping), Operand(0, x)
    constants, bounds = lower_bounds(builder, 4, offsets, lengths)
    constants |= {"TAPS": taps, "KEPT": kept, "RUN": RUN, "SILU": silu}
    types = {"X_TYPE": x, "WEIGHT_TYPE": weight, "BIAS_TYPE": bias, "Y_TYPE": result.layout}
    constants |= {name: SHADER_TYPES[layout.type] if layout else ABSENT for name, layout in types.items()}
    shares = ceil_div(tokens, RUN * (min(sequences, MOST_RUNS) if offsets else 1))
    arguments = {
        "x": source.read(),
        "weight": contiguous_as(builder, Operand(1, weight), weight.type).read(),
        "state": Operand(2, state).write(),
        "bias": contiguous_as(builder, Operand(3, bias), bias.type).read() if bias else 0,
        "y": (staged or result).write(),
        "bounds": bounds,
        "xStrides": source.strides[:2],
        "channelStride": source.strides[2],
        "sequences": sequences,
        "tokens": tokens,
        "channels": channels,
        "shares": shares,
    }
    estimate = LAUNCH_US + (x.size * (8 + taps) + 2 * state.nbytes) / rates_of(caps).memory_bytes
    groups = sequences * shares * ceil_div(channels, THREADS)
    builder.dispatch("causal_conv", THREADS, groups, constants, arguments, estimate)
    deliver(builder, staged, result)
    return builder.plan


def _check_operands(x: Layout, weight: Layout, state: Layout, bias: Layout | None) -> None:
    check_floats(OP, x=x, weight=weight, bias=bias)
    if len(x.shape) != 3 or len(weight.shape) != 2 or weight.shape[0] != x.shape[2] or not weight.shape[1]:
        raise ValueError(f"{OP}: x {x.shape} and weight {weight.shape} must be [b, t, channels] and [channels, taps]")
    channels, taps = weight.shape
    if bias and bias.shape != (channels,):
        raise ValueError(f"{OP}: bias must have shape {(channels,)}, not {bias.shape}")
    if len(state.shape) != 3 or state.shape[2] < taps - 1:
        raise ValueError(
            f"{OP}: for {taps} taps, state {state.shape} must be [sequences, channels, {taps - 1} or more]"
        )
    if state.shape[2] > MOST_KEPT:
        raise UnsupportedError(f"{OP}: the state can keep {MOST_KEPT} inputs, not {state.shape[2]}")
    if 4 * weight.size > INDEXED_BYTES:
        raise UnsupportedError(f"{OP}: weight {weight.shape} is past the kernels' 32 bits; split the channels")
