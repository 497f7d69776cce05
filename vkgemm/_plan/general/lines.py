"""Brings an array into the form of shaders/general/lines.glsl: lines along one axis, cut into segments."""

import math
from collections.abc import Mapping
from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ITEM_SIZES
from vkgemm._plan.copy import packed_copy
from vkgemm._plan.general.walk import LARGE, TYPE_NUMBERS, access_of, check_strides
from vkgemm._plan.layout import Layout, Shape
from vkgemm._plan.loops import check_turns
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, ceil_div, next_power_of_two, round_up
from vkgemm._plan.rates import rates_of

ACROSS = 32  # lines that lie side by side in memory, and are read together
FEWEST_TURNS, MOST_TURNS = 8, 128  # of an invocation in a segment; a longer float32 sum would lose digits
BATCH = 8  # fours that an invocation reads at once, from a large array
BUSY_THREADS = 2048  # of one unit


def three_axes(shape: Shape, first: int, end: int) -> Shape:
    """[outer, length, inner], for lines that run along the axes from `first` to `end`."""
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


def as_lines(builder: Builder, x: Operand, shape: Shape) -> Operand:
    view = x.layout.reshaped(shape)
    return x.viewed(view) if view else as_lines(builder, packed_copy(builder, x), shape)


class Lines:
    """How invocations share the lines of x, which is [outer, length, inner]."""

    def __init__(
        self,
        caps: Caps,
        x: Operand,
        in_segments: bool,
        least_segment: int = 0,
        factors: Operand | None = None,
        batch: int = BATCH,
    ) -> None:
        """`factors` has x's shape, and makes each term of a sum a product."""
        self._factors = factors
        self.x, (outer, self._length, inner) = x, x.layout.shape
        self._threads = 64 if caps.kind == "cpu" else 128
        neighbours, distance = (inner, x.layout.strides[2]) if inner > 1 else (outer, x.layout.strides[0])
        self._along_first = neighbours < 8 or abs(x.layout.strides[1]) <= abs(distance) or not distance
        self._is_large = x.layout.size >= LARGE
        self._batch = (2 if caps.kind == "cpu" else batch) if self._is_large else 1
        # Few sizes, because each is a pipeline.
        sizes: Shape = (1, 8, 32, self._threads) if self._along_first else (1, self._threads // ACROSS)
        if in_segments and outer * inner * 32 >= rates_of(caps).units * BUSY_THREADS:
            sizes = sizes[:3]  # so many lines fill the device, and fewer invocations on each have less to join
        self._along = max(size for size in sizes if size == 1 or size * max(2 * self._batch, 4) <= self._length)
        if in_segments and self._along_first and self._length >= 32:  # one invocation would read 32 cache lines at once
            self._along = max(self._along, 8)
        turns = max(ceil_div(self._length, 4 * self._along), 1)
        self._batch = min(self._batch, next_power_of_two(turns))
        self.holds_line = turns <= self._batch
        if in_segments:
            busy = outer * inner * self._along * turns // (rates_of(caps).units * BUSY_THREADS)
            least = ceil_div(least_segment, 4 * self._along)
            turns = min(turns, round_up(max(min(busy, MOST_TURNS), FEWEST_TURNS, least), self._batch))
        self._turns, self._segment_length = turns, turns * 4 * self._along
        self.segments = max(ceil_div(self._length, self._segment_length), 1)

    def dispatch(
        self, builder: Builder, module: str, y: Operand, constants: Mapping[str, int], **arguments: Any
    ) -> None:
        """`arguments` are any of the kernel's `first`, `second` and `number`, and all those of its own."""
        outer, length, inner = self.x.layout.shape
        check_strides(builder.operation, [length])
        check_turns(builder, 3 * self._turns, f"a line of {length:,} elements")
        kinds = {"ALONG": self._along, "ALONG_FIRST": self._along_first, "TURNS": self._batch}
        placed: dict[str, Any] = {"x": self.x.read(), "y": y.write(), "first": 0, "second": 0, "number": 0.0}
        layouts = {"x": self.x.layout, "y": y.layout}
        if self._factors:
            module, placed["first"], layouts["first"] = f"{module}.products", self._factors.read(), self._factors.layout
        for name, layout in layouts.items():
            step, *others = _strides(layout)
            placed[f"{name}Strides"] = (step, *others, 0)
            kinds[f"{name.upper()}_TYPE"] = TYPE_NUMBERS[layout.type]
            kinds[f"{name.upper()}_ACCESS"] = access_of(layout, step, others, length * self._is_large)
        placed |= {"lineLength": length, "inner": inner, "outer": outer}
        placed |= {"segments": self.segments, "segmentLength": self._segment_length}
        groups = ceil_div(outer * inner * self.segments * self._along, self._threads)
        moved = self.x.layout.size * ITEM_SIZES[self.x.layout.type] + y.layout.nbytes
        estimate = LAUNCH_US + moved / rates_of(builder.caps).memory_bytes
        builder.dispatch(module, self._threads, groups, {**kinds, **constants}, placed | arguments, estimate)


def _strides(layout: Layout) -> Shape:
    """Along a line, and of the inner and outer axes."""
    return tuple(layout.strides[axis] if layout.shape[axis] > 1 else 0 for axis in (1, 2, 0))
