"""`KVCache.append` as dispatches."""

from typing import Any

from vkgemm._caps import Caps
from vkgemm._dtypes import SHADER_TYPES
from vkgemm._formats import CHUNK_WEIGHTS, FORMATS
from vkgemm._layout import Layout
from vkgemm._plan.attention.problem import KV_TYPES
from vkgemm._plan.checks import check_floats
from vkgemm._plan.copy import PIECE, aligned_rows
from vkgemm._plan.plan import Builder, Operand, Plan, Pointer, ceil_div, next_power_of_two, round_up

THREADS, MOST_THREADS = 64, 256
LENGTHS_SLOT, ALARM_SLOT = 4, 5


def plan_append(caps: Caps, k_cache: Layout, v_cache: Layout, k: Layout, v: Layout, *unused: object) -> Plan:
    check_floats("KVCache.append", k=k, v=v)
    batch, heads, capacity, size = k_cache.shape
    if k.shape != v.shape or len(k.shape) != 4 or k.shape[:2] + k.shape[3:] != (batch, heads, size):
        raise ValueError(f"KVCache.append: k {k.shape} and v {v.shape} must both be ({batch}, {heads}, tokens, {size})")
    tokens, width = k.shape[2], round_up(size, PIECE)
    if tokens > capacity:
        raise ValueError(f"KVCache.append: {tokens} tokens are more than the cache's capacity of {capacity}")
    builder = Builder("KVCache.append", caps, inputs=ALARM_SLOT + 1)
    if not tokens:
        return builder.plan
    counting = {"lengths": Pointer(LENGTHS_SLOT, written=True), "overflowed": Pointer(ALARM_SLOT, written=True)}
    shared: dict[str, Any] = {**counting, "batches": batch, "tokens": tokens, "capacity": capacity}
    arguments, constants = shared | {"heads": heads, "width": width}, {}
    for slot, (name, cache, new) in enumerate((("k", k_cache, k), ("v", v_cache, v))):
        source = aligned_rows(builder, Operand(2 + slot, new))
        exponents = FORMATS[cache.type].exponents_offset(cache.stored_rows, width) if cache.quantized else 0
        arguments |= {
            name: source.read(),
            f"{name}Cache": Pointer(slot, written=True),
            f"{name}Exponents": Pointer(slot, exponents, written=True),
            f"{name}Strides": source.layout.broadcast(source.layout.shape).strides,
        }
        constants[f"{name.upper()}_SOURCE_TYPE"] = SHADER_TYPES[new.type]
        constants[f"{name.upper()}_CACHE_TYPE"] = KV_TYPES[cache.type]
    chunks = 2 * heads * tokens * ceil_div(width, CHUNK_WEIGHTS)  # of one sequence
    advances = chunks <= min(MOST_THREADS, caps.max_threads)
    threads = max(next_power_of_two(chunks), THREADS) if advances else THREADS
    groups = batch if advances else ceil_div(batch * chunks, THREADS)
    builder.dispatch("kv_append", threads, groups, constants | {"ADVANCES": advances}, arguments)
    if not advances:
        builder.dispatch("kv_advance", THREADS, ceil_div(batch, THREADS), {}, shared)
    return builder.plan
