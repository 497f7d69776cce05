"""`gated_delta_rule` as dispatches of a scan: one, unless there are thousands of tokens."""

from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import SHADER_TYPES
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import check_floats, result_layout
from vkgemm._plan.copy import deliver, is_aligned, packed_copy
from vkgemm._plan.layout import Layout
from vkgemm._plan.loops import fits_turns
from vkgemm._plan.plan import INDEXED_BYTES, LAUNCH_US, Builder, Operand, Plan, ceil_div, next_power_of_two, round_up
from vkgemm._plan.rates import lane_registers, rates_of
from vkgemm._plan.recurrent.sequences import check_state, count_sequences, lower_bounds, staging_for

OP = "gated_delta_rule"
NAMES = ("q", "k", "v", "g", "beta")
LARGEST_KEY = 512
THREADS = 128
MOST_ROWS = 32  # of the state, in one invocation; 16 rows are slower on an H100
TILES = (8, 4, 2, 1)
LONGEST_SCAN = 4096  # tokens of one dispatch, whose workgroups cannot be cut short for the watchdog
INSTRUCTIONS = 14  # the time for each element of the state and each token, measured on an H100


class Scan(NamedTuple):
    """The shape of a workgroup of shaders/recurrent/delta_rule.comp."""

    slices: int
    columns: int
    tile: int

    @property
    def threads(self) -> int:
        return self.slices * self.columns

    def shared_bytes(self, dk: int) -> int:
        for_each_token = 2 * round_up(dk, 4 * self.slices) + self.columns + self.threads + 2
        return 4 * (self.tile * for_each_token + 4 * self.threads)

    def turns(self, dk: int) -> int:
        """For each token, if the driver unrolls no loop."""
        return 8 * ceil_div(dk, 4 * self.slices) + 2 * self.slices + self.threads // self.tile**2 + 16


def choose_scan(caps: Caps, dk: int) -> Scan:
    # An invocation holds its rows three times over: of the state, of a key and of a query.
    rows = MOST_ROWS if lane_registers(caps, caps.subgroup_size) > 128 else 16
    slices = max(next_power_of_two(ceil_div(dk, rows)), 4)
    scans = [Scan(slices, THREADS // slices, tile) for tile in TILES]
    for scan in scans:
        if scan.shared_bytes(dk) <= caps.max_shared_memory:
            return scan
    raise UnsupportedError(f"{OP}: dk = {dk} needs {scans[-1].shared_bytes(dk):,} bytes of shared memory")


def plan_delta_rule(
    caps: Caps,
    q: Layout,
    k: Layout,
    v: Layout,
    g: Layout,
    beta: Layout,
    state: Layout,
    offsets: Layout | None,
    lengths: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: tuple[float | None, bool],
) -> Plan:
    _check_operands(q, k, v, g, beta)
    (batch, tokens, key_heads, dk), (heads, dv), (scale, normalizes) = q.shape, v.shape[2:], options
    sequences = count_sequences(OP, q.shape, offsets, lengths)
    check_state(OP, state, (sequences, heads, dk, dv))
    builder = Builder(OP, caps, inputs=8)
    result = builder.output(result_layout(OP, v.shape, v.type, out))
    if not v.size:
        return builder.plan

    scan, staged = choose_scan(caps, dk), staging_for(builder, result, overlapping)
    operands = {NAMES[slot]: _by_tokens(builder, Operand(slot, each)) for slot, each in enumerate((q, k, v, g, beta))}
    constants, bounds = lower_bounds(builder, 6, offsets, lengths)
    constants |= {"KEY_HEADS": key_heads, "VALUE_HEADS": heads, "DK": dk, "DV": dv, "NORMALIZES": normalizes}
    constants |= {"SLICES": scan.slices, "COLUMNS": scan.columns, "TILE": scan.tile}
    constants |= {f"{name.upper()}_TYPE": SHADER_TYPES[each.layout.type] for name, each in operands.items()}
    constants["Y_TYPE"] = SHADER_TYPES[result.layout.type]
    constants["ALIGNED"] = dk % 4 == 0 and all(
        is_aligned(operands[name].layout, list(operands[name].strides[:2])) for name in "qk"
    )
    arguments = {
        **{name: each.read() for name, each in operands.items()},
        **{f"{name}Strides": each.strides[:2] for name, each in operands.items()},
        "state": Operand(5, state).write(),
        "y": (staged or result).write(),
        "bounds": bounds,
        "sequences": sequences,
        "tokens": tokens,
        "scale": dk**-0.5 if scale is None else scale,
    }
    groups, rates, step = sequences * heads * ceil_div(dv, scan.columns), rates_of(caps), LONGEST_SCAN
    while not fits_turns(caps, step * scan.turns(dk)):
        step //= 2
    token_us = (
        ceil_div(groups // sequences * batch, rates.units) * scan.columns * dk * INSTRUCTIONS / rates.instructions
    )
    for first in range(0, tokens, step):
        last = min(first + step, tokens)
        estimate = LAUNCH_US + 2 * state.nbytes / rates.memory_bytes + (last - first) * token_us
        part = {**arguments, "first": first, "last": last}
        builder.dispatch("delta_rule", scan.threads, groups, constants, part, estimate)
    deliver(builder, staged, result)
    return builder.plan


def _check_operands(q: Layout, k: Layout, v: Layout, g: Layout, beta: Layout) -> None:
    check_floats(OP, q=q, k=k, v=v, g=g, beta=beta)
    if len(q.shape) != 4 or len(v.shape) != 4 or q.shape != k.shape or q.shape[:2] != v.shape[:2] or not q.shape[3]:
        raise ValueError(
            f"{OP}: q {q.shape} and k {k.shape} must both be [b, t, hk, dk], and v {v.shape} must be [b, t, hv, dv]"
        )
    (key_heads, dk), (heads, dv) = q.shape[2:], v.shape[2:]
    if not key_heads or heads % key_heads:
        raise ValueError(f"{OP}: v's {heads} heads must be a multiple of k's {key_heads}")
    if not g.shape == beta.shape == v.shape[:3]:
        raise ValueError(f"{OP}: g {g.shape} and beta {beta.shape} must both have shape {v.shape[:3]}")
    if dk > LARGEST_KEY:
        raise UnsupportedError(f"{OP}: dk can be at most {LARGEST_KEY}, not {dk}")
    if 4 * max(heads * dk, heads * dv, dk * dv) > INDEXED_BYTES:
        raise UnsupportedError(f"{OP}: {heads:,} heads of {dk} by {dv:,} are past the kernels' 32 bits; split them")


def _by_tokens(builder: Builder, operand: Operand) -> Operand:
    """The kernel takes any strides between tokens, but each token's values must lie together."""
    token, _ = operand.layout.indexed((0, 0))
    return operand if token.is_contiguous else packed_copy(builder, operand)
