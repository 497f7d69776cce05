"""Merging results over separate keys: the parts of one call, and `merge_attention`."""

from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import SHADER_TYPES
from vkgemm._plan.attention.schedule import Schedule
from vkgemm._plan.checks import check_floats
from vkgemm._plan.copy import contiguous_as
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.loops import check_turns
from vkgemm._plan.plan import Builder, Operand, Plan, ceil_div, next_power_of_two
from vkgemm._plan.rates import rates_of

MOST_THREADS = 256
GROUPS_FOR_A_UNIT = 32  # under a schedule


def merge_parts(
    builder: Builder, target: Operand, parts: int, schedule: Schedule | None, v_scaled: bool, arguments: dict[str, Any]
) -> None:
    """Under a schedule, `parts` is only the usual number for a row."""
    (planes, heads, queries, _), caps = target.layout.shape, builder.caps
    # Many parts of a few rows are a matter of latency, so each invocation takes four parts or so.
    column_threads = 8 if parts > 16 else 32
    wanted = min(column_threads * next_power_of_two(ceil_div(parts, 4)), MOST_THREADS, caps.max_threads)
    threads = max(wanted, 32, caps.subgroup_size)
    most_parts = schedule.most_items if schedule else parts
    check_turns(builder, most_parts * column_threads // (4 * threads), f"merging {most_parts:,} splits of the keys")
    groups = heads * ceil_div(arguments["dv"], 4 * column_threads)
    groups *= schedule.most_merges if schedule else planes * queries
    if schedule and caps.kind != "cpu":  # there, turns are limited
        groups = min(groups, GROUPS_FOR_A_UNIT * rates_of(caps).units)
    arguments = arguments | dict(zip(("batchStride", "headStride", "rowStride"), target.strides, strict=False))
    arguments |= {"groups": groups, "parts": parts, "heads": heads, "queries": queries}
    arguments["merges"] = schedule.merges.read() if schedule else 0
    constants = {
        "RESULT_TYPE": SHADER_TYPES[target.layout.type],
        "COLUMN_THREADS": column_threads,
        "V_SCALED": v_scaled,
        "HAS_SINKS": bool(arguments["sinks"]),
        "SCHEDULED": bool(schedule),
    }
    builder.dispatch("attention_merge", threads, groups, constants, arguments)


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
