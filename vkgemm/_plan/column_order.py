"""Weights that are stored with their columns in another order, which makes GPTQ's scattered groups neighbours.

The product kernels know nothing of it: their operand or their result is gathered along its last axis.
"""

from vkgemm._plan.general.walk import Access, Walk
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.plan import Builder, Operand, round_up
from vkgemm._weights.formats import FORMATS

ORDER_BYTES = 8  # for each column: an int32 in the order, and one in its inverse


def order_offset(w: Layout) -> int:
    """Both follow the weights in their buffer."""
    return round_up(FORMATS[w.type].device_bytes(w.stored_rows, w.shape[w.packed_axis]), 16)


def in_stored_order(builder: Builder, w: Operand, x: Operand) -> Operand:
    """x, whose last axis meets w's packed one."""
    if not w.layout.reordered:
        return x
    target = builder.scratch(x.layout.type, x.layout.shape)
    _gather(builder, x, w, 0, target)
    return target


def restore_order(builder: Builder, w: Operand, source: Operand, target: Operand) -> None:
    """For a result along w's packed axis. The two have one type and shape."""
    _gather(builder, source, w, 1, target)


def _gather(builder: Builder, source: Operand, w: Operand, table: int, target: Operand) -> None:
    if not target.layout.size:
        return
    k, (*strides, step) = source.layout.shape[-1], source.layout.strides
    columns = Operand(w.slot, contiguous("I32", (k,)), w.offset + order_offset(w.layout) + 4 * k * table)
    walk = Walk([source.viewed(source.layout._replace(strides=(*strides, 0))), columns], target)
    walk.accesses[0] = Access.STRIDED
    walk.dispatch(builder, "indexed", {"SCATTERS": False, "SAME_INDICES": False}, more_table=(k, step))
