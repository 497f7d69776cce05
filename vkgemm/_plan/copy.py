"""Copies and conversions, and the staging of operands that a kernel cannot read where they lie."""

import itertools
import math

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import FLOAT_TYPES, ITEM_SIZES, SHADER_TYPES
from vkgemm._plan.column_order import restore_order
from vkgemm._plan.general.chain import convert
from vkgemm._plan.layout import VECTOR_BYTES, Layout, Shape, contiguous, merged_axes
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, Plan, ceil_div, round_up
from vkgemm._plan.rates import rates_of
from vkgemm._weights.formats import FORMATS

THREADS = 128
PIECE = 8
KERNEL_AXES = 4
BAND = 32  # as in shaders/rowwise/copy.comp


def plan_copy(caps: Caps, source: Layout, target: Layout | None, overlapping: bool, type: str) -> Plan:
    """Into `target` with broadcasting, or else into a new contiguous array of `type`."""
    builder = Builder("copy", caps, inputs=1)
    result = builder.output(target or contiguous(type, source.shape))
    operand = Operand(0, source)
    if source.quantized:
        direct = target is None and type in FLOAT_TYPES and not source.transposed
        operand = _unpack(builder, operand, result if direct else None)
        if direct:
            return builder.plan
    elif overlapping:
        operand = packed_copy(builder, operand)
    copy(builder, operand.viewed(operand.layout.broadcast(result.layout.shape)), result)
    return builder.plan


def copy(builder: Builder, source: Operand, target: Operand) -> None:
    """The shapes match, except that the target's last axis may be longer, and is then padded with zeros."""
    if not target.layout.size:
        return
    types = (source.layout.type, target.layout.type)
    if "I64" in types or types[1] not in (types[0], *FLOAT_TYPES, "I32"):
        convert(builder, source, target)
        return
    shape, strides = target.layout.shape, (source.layout.strides, target.layout.strides)
    if shape == source.layout.shape:
        by_target = sorted(range(len(shape)), key=lambda axis: -abs(target.layout.strides[axis]))
        *outer, run = merged_axes(*(tuple(row[a] for a in by_target) for row in (shape, *strides))) or [[1, 1, 1]]
        source_length = run[0]
    else:
        outer = merged_axes(shape[:-1], strides[0][:-1], strides[1][:-1])
        run, source_length = [shape[-1], strides[0][-1], strides[1][-1]], source.layout.shape[-1]
    is_whole = source_length == run[0]
    if (
        is_whole
        and run[0] % PIECE == 0
        and set(types) <= set(FLOAT_TYPES)
        and _transpose(builder, source, target, outer, run)
    ):
        return
    stores, loads = _has_pieces(target.layout, run, outer, 2), is_whole and _has_pieces(source.layout, run, outer, 1)
    # Where only the source has pieces, the runs go along those.
    for place, axis in enumerate(outer if is_whole and not (stores or loads) else ()):
        if _has_pieces(source.layout, axis, others := [*outer[:place], *outer[place + 1 :], run], 1):
            outer, run, source_length, loads = others, axis, axis[0], True
            break

    looped, inner = outer[: 1 - KERNEL_AXES], outer[1 - KERNEL_AXES :]
    runs, side = [ceil_div(run[0], PIECE), *run[1:]], 2 if loads and not stores else 1
    axes = sorted([runs, *inner], key=lambda axis: abs(axis[side]) or math.inf)
    is_banded = loads != stores and axes[0] is not runs and axes[0][0] >= BAND
    if is_banded:
        axes = [axes[0], runs, *(axis for axis in axes[1:] if axis is not runs)]
    run_axis = next(at for at, axis in enumerate(axes) if axis is runs)
    counts, source_strides, target_strides = zip(*axes, *[[1, 0, 0]] * (KERNEL_AXES - len(axes)), strict=True)
    constants = {
        "SOURCE_TYPE": SHADER_TYPES[source.layout.type],
        "TARGET_TYPE": SHADER_TYPES[target.layout.type],
        "RUN_AXIS": run_axis,
        "LOADS_PIECES": loads,
        "STORES_PIECES": stores,
        "BAND": BAND * is_banded,
    }
    threads = round_up(counts[0], BAND if is_banded else 1) * math.prod(counts[1:])
    for index in itertools.product(*(range(axis[0]) for axis in looped)):
        source_at, target_at = (
            operand.offset
            + ITEM_SIZES[operand.layout.type] * sum(i * a[side] for i, a in zip(index, looped, strict=True))
            for side, operand in enumerate((source, target), 1)
        )
        arguments = {
            "source": source._replace(offset=source_at).read(),
            "target": target._replace(offset=target_at).write(),
            "counts": counts,
            "sourceStrides": source_strides,
            "targetStrides": target_strides,
            "sourceLength": source_length,
            "targetLength": run[0],
        }
        estimate = LAUNCH_US + math.prod(counts) * PIECE * 8 / rates_of(builder.caps).memory_bytes
        builder.dispatch("copy", THREADS, ceil_div(threads, THREADS), constants, arguments, estimate)


def _has_pieces(layout: Layout, run: list[int], others: list[list[int]], side: int) -> bool:
    """Whether an axis is whole pieces. Each axis is its size, the source's stride and the target's."""
    is_contiguous = run[0] % PIECE == 0 and run[side] == 1 and layout.type in FLOAT_TYPES
    return is_contiguous and is_aligned(layout, [axis[side] for axis in others])


def _transpose(builder: Builder, source: Operand, target: Operand, outer: list[list[int]], run: list[int]) -> bool:
    """False unless the source runs along another axis than the target, and both in whole pieces."""
    along = next((axis for axis in outer if axis[1] == 1 and axis[0] % PIECE == 0), None)
    if not along or run[2] != 1 or len(outer) >= KERNEL_AXES:
        return False
    axes = [along, run, *(axis for axis in outer if axis is not along), *[[1, 0, 0]] * (KERNEL_AXES - 1 - len(outer))]
    (width, height, *others), source_strides, target_strides = zip(*axes, strict=True)
    if not (
        is_aligned(source.layout, list(source_strides[1:]))
        and is_aligned(target.layout, [target_strides[0], *target_strides[2:]])
    ):
        return False
    arguments = {
        "source": source.read(),
        "target": target.write(),
        "counts": (width // PIECE, height // PIECE, *others),
    }
    arguments |= {"sourceStrides": source_strides, "targetStrides": target_strides}
    constants = {"SOURCE_TYPE": SHADER_TYPES[source.layout.type], "TARGET_TYPE": SHADER_TYPES[target.layout.type]}
    groups = ceil_div(width, THREADS) * ceil_div(height, PIECE * PIECE) * math.prod(others)
    estimate = LAUNCH_US + (source.layout.nbytes + target.layout.nbytes) / rates_of(builder.caps).memory_bytes
    builder.dispatch("transpose", THREADS, groups, constants, arguments, estimate)
    return True


def fill_zeros(builder: Builder, target: Operand) -> None:
    """For floats. It is a copy that is all padding."""
    layout = target.layout
    layout = layout.permuted(tuple(sorted(range(len(layout.shape)), key=lambda axis: -abs(layout.strides[axis]))))
    copy(builder, target.viewed(layout._replace(shape=(*layout.shape[:-1], 0))), target.viewed(layout))


def deliver(builder: Builder, staged: Operand | None, result: Operand) -> None:
    """For a kernel that wrote to scratch, because it could not write the result itself."""
    if staged:
        copy(builder, staged, result)


def packed_copy(builder: Builder, source: Operand, type: str | None = None) -> Operand:
    target = builder.scratch(type or source.layout.type, source.layout.shape)
    copy(builder, source, target)
    return target


def rows_are_aligned(layout: Layout, multiple: int = PIECE) -> bool:
    """Whether kernels can access the last axis in vectors of `multiple` elements."""
    outer = [stride for size, stride in zip(layout.shape[:-1], layout.strides, strict=False) if size > 1]
    whole = layout.shape[-1] % multiple == 0 and layout.strides[-1] == 1
    return whole and is_aligned(layout, outer) and all(stride >= 0 for stride in outer)


def padded_copy(builder: Builder, source: Operand, multiple: int = PIECE) -> Operand:
    """A copy whose rows are aligned, and zero up to the next `multiple`. The view keeps the source's shape."""
    shape = source.layout.shape
    target = builder.scratch(source.layout.type, (*shape[:-1], round_up(shape[-1], multiple)))
    copy(builder, source, target)
    return target.viewed(target.layout._replace(shape=shape))


def aligned_rows(builder: Builder, source: Operand, multiple: int = PIECE) -> Operand:
    return source if rows_are_aligned(source.layout, multiple) else padded_copy(builder, source, multiple)


def contiguous_as(builder: Builder, source: Operand, type: str) -> Operand:
    return source if source.layout.is_contiguous and source.layout.type == type else packed_copy(builder, source, type)


def as_rows(layout: Layout, shape: Shape) -> Layout | None:
    """`layout` as [rows, columns] with neighbouring columns, if it can be viewed so."""
    rows = layout.reshaped(shape)
    if rows is None or (shape[1] > 1 and rows.strides[1] != 1) or (shape[0] > 1 and rows.strides[0] < 0):
        return None
    return rows._replace(strides=(rows.strides[0] if shape[0] > 1 else 0, 1))


def is_aligned(layout: Layout, strides: list[int]) -> bool:
    item = ITEM_SIZES[layout.type]
    return layout.misalignment == 0 and all(stride * item % VECTOR_BYTES == 0 for stride in strides)


def unpack_rows(builder: Builder, w: Operand, target: Operand, table_rows: int, ids: Operand | None = None) -> None:
    """Decode w's first `table_rows` rows, or those of them that `ids` names, into contiguous rows."""
    format, k = FORMATS[w.layout.type], target.layout.shape[-1]
    rows = ids.layout.size if ids else table_rows
    decoded = builder.scratch(target.layout.type, (rows, k)) if w.layout.reordered else target
    pointers = {"w": w.read(), "y": decoded.write(), "ids": ids.read() if ids else 0}
    arguments = pointers | {"firstRow": w.layout.first_row, "rows": rows, "k": k, "tableRows": table_rows}
    constants = format.constants | {"Y_TYPE": SHADER_TYPES[target.layout.type], "GATHERED": ids is not None}
    builder.dispatch(f"unpack.{format.source}", THREADS, ceil_div(rows * k // PIECE, THREADS), constants, arguments)
    if w.layout.reordered:
        restore_order(builder, w, decoded, target.viewed(decoded.layout))


def _unpack(builder: Builder, source: Operand, target: Operand | None) -> Operand:
    layout = source.layout.swapped() if source.layout.transposed else source.layout
    target = target or builder.scratch("F32", layout.shape)
    axes = merged_axes(layout.shape[:-1], layout.strides[:-1])
    rows = axes.pop()[0] if axes and axes[-1][1] == 1 else 1
    for done, index in enumerate(itertools.product(*(range(size) for size, _ in axes)) if layout.size else ()):
        first_row = layout.first_row + sum(i * stride for i, (_, stride) in zip(index, axes, strict=True))
        part = target._replace(offset=done * rows * layout.shape[-1] * ITEM_SIZES[target.layout.type])
        unpack_rows(builder, source.viewed(layout._replace(first_row=first_row)), part, rows)
    return target.viewed(target.layout.swapped()) if source.layout.transposed else target
