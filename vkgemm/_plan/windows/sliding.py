"""Windows that slide over each channel by itself: pooling, its gradient, and depthwise convolution."""

import math
from enum import IntEnum
from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ABSENT, SHADER_TYPES
from vkgemm._plan.copy import contiguous_as, copy
from vkgemm._plan.general.walk import check_strides
from vkgemm._plan.layout import Layout, Shape
from vkgemm._plan.loops import check_turns
from vkgemm._plan.matmul.patches import Window, innermost_first
from vkgemm._plan.plan import Builder, Operand, Plan, Pointer, ceil_div
from vkgemm._plan.windows.images import (
    RUN,
    check_image,
    dispatch_grid,
    for_each_axis,
    has_channels_last,
    image_layout,
    scratch_image,
)

MOST_UNROLLED = 8


class Mode(IntEnum):
    """As in shaders/windows/window.glsl."""

    WEIGHS = 0
    LARGEST = 1
    AVERAGES = 2


class Pooling(NamedTuple):
    op: str
    mode: Mode
    window: Window  # as it was given, so a field may have one number for all axes
    ceil_mode: bool = False
    gives_indices: bool = False
    counts_padding: bool = True
    divisor: int = 0

    def fitted(self, x: Shape) -> tuple[Window, Shape]:
        """The whole window, and the shape of the result."""
        names = ("size", "stride", "padding", "dilation")
        window = Window(*(for_each_axis(self.op, *each, len(x) - 2) for each in zip(names, self.window, strict=True)))
        counts = []
        for size, span, taps, stride, padding, _ in zip(x[2:], window.spans, *window, strict=True):
            if 2 * padding > taps:
                raise ValueError(f"{self.op}: padding {window.padding} is over half of the size {window.taps}")
            count = (size + 2 * padding - span + (stride - 1) * self.ceil_mode) // stride + 1
            counts.append(count - (self.ceil_mode and (count - 1) * stride >= size + padding))
        if min(counts) < 1:
            raise ValueError(f"{self.op}: a window that spans {window.spans} does not fit in x {x} and its padding")
        return window, (*x[:2], *counts)

    def constants(self) -> dict[str, int]:
        return {"MODE": self.mode, "COUNTS_PADDING": self.counts_padding}


def plan_pool(caps: Caps, x: Layout, out: None, overlapping: bool, pooling: Pooling) -> Plan:
    check_image(pooling.op, x=x)
    builder, (window, shape) = Builder(pooling.op, caps, inputs=1), pooling.fitted(x.shape)
    y = builder.output(image_layout(x.type, shape, has_channels_last(x)))
    indices = builder.output(y.layout._replace(type="I64")).write() if pooling.gives_indices else 0
    constants = pooling.constants() | {"FIRST_TYPE": 0 if indices else ABSENT}
    _slide(builder, Operand(0, x), y, window, constants, pooling.divisor % 2**32, (indices, 0))
    return builder.plan


def plan_pool_backward(
    caps: Caps, dy: Layout, indices: Layout | None, out: None, overlapping: bool, options: tuple[Pooling, Shape]
) -> Plan:
    """The options end with x's shape."""
    pooling, shape = options
    check_image(pooling.op, dy=dy)
    builder, (window, wanted) = Builder(pooling.op, caps, inputs=2), pooling.fitted(shape)
    if dy.shape != wanted or (indices and (indices.shape, indices.type) != (wanted, "I64")):
        raise ValueError(f"{pooling.op}: dy {dy.shape}, and any indices in int64, must have the shape {wanted}")
    is_last = has_channels_last(dy)
    dx, source = builder.output(image_layout(dy.type, shape, is_last)), Operand(0, dy)
    chosen = indices and Operand(1, indices)
    if chosen and chosen.strides != source.strides:
        source, chosen = (_in_order(builder, each, is_last) for each in (source, chosen))
    reads = math.prod(map(ceil_div, window.spans, window.stride))
    check_turns(builder, 3 * RUN * reads, f"a window of {window.taps}")
    numbers = (*innermost_first(window.padding, 0), pooling.divisor % 2**32)
    constants = pooling.constants() | _window_constants(window)
    dispatch_grid(builder, "unpool", source, dx, constants, numbers, 4 * reads, (chosen.read() if chosen else 0, 0))
    return builder.plan


def convolve_depthwise(
    builder: Builder, x: Operand, w: Operand, bias: Operand | None, y: Operand, window: Window
) -> None:
    """w is [x's channels, y's for each of those, 1, *taps]."""
    w, bias = contiguous_as(builder, w, w.layout.type), bias and contiguous_as(builder, bias, bias.layout.type)
    constants = {"MODE": Mode.WEIGHS, "FIRST_TYPE": SHADER_TYPES[w.layout.type]}
    constants["BIAS_TYPE"] = SHADER_TYPES[bias.layout.type] if bias else ABSENT
    _slide(builder, x, y, window, constants, w.layout.shape[1], (w.read(), bias.read() if bias else 0))


def _slide(
    builder: Builder,
    x: Operand,
    y: Operand,
    window: Window,
    constants: dict[str, int],
    number: int,
    others: tuple[Pointer | int, Pointer | int],
) -> None:
    taps, height = math.prod(window.taps), innermost_first(window.taps)[1]
    check_turns(builder, 2 * taps, f"a window of {window.taps}")
    check_strides(
        builder.operation, [sum(abs(step) * size for step, size in zip(x.strides[2:], x.layout.shape[2:], strict=True))]
    )
    unrolled = ceil_div(height, ceil_div(height, MOST_UNROLLED))
    # Windows that overlap share their loads.
    longest_run = 2 * RUN if innermost_first(window.spans)[1] > 2 * innermost_first(window.stride)[1] else RUN
    constants = constants | _window_constants(window) | {"UNROLLED": unrolled}
    dispatch_grid(
        builder, "slide", x, y, constants, (*innermost_first(window.padding, 0), number), taps, others, longest_run
    )


def _window_constants(window: Window) -> dict[str, int]:
    fields = {"TAPS": window.taps, "STRIDE": window.stride, "DILATION": window.dilation}
    return {
        f"{name}_{axis}": number
        for name, numbers in fields.items()
        for axis, number in zip("XYZ", innermost_first(numbers), strict=True)
    }


def _in_order(builder: Builder, image: Operand, channels_last: bool) -> Operand:
    ordered = scratch_image(builder, image.layout.type, image.layout.shape, channels_last)
    if ordered.strides == image.strides:
        return image
    copy(builder, image, ordered)
    return ordered
