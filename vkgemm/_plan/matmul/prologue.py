"""What a product does to x first: in the product's kernel where that can, and otherwise in a pass of its own."""

from enum import IntEnum
from typing import NamedTuple

from vkgemm._core.dtypes import SHADER_TYPES
from vkgemm._plan.checks import check_floats
from vkgemm._plan.copy import rows_are_aligned
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import Builder, Operand, float_bits
from vkgemm._plan.rowwise.elementwise import GATES, combine_pairs, normalize


class Kind(IntEnum):
    """As in shaders/matmul/prologue_options.glsl."""

    NO_PROLOGUE = 0
    RMS_NORM = 1
    GATE = 2


class Prologue(NamedTuple):
    kind: Kind
    extra: Operand  # the norm's weight, or the gate
    eps: float = 0.0
    activation: str = "silu"  # of a gate

    def suits_a_kernel(self, x: Layout) -> bool:
        """Whether x and the extra operand can both be read where they lie."""
        extra = self.extra.layout
        is_alike = self.kind == Kind.RMS_NORM or extra.broadcast(x.shape)[:3] == x.broadcast(x.shape)[:3]
        return is_alike and rows_are_aligned(extra) and rows_are_aligned(x)

    def constants(self) -> dict[str, int]:
        constants = {"PROLOGUE": self.kind, "PROLOGUE_TYPE": SHADER_TYPES[self.extra.layout.type]}
        return constants | {"EPS_BITS": float_bits(self.eps), "GATE_ACTIVATION": GATES.index(self.activation)}

    def applied(self, builder: Builder, x: Operand) -> Operand:
        result = builder.scratch("F32", x.layout.shape)
        if self.kind == Kind.RMS_NORM:
            normalize(builder, x, self.extra, result, self.eps)
        else:
            combine_pairs(builder, self.extra, x, result, self.activation)
        return result


def prologue_of(
    op: str, x: Layout, norm: Operand | None, gate: Operand | None, eps: float, activation: str
) -> Prologue | None:
    check_floats(op, norm=norm and norm.layout, gate=gate and gate.layout)
    if norm and gate:
        raise ValueError(f"{op}: give norm or gate, not both")
    if norm and norm.layout.shape != x.shape[-1:]:
        raise ValueError(f"{op}: norm must have shape {x.shape[-1:]} for x {x.shape}, not {norm.layout.shape}")
    if gate and gate.layout.shape != x.shape:
        raise ValueError(f"{op}: gate must have x's shape, {x.shape}, not {gate.layout.shape}")
    if not isinstance(activation, str) or activation not in GATES:
        raise ValueError(f'{op}: gate_activation must be "silu", "gelu_tanh" or "sigmoid", not {activation!r}')
    if activation != GATES[0] and not gate:
        raise ValueError(f"{op}: gate_activation needs a gate")
    return Prologue(Kind.RMS_NORM, norm, eps) if norm else Prologue(Kind.GATE, gate, 0, activation) if gate else None
