"""`selective_scan` as dispatches: one, unless there are thousands of tokens."""

import struct

from vkgemm._core.caps import Caps
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import check_floats, result_layout
from vkgemm._plan.copy import deliver
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import INDEXED_BYTES, Builder, Operand, Plan, ceil_div
from vkgemm._plan.recurrent.scan import LONGEST_LINE, scan_for
from vkgemm._plan.recurrent.sequences import (
    by_tokens,
    check_state,
    count_sequences,
    has_aligned_tokens,
    lower_bounds,
    packed,
    staging_for,
    token_arguments,
    type_constants,
)

OP = "selective_scan"


def plan_selective_scan(
    caps: Caps,
    x: Layout,
    dt: Layout,
    a: Layout,
    b: Layout,
    c: Layout,
    state: Layout,
    d: Layout | None,
    dt_bias: Layout | None,
    offsets: Layout | None,
    lengths: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: tuple[bool, tuple[float, float] | None],
) -> Plan:
    _check_operands(x, dt, a, b, c, d, dt_bias)
    (heads, size), (groups, n), (softplus, limits) = x.shape[2:], b.shape[2:], options
    check_state(OP, state, (count_sequences(OP, x.shape, offsets, lengths), heads, size, n))
    builder = Builder(OP, caps, inputs=10)
    result = builder.output(result_layout(OP, x.shape, x.type, out))
    if not x.size:
        return builder.plan
    if not (scan := scan_for(caps, n)):
        raise UnsupportedError(f"{OP}: n = {n} needs more than {caps.max_shared_memory:,} bytes of shared memory")

    staged, bounds = staging_for(builder, result, overlapping), lower_bounds(builder, x.shape, 8, offsets, lengths)
    given = {"x": Operand(0, x), "dt": Operand(1, dt), "b": Operand(3, b), "c": Operand(4, c)}
    operands = {name: by_tokens(builder, each) for name, each in given.items()}
    rates, skips, biases = Operand(2, a), d and Operand(6, d), dt_bias and Operand(7, dt_bias)
    decays_each, channels = len(a.shape) == 2, heads // groups * size
    is_misaligned = state.misalignment or (decays_each and a.misalignment)
    least, most = struct.unpack("2I", struct.pack("2f", *(limits or (0, 0))))
    constants = type_constants(**operands, a=rates, d=skips, dt_bias=biases, y=result)
    constants |= {"GROUPS": groups, "GROUP_CHANNELS": channels, "HEAD_CHANNELS": size, "DECAYS_EACH": decays_each}
    constants |= {"SOFTPLUS": softplus, "LIMITS": limits is not None, "LEAST_DT": least, "MOST_DT": most}
    constants["ALIGNED"] = n % 4 == 0 and not is_misaligned and all(has_aligned_tokens(operands[name]) for name in "bc")
    arguments = token_arguments(operands) | {"state": Operand(5, state).write(), "y": (staged or result).write()}
    arguments |= {"a": packed(builder, rates), "d": packed(builder, skips), "dtBias": packed(builder, biases)}
    scan.dispatch(builder, OP, groups * ceil_div(channels, scan.columns), bounds, constants, arguments)
    deliver(builder, staged, result)
    return builder.plan


def _check_operands(
    x: Layout, dt: Layout, a: Layout, b: Layout, c: Layout, d: Layout | None, dt_bias: Layout | None
) -> None:
    check_floats(OP, x=x, dt=dt, a=a, b=b, c=c, d=d, dt_bias=dt_bias)
    if len(x.shape) != 4 or len(b.shape) != 4 or b.shape != c.shape or b.shape[:2] != x.shape[:2] or not b.shape[3]:
        raise ValueError(
            f"{OP}: x {x.shape} must be [batch, t, heads, p], and b {b.shape} and c {c.shape} both "
            "[batch, t, groups, n]"
        )
    (heads, size), (groups, n) = x.shape[2:], b.shape[2:]
    if not groups or heads % groups:
        raise ValueError(f"{OP}: x's {heads} heads must be a multiple of b's {groups} groups")
    if dt.shape != x.shape[:3]:
        raise ValueError(f"{OP}: dt must have shape {x.shape[:3]}, not {dt.shape}")
    if a.shape not in ((heads,), (heads, n)):
        raise ValueError(f"{OP}: a must have shape {(heads,)} or {(heads, n)}, not {a.shape}")
    for name, each in (("d", d), ("dt_bias", dt_bias)):
        if each and each.shape != (heads,):
            raise ValueError(f"{OP}: {name} must have shape {(heads,)}, not {each.shape}")
    if n > LONGEST_LINE:
        raise UnsupportedError(f"{OP}: n can be at most {LONGEST_LINE}, not {n}")
    if 4 * heads * max(size, n) > INDEXED_BYTES:
        raise UnsupportedError(f"{OP}: {heads:,} heads of {size:,} by {n} are past the kernels' 32 bits; split them")
