"""How the rows of a product find their experts' weights, on the device and with no readback."""

from enum import IntEnum
from typing import NamedTuple

from vkgemm._plan.loops import check_turns
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, ceil_div, next_power_of_two
from vkgemm._plan.rowwise.router import Router, route

MOST_LANE_SCORES, MOST_RANKS = 16, 16


class Mode(IntEnum):
    """As in shaders/matmul/matmul.glsl."""

    NONE = 0
    BY_PAIR = 1  # each (token, expert) pair is a batch of one row
    SORTED = 2  # the pairs are sorted by expert, and share tiles
    WEIGHED = 3  # each token is a batch, whose rows are its pairs. The product adds them up


class Routing(NamedTuple):
    mode: Mode = Mode.NONE
    pairs: int = 0
    pairs_per_row: int = 1  # of x
    routes: Operand | None = None  # the ids or, once sorted, the tiles and then `pair_of_row`
    ids: Operand | None = None  # once they are sorted
    pair_of_row: Operand | None = None
    row_of_pair: Operand | None = None
    most_tiles: int = 0
    weights: Operand | None = None  # of the pairs, if WEIGHED
    scores: Operand | None = None  # `[tokens, experts]`, where the routes are still to be found from those
    top: int = 0  # the pairs of each token


def can_rank(routing: Routing, lanes: int) -> bool:
    """Whether shaders/matmul/ranked_experts.glsl can read the scores, in less time than the router's dispatch."""
    assert routing.scores
    layout = routing.scores.layout
    is_short = layout.shape[1] <= MOST_LANE_SCORES * lanes and routing.top <= MOST_RANKS
    return routing.mode == Mode.BY_PAIR and layout.type == "F32" and layout.is_contiguous and is_short


def choose_experts(builder: Builder, routing: Routing) -> Routing:
    """Finds the routes in a pass of their own."""
    assert routing.scores
    shape = (routing.scores.layout.shape[0], routing.top)
    unused, ids = builder.scratch("F32", shape), builder.scratch("I32", shape)
    route(builder, routing.scores, unused, ids, Router(routing.top))
    return routing._replace(routes=ids, scores=None)


def sort_pairs(builder: Builder, routing: Routing, experts: int, tile_m: int, row_multiple: int) -> Routing:
    assert routing.routes is not None
    pairs, used = routing.pairs, min(experts + 1, routing.pairs)
    most_tiles = (pairs + (tile_m - 1) * used) // tile_m
    tiles = builder.scratch("I32", (4 * most_tiles + pairs + (row_multiple - 1) * used,))
    pair_of_row, row_of_pair = tiles.indexed(slice(4 * most_tiles, None)), builder.scratch("I32", (pairs,))
    most_threads = min(builder.caps.max_threads, 1 << (builder.caps.max_shared_memory // 20).bit_length() - 1)
    threads = min(next_power_of_two(max(experts + 1, ceil_div(pairs, 4), 64)), most_threads)
    # Each window of experts reads the pairs twice, and scans. At worst, one invocation lists every tile.
    turns = ceil_div(experts + 1, threads) * (2 * ceil_div(pairs, threads) + threads.bit_length() + 6)
    check_turns(builder, turns + ceil_div(pairs, tile_m) + most_tiles // threads, f"sorting {pairs:,} expert_ids")
    arguments = {
        "ids": routing.routes.read(),
        "tiles": tiles.write(),
        "pairOfRow": pair_of_row.write(),
        "rowOfPair": row_of_pair.write(),
        "pairs": pairs,
        "experts": experts,
        "tileRows": tile_m,
        "mostTiles": most_tiles,
        "rowMultiple": row_multiple,
    }
    builder.dispatch("route_experts", threads, 1, {}, arguments, 2 * LAUNCH_US)
    return routing._replace(
        ids=routing.routes, routes=tiles, pair_of_row=pair_of_row, row_of_pair=row_of_pair, most_tiles=most_tiles
    )
