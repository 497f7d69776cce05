"""`rope` as a dispatch."""

import math
import struct
from typing import Any, NamedTuple

from vkgemm._caps import Caps
from vkgemm._layout import Layout
from vkgemm._plan.checks import broadcasts_to, check_floats, check_integers, result_layout
from vkgemm._plan.copy import PIECE, contiguous_as
from vkgemm._plan.plan import Builder, Operand, Plan
from vkgemm._plan.rowwise.views import run_on_rows, views_of

STYLES = ("adjacent", "neox")


class Options(NamedTuple):
    base: float
    style: str
    out_dtype: Any


def plan_rope(
    caps: Caps,
    x: Layout,
    positions: Layout,
    factors: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: Options,
) -> Plan:
    check_floats("rope", x=x, factors=factors)
    check_integers("rope", positions=positions)
    if options.style not in STYLES:
        raise ValueError(f'rope: style must be "adjacent" or "neox", not {options.style!r}')
    if len(x.shape) < 2 or x.shape[-1] % 2:
        raise ValueError(f"rope: x {x.shape} must be [..., tokens, d] with an even d")
    pairs, halves = x.shape[-1] // 2, options.style == "neox"
    if factors and factors.shape != (pairs,):
        raise ValueError(f"rope: factors must have shape {(pairs,)} for x {x.shape}, not {factors.shape}")
    row_positions = _for_each_row(positions, x)

    builder = Builder("rope", caps, inputs=3)
    result = builder.output(result_layout("rope", x.shape, x.type, out, options.out_dtype))
    if x.size:
        views = views_of(builder, Operand(0, x), Operand(1, row_positions), result, overlapping)
        constants = {"HALVES": halves, "HAS_FACTORS": factors is not None}
        if halves and pairs % PIECE:
            constants |= {"A_ALIGNED": False, "Y_ALIGNED": False}
        divisors = contiguous_as(builder, Operand(2, factors), "F32").read() if factors else 0
        width, arguments = pairs if halves else 2 * pairs, {"factors": divisors, "pairs": pairs}
        run_on_rows(builder, "rope", views, width, dict(constants), arguments, _angles(options.base, pairs))
    return builder.plan


def _for_each_row(positions: Layout, x: Layout) -> Layout:
    is_for_each_sequence = (len(positions.shape), len(x.shape)) == (2, 4)
    rows, _ = positions.indexed((slice(None), None, ..., None) if is_for_each_sequence else (..., None))
    has_known_rank = len(rows.shape) in (1, 2, len(x.shape))
    # One position for several tokens is far more often a slip than a wish.
    is_for_each_token = len(rows.shape) == len(x.shape) > 2 or (1, *rows.shape)[-2] == x.shape[-2]
    if not (has_known_rank and is_for_each_token and broadcasts_to(rows.shape, x.shape)):
        mend = "; for x as [..., tokens, heads, d], give them those axes, with 1 for heads" * (len(x.shape) > 2)
        raise ValueError(
            f"rope: for x {x.shape} as [..., tokens, d], positions must be [tokens], [batch, tokens], or have x's "
            f"axes but the last, not {positions.shape}{mend}"
        )
    return rows


def _angles(base: float, pairs: int) -> bytes:
    """Of each pair at position 1, in 2^-64 of a turn."""
    return struct.pack(f"<{pairs}Q", *(round(base ** (-i / pairs) / math.tau * 2**64) for i in range(pairs)))
