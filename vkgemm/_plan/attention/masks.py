"""Attention's mask, and the pass that finds which keys it hides (shaders/attention/mask_ranges.comp)."""

from vkgemm._core.dtypes import ITEM_SIZES
from vkgemm._plan.copy import packed_copy
from vkgemm._plan.general.walk import TYPE_NUMBERS, access_of
from vkgemm._plan.layout import Shape
from vkgemm._plan.loops import fits_turns
from vkgemm._plan.plan import INDEXED_BYTES, LAUNCH_US, Builder, Operand, ceil_div
from vkgemm._plan.rates import rates_of

THREADS = 512
WORTHWHILE_US = 7 * LAUNCH_US  # a shorter call cannot win back the pass


def broadcast_mask(builder: Builder, mask: Operand, shape: Shape) -> Operand:
    row_bytes = shape[-1] * mask.layout.broadcast(shape).strides[-1] * ITEM_SIZES[mask.layout.type]
    if min(mask.layout.strides, default=0) < 0 or row_bytes >= INDEXED_BYTES:
        mask = packed_copy(builder, mask)
    return mask.viewed(mask.layout.broadcast(shape))


def find_ranges(builder: Builder, mask: Operand, group: int, tile_rows: int, attention_us: float) -> Operand | None:
    """None where it would not pay. A mask for each head is usually a bias, which hides nothing."""
    caps, layout = builder.caps, mask.layout.broadcast(mask.layout.shape)
    (batch, _, queries, keys), (batch_stride, head_stride, query_stride, key_stride) = layout.shape, layout.strides
    threads = min(64 if caps.kind == "cpu" else THREADS, caps.max_threads)
    is_short = attention_us < WORTHWHILE_US and not builder.for_any_size
    if head_stride or is_short or not fits_turns(caps, ceil_div(keys, 4 * threads) * (tile_rows + 2)):
        return None
    batches, tiles = batch if batch_stride else 1, ceil_div(queries * group, tile_rows)
    ranges = builder.scratch("I32", (batches, tiles, 4))
    access = access_of(layout, key_stride, (batch_stride, query_stride), 0 if builder.for_any_size else keys)
    arguments = {"mask": mask.read(), "ranges": ranges.write(), "batches": batches, "queries": queries, "keys": keys}
    arguments |= {"batchStride": batch_stride, "queryStride": query_stride, "keyStride": key_stride}
    arguments |= {"group": group, "tileRows": tile_rows}
    estimate = LAUNCH_US + batches * queries * keys * ITEM_SIZES[layout.type] / rates_of(caps).memory_bytes
    constants = {"MASK_TYPE": TYPE_NUMBERS[layout.type], "ACCESS": access}
    builder.dispatch("mask_ranges", threads, batches * tiles, constants, arguments, estimate)
    return ranges
