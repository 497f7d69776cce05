"""`KVCache.append` as dispatches."""

from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import SHADER_TYPES
from vkgemm._core.errors import CacheFullError, UnsupportedError
from vkgemm._plan.attention.problem import KV_TYPES
from vkgemm._plan.checks import check_floats
from vkgemm._plan.copy import PIECE, aligned_rows
from vkgemm._plan.layout import Layout
from vkgemm._plan.loops import check_turns
from vkgemm._plan.plan import Builder, Operand, Plan, Pointer, ceil_div, next_power_of_two, round_up
from vkgemm._plan.rowwise.rope import Rotation
from vkgemm._weights.formats import CHUNK_WEIGHTS, FORMATS

THREADS, MOST_THREADS = 64, 512
LENGTHS_SLOT, ALARM_SLOT, FACTORS_SLOT = 4, 5, 6


def plan_append(
    caps: Caps,
    k_cache: Layout,
    v_cache: Layout,
    k: Layout,
    v: Layout,
    lengths: Layout,
    alarm: Layout,
    factors: Layout | None,
    out: None,
    overlapping: bool,
    rotation: Rotation | None,
) -> Plan:
    check_floats("KVCache.append", k=k, v=v)
    batch, heads, capacity, size = k_cache.shape
    if k.shape != v.shape or len(k.shape) != 4 or k.shape[:2] + k.shape[3:] != (batch, heads, size):
        raise ValueError(f"KVCache.append: k {k.shape} and v {v.shape} must both be ({batch}, {heads}, tokens, {size})")
    tokens, width = k.shape[2], round_up(size, PIECE)
    if tokens > capacity:
        raise CacheFullError(f"KVCache.append: {tokens} tokens are more than the cache's capacity of {capacity}")
    if rotation:
        rotation.check("KVCache.append", size, factors)
    if rotation and rotation.halves and size % (2 * PIECE):
        raise UnsupportedError(
            f"KVCache.append: for neox, head_dim must be a multiple of 16, not {size}; call rope first"
        )
    builder = Builder("KVCache.append", caps, inputs=FACTORS_SLOT + 1)
    if not tokens:
        return builder.plan
    counting = {"lengths": Pointer(LENGTHS_SLOT, written=True), "overflowed": Pointer(ALARM_SLOT, written=True)}
    shared: dict[str, Any] = {**counting, "batches": batch, "tokens": tokens, "capacity": capacity}
    constants: dict[str, int] = {}
    arguments: dict[str, Any] = {"factors": 0, "table": 0, "pairs": 0}
    angles = None
    if rotation:
        constants, arguments, angles = rotation.lowered(builder, size, factors and Operand(FACTORS_SLOT, factors))
    arguments |= shared | {"heads": heads, "width": width}
    for slot, (name, cache, new) in enumerate((("k", k_cache, k), ("v", v_cache, v))):
        source = aligned_rows(builder, Operand(2 + slot, new))
        exponents = FORMATS[cache.type].exponents_offset(cache.stored_rows, width) if cache.quantized else 0
        arguments |= {
            name: source.read(),
            f"{name}Cache": Pointer(slot, written=True),
            f"{name}Exponents": Pointer(slot, exponents, written=True),
        }
        strides = source.layout.broadcast(source.layout.shape).strides
        arguments |= {
            f"{name}{axis}Stride": stride for axis, stride in zip(("Batch", "Head", "Token"), strides, strict=False)
        }
        constants[f"{name.upper()}_SOURCE_TYPE"] = SHADER_TYPES[new.type]
        constants[f"{name.upper()}_CACHE_TYPE"] = KV_TYPES[cache.type]
    if k_cache.quantized or v_cache.quantized:
        check_turns(builder, 2 * width // PIECE, f"head_dim = {size:,}")
    chunk = CHUNK_WEIGHTS if k_cache.quantized or v_cache.quantized else PIECE
    chunks = 2 * heads * tokens * ceil_div(width, chunk)  # of one sequence
    advances = chunks <= min(MOST_THREADS, caps.max_threads) and not builder.for_any_size
    threads = max(next_power_of_two(chunks), THREADS) if advances else THREADS
    groups = batch if advances else ceil_div(batch * chunks, THREADS)
    constants |= {"ADVANCES": advances, "ROTATES": rotation is not None}
    builder.dispatch("kv_append", threads, groups, constants, arguments, table=angles)
    if not advances:
        builder.dispatch("kv_advance", THREADS, ceil_div(batch, THREADS), {}, shared)
    return builder.plan
