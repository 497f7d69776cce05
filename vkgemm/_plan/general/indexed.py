"""Reading and writing an array through arrays of indices (shaders/general/indexed.comp)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import INTEGER_TYPES, ITEM_SIZES, type_name
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import broadcast_shapes, broadcasts_to
from vkgemm._plan.copy import packed_copy
from vkgemm._plan.general.walk import MOST_INPUTS, Access, Walk
from vkgemm._plan.layout import Layout, Shape, contiguous
from vkgemm._plan.plan import Builder, Operand, Plan


class Indexing(NamedTuple):
    axes: Shape  # of the array, one for each array of indices
    place: int  # where the indices' axes go among the array's other axes


def plan_gather(caps: Caps, array: Layout, *arguments: Any) -> Plan:
    """After the array come the layouts of the indices, no `out`, no overlap, and the `Indexing`."""
    *indices, _, _, indexing = arguments
    shape = _indexed_shape(array, indices, indexing)
    builder = Builder("index", caps, 1 + len(indices))
    result = builder.output(contiguous(array.type, shape))
    _move(builder, Operand(0, array), _operands(indices), result, indexing, scatters=False)
    return builder.plan


def plan_scatter(caps: Caps, values: Layout, *arguments: Any) -> Plan:
    """Likewise, but the first input is what is written, and `out` is the array."""
    *indices, array, overlapping, indexing = arguments
    shape = _indexed_shape(array, indices, indexing)
    if not broadcasts_to(values.shape, (1,) * (len(values.shape) - len(shape)) + shape):
        raise ValueError(f"index: values of shape {values.shape} do not broadcast to the indexed shape {shape}")
    builder = Builder("assign", caps, 1 + len(indices))
    target, source, others = builder.output(array), Operand(0, values), _operands(indices)
    if overlapping or values.type != array.type:
        source = packed_copy(builder, source, array.type)
    if overlapping:
        others = [packed_copy(builder, operand) for operand in others]
    _move(builder, target, others, source.viewed(source.layout.broadcast(shape)), indexing, scatters=True)
    return builder.plan


def _operands(indices: Sequence[Layout]) -> list[Operand]:
    return [Operand(slot, layout) for slot, layout in enumerate(indices, 1)]


def _indexed_shape(array: Layout, indices: Sequence[Layout], indexing: Indexing) -> Shape:
    if len(indices) >= MOST_INPUTS:
        raise UnsupportedError(f"index: a key holds at most {MOST_INPUTS - 1} arrays; reshape to fewer axes")
    for layout in indices:
        if layout.type not in INTEGER_TYPES:
            raise IndexError(f"arrays used as indices must be integers or bool, not {type_name(layout.type)}")
    picked = broadcast_shapes(*(layout.shape for layout in indices))
    if picked is None:
        raise IndexError(f"the indices' shapes {[layout.shape for layout in indices]} do not broadcast")
    others = _unindexed(array.shape, indexing)
    return (*others[: indexing.place], *picked, *others[indexing.place :])


def _unindexed(numbers: Shape, indexing: Indexing) -> Shape:
    return tuple(number for axis, number in enumerate(numbers) if axis not in indexing.axes)


def _in_words(operand: Operand) -> Operand | None:
    """Rows of small elements as int32, if they are whole words, so that each invocation moves more."""
    layout = operand.layout
    count, (*sizes, width), (*strides, step) = 4 // ITEM_SIZES[layout.type], layout.shape, layout.strides
    if count < 2 or step != 1 or layout.misalignment % 4 or any(number % count for number in (width, *strides)):
        return None
    strides = [stride // count for stride in strides]
    return operand.viewed(layout._replace(type="I32", shape=(*sizes, width // count), strides=(*strides, 1)))


def _move(
    builder: Builder, array: Operand, indices: list[Operand], dense: Operand, indexing: Indexing, scatters: bool
) -> None:
    if not dense.layout.size:
        return
    keeps_rows = indexing.place + len(indexing.axes) < len(array.layout.shape) > max(indexing.axes) + 1
    if keeps_rows and (words := _in_words(array)) and (dense_words := _in_words(dense)):
        array, dense = words, dense_words
    shape, place, kept = dense.layout.shape, indexing.place, _unindexed(array.layout.strides, indexing)
    strides, after = (*kept[:place], *[0] * (len(shape) - len(kept)), *kept[place:]), (..., *[None] * len(kept[place:]))
    rest = array.viewed(array.layout._replace(shape=shape, strides=strides))
    walk = Walk([rest, *(each.indexed(after) for each in indices)], dense)
    picked = [(array.layout.shape[axis], array.layout.strides[axis]) for axis in indexing.axes]
    if any(stride % 4 for _, stride in picked):
        walk.accesses[0] = Access.STRIDED
    constants: dict[str, int] = {"SCATTERS": scatters, "SAME_INDICES": not any(walk.steps[1:-1])}
    walk.dispatch(builder, "indexed", constants, 0 if scatters else -1, sum(picked, ()))
