"""What the operations on images share: their checks, their memory order, and the form of shaders/windows/grid.glsl."""

import math
from collections.abc import Mapping

from vkgemm._core.dtypes import SHADER_TYPES
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import check_floats
from vkgemm._plan.general.walk import check_strides
from vkgemm._plan.layout import Layout, Shape, contiguous
from vkgemm._plan.matmul.patches import innermost_first
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, Pointer, ceil_div
from vkgemm._plan.rates import rates_of

THREADS, RUN = 128, 4
MOST_PIXELS = (1 << 31) - 1
READ_INSTRUCTIONS = 8


def check_image(op: str, **images: Layout) -> None:
    check_floats(op, **images)
    for name, layout in images.items():
        if not 3 <= len(layout.shape) <= 5 or 0 in layout.shape[2:]:
            raise ValueError(f"{op}: {name} must be [batch, channels] and 1 to 3 sizes over 0, not {layout.shape}")
        if math.prod(layout.shape[2:]) > MOST_PIXELS:
            raise UnsupportedError(f"{op}: an image of {layout.shape[2:]} is past the kernels' 32 bits; split it")


def for_each_axis(op: str, name: str, numbers: Shape, rank: int) -> Shape:
    if len(numbers) not in (1, rank):
        raise ValueError(f"{op}: {name} must be one integer or {rank}, not {numbers}")
    return numbers * (rank // len(numbers))


def has_channels_last(image: Layout) -> bool:
    steps = [abs(step) for size, step in zip(image.shape[2:], image.strides[2:], strict=True) if size > 1]
    return image.shape[1] > 1 and 0 < abs(image.strides[1]) < min(steps, default=0)


def image_layout(type: str, shape: Shape, channels_last: bool) -> Layout:
    if not channels_last:
        return contiguous(type, shape)
    last = len(shape) - 1
    return contiguous(type, (shape[0], *shape[2:], shape[1])).permuted((0, last, *range(1, last)))


def scratch_image(builder: Builder, type: str, shape: Shape, channels_last: bool) -> Operand:
    return builder.scratch(type, shape).viewed(image_layout(type, shape, channels_last))


def dispatch_grid(
    builder: Builder,
    module: str,
    x: Operand,
    y: Operand,
    constants: Mapping[str, int],
    numbers: Shape,
    reads: int,
    others: tuple[Pointer | int, Pointer | int] = (0, 0),
    longest_run: int = RUN,
) -> None:
    """`reads` is how many elements of x go into one of y. `others` are the kernel's `first` and `second`."""
    (batch, channels, *sizes), rates = y.layout.shape, rates_of(builder.caps)
    check_strides(builder.operation, [*x.strides, *y.strides])
    width, height, depth = innermost_first(tuple(sizes))
    # Few lengths, because each is a pipeline. 7 is for the many sizes that come from 224.
    run = (
        1
        if len(sizes) == 1
        else min(
            (RUN, *(each for each in (7, 8) if each <= longest_run)),
            key=lambda each: ceil_div(height, each) * (each + 3),
        )
    )
    arguments: dict[str, object] = {"x": x.read(), "y": y.write(), "first": others[0], "second": others[1]}
    for name, image, count in (("x", x, batch), ("y", y, channels)):
        arguments[f"{name}Size"] = (*innermost_first(image.layout.shape[2:]), count)
        arguments[f"{name}Strides"] = (*image.strides[:1:-1], *[0] * (3 - len(sizes)), image.strides[1])
        arguments[f"{name}BatchStride"] = image.strides[0]
    kinds = {"X_TYPE": SHADER_TYPES[x.layout.type], "Y_TYPE": SHADER_TYPES[y.layout.type]}
    kinds |= {"CHANNELS_LAST": has_channels_last(y.layout), "RUN": run, "RANK": len(sizes)}
    groups = ceil_div(batch * channels * depth * ceil_div(height, run) * width, THREADS)
    reading_us = y.layout.size * reads * READ_INSTRUCTIONS / (rates.units * rates.instructions)
    estimate = LAUNCH_US + reading_us + (x.layout.nbytes + y.layout.nbytes) / rates.memory_bytes
    builder.dispatch(module, THREADS, groups, {**kinds, **constants}, arguments | {"numbers": numbers}, estimate)
