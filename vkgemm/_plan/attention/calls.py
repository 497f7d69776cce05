"""`attention` as dispatches."""

import math
from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ABSENT, SHADER_TYPES
from vkgemm._core.errors import UnsupportedError
from vkgemm._core.quirks import longest_sum
from vkgemm._plan.attention.arguments import Options, check_operands, check_ring
from vkgemm._plan.attention.candidate import Candidate
from vkgemm._plan.attention.choice import ATTENTION
from vkgemm._plan.attention.cost import estimate_us
from vkgemm._plan.attention.masks import broadcast_mask, find_ranges
from vkgemm._plan.attention.merge import merge_parts
from vkgemm._plan.attention.problem import KV_TYPES, Problem, terms_for
from vkgemm._plan.attention.schedule import most_ragged_tiles, needs_schedule, plan_schedule
from vkgemm._plan.checks import result_layout
from vkgemm._plan.copy import PIECE, aligned_rows, as_rows, contiguous_as, copy, packed_copy, rows_are_aligned
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.loops import check_turns
from vkgemm._plan.plan import (
    INDEXED_BYTES,
    LAUNCH_US,
    LONGEST_DISPATCH_US,
    TRAILING_ZEROS,
    Builder,
    Operand,
    Plan,
    bucket,
    ceil_div,
    round_up,
)

STAND_IN_SIZES: dict[str, Any] = {"heads": 1024, "rows": 16, "keys": 512}  # small tiles compile soonest
HALF_WEIGHT_SCALE = 2.0**-14  # undoes TOP_POWER in shaders/attention/softmax.glsl
LATE_SCALES = (1e-6, 1e6)  # well inside those that cannot overflow or vanish in the exponential
TURNS_FOR_A_KEY = 16  # of the second pass's loops, for each 128 columns: what a key counts as in `longest_sum`
ZEROS_AT, ZEROS_FOR_A_COLUMN = 256, 9  # bytes after the table, which hold a row or a band (attention/pages.glsl)
TURNS_FOR_A_TILE = 40  # of the plain kernel, likewise
TURNS_FOR_A_VALUE = 17  # of the second pass


def plan_attention(
    caps: Caps,
    q: Layout,
    k: Layout,
    v: Layout,
    mask: Layout | None,
    lengths: Layout | None,
    slopes: Layout | None,
    sinks: Layout | None,
    block_table: Layout | None,
    offsets: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: Options,
) -> Plan:
    batch = check_operands(q, k, v, mask, lengths, slopes, sinks, block_table, offsets, options.ring)
    (planes, heads, queries, d), (_, kv_heads, _, dv), keys = q.shape, v.shape, batch.keys
    if options.ring:
        check_ring(options, queries, k.shape[2])
    held = min(keys, k.shape[2]) if options.ring else keys
    builder = Builder("attention", caps, inputs=9)
    result = builder.output(result_layout("attention", (planes, heads, queries, dv), q.type, out))
    lse = builder.output(contiguous("F32", q.shape[:3])) if options.return_lse else None
    if not result.layout.size:
        return builder.plan

    group, usual_keys = heads // kv_heads, keys // batch.sequences if batch.has_packed_keys else held
    sizes = (batch.sequences * kv_heads, batch.queries * group, _keys_seen(batch.queries, usual_keys, options))
    terms = (1, 1) if options.may_round else (terms_for(q.type), terms_for(k.type))
    problem = Problem(*sizes, round_up(d, PIECE), round_up(dv, PIECE), k.type, v.type, *terms)
    problem = problem._replace(is_paged=bool(block_table))
    if options.values_in_keys and k.type == "F16" and rows_are_aligned(k) and rows_are_aligned(v):
        problem = problem._replace(values_in_keys=True)
    candidate = _choose(builder, problem, options.path)
    if 4 * max(k.strides[2], v.strides[2]) >= 2 * INDEXED_BYTES:
        raise UnsupportedError("attention: the rows of k or v are too far apart; make them contiguous with astype")
    check_turns(builder, _least_turns(problem, min(held, 2 * candidate.tiling.tile_keys)), f"d = {d:,}")
    least_splits = ceil_div(held, longest_sum(caps) // (TURNS_FOR_A_KEY * ceil_div(d, 128)))
    candidate = candidate._replace(splits=max(candidate.splits, least_splits))
    tiling, parts = candidate.tiling, candidate.splits * candidate.tiling.parts

    target = result
    if overlapping or result.layout.type != q.type or not rows_are_aligned(result.layout):
        target = builder.scratch(q.type, (planes, heads, queries, problem.dv))
    inputs = [
        Operand(slot, layout) if layout.quantized else aligned_rows(builder, Operand(slot, layout))
        for slot, layout in enumerate((q, k, v))
    ]
    masks = mask and broadcast_mask(builder, Operand(3, mask), (planes, heads, queries, keys))
    ends: dict[str, Any] = {
        "result": target.write(),
        "lse": lse.write() if lse else 0,
        "sinks": contiguous_as(builder, Operand(6, sinks), "F32").read() if sinks else 0,
    }
    arguments = {name: operand.read() for name, operand in zip("qkv", inputs, strict=True)} | ends
    arguments["mask"] = masks.read() if masks else 0
    estimate = estimate_us(problem, caps, candidate)
    arguments["lengths"] = contiguous_as(builder, Operand(4, lengths), "I32").read() if lengths else 0
    arguments["slopes"] = contiguous_as(builder, Operand(5, slopes), "F32").read() if slopes else 0
    pages = block_table and _table_rows(builder, Operand(7, block_table))
    arguments["blockTable"] = pages.read() if pages else 0
    schedule, items = None, 0
    starts = contiguous_as(builder, Operand(8, offsets), "I32").read() if offsets else 0
    if not options.ring and needs_schedule(batch, bool(lengths), estimate):
        given = {"lengths": arguments["lengths"], "group": group, "offsets": starts}
        given["mostSeen"] = min(options.reach_left + options.reach_right + tiling.tile_rows, keys)
        schedule = plan_schedule(builder, batch, (*q.shape[:3], problem.dv), candidate, least_splits, given)
        items = schedule.most_items
    elif batch.is_ragged:
        items = most_ragged_tiles(batch, queries, group, tiling.tile_rows) * candidate.splits
    groups = items * kv_heads * ceil_div(problem.dv, tiling.v_part) or candidate.groups(problem)
    ranges = masks and not batch.is_ragged and find_ranges(builder, masks, group, tiling.tile_rows, estimate)
    arguments |= {"ranges": ranges.read() if ranges else 0, "schedule": schedule.items.read() if schedule else starts}
    arguments |= {"parts": 0, "softmaxes": 0}
    arguments["deferrals"] = (
        builder.scratch("I32", (groups, tiling.tile_rows)).write() if tiling.redoes_rows_apart else 0
    )
    if is_partial := parts > 1 or bool(schedule):
        count = heads * (schedule.parts if schedule else planes * queries * parts)
        values = builder.scratch("F32", (count, problem.dv))
        softmaxes = builder.scratch("F32", (count, ceil_div(problem.dv, tiling.v_part), 4))
        arguments |= {"parts": values.write(), "softmaxes": softmaxes.write()} | dict.fromkeys(
            () if schedule else ends, 0
        )
    scale = 1 / math.sqrt(d) if options.scale is None else options.scale
    are_scores_bare = q.type == k.type == "F16" and not ((mask and mask.type != "BOOL") or slopes or options.softcap)
    constants = tiling.constants(problem, caps) | {
        "LATE_SCALE": tiling.scales_late and are_scores_bare and LATE_SCALES[0] < scale < LATE_SCALES[1],
        "D": problem.d,
        "DV": problem.dv,
        "V_PART": tiling.v_part,
        "GROUP": group,
        "Q_TYPE": SHADER_TYPES[q.type],
        "K_TYPE": KV_TYPES[k.type],
        "V_TYPE": KV_TYPES[v.type],
        "MASK_TYPE": SHADER_TYPES[mask.type] if mask else ABSENT,
        "HAS_RANGES": bool(ranges),
        "HAS_SOFTCAP": options.softcap is not None,
        "HAS_ALIBI": slopes is not None,
        "HAS_LENGTHS": lengths is not None,
        "HAS_SINKS": bool(arguments["sinks"]),
        "PARTIAL": is_partial,
        "SCHEDULED": bool(schedule),
        "RAGGED": batch.is_ragged and not schedule,
        "PAGE": batch.page,
        "RING": k.shape[2] * options.ring,
    }
    table = {
        **{
            f"{name}Strides": operand.strides
            for name, operand in zip(("q", "k", "v", "out"), (*inputs, target), strict=True)
        },
        "maskStrides": masks.strides if masks else (0, 0, 0, 0),
        "batches": batch.sequences,
        "kvHeads": kv_heads,
        "queries": queries,
        "keys": keys,
        "splits": candidate.splits,
        "kFirstRow": k.first_row,
        "vFirstRow": v.first_row,
        "slopeStride": heads if slopes and len(slopes.shape) == 2 else 0,
        "reachLeft": options.reach_left,
        "reachRight": options.reach_right,
        "upperLeft": options.upper_left,
        "scale": scale,
        "softcap": options.softcap or 0,
        "pages": k.shape[0],
        "tableStride": pages.strides[0] if pages else 0,
        "items": items,
        TRAILING_ZEROS: ZEROS_AT + ZEROS_FOR_A_COLUMN * max(problem.d, problem.dv + tiling.v_part) if pages else 0,
    }
    grid, lanes = (tiling.module(caps), tiling.threads(caps), groups), tiling.lanes(problem, caps)
    builder.dispatch(*grid, constants, arguments, estimate, table, lanes)
    if tiling.redoes_rows_apart:  # it usually has nothing to do, but a long call's must be cut into parts all the same
        redoing_us = estimate if estimate > LONGEST_DISPATCH_US else LAUNCH_US
        builder.dispatch(*grid, constants | {"IS_SECOND_PASS": True}, arguments, redoing_us, table, lanes)
    if is_partial:
        facts = {"values": values.read(), "softmaxes": softmaxes.read(), "dv": problem.dv, "vPart": tiling.v_part}
        facts["sumScale"] = 1 if tiling.path == "plain" else HALF_WEIGHT_SCALE
        merge_parts(builder, target, parts, schedule, v.type != "F16", ends | facts)
    if target is not result:
        copy(builder, target.indexed((..., slice(dv))), result)
    return builder.plan


def _choose(builder: Builder, problem: Problem, path: str | None) -> Candidate:
    sizes = STAND_IN_SIZES if builder.for_any_size else {"rows": bucket(problem.rows), "keys": bucket(problem.keys)}
    candidate: Candidate = builder.choose(ATTENTION, problem._replace(**sizes), path)
    return candidate._replace(splits=1) if builder.for_any_size else candidate


def _least_turns(problem: Problem, keys: int) -> int:
    """Of a split of so many keys, which cannot be cut shorter than whole tiles. The second pass takes each alone."""
    reads = 2 if problem.k_type in ("F32", "BF16") else 1
    return TURNS_FOR_A_TILE * ceil_div(problem.d, 128) + keys * (reads * problem.d // PIECE + TURNS_FOR_A_VALUE)


def _keys_seen(queries: int, keys: int, options: Options) -> int:
    """By the middle query, which stands for the average."""
    position = queries // 2 + (0 if options.upper_left else keys - queries)
    return max(min(position + options.reach_right + 1, keys) - max(position - options.reach_left, 0), 1)


def _table_rows(builder: Builder, table: Operand) -> Operand:
    rows = as_rows(table.layout, table.layout.shape)
    return (
        table.viewed(rows)
        if rows and 4 * rows.shape[0] * rows.strides[0] < INDEXED_BYTES
        else packed_copy(builder, table)
    )
