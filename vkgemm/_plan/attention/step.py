"""`KVCache.attend` of a few tokens, or the same on pages, as one dispatch (shaders/attention/attention_step.comp)."""

import math
from typing import NamedTuple, cast

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ABSENT, FLOAT_TYPES, SHADER_TYPES
from vkgemm._core.quirks import quirk_against
from vkgemm._plan.attention.arguments import NO_LIMIT, Options
from vkgemm._plan.checks import broadcasts_to, result_layout
from vkgemm._plan.copy import PIECE, rows_are_aligned
from vkgemm._plan.layout import Layout, Shape
from vkgemm._plan.loops import fits_turns
from vkgemm._plan.paths import path_rejection
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, Plan, Pointer, ceil_div, float_bits, next_power_of_two
from vkgemm._plan.rates import has_few_registers, lanes_for, rates_of
from vkgemm._plan.rowwise.rope import Rotation
from vkgemm._plan.rowwise.rotate import rotation_constants

LEAST_LANES, MOST_LANES = 8, 32
LEAST_THREADS, MOST_TOKENS = 128, 8
MOST_GROUP = 128  # queries for each KV head that the cache has counters for
WIDEST_HEAD = 640
MOST_INTEL_VALUES = 64  # of queries, sums and fetched rows in a lane; with more, its compiler spills (scripts/anv)
SAVED_LAUNCHES = 3  # by having no rope, append and merge
FEWEST_READINGS = 10  # the kernel waits for each turn's keys, which on an H100 takes as long as reading them so often
LEAST_TURNS = 2  # of a split


class StepOperands(NamedTuple):
    """In the order of the call's inputs. A latent cache takes no v, and pages no alarm."""

    q: Layout
    k: Layout
    v: Layout | None
    k_cache: Layout
    v_cache: Layout
    lengths: Layout
    alarm: Layout | None
    arrivals: Layout
    factors: Layout | None = None
    cos: Layout | None = None
    sin: Layout | None = None
    q_norm: Layout | None = None
    k_norm: Layout | None = None
    sinks: Layout | None = None
    mask: Layout | None = None
    block_table: Layout | None = None

    @property
    def cache_shape(self) -> Shape:
        """As if each sequence's pages lay together."""
        if not self.block_table:
            return self.k_cache.shape
        (batch, width), (_, kv_heads, page, d) = self.block_table.shape, self.k_cache.shape
        return batch, kv_heads, width * page, d


SLOTS = {name: slot for slot, name in enumerate(StepOperands._fields)}


class StepOptions(NamedTuple):
    attention: Options
    rotation: Rotation | None = None
    turned: int = 0  # elements of a head that cos and sin turn
    eps: float = 0.0


class Stepping(NamedTuple):
    threads: int
    key_lanes: int
    keys_in_flight: int
    splits: int


def is_sooner(caps: Caps, given: StepOperands, options: StepOptions) -> bool:
    """Than the separate kernels, with the cache half full."""
    (batch, kv_heads, capacity, d), (heads, tokens), rates = given.cache_shape, given.q.shape[1:3], rates_of(caps)
    keys = min(capacity // 2, options.attention.reach_left + 1)
    size = batch * kv_heads * keys * 2 * d * (1 if given.v is None else 2)
    # Each workgroup reads its keys anew, from the nearest cache that has them all.
    readings = max(heads // kv_heads * tokens, FEWEST_READINGS)
    return size * (readings / rates.cache_bytes - 1 / rates.memory_bytes) < SAVED_LAUNCHES * rates.launch_us


def stepping_for(caps: Caps, given: StepOperands, options: StepOptions) -> Stepping | None:
    """None if the kernel cannot take these."""
    if not _can_take(caps, given, options):
        return None
    (batch, _, capacity, d), (heads, tokens), units = given.cache_shape, given.q.shape[1:3], rates_of(caps).units
    key_lanes = min(max(next_power_of_two(d // PIECE), LEAST_LANES), _squad_lanes(caps))
    lane_pieces = ceil_div(d // PIECE, key_lanes)
    keys_in_flight = max((4 if caps.vendor == "NVIDIA" else 2) // lane_pieces, 1)
    threads = (
        64 if caps.kind == "cpu" else 1 << min(512 if lane_pieces == 1 else 256, caps.max_threads).bit_length() - 1
    )
    if given.block_table:  # so that the heads of many sequences are all resident at once
        threads = min(threads, max(threads // next_power_of_two(ceil_div(batch * heads, units)), LEAST_THREADS))
    while _shared_bytes(caps, threads, d, tokens) > caps.max_shared_memory and threads > 2 * MOST_LANES:
        threads //= 2
    turns = ceil_div(min(capacity, options.attention.reach_left + 1), threads // key_lanes * keys_in_flight)
    splits = max(min(units // (batch * tokens * heads), ceil_div(turns, LEAST_TURNS)), 1)
    fits = (
        _shared_bytes(caps, threads, d, tokens) <= caps.max_shared_memory
        and not (has_few_registers(caps) and PIECE * lane_pieces * (2 + keys_in_flight) > MOST_INTEL_VALUES)
        and fits_turns(caps, 64 * turns // splits)
        and max(batch * tokens, heads, splits) <= caps.max_workgroup_count
        and (splits == 1 or batch * (1 + tokens * heads) <= given.arrivals.size)
    )
    return Stepping(threads, key_lanes, keys_in_flight, splits) if fits else None


def _lanes(caps: Caps) -> int:
    """The kernel works at any subgroup size, so it takes the one that leaves a lane the most registers."""
    return lanes_for(caps, registers=128, threads=512)


def _squad_lanes(caps: Caps) -> int:
    """A driver that pins no size may run fewer lanes than it reports, though never under eight if it reports more."""
    return min(_lanes(caps), MOST_LANES if caps.subgroup_sizes else LEAST_LANES)


def _shared_bytes(caps: Caps, threads: int, d: int, tokens: int) -> int:
    return (4 * d + 8) * (threads // _squad_lanes(caps) + 2 + tokens) + 64


def _can_take(caps: Caps, given: StepOperands, options: StepOptions) -> bool:
    (batch, kv_heads, capacity, d), q, mask, sinks = given.cache_shape, given.q, given.mask, given.sinks
    heads, tokens = q.shape[1:3] if len(q.shape) == 4 else (0, 0)
    new, table_rows = (batch, kv_heads, tokens, d), (batch, 1, tokens)
    vectors = (q, given.k, given.v, given.cos, given.sin, given.q_norm, given.k_norm)
    is_cache_usual = given.k_cache.type == given.v_cache.type == "F16" and given.v_cache.shape[3] % PIECE == 0
    are_tables_alike = not given.cos or (given.cos == given.sin and broadcasts_to(given.cos.shape[:-1], table_rows))
    is_mask_of_keys = not mask or (
        mask.type == "BOOL"
        and broadcasts_to(mask.shape[:-1], (batch, 1, 1))
        and (mask.shape[-1:] == given.k_cache.shape[2:3] or options.attention.ring)
        and mask.size
        and mask.strides[-1:] == (1,)
        and 0 <= min(mask.strides) <= max(mask.strides) < 1 << 32
    )
    rotation, table = options.rotation, given.block_table
    return bool(
        is_cache_usual
        and (q.shape, given.k.shape, (given.v or given.k).shape) == ((batch, heads, tokens, d), new, new)
        and 0 < tokens <= min(MOST_TOKENS, capacity)
        and all(is_addressable(each) and rows_are_aligned(each) for each in vectors if each)
        and heads % kv_heads == 0 < heads * tokens <= MOST_GROUP * kv_heads
        and d <= WIDEST_HEAD
        and are_tables_alike
        and is_mask_of_keys
        and (not table or (table.is_contiguous and table.type == given.lengths.type == "I32" and not mask))
        and given.q_norm == given.k_norm
        and not (sinks and (given.q_norm or sinks.shape != (heads,) or not is_addressable(sinks)))
        and not (rotation and (given.q_norm or (rotation.halves and d % (2 * PIECE))))
        and _squad_lanes(caps) >= LEAST_LANES
        and not path_rejection("matvec", caps)
        and "attention_step" not in caps.failed_kernels
        and not quirk_against("workgroup_exchange", caps)  # of the parts, and of who has read the length
    )


def is_addressable(layout: Layout) -> bool:
    return (
        layout.type in FLOAT_TYPES
        and layout.strides[-1] == 1
        and 0 <= min(layout.strides) <= max(layout.strides) < 1 << 32
    )


def plan_step(caps: Caps, *arguments: object) -> Plan:
    """The arguments are the operands, `out`, whether that overlaps one, and the stepping with its options.

    The caller has seen to it that `out` is addressable, and apart from the inputs.
    """
    out, choice = cast(tuple[Layout | None, tuple[Stepping, StepOptions]], arguments[-3::2])
    return _plan_step(caps, StepOperands._make(arguments[:-3]), out, *choice)


def _plan_step(caps: Caps, given: StepOperands, out: Layout | None, stepping: Stepping, options: StepOptions) -> Plan:
    op, attention, rotation, mask = "KVCache.attend", options.attention, options.rotation, given.mask
    (batch, heads, tokens, d), (_, kv_heads, capacity, _), dv = given.q.shape, given.cache_shape, given.v_cache.shape[3]
    builder = Builder(op, caps, inputs=len(given))
    result = builder.output(result_layout(op, (batch, heads, tokens, dv), given.q.type, out))

    def pointer(name: str) -> Pointer | int:
        return Pointer(SLOTS[name]) if getattr(given, name) else 0

    constants = rotation_constants(given.cos, options.turned, given.q_norm)
    arguments: dict[str, Pointer | float] = {"table": pointer("cos"), "factors": pointer("sin")}
    angles = None
    if rotation:
        rotation.check(op, d, given.factors)
        turning, lowered, angles = rotation.lowered(
            builder, d, given.factors and Operand(SLOTS["factors"], given.factors)
        )
        constants, arguments = constants | turning | {"BY_POSITION": True}, {"factors": lowered["factors"]}
    for name, layout in (("Q", given.q), ("K", given.k), ("V", given.v or given.k), ("RESULT", result.layout)):
        strides = zip(("BATCH", "HEAD", "TOKEN"), layout.broadcast(layout.shape).strides, strict=False)
        constants |= {f"{name}_TYPE": SHADER_TYPES[layout.type]}
        constants |= {f"{name}_{axis}_STRIDE": stride for axis, stride in strides}
    table_strides = _strides(given.cos, batch, tokens)
    constants |= {
        "TOKENS": tokens,
        "D": d,
        "DV": dv,
        "IS_LATENT": given.v is None,
        "GROUP": heads // kv_heads,
        "KEYS_IN_FLIGHT": stepping.keys_in_flight,
        "KEY_LANES": stepping.key_lanes,
        "SQUAD_LANES": _squad_lanes(caps),
        "LEAST_TURNS": LEAST_TURNS,
        "WINDOW": attention.reach_left + 1 if attention.reach_left < NO_LIMIT else 0,
        "RING": capacity * attention.ring,
        "PAGE": given.k_cache.shape[2] if given.block_table else 0,
        "SOFTCAP_BITS": float_bits(attention.softcap or 0),
        "EPS_BITS": float_bits(options.eps),
        "SINK_TYPE": SHADER_TYPES[given.sinks.type] if given.sinks else ABSENT,
        "MASK_LENGTH": mask.shape[-1] if mask else 0,
        "MASK_STRIDE": _strides(mask, batch, 1)[0],
        "TABLE_BATCH_STRIDE": table_strides[0],
        "TABLE_TOKEN_STRIDE": table_strides[2],
    }
    written = {"kCache": "k_cache", "vCache": "v_cache", "arrivals": "arrivals"}
    written |= {} if given.block_table else {"lengths": "lengths", "overflowed": "alarm"}
    arguments |= {"lengths": pointer("lengths"), "overflowed": 0}
    arguments |= {name: Pointer(SLOTS[field], written=True) for name, field in written.items()}
    arguments |= {name: pointer(name) for name in ("q", "k", "v")} | {
        "forKeys": pointer("mask") or pointer("block_table"),
        "kNorm": pointer("k_norm"),
        "forQueries": pointer("q_norm") or pointer("sinks"),
        "result": result.write(),
        "parts": builder.scratch("F32", (batch * tokens, heads, stepping.splits, dv + 2)).write(),
        "capacity": capacity,
        "scale": 1 / math.sqrt(d) if attention.scale is None else attention.scale,
    }
    seen = min(capacity, attention.reach_left + 1)
    estimate = LAUNCH_US + batch * tokens * heads * seen * 4 * d / rates_of(caps).cache_bytes
    grid = (heads, stepping.splits, batch * tokens)
    builder.dispatch("attention_step", stepping.threads, grid, constants, arguments, estimate, angles, _lanes(caps))
    return builder.plan


def _strides(rows: Layout | None, batch: int, tokens: int) -> tuple[int, ...]:
    """Of an operand that all heads share."""
    return rows.broadcast((batch, 1, tokens, rows.shape[-1])).strides if rows else (0, 0, 0, 0)
