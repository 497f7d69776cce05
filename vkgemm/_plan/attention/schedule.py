"""The pass that shares out sequences of unequal lengths (shaders/attention/attention_schedule.comp).

The lengths are on the device, so all the sizes here are bounds.
"""

from typing import Any, NamedTuple

from vkgemm._plan.attention.batch import Batch
from vkgemm._plan.attention.candidate import Candidate
from vkgemm._plan.attention.choice import MOST_PARTIAL_BYTES
from vkgemm._plan.layout import Shape
from vkgemm._plan.loops import check_turns
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, ceil_div, next_power_of_two

WORTHWHILE_US = 80 * LAUNCH_US  # a schedule costs an H100 8 to 16 us, which is over a tenth of a shorter call
LEAST_SHARE = 128  # of keys; fewer cost more to merge than to read
MOST_SEARCHED = 64  # sequences
MOST_THREADS = 256
ITEM_WORDS, MERGE_WORDS = 8, 4


class Schedule(NamedTuple):
    items: Operand
    merges: Operand
    parts: int  # of one query head

    @property
    def most_items(self) -> int:
        return self.items.layout.shape[0]

    @property
    def most_merges(self) -> int:
        return self.merges.layout.shape[0] - 1  # the first holds their count


def needs_schedule(batch: Batch, has_lengths: bool, estimate_us: float) -> bool:
    """Without one, each workgroup of a ragged batch searches the offsets for its own sequence."""
    if batch.is_ragged and (batch.has_packed_keys or batch.sequences > MOST_SEARCHED):
        return True
    is_uneven = batch.is_ragged or bool(batch.page and has_lengths)
    return is_uneven and batch.sequences > 1 and estimate_us > WORTHWHILE_US


def most_ragged_tiles(batch: Batch, queries: int, group: int, tile_rows: int) -> int:
    return min(ceil_div(queries * group, tile_rows) + batch.sequences + 1, queries * ceil_div(group, tile_rows))


def plan_schedule(
    builder: Builder, batch: Batch, result: Shape, candidate: Candidate, least_splits: int, given: dict[str, Any]
) -> Schedule:
    """`given` holds the kernel's offsets, lengths, group and mostSeen."""
    (planes, heads, queries, dv), tiling, group = result, candidate.tiling, given["group"]
    rows, total = tiling.tile_rows, planes * queries
    tiles = usual_tiles = batch.sequences * ceil_div(batch.queries * group, rows)
    if batch.is_ragged:
        tiles = most_ragged_tiles(batch, total, group, rows)
    tile_queries = min(queries, ceil_div(rows, group))
    piece_bytes = 2 * tile_queries * tiling.parts * heads * 4 * (dv + 4)
    pieces = max(min(usual_tiles * candidate.splits, MOST_PARTIAL_BYTES // piece_bytes), 1)
    if least_splits > 1:
        pieces = max(pieces, tiles * least_splits)
    merged = total if tiling.parts > 1 else min(total, pieces * tile_queries)
    items, merges = (
        builder.scratch("I32", (tiles + pieces, ITEM_WORDS)),
        builder.scratch("I32", (1 + merged, MERGE_WORDS)),
    )

    wanted = 0 if builder.for_any_size else next_power_of_two(batch.sequences + 2)
    threads = min(max(wanted, 32, builder.caps.subgroup_size), MOST_THREADS, builder.caps.max_threads)
    check_turns(builder, tiles + pieces + merged + 4 * ceil_div(batch.sequences, threads), f"{total:,} queries")
    arguments = given | {"schedule": items.write(), "merges": merges.write(), "batches": batch.sequences}
    arguments |= {"queries": queries, "keys": batch.keys, "tileRows": rows, "tileKeys": tiling.tile_keys}
    arguments |= {"slices": tiling.parts, "items": tiles + pieces, "pieces": pieces, "leastShare": LEAST_SHARE}
    constants = {"HAS_LENGTHS": bool(given["lengths"]), "RAGGED": batch.is_ragged, "PACKED_KEYS": batch.has_packed_keys}
    builder.dispatch("attention_schedule", threads, 1, constants, arguments)
    return Schedule(items, merges, tiling.parts * (merged + pieces * tile_queries))
