"""What the recurrent kernels share: a state for each sequence, and the bounds of shaders/recurrent/sequences.glsl."""

from collections.abc import Mapping
from typing import NamedTuple

from vkgemm._core.dtypes import ABSENT, SHADER_TYPES, type_name
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import check_integers
from vkgemm._plan.copy import contiguous_as, is_aligned, packed_copy
from vkgemm._plan.layout import Layout, Shape
from vkgemm._plan.plan import Builder, Operand, Pointer

MOST_TOKENS = 1 << 30


class Bounds(NamedTuple):
    """Which tokens of `[batch, tokens]` belong to which sequence."""

    batch: int
    tokens: int
    sequences: int
    is_ragged: bool
    counts: Operand | None  # the offsets or the lengths, contiguous

    @property
    def constants(self) -> dict[str, int]:
        return {"HAS_OFFSETS": self.is_ragged, "HAS_LENGTHS": self.counts is not None and not self.is_ragged}

    @property
    def arguments(self) -> dict[str, Pointer | int]:
        return {"bounds": self.counts.read() if self.counts else 0, "sequences": self.sequences, "tokens": self.tokens}

    def parts(self, most: int) -> list[dict[str, int]]:
        """The arguments that cut a call into dispatches of so many tokens."""
        return [{"first": first, "last": min(first + most, self.tokens)} for first in range(0, self.tokens, most)]


def count_sequences(op: str, shape: Shape, offsets: Layout | None, lengths: Layout | None) -> int:
    """`shape` starts with the batch and the tokens."""
    batch, tokens = shape[:2]
    if tokens > MOST_TOKENS:
        raise UnsupportedError(f"{op}: {tokens:,} tokens are past the kernels' 32 bits; split them")
    if offsets and lengths:
        raise ValueError(f"{op}: give offsets for a ragged batch or lengths for a padded one, not both")
    if lengths:
        check_integers(op, lengths=lengths)
        if lengths.shape != (batch,):
            raise ValueError(f"{op}: lengths must have shape {(batch,)}, not {lengths.shape}")
    if not offsets:
        return batch
    check_integers(op, offsets=offsets)
    if batch != 1 or len(offsets.shape) != 1 or offsets.size < 2:
        raise ValueError(
            f"{op}: a ragged batch takes operands [1, total, ...] and offsets [sequences + 1], not {shape} and "
            f"{offsets.shape}"
        )
    return offsets.size - 1


def check_state(op: str, state: Layout, shape: Shape, name: str = "state") -> None:
    if state.type != "F32":
        raise TypeError(f"{op}: {name} must be float32, not {type_name(state.type)}")
    if state.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {shape}, not {state.shape}")
    if not state.is_contiguous:
        raise ValueError(f"{op}: {name} is updated in place, and must be contiguous")


def lower_bounds(builder: Builder, shape: Shape, slot: int, offsets: Layout | None, lengths: Layout | None) -> Bounds:
    """The offsets are input `slot`, and the lengths the next."""
    given = Operand(slot, offsets) if offsets else lengths and Operand(slot + 1, lengths)
    sequences = count_sequences(builder.operation, shape, offsets, lengths)
    return Bounds(shape[0], shape[1], sequences, offsets is not None, given and contiguous_as(builder, given, "I32"))


def staging_for(builder: Builder, result: Operand, overlapping: bool) -> Operand | None:
    """Scratch, if the kernel cannot write the result itself."""
    is_direct = result.layout.is_contiguous and not overlapping
    return None if is_direct else builder.scratch(result.layout.type, result.layout.shape)


def by_tokens(builder: Builder, operand: Operand) -> Operand:
    """The kernels take any strides between tokens, but each token's values must lie together."""
    token, _ = operand.layout.indexed((0, 0))
    return operand if token.is_contiguous else packed_copy(builder, operand)


def has_aligned_tokens(operand: Operand) -> bool:
    return is_aligned(operand.layout, list(operand.strides[:2]))


def packed(builder: Builder, operand: Operand | None) -> Pointer | int:
    """For a kernel to read a layer's own small array, which may be absent."""
    return contiguous_as(builder, operand, operand.layout.type).read() if operand else 0


def type_constants(**operands: Operand | None) -> dict[str, int]:
    return {
        f"{name.upper()}_TYPE": SHADER_TYPES[each.layout.type] if each else ABSENT for name, each in operands.items()
    }


def token_arguments(operands: Mapping[str, Operand]) -> dict[str, object]:
    """The address of each, and its strides between rows and between tokens."""
    addresses: dict[str, object] = {name: each.read() for name, each in operands.items()}
    return addresses | {f"{name}Strides": each.strides[:2] for name, each in operands.items()}
