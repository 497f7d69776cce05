"""Writes to a cache, as dispatches: after each sequence's last token, or to chosen slots of pages."""

from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import SHADER_TYPES
from vkgemm._core.errors import CacheFullError, UnsupportedError
from vkgemm._plan.attention.problem import KV_TYPES
from vkgemm._plan.checks import check_floats, check_integers
from vkgemm._plan.copy import PIECE, aligned_rows, contiguous_as
from vkgemm._plan.layout import Layout
from vkgemm._plan.loops import check_turns
from vkgemm._plan.plan import INDEXED_BYTES, Builder, Operand, Plan, Pointer, ceil_div, next_power_of_two, round_up
from vkgemm._plan.rowwise.rope import Rotation
from vkgemm._weights.formats import CHUNK_WEIGHTS, FORMATS

THREADS, MOST_THREADS = 64, 512
LENGTHS_SLOT, ALARM_SLOT, FACTORS_SLOT = 4, 5, 6


def plan_append(
    caps: Caps,
    k_cache: Layout,
    v_cache: Layout,
    k: Layout,
    v: Layout | None,
    lengths: Layout,
    alarm: Layout,
    factors: Layout | None,
    out: None,
    overlapping: bool,
    options: tuple[Rotation | None, bool],
) -> Plan:
    """A latent cache takes no v. The last option says that the cache is a ring."""
    rotation, is_ring = options
    check_floats("KVCache.append", k=k, v=v)
    batch, heads, capacity, size = k_cache.shape
    if k.shape != (v or k).shape or len(k.shape) != 4 or k.shape[:2] + k.shape[3:] != (batch, heads, size):
        raise ValueError(f"KVCache.append: {_must_be(k, v)} ({batch}, {heads}, tokens, {size})")
    tokens = k.shape[2]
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
    arguments |= shared
    chunks = _add_operands(builder, k_cache, v_cache, k, v, constants, arguments)
    advances = chunks <= min(MOST_THREADS, caps.max_threads) and not builder.for_any_size
    threads = max(next_power_of_two(chunks), THREADS) if advances else THREADS
    groups = batch if advances else ceil_div(batch * chunks, THREADS)
    ring = {"RING": capacity} if is_ring else {}
    constants |= ring | {"ADVANCES": advances, "ROTATES": rotation is not None}
    builder.dispatch("kv_append", threads, groups, constants, arguments, table=angles)
    if not advances:
        builder.dispatch("kv_advance", THREADS, ceil_div(batch, THREADS), ring, shared)
    return builder.plan


def plan_write(
    caps: Caps,
    k_pages: Layout,
    v_pages: Layout,
    k: Layout,
    v: Layout | None,
    slots: Layout,
    out: None,
    _: bool,
    op: str,
) -> Plan:
    check_floats(op, k=k, v=v)
    check_integers(op, slots=slots)
    pages, heads, page, size = k_pages.shape
    if len(slots.shape) != 1 or not k.shape == (v or k).shape == (1, heads, slots.size, size):
        raise ValueError(f"{op}: {_must_be(k, v)} (1, {heads}, tokens, {size}), for slots {slots.shape}")
    if pages * heads * page >= INDEXED_BYTES:
        raise UnsupportedError(f"{op}: pages {k_pages.shape} have more rows than the kernels' 32 bits can count")
    builder = Builder(op, caps, inputs=LENGTHS_SLOT + 1)
    if slots.size:
        constants: dict[str, int] = {"SLOTTED": True}
        arguments: dict[str, Any] = dict.fromkeys(("overflowed", "factors", "table", "pairs"), 0)
        arguments |= {"batches": pages, "tokens": slots.size, "capacity": page}
        arguments["lengths"] = contiguous_as(builder, Operand(LENGTHS_SLOT, slots), "I32").read()
        chunks = _add_operands(builder, k_pages, v_pages, k, v, constants, arguments)
        builder.dispatch("kv_append", THREADS, ceil_div(chunks, THREADS), constants, arguments)
    return builder.plan


def _must_be(k: Layout, v: Layout | None) -> str:
    return f"k {k.shape} and v {v.shape} must both be" if v else f"k {k.shape} must be"


def _add_operands(
    builder: Builder,
    k_cache: Layout,
    v_cache: Layout,
    k: Layout,
    v: Layout | None,
    constants: dict[str, int],
    arguments: dict[str, Any],
) -> int:
    """Gives the chunks of one sequence."""
    (_, heads, tokens, size), width = k.shape, round_up(k.shape[3], PIECE)
    arguments |= {"heads": heads, "width": width}
    sides = [("k", k_cache, k), *([("v", v_cache, v)] if v else [])]
    constants["SIDES"] = len(sides)
    arguments |= dict.fromkeys(("v", "vCache", "vExponents", "vBatchStride", "vHeadStride", "vTokenStride"), 0)
    for slot, (name, cache, new) in enumerate(sides):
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
    return len(sides) * heads * tokens * ceil_div(width, chunk)
