"""Products with weights in the host's memory. A few rows read them where they lie, and many have them copied first."""

from vkgemm._core.dtypes import ITEM_SIZES
from vkgemm._plan.copy import PIECE, copy
from vkgemm._plan.layout import contiguous
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.routing import Mode, Routing
from vkgemm._plan.matmul.rows import Rows
from vkgemm._plan.plan import Builder, Operand, ceil_div, round_up
from vkgemm._weights.formats import FORMATS

BUS_BYTES = 12_000  # a microsecond, on PCIe 3. It only keeps submissions short, so it is a slow one's
PAIRS_FOR_ALL = 16  # for each expert. With fewer, a real router leaves many experts unread


def bus_us(problem: Problem, w: Rows) -> float:
    return w.operand.layout.in_host * problem.batches * problem.n * problem.k * problem.bytes_per_weight / BUS_BYTES


def brought_across(builder: Builder, w: Rows, m: int, tile_m: int, routing: Routing) -> Rows:
    """The weights on the device, if several tiles would read them and they are all of their array. Otherwise `w`."""
    layout = w.operand.layout
    is_reread = routing.pairs >= PAIRS_FOR_ALL * w.batches if routing.mode == Mode.SORTED else m > tile_m
    if layout.quantized:
        width = layout.shape[layout.packed_axis]
        is_whole = layout.stored_rows * width == layout.size
        size = FORMATS[layout.type].device_bytes(layout.stored_rows, width)
    else:
        size = layout.size * ITEM_SIZES[layout.type]
        is_whole = layout.byte_range() == (0, size) and not layout.misalignment and size % (2 * PIECE) == 0
    if not (layout.in_host and is_reread and is_whole):
        return w
    # The copy moves float16 by one wide load for each lane, and bit for bit. Any buffer is rounded up this far.
    words = (round_up(ceil_div(size, 2), PIECE),)
    target = builder.scratch("F16", words)
    copy(builder, Operand(w.operand.slot, contiguous("F16", words), w.operand.offset), target)
    return w._replace(operand=target.viewed(layout._replace(in_host=False)))
