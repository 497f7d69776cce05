"""`rope` as a dispatch."""

import math
import struct
from typing import Any, NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._plan.checks import broadcasts_to, check_floats, check_integers, result_layout
from vkgemm._plan.copy import PIECE, contiguous_as
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import Builder, Operand, Plan
from vkgemm._plan.rowwise.views import run_on_rows, views_of

STYLES = ("adjacent", "neox")


class Rotation(NamedTuple):
    base: float
    style: str

    @property
    def halves(self) -> bool:
        return self.style == "neox"

    def check(self, op: str, d: int, factors: Layout | None) -> None:
        check_floats(op, factors=factors)
        if self.style not in STYLES:
            raise ValueError(f'{op}: style must be "adjacent" or "neox", not {self.style!r}')
        if d % 2:
            raise ValueError(f"{op}: pairs turn together, so d must be even, not {d}")
        if factors and factors.shape != (d // 2,):
            raise ValueError(f"{op}: factors must have shape {(d // 2,)} for d = {d}, not {factors.shape}")

    def lowered(
        self, builder: Builder, d: int, factors: Operand | None
    ) -> tuple[dict[str, int], dict[str, Any], bytes]:
        """The constants, arguments and table of shaders/lib/rotation.glsl."""
        divisors = contiguous_as(builder, factors, "F32").read() if factors else 0
        angles = [round(self.base ** (-i / d) / math.tau * 2**64) for i in range(0, d, 2)]
        constants: dict[str, int] = {"HALVES": self.halves, "HAS_FACTORS": factors is not None}
        return constants, {"factors": divisors, "pairs": d // 2}, struct.pack(f"<{d // 2}Q", *angles)


def plan_rope(
    caps: Caps,
    x: Layout,
    positions: Layout,
    factors: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: tuple[Rotation, Any],
) -> Plan:
    rotation, out_dtype = options
    check_floats("rope", x=x)
    check_integers("rope", positions=positions)
    if len(x.shape) < 2 or x.shape[-1] % 2:
        raise ValueError(f"rope: x {x.shape} must be [..., tokens, d] with an even d")
    rotation.check("rope", x.shape[-1], factors)
    row_positions = _for_each_row(positions, x)

    builder = Builder("rope", caps, inputs=3)
    result = builder.output(result_layout("rope", x.shape, x.type, out, out_dtype))
    if x.size:
        views = views_of(builder, Operand(0, x), Operand(1, row_positions), result, overlapping)
        constants, arguments, angles = rotation.lowered(builder, x.shape[-1], factors and Operand(2, factors))
        width = x.shape[-1] // (2 if rotation.halves else 1)
        if rotation.halves and width % PIECE:
            constants |= {"A_ALIGNED": False, "Y_ALIGNED": False}
        run_on_rows(builder, "rope", views, width, constants, arguments, angles)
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
