"""`attention` and `merge_attention` as dispatches."""

import math
from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ABSENT, SHADER_TYPES
from vkgemm._core.errors import UnsupportedError
from vkgemm._core.quirks import longest_sum
from vkgemm._plan.attention.arguments import Options, check_operands
from vkgemm._plan.attention.candidate import Candidate
from vkgemm._plan.attention.choice import ATTENTION
from vkgemm._plan.attention.cost import estimate_us
from vkgemm._plan.attention.masks import broadcast_mask, find_ranges
from vkgemm._plan.attention.problem import KV_TYPES, Problem
from vkgemm._plan.checks import check_floats, result_layout
from vkgemm._plan.copy import PIECE, aligned_rows, contiguous_as, copy, rows_are_aligned
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.loops import check_turns
from vkgemm._plan.plan import INDEXED_BYTES, Builder, Operand, Plan, bucket, ceil_div, next_power_of_two, round_up

MERGE_THREADS = 256
STAND_IN_SIZES: dict[str, Any] = {"heads": 1024, "rows": 16, "keys": 512}  # small tiles compile soonest
HALF_WEIGHT_SCALE = 2.0**-14  # undoes TOP_POWER in shaders/attention/softmax.glsl
LATE_SCALES = (1e-6, 1e6)  # well inside those that cannot overflow or vanish in the exponential
TURNS_FOR_A_KEY = 4  # of the kernels' loops, for each 128 columns: what a key counts as in `longest_sum`
TURNS_FOR_A_TILE = 40  # of the plain kernel, likewise


def plan_attention(
    caps: Caps,
    q: Layout,
    k: Layout,
    v: Layout,
    mask: Layout | None,
    lengths: Layout | None,
    slopes: Layout | None,
    sinks: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: Options,
) -> Plan:
    check_operands(q, k, v, mask, lengths, slopes, sinks)
    (batch, heads, queries, d), (_, kv_heads, keys, dv) = q.shape, v.shape
    builder = Builder("attention", caps, inputs=7)
    result = builder.output(result_layout("attention", (batch, heads, queries, dv), q.type, out))
    lse = builder.output(contiguous("F32", q.shape[:3])) if options.return_lse else None
    if not result.layout.size:
        return builder.plan

    group, seen = heads // kv_heads, _keys_seen(queries, keys, options)
    problem = Problem(batch * kv_heads, queries * group, seen, round_up(d, PIECE), round_up(dv, PIECE), k.type, v.type)
    candidate = _choose(builder, problem, options.path)
    if 4 * max(k.strides[2], v.strides[2]) >= 2 * INDEXED_BYTES:
        raise UnsupportedError("attention: the rows of k or v are too far apart; make them contiguous with astype")
    check_turns(builder, TURNS_FOR_A_TILE * ceil_div(d, 128), f"d = {d:,}")  # no split is shorter than a tile
    most_keys = longest_sum(caps) // (TURNS_FOR_A_KEY * ceil_div(d, 128))
    candidate = candidate._replace(splits=max(candidate.splits, ceil_div(keys, most_keys)))
    tiling, parts = candidate.tiling, candidate.splits * candidate.tiling.parts

    target = result
    if overlapping or result.layout.type != q.type or not rows_are_aligned(result.layout):
        target = builder.scratch(q.type, (batch, heads, queries, problem.dv))
    inputs = [
        Operand(slot, layout) if layout.quantized else aligned_rows(builder, Operand(slot, layout))
        for slot, layout in enumerate((q, k, v))
    ]
    masks = mask and broadcast_mask(builder, Operand(3, mask), (batch, heads, queries, keys))
    ends: dict[str, Any] = {
        "result": target.write(),
        "lse": lse.write() if lse else 0,
        "sinks": contiguous_as(builder, Operand(6, sinks), "F32").read() if sinks else 0,
    }
    arguments = {name: operand.read() for name, operand in zip("qkv", inputs, strict=True)} | ends
    arguments["mask"] = masks.read() if masks else 0
    estimate = estimate_us(problem, caps, candidate)
    ranges = masks and find_ranges(builder, masks, group, tiling.tile_rows, estimate)
    arguments["ranges"] = ranges.read() if ranges else 0
    arguments["lengths"] = contiguous_as(builder, Operand(4, lengths), "I32").read() if lengths else 0
    arguments["slopes"] = contiguous_as(builder, Operand(5, slopes), "F32").read() if slopes else 0
    if parts > 1:
        values = builder.scratch("F32", (batch * heads * queries, parts, problem.dv))
        softmaxes = builder.scratch("F32", (batch * heads * queries, parts, ceil_div(problem.dv, tiling.v_part), 4))
        arguments |= {"result": values.write(), "lse": softmaxes.write(), "sinks": 0}
    scale = 1 / math.sqrt(d) if options.scale is None else options.scale
    are_scores_bare = q.type == k.type == "F16" and not ((mask and mask.type != "BOOL") or slopes or options.softcap)
    constants = tiling.constants(caps) | {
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
        "HAS_SINKS": sinks is not None and parts == 1,
        "PARTIAL": parts > 1,
    }
    table = {
        **{
            f"{name}Strides": _strides(operand)
            for name, operand in zip(("q", "k", "v", "out"), (*inputs, target), strict=True)
        },
        "maskStrides": _strides(masks) if masks else (0, 0, 0, 0),
        "batches": batch,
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
    }
    groups, lanes = candidate.groups(problem), tiling.lanes(problem, caps)
    builder.dispatch(tiling.module(caps), tiling.threads(caps), groups, constants, arguments, estimate, table, lanes)
    if parts > 1:
        sum_scale = 1 if tiling.path == "plain" else HALF_WEIGHT_SCALE
        facts = {"softmaxes": softmaxes.read(), "sumScale": sum_scale, "vPart": tiling.v_part}
        _merge_parts(builder, values, target, ends | facts, v.type != "F16")
    if target is not result:
        copy(builder, target.indexed((..., slice(dv))), result)
    return builder.plan


def plan_merge(caps: Caps, a: Layout, a_lse: Layout, b: Layout, b_lse: Layout, *unused: object) -> Plan:
    check_floats("merge_attention", out_a=a, lse_a=a_lse, out_b=b, lse_b=b_lse)
    if not a.shape or a.shape != b.shape or not a_lse.shape == b_lse.shape == a.shape[:-1]:
        raise ValueError(
            f"merge_attention: out_a {a.shape} and out_b {b.shape} must both be [..., dv], and "
            f"lse_a {a_lse.shape} and lse_b {b_lse.shape} both [...], as attention(return_lse=True) gives them"
        )
    builder = Builder("merge_attention", caps, inputs=4)
    result, lse = builder.output(contiguous(a.type, a.shape)), builder.output(contiguous("F32", a_lse.shape))
    inputs = {"a": (a, a.type), "aLse": (a_lse, "F32"), "b": (b, b.type), "bLse": (b_lse, "F32")}
    arguments: dict[str, Any] = {
        name: contiguous_as(builder, Operand(slot, layout), type).read()
        for slot, (name, (layout, type)) in enumerate(inputs.items())
    }
    arguments |= {"result": result.write(), "lse": lse.write(), "rows": a_lse.size, "dv": a.shape[-1]}
    constants = {"A_TYPE": SHADER_TYPES[a.type], "B_TYPE": SHADER_TYPES[b.type]}
    builder.dispatch("merge_two", 128, ceil_div(max(a.size, a_lse.size), 128), constants, arguments)
    return builder.plan


def _choose(builder: Builder, problem: Problem, path: str | None) -> Candidate:
    sizes = STAND_IN_SIZES if builder.for_any_size else {"rows": bucket(problem.rows), "keys": bucket(problem.keys)}
    candidate: Candidate = builder.choose(ATTENTION, problem._replace(**sizes), path)
    return candidate._replace(splits=1) if builder.for_any_size else candidate


def _keys_seen(queries: int, keys: int, options: Options) -> int:
    """By the middle query, which stands for the average."""
    position = queries // 2 + (0 if options.upper_left else keys - queries)
    return max(min(position + options.reach_right + 1, keys) - max(position - options.reach_left, 0), 1)


def _strides(operand: Operand) -> tuple[int, ...]:
    layout = operand.layout
    return tuple(stride if size > 1 else 0 for size, stride in zip(layout.shape, layout.strides, strict=True))


def _merge_parts(builder: Builder, values: Operand, target: Operand, arguments: dict[str, Any], v_scaled: bool) -> None:
    (rows, parts, dv), (_, heads, queries, _) = values.layout.shape, target.layout.shape
    # Many parts of a few rows are a matter of latency, so each invocation takes four parts or so.
    column_threads = 8 if parts > 16 else 32
    wanted = min(column_threads * next_power_of_two(ceil_div(parts, 4)), MERGE_THREADS, builder.caps.max_threads)
    threads = max(wanted, 32, builder.caps.subgroup_size)
    check_turns(builder, parts * column_threads // (4 * threads), f"merging {parts:,} splits of the keys")
    strides = dict(zip(("batchStride", "headStride", "rowStride"), _strides(target), strict=False))
    arguments = (
        arguments
        | strides
        | {"values": values.read(), "rows": rows, "parts": parts, "dv": dv, "heads": heads, "queries": queries}
    )
    constants = {
        "RESULT_TYPE": SHADER_TYPES[target.layout.type],
        "COLUMN_THREADS": column_threads,
        "V_SCALED": v_scaled,
        "HAS_SINKS": bool(arguments["sinks"]),
    }
    builder.dispatch("attention_merge", threads, rows * ceil_div(dv, 4 * column_threads), constants, arguments)
