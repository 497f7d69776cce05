"""The pass that turns uploaded GGUF blocks into the device's layout."""

from vkgemm._core.caps import Caps
from vkgemm._plan.layout import Layout
from vkgemm._plan.loops import check_turns
from vkgemm._plan.plan import Builder, Plan, Pointer, ceil_div
from vkgemm._weights.formats import BAND_ROWS, CHUNK_WEIGHTS, FORMATS

THREADS = 128


def plan_pack(caps: Caps, weights: Layout, first_row: int, rows: int) -> Plan:
    """Slot 0 holds `rows` rows of blocks, which become the rows from `first_row` of the stored weights in slot 1."""
    builder = Builder("asarray", caps, inputs=1)
    target, k, format = builder.output(weights), weights.shape[weights.packed_axis], FORMATS[weights.type]
    arguments = {
        "blocks": Pointer(0),
        "w": target.write(),
        "exponents": target._replace(offset=format.exponents_offset(weights.stored_rows, k)).write(),
        "firstRow": first_row,
        "rows": rows,
        "k": k,
    }
    check_turns(builder, k // CHUNK_WEIGHTS // (THREADS // BAND_ROWS), f"k = {k:,}")
    builder.dispatch(f"pack.{format.source}", THREADS, ceil_div(rows, BAND_ROWS), format.constants, arguments)
    return builder.plan
