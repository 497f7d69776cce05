"""`conv` and `conv_backward`: their checks, and which of the three sums each result is."""

from typing import NamedTuple

from numpy.typing import DTypeLike

from vkgemm._core.caps import Caps
from vkgemm._plan.checks import check_floats, result_layout
from vkgemm._plan.copy import copy
from vkgemm._plan.layout import Layout, Shape
from vkgemm._plan.matmul.patches import Window
from vkgemm._plan.paths import check_path
from vkgemm._plan.plan import Builder, Operand, Plan
from vkgemm._plan.windows.conv_lowering import Convolver
from vkgemm._plan.windows.images import check_image, for_each_axis, has_channels_last, image_layout, scratch_image

GRADIENTS = ("x", "weight")


class ConvOptions(NamedTuple):
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    transposed: bool
    output_padding: Shape = (0,)
    path: str | None = None
    out_dtype: DTypeLike | None = None
    only: str | None = None  # of the gradients


def plan_conv(
    caps: Caps, x: Layout, w: Layout, bias: Layout | None, out: Layout | None, overlapping: bool, options: ConvOptions
) -> Plan:
    window, shape = _fitted("conv", x, w, options)
    check_floats("conv", bias=bias)
    if bias and bias.shape != shape[1:2]:
        raise ValueError(f"conv: bias must have shape {shape[1:2]} for weight {w.shape}, not {bias.shape}")
    type = result_layout("conv", shape, x.type, out, options.out_dtype).type
    builder = Builder("conv", caps, inputs=3)
    result = builder.output(out or image_layout(type, shape, has_channels_last(x)))
    check_image("conv", result=result.layout)
    y = scratch_image(builder, type, shape, has_channels_last(result.layout)) if overlapping else result
    convolver = Convolver(builder, options.groups, options.path)
    run = convolver.spread if options.transposed else convolver.gather
    run(Operand(0, x), Operand(1, w), bias and Operand(2, bias), y, window)
    if overlapping:
        copy(builder, y, result)
    return builder.plan


def plan_conv_backward(
    caps: Caps, dy: Layout, x: Layout, w: Layout, out: None, overlapping: bool, options: ConvOptions
) -> Plan:
    window, shape = _fitted("conv_backward", x, w, options)
    check_image("conv_backward", dy=dy)
    if dy.shape != shape:
        raise ValueError(f"conv_backward: dy must have the shape of conv's result, {shape}, not {dy.shape}")
    if options.only not in (None, *GRADIENTS):
        raise ValueError(f'conv_backward: only must be None, "x" or "weight", not {options.only!r}')
    builder = Builder("conv_backward", caps, inputs=3)
    dx, dw = (
        builder.output(image_layout(like.type, like.shape, has_channels_last(like)))
        if options.only in (None, name)
        else None
        for name, like in zip(GRADIENTS, (x, w), strict=True)
    )
    convolver, images = Convolver(builder, options.groups, options.path), (Operand(0, dy), Operand(1, x))
    if dx:
        (convolver.gather if options.transposed else convolver.spread)(images[0], Operand(2, w), None, dx, window)
    if dw:
        wide, narrow = images if options.transposed else images[::-1]
        convolver.correlate(wide, narrow, dw, window)
    return builder.plan


def _fitted(op: str, x: Layout, w: Layout, options: ConvOptions) -> tuple[Window, Shape]:
    """The window, and the shape of the convolution's result."""
    check_path(op, options.path)
    check_image(op, x=x)
    check_floats(op, weight=w)
    rank, groups, transposed = len(x.shape) - 2, options.groups, options.transposed
    is_whole = len(w.shape) == len(x.shape) and w.shape[0] % groups == 0 and 0 not in w.shape[2:]
    if not is_whole or x.shape[1] != (w.shape[0] if transposed else w.shape[1] * groups):
        form = "[in, out / groups, *taps]" if transposed else "[out, in / groups, *taps]"
        raise ValueError(f"{op}: weight {w.shape} must be {form} for x {x.shape} and groups = {groups}")
    names = ("stride", "padding", "dilation", "output_padding")
    stride, padding, dilation, extra = (for_each_axis(op, name, getattr(options, name), rank) for name in names)
    window = Window(w.shape[2:], stride, padding, dilation)
    if any(more >= (max(each) if transposed else 1) for more, *each in zip(extra, stride, dilation, strict=True)):
        raise ValueError(f"{op}: output_padding {extra} needs transposed=True, and to be under the stride or dilation")
    axes = zip(x.shape[2:], window.spans, stride, padding, extra, strict=True)
    counts = [
        (size - 1) * step + span - 2 * margin + more if transposed else (size + 2 * margin - span) // step + 1
        for size, span, step, margin, more in axes
    ]
    if min(counts) < 1:
        raise ValueError(f"{op}: x {x.shape} with padding {padding} is too small for a span of {window.spans}")
    return window, (x.shape[0], w.shape[1] * groups if transposed else w.shape[0], *counts)
