"""`gated_delta_layer`: one dispatch for a token (shaders/recurrent/delta_step.comp), and its parts in turn for more."""

from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.quirks import quirk_against
from vkgemm._plan.checks import check_floats, result_layout
from vkgemm._plan.copy import THREADS, deliver, packed_copy
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import LAUNCH_US, WRITTEN, Builder, Operand, Plan, ceil_div, next_power_of_two
from vkgemm._plan.rates import lane_registers, lanes_for, rates_of
from vkgemm._plan.recurrent.conv import check_convolution, convolve
from vkgemm._plan.recurrent.delta_chunks import Rule
from vkgemm._plan.recurrent.delta_rule import add_delta_rule, check_heads
from vkgemm._plan.recurrent.gated_norm import add_gated_norm
from vkgemm._plan.recurrent.sequences import (
    Bounds,
    by_tokens,
    check_state,
    count_sequences,
    lower_bounds,
    packed,
    staging_for,
    token_arguments,
    type_constants,
)

OP = "gated_delta_layer"
STEP_THREADS = 512
MOST_STEP_VALUES = 112  # that one invocation holds, of the state and of the convolution
OTHER_STEP_REGISTERS = 66  # as Intel's compiler counts them (scripts/anv)


class Options(NamedTuple):
    eps: float
    transposes_heads: bool = False
    path: str | None = None


class Layer(NamedTuple):
    """The operands, in the order of their slots."""

    x: Operand
    z: Operand
    a: Operand
    b: Operand
    conv_weight: Operand
    rate: Operand
    dt_bias: Operand
    norm_weight: Operand
    conv_state: Operand
    state: Operand

    @property
    def key_heads(self) -> int:
        _, heads, dk, dv = self.state.layout.shape
        return (self.x.layout.shape[2] - heads * dv) // (2 * dk)


class Step(NamedTuple):
    """The shape of a workgroup of delta_step."""

    threads: int
    slices: int
    turns: int
    lanes: int


def plan_delta_layer(
    caps: Caps,
    x: Layout,
    z: Layout,
    a: Layout,
    b: Layout,
    conv_weight: Layout,
    rate: Layout,
    dt_bias: Layout,
    norm_weight: Layout,
    conv_state: Layout,
    state: Layout,
    conv_bias: Layout | None,
    offsets: Layout | None,
    lengths: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: Options,
) -> Plan:
    layouts = (x, z, a, b, conv_weight, rate, dt_bias, norm_weight, conv_state, state)
    layer = Layer(*(Operand(slot, each) for slot, each in enumerate(layouts)))
    check_convolution(OP, x, conv_weight, conv_state, conv_bias, "conv_")
    _check_operands(layer, count_sequences(OP, x.shape, offsets, lengths))
    builder = Builder(OP, caps, inputs=13)
    result = builder.output(result_layout(OP, z.shape, z.type, out))
    if not z.size:
        return builder.plan

    staged, bounds = staging_for(builder, result, overlapping), lower_bounds(builder, x.shape, 11, offsets, lengths)
    layer = layer._replace(z=by_tokens(builder, layer.z), a=by_tokens(builder, layer.a), b=by_tokens(builder, layer.b))
    bias = conv_bias and Operand(10, conv_bias)
    is_one_token = bounds.tokens == 1 and not bounds.is_ragged and options.path in (None, "plain")
    if is_one_token and "delta_step" not in caps.failed_kernels and (step := _step_for(caps, layer)):
        _add_step(builder, step, layer, bias, staged or result, bounds, options)
    else:
        _add_parts(builder, layer, bias, staged or result, bounds, options)
    deliver(builder, staged, result)
    return builder.plan


def _step_for(caps: Caps, layer: Layer) -> Step | None:
    """None if a head is too large for one workgroup, or if those that share a key head cannot take turns with it."""
    _, heads, dk, dv = layer.state.layout.shape
    if heads > layer.key_heads and quirk_against("workgroup_exchange", caps):
        return None
    for_a_channel = layer.conv_state.layout.shape[2] + layer.conv_weight.layout.shape[1] + 2
    threads = min(THREADS if caps.kind == "cpu" else STEP_THREADS, max(next_power_of_two(2 * dk + dv), 64))
    threads = min(threads, 1 << caps.max_threads.bit_length() - 1)
    if dv % 4 or dv > threads or layer.state.layout.misalignment:
        return None
    slices = max(each for each in range(1, min(4 * threads // dv, 16) + 1) if dk % each == 0)
    turns = ceil_div(2 * dk + dv, threads)
    held, shared_bytes = 4 * dk // slices + turns * for_a_channel, 4 * (2 * dk + 3 * dv + slices * (2 * dv + 4) + 4)
    lanes = lanes_for(caps, held + OTHER_STEP_REGISTERS, threads)
    most_held = min(MOST_STEP_VALUES, lane_registers(caps, lanes) - OTHER_STEP_REGISTERS)
    fits = (held <= most_held or caps.kind == "cpu") and shared_bytes <= caps.max_shared_memory
    return Step(threads, slices, turns, lanes) if fits else None


def _add_step(
    builder: Builder, step: Step, layer: Layer, bias: Operand | None, y: Operand, bounds: Bounds, options: Options
) -> None:
    (sequences, heads, dk, dv), key_heads = layer.state.layout.shape, layer.key_heads
    given = {"x": by_tokens(builder, layer.x), "z": layer.z, "a": layer.a, "b": layer.b}
    operands = {
        name: each if 0 <= each.strides[0] < 1 << 32 else packed_copy(builder, each) for name, each in given.items()
    }
    constants = type_constants(**operands, conv_weight=layer.conv_weight, conv_bias=bias, y=y)
    constants |= type_constants(rate=layer.rate, dt_bias=layer.dt_bias, norm_weight=layer.norm_weight)
    constants |= {f"{name.upper()}_STRIDE": each.strides[0] for name, each in operands.items()}
    constants |= {"KEY_HEADS": key_heads, "VALUE_HEADS": heads, "DK": dk, "DV": dv}
    constants |= {"TAPS": layer.conv_weight.layout.shape[1], "KEPT": layer.conv_state.layout.shape[2]}
    constants |= {"SLICES": step.slices, "TURNS": step.turns, "TRANSPOSES_HEADS": options.transposes_heads}
    constants["HAS_LENGTHS"] = bounds.counts is not None
    arguments = {
        **{name: each.read() for name, each in operands.items()},
        "convWeight": packed(builder, layer.conv_weight),
        "convBias": packed(builder, bias),
        "rate": packed(builder, layer.rate),
        "dtBias": packed(builder, layer.dt_bias),
        "normWeight": packed(builder, layer.norm_weight),
        "convState": layer.conv_state.write(),
        "state": layer.state.write(),
        "y": y.write(),
        "lengths": packed(builder, bounds.counts),
        "table": WRITTEN,
        "sequences": sequences,
        "scale": dk**-0.5,
        "eps": options.eps,
    }
    estimate = LAUNCH_US + 2 * layer.state.layout.nbytes / rates_of(builder.caps).memory_bytes
    counters = bytes(4 * sequences * key_heads)
    builder.dispatch(
        "delta_step", step.threads, sequences * heads, constants, arguments, estimate, counters, step.lanes
    )
    builder.plan.kernel = "delta_step"


def _add_parts(
    builder: Builder, layer: Layer, bias: Operand | None, y: Operand, bounds: Bounds, options: Options
) -> None:
    (_, heads, dk, dv), key_heads, outer = layer.state.layout.shape, layer.key_heads, (bounds.batch, bounds.tokens)
    mixed, answers = builder.scratch("F32", layer.x.layout.shape), builder.scratch("F32", y.layout.shape)
    convolve(builder, layer.x, layer.conv_weight, layer.conv_state, bias, mixed, bounds, silu=True)
    g, beta = _add_gates(builder, layer)

    def heads_of(first: int, count: int, size: int) -> Operand:
        return mixed.indexed((..., slice(first, first + count * size))).reshaped((*outer, count, size))

    q, k = heads_of(0, key_heads, dk), heads_of(key_heads * dk, key_heads, dk)
    rule = Rule(q, k, heads_of(2 * key_heads * dk, heads, dv), g, beta, layer.state, answers, dk**-0.5, True)
    add_delta_rule(builder, rule, bounds, options.path)
    gate = layer.z
    if options.transposes_heads:
        answers, gate = (each.reshaped((*outer, key_heads, heads // key_heads, dv)) for each in (answers, gate))
        y = y.reshaped((*outer, heads // key_heads, key_heads, dv))
        y = y.viewed(y.layout.permuted((0, 1, 3, 2, 4)))
    add_gated_norm(builder, answers, gate, layer.norm_weight, y, options.eps, keeps_zeros=bounds.counts is not None)


def _add_gates(builder: Builder, layer: Layer) -> tuple[Operand, Operand]:
    """g and beta. They share nothing with the convolution, so the two run side by side."""
    rows, tokens, heads = shape = layer.a.layout.shape
    g, beta = builder.scratch("F32", shape), builder.scratch("F32", shape)
    arguments = token_arguments({"a": layer.a, "b": layer.b}) | {"g": g.write(), "beta": beta.write()}
    arguments |= {"rate": packed(builder, layer.rate), "dtBias": packed(builder, layer.dt_bias)}
    arguments |= {"rows": rows, "tokens": tokens, "heads": heads}
    constants = type_constants(a=layer.a, b=layer.b, rate=layer.rate, dt_bias=layer.dt_bias)
    builder.dispatch("delta_gates", THREADS, ceil_div(g.layout.size, THREADS), constants, arguments)
    return g, beta


def _check_operands(layer: Layer, sequences: int) -> None:
    x, z, a, b, _, rate, dt_bias, norm_weight, conv_state, state = (each.layout for each in layer)
    check_floats(OP, z=z, a=a, b=b, rate=rate, dt_bias=dt_bias, norm_weight=norm_weight)
    if len(z.shape) != 4 or z.shape[:2] != x.shape[:2] or len(state.shape) != 4 or not state.shape[2]:
        raise ValueError(
            f"{OP}: for x {x.shape}, z {z.shape} must be [batch, t, hv, dv], and state {state.shape} "
            "[sequences, hv, dk, dv]"
        )
    (heads, dv), dk = z.shape[2:], state.shape[2]
    check_state(OP, state, (sequences, heads, dk, dv))
    check_state(OP, conv_state, (sequences, x.shape[2], conv_state.shape[2]), "conv_state")
    if x.shape[2] <= heads * dv or (x.shape[2] - heads * dv) % (2 * dk):
        raise ValueError(f"{OP}: x's {x.shape[2]} channels must be 2 * hk * {dk} for q and k, and {heads * dv} for v")
    check_heads(OP, layer.key_heads, heads, dk, dv)
    shapes = {"a": (a, z.shape[:3]), "b": (b, z.shape[:3]), "norm_weight": (norm_weight, (dv,))}
    for name, (each, shape) in (shapes | {"rate": (rate, (heads,)), "dt_bias": (dt_bias, (heads,))}).items():
        if each.shape != shape:
            raise ValueError(f"{OP}: {name} must have shape {shape}, not {each.shape}")
