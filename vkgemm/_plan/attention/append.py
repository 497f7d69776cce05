"""`KVCache.append` as dispatches."""

from vkgemm._caps import Caps
from vkgemm._dtypes import SHADER_TYPES
from vkgemm._formats import CHUNK_WEIGHTS, FORMATS
from vkgemm._layout import Layout
from vkgemm._plan.attention.problem import KV_TYPES
from vkgemm._plan.checks import check_floats
from vkgemm._plan.copy import PIECE, aligned_rows
from vkgemm._plan.plan import Builder, Operand, Plan, Pointer, ceil_div, round_up

THREADS = 64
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
    sizes = {"batches": batch, "tokens": tokens, "capacity": capacity}
    sources = [aligned_rows(builder, Operand(2, k)), aligned_rows(builder, Operand(3, v))]
    for slot, (cache, source) in enumerate(zip((k_cache, v_cache), sources, strict=True)):
        exponents = FORMATS[cache.type].exponents_offset(cache.stored_rows, width) if cache.quantized else 0
        strides = source.layout.broadcast(source.layout.shape).strides
        arguments = {
            "source": source.read(),
            "cache": Pointer(slot, written=True),
            "exponents": Pointer(slot, exponents, written=True),
            "lengths": Pointer(LENGTHS_SLOT),
            "heads": heads,
            "width": width,
            **dict(zip(("batchStride", "headStride", "tokenStride"), strides, strict=False)),
        }
        constants = {"SOURCE_TYPE": SHADER_TYPES[source.layout.type], "CACHE_TYPE": KV_TYPES[cache.type]}
        chunks = batch * heads * tokens * ceil_div(width, CHUNK_WEIGHTS)
        builder.dispatch("kv_append", THREADS, ceil_div(chunks, THREADS), constants, arguments | sizes)
    pointers = {"lengths": Pointer(LENGTHS_SLOT, written=True), "overflowed": Pointer(ALARM_SLOT, written=True)}
    builder.dispatch("kv_advance", THREADS, ceil_div(batch, THREADS), {}, pointers | sizes)
    return builder.plan
