"""`KVCache.attend` of one token as one dispatch (shaders/attention/attention_step.comp)."""

import math
from typing import Any, NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import FLOAT_TYPES, SHADER_TYPES
from vkgemm._plan.checks import result_layout
from vkgemm._plan.copy import PIECE
from vkgemm._plan.layout import Layout
from vkgemm._plan.loops import fits_turns
from vkgemm._plan.paths import path_rejection
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, Plan, Pointer, ceil_div
from vkgemm._plan.rates import rates_of
from vkgemm._plan.rowwise.rope import Rotation

KEY_LANES = 8
MOST_GROUP = 128  # query heads for each KV head that the cache has counters for
WIDEST_HEAD = 256
SAVED_US = 3 * LAUNCH_US  # by having no rope, append and merge
K_CACHE, V_CACHE, LENGTHS, ALARM, ARRIVALS, FACTORS = range(3, 9)


class Stepping(NamedTuple):
    threads: int
    heads: int  # in one workgroup
    keys_in_flight: int
    splits: int


def stepping_for(caps: Caps, q: Layout, k: Layout, v: Layout, k_cache: Layout, v_cache: Layout) -> Stepping | None:
    """None if the kernel cannot take these, or the separate ones would be faster with the cache half full."""
    batch, kv_heads, capacity, d = k_cache.shape
    heads = q.shape[1] if len(q.shape) == 4 else 0
    if not (
        k_cache.type == v_cache.type == "F16"
        and (q.shape, k.shape) == ((batch, heads, 1, d), (batch, kv_heads, 1, d)) == (q.shape, v.shape)
        and all(is_addressable(each) for each in (q, k, v))
        and heads % kv_heads == 0 < heads <= MOST_GROUP * kv_heads
        and d % PIECE == 0 < d <= WIDEST_HEAD
        and caps.subgroup_size >= KEY_LANES
        and not path_rejection("matvec", caps)
    ):
        return None
    rates, group = rates_of(caps), heads // kv_heads
    half_bytes = batch * kv_heads * capacity * 2 * d
    threads = min(64 if caps.kind == "cpu" else 256 if d <= 128 else 128, caps.max_threads)
    keys_in_flight = 4 if d <= 128 and caps.vendor == "NVIDIA" else 2
    for together in (1, 2):
        # Each workgroup reads its keys anew, from the nearest cache that has them all.
        rereading_us = half_bytes * (group / together / rates.cache_bytes - 1 / rates.memory_bytes)
        if group % together == 0 and rereading_us < SAVED_US / (3 - together) ** 2 + SAVED_US * (group % 2):
            turns = ceil_div(capacity, threads // KEY_LANES * keys_in_flight)
            splits = max(min(2 * rates.units * together // (batch * heads), turns), 1)
            shared_bytes = 4 * d * (threads // KEY_LANES + together + 2) + 4 * threads
            fits = shared_bytes <= caps.max_shared_memory and fits_turns(caps, 64 * turns // splits)
            return Stepping(threads, together, keys_in_flight, splits) if fits else None
    return None


def is_addressable(layout: Layout) -> bool:
    return (
        layout.type in FLOAT_TYPES
        and layout.strides[-1] == 1
        and 0 <= min(layout.strides) <= max(layout.strides) < 1 << 32
    )


def plan_step(
    caps: Caps,
    q: Layout,
    k: Layout,
    v: Layout,
    k_cache: Layout,
    v_cache: Layout,
    lengths: Layout,
    alarm: Layout,
    arrivals: Layout,
    factors: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: tuple[Stepping, Rotation | None, float | None],
) -> Plan:
    """The caller has seen to it that `out` is addressable, and apart from the inputs."""
    op, (stepping, rotation, scale) = "KVCache.attend", options
    (batch, heads, _, d), (_, kv_heads, capacity, _) = q.shape, k_cache.shape
    builder = Builder(op, caps, inputs=FACTORS + 1)
    result = builder.output(result_layout(op, q.shape, q.type, out))
    constants: dict[str, int] = {}
    arguments: dict[str, Any] = {"factors": 0, "table": 0, "pairs": 0}
    angles = None
    if rotation:
        rotation.check(op, d, factors)
        constants, arguments, angles = rotation.lowered(builder, d, factors and Operand(FACTORS, factors))
    for name, layout in (("Q", q), ("K", k), ("V", v), ("RESULT", result.layout)):
        batch_stride, head_stride, *_ = layout.broadcast(layout.shape).strides
        constants |= {f"{name}_TYPE": SHADER_TYPES[layout.type]}
        constants |= {f"{name}_BATCH_STRIDE": batch_stride, f"{name}_HEAD_STRIDE": head_stride}
    constants |= {"D": d, "GROUP": heads // kv_heads, "HEADS": stepping.heads, "ROTATES": rotation is not None}
    constants["KEYS_IN_FLIGHT"] = stepping.keys_in_flight
    written = {"kCache": K_CACHE, "vCache": V_CACHE, "lengths": LENGTHS, "overflowed": ALARM, "arrivals": ARRIVALS}
    arguments |= {name: Pointer(slot, written=True) for name, slot in written.items()}
    arguments |= {name: Pointer(slot) for slot, name in enumerate("qkv")} | {
        "result": result.write(),
        "parts": builder.scratch("F32", (batch, heads, stepping.splits, d + 2)).write(),
        "batches": batch,
        "heads": heads,
        "capacity": capacity,
        "splits": stepping.splits,
        "tokens": 1,
        "scale": 1 / math.sqrt(d) if scale is None else scale,
    }
    estimate = LAUNCH_US + batch * heads // stepping.heads * capacity * 4 * d / rates_of(caps).cache_bytes
    groups = batch * heads // stepping.heads * stepping.splits
    builder.dispatch("attention_step", stepping.threads, groups, constants, arguments, estimate, angles)
    return builder.plan
