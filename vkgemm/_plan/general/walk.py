"""Brings operands of one shape into the form of shaders/general/walk.glsl."""

import math
import struct
from collections.abc import Sequence
from enum import IntEnum

from vkgemm._core.dtypes import ELEMENT_TYPES, ITEM_SIZES
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.layout import VECTOR_BYTES, Layout, Shape, contiguous_strides, merged_axes
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, ceil_div
from vkgemm._plan.rates import rates_of

MOST_INPUTS = 8
THREADS = 128
LARGE = 1 << 16  # elements; smaller arrays share the pipelines that serve any width
BYTES_IN_FLIGHT = 32  # for each invocation
# Numbers that reach a kernel in the bits of an address.
FLOAT_NUMBER, WHOLE_NUMBER = Layout("FLOAT_NUMBER", (), ()), Layout("WHOLE_NUMBER", (), ())
TYPE_NUMBERS = {name: number for number, name in enumerate((*ELEMENT_TYPES, FLOAT_NUMBER.type, WHOLE_NUMBER.type))}


class Access(IntEnum):
    STRIDED = 0
    VECTOR = 1
    REPEATED = 2
    WHOLE = 3


def counting(shape: Shape) -> Layout:
    """A whole number with strides, which grows by one from each element to the next."""
    return WHOLE_NUMBER._replace(shape=shape, strides=contiguous_strides(shape))


def access_of(layout: Layout, step: int, other_strides: Sequence[int], width: int) -> Access:
    """`width` is that of a row, or 0 for code that must serve any."""
    if step == 0:
        return Access.REPEATED
    item = ITEM_SIZES.get(layout.type, 0)
    is_aligned = item and layout.misalignment % min(4 * item, VECTOR_BYTES) == 0
    if step != 1 or not is_aligned or any(stride % 4 for stride in other_strides):
        return Access.STRIDED
    return Access.WHOLE if width and width % 4 == 0 else Access.VECTOR


def check_strides(op: str, strides: Sequence[int]) -> None:
    if max(map(abs, strides), default=0) >= 1 << 31:
        raise UnsupportedError(f"{op}: a size or stride of {max(strides):,} is past the kernels' 32 bits; split it")


class Walk:
    """The axes are in the order in which y lies in memory, and merged wherever every operand allows."""

    def __init__(self, inputs: Sequence[Operand], y: Operand) -> None:
        self._operands, shape = (*inputs, y), y.layout.shape
        all_strides = [operand.layout.broadcast(shape).strides for operand in self._operands]
        order = sorted(range(len(shape)), key=lambda axis: -abs(all_strides[-1][axis]))
        axes = merged_axes(*(tuple(row[axis] for axis in order) for row in (shape, *all_strides)))
        self._outer, (self._width, *self.steps) = axes[-2::-1], axes[-1] if axes else [1] * (len(inputs) + 2)
        self._is_large = y.layout.size >= LARGE
        self.accesses = [
            access_of(
                operand.layout, self.steps[slot], [axis[slot + 1] for axis in self._outer], self._width * self._is_large
            )
            for slot, operand in enumerate(self._operands)
        ]

    def dispatch(
        self, builder: Builder, module: str, constants: dict[str, int], written: int = -1, more_table: Shape = ()
    ) -> None:
        """`written` is the operand that the kernel writes, and y is the last."""
        (*inputs, y), rows = self._operands, math.prod(axis[0] for axis in self._outer)
        unused = [0] * (MOST_INPUTS - len(inputs))
        words = [word for *first, last in self._outer for word in (*first, *unused, last)] + list(more_table)
        check_strides(builder.operation, words)
        pointers = [operand.read() for operand in self._operands]
        pointers[written] = self._operands[written].write()
        steps = (*self.steps[:-1], *unused)
        arguments = {f"in{slot}": pointer for slot, pointer in enumerate((*pointers[:-1], *unused))} | {
            "y": pointers[-1],
            "table": 0,
            "firstSteps": steps[:4],
            "lastSteps": steps[4:],
            "yStep": self.steps[-1],
            "width": self._width,
            "rows": rows,
            "outerAxes": len(self._outer),
        }
        walked = {
            "TYPES": _digits([TYPE_NUMBERS[operand.layout.type] for operand in inputs]),
            "ACCESSES": _digits(self.accesses[:-1]),
            "INPUTS": len(inputs),
            "Y_TYPE": TYPE_NUMBERS[y.layout.type],
            "Y_ACCESS": self.accesses[-1],
            "ONE_ROW": not self._outer,
            "ONE_AXIS": len(self._outer) == 1 and self._is_large,
        }
        moved = y.layout.size * sum(ITEM_SIZES.get(operand.layout.type, 0) for operand in self._operands)
        estimate = LAUNCH_US + moved / rates_of(builder.caps).memory_bytes
        if module.startswith("chain") and self._is_large:
            streamed = [operand.layout for operand in inputs if operand.layout.size == y.layout.size]
            read = sum(ITEM_SIZES.get(layout.type, 0) for layout in streamed) or 4
            walked["TURNS"] = min(max(BYTES_IN_FLIGHT // (4 * read), 1), 2)
        groups = ceil_div(rows * ceil_div(self._width, 4), THREADS * walked.get("TURNS", 1))
        table = struct.pack(f"{len(words)}i", *words)
        builder.dispatch(module, THREADS, groups, walked | constants, arguments, estimate, table)


def _digits(numbers: Sequence[int]) -> int:
    return sum(number << 4 * place for place, number in enumerate(numbers))
