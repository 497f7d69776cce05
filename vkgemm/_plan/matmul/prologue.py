"""What `linear` does to x first: in the product's kernel where that can, and otherwise in a pass of its own."""

import struct
from enum import IntEnum
from typing import NamedTuple

from vkgemm._core.dtypes import SHADER_TYPES
from vkgemm._plan.checks import check_floats
from vkgemm._plan.copy import rows_are_aligned
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import Builder, Operand
from vkgemm._plan.rowwise.elementwise import combine_pairs, normalize


class Kind(IntEnum):
    """As in shaders/matmul/matmul_direct.comp."""

    NO_PROLOGUE = 0
    RMS_NORM = 1
    SWIGLU = 2


class Prologue(NamedTuple):
    kind: Kind
    extra: Operand  # the norm's weight, or the gate
    eps: float = 0.0

    def suits_a_kernel(self, x: Layout) -> bool:
        """Whether x and the extra operand can both be read where they lie."""
        extra = self.extra.layout
        is_alike = self.kind == Kind.RMS_NORM or extra.broadcast(x.shape)[:3] == x.broadcast(x.shape)[:3]
        return is_alike and rows_are_aligned(extra) and rows_are_aligned(x)

    def constants(self) -> dict[str, int]:
        (eps_bits,) = struct.unpack("I", struct.pack("f", self.eps))
        return {"PROLOGUE": self.kind, "PROLOGUE_TYPE": SHADER_TYPES[self.extra.layout.type], "EPS_BITS": eps_bits}

    def applied(self, builder: Builder, x: Operand) -> Operand:
        result = builder.scratch("F32", x.layout.shape)
        if self.kind == Kind.RMS_NORM:
            normalize(builder, x, self.extra, result, self.eps)
        else:
            combine_pairs(builder, self.extra, x, result, is_swiglu=True)
        return result


def prologue_of(x: Layout, norm: Operand | None, gate: Operand | None, eps: float) -> Prologue | None:
    check_floats("linear", norm=norm and norm.layout, gate=gate and gate.layout)
    if norm and gate:
        raise ValueError("linear: give norm or gate, not both")
    if norm and norm.layout.shape != x.shape[-1:]:
        raise ValueError(f"linear: norm must have shape {x.shape[-1:]} for x {x.shape}, not {norm.layout.shape}")
    if gate and gate.layout.shape != x.shape:
        raise ValueError(f"linear: gate must have x's shape, {x.shape}, not {gate.layout.shape}")
    return Prologue(Kind.RMS_NORM, norm, eps) if norm else Prologue(Kind.SWIGLU, gate) if gate else None
