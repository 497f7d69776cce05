"""What the recurrent kernels share: a state for each sequence, and the bounds of shaders/recurrent/sequences.glsl."""

from vkgemm._core.dtypes import type_name
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import check_integers
from vkgemm._plan.copy import contiguous_as
from vkgemm._plan.layout import Layout, Shape
from vkgemm._plan.plan import Builder, Operand, Pointer

MOST_TOKENS = 1 << 30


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


def check_state(op: str, state: Layout, shape: Shape) -> None:
    if state.type != "F32":
        raise TypeError(f"{op}: state must be float32, not {type_name(state.type)}")
    if state.shape != shape:
        raise ValueError(f"{op}: state must have shape {shape}, not {state.shape}")
    if not state.is_contiguous:
        raise ValueError(f"{op}: state is updated in place, and must be contiguous")


def lower_bounds(
    builder: Builder, slot: int, offsets: Layout | None, lengths: Layout | None
) -> tuple[dict[str, int], Pointer | int]:
    """The shader's constants, and its `bounds`. The offsets are input `slot`, and the lengths the next."""
    given = Operand(slot, offsets) if offsets else lengths and Operand(slot + 1, lengths)
    constants: dict[str, int] = {"HAS_OFFSETS": offsets is not None, "HAS_LENGTHS": lengths is not None}
    return constants, contiguous_as(builder, given, "I32").read() if given else 0


def staging_for(builder: Builder, result: Operand, overlapping: bool) -> Operand | None:
    """Scratch, if the kernel cannot write the result itself."""
    is_direct = result.layout.is_contiguous and not overlapping
    return None if is_direct else builder.scratch(result.layout.type, result.layout.shape)
