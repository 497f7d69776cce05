"""`group_norm`: one pass measures segments of each group, and a second joins those and scales each channel."""

import math
from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ABSENT, SHADER_TYPES
from vkgemm._plan.checks import check_floats
from vkgemm._plan.copy import contiguous_as, copy
from vkgemm._plan.general.lines import Lines
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.loops import check_turns
from vkgemm._plan.matmul.problem import ACTIVATIONS
from vkgemm._plan.plan import Builder, Operand, Plan
from vkgemm._plan.windows.images import has_channels_last, image_layout, scratch_image


class Grouping(NamedTuple):
    groups: int
    eps: float
    activation: str | None = None
    gives_statistics: bool = False


def plan_group_norm(
    caps: Caps, x: Layout, weight: Layout | None, bias: Layout | None, out: None, overlapping: bool, grouping: Grouping
) -> Plan:
    _check(x, weight, bias, grouping)
    (batch, channels), pixels, groups = x.shape[:2], math.prod(x.shape[2:]), grouping.groups
    builder, group_size = Builder("group_norm", caps, inputs=3), channels // groups
    result = builder.output(image_layout(x.type, x.shape, has_channels_last(x)))
    statistics = [
        builder.output(contiguous("F32", (batch, groups))).write() for _ in range(2 * grouping.gives_statistics)
    ]
    if not x.size:
        return builder.plan

    # With the channels last, each is measured by itself. Then each joins all of its group, so they must be few.
    is_last = has_channels_last(x) and group_size <= pixels
    source, y = Operand(0, x), result
    if is_last != has_channels_last(x):
        y = scratch_image(builder, x.type, x.shape, is_last)
    measured_shape = (batch, channels, pixels) if is_last else (batch, groups, group_size * pixels)
    if not x.reshaped(measured_shape):
        source = scratch_image(builder, x.type, x.shape, is_last)
        copy(builder, Operand(0, x), source)
    least_segment = 2 * math.isqrt(group_size * pixels) * is_last
    measured = Lines(caps, _lines(source, measured_shape), True, least_segment)
    parts = builder.scratch("F32", (*measured_shape[:2], measured.segments, 4))
    group_parts = measured_shape[1] // groups * measured.segments
    check_turns(builder, 2 * group_parts, f"a group of {group_size * pixels:,} elements")
    shared = {"groupSize": group_size, "groupParts": group_parts, "number": grouping.eps}
    # The first pass writes no y, but a kernel's arguments name one.
    measured.dispatch(
        builder, "group_norm", parts.indexed((..., 0)), {}, parts=parts.write(), means=0, scales=0, **shared
    )

    constants = {
        "SCALES": True,
        "GIVES_STATISTICS": bool(statistics),
        "ACTIVATION": ACTIVATIONS.index(grouping.activation),
    }
    pointers = dict(zip(("means", "scales"), statistics or (0, 0), strict=True)) | {"parts": parts.read()}
    for slot, (name, constant, layout) in enumerate(
        (("first", "WEIGHT_TYPE", weight), ("second", "BIAS_TYPE", bias)), 1
    ):
        constants[constant] = SHADER_TYPES[layout.type] if layout else ABSENT
        pointers[name] = contiguous_as(builder, Operand(slot, layout), layout.type).read() if layout else 0
    by_channel = (batch, channels, pixels)
    scaled = Lines(caps, _lines(source, by_channel), True, max(least_segment, 4 * group_parts))
    scaled.dispatch(builder, "group_norm", _lines(y, by_channel), constants, **pointers, **shared)
    if y is not result:
        copy(builder, y, result)
    return builder.plan


def _check(x: Layout, weight: Layout | None, bias: Layout | None, grouping: Grouping) -> None:
    check_floats("group_norm", x=x, weight=weight, bias=bias)
    if len(x.shape) < 2 or x.shape[1] % grouping.groups or (0 in x.shape[1:] and x.shape[0]):
        raise ValueError(f"group_norm: x {x.shape} must be [batch, channels, ...], in {grouping.groups} equal groups")
    if shapes := [each.shape for each in (weight, bias) if each and each.shape != x.shape[1:2]]:
        raise ValueError(f"group_norm: weight and bias must have shape {x.shape[1:2]}, not {shapes[0]}")
    if not isinstance(grouping.activation, str | None) or grouping.activation not in ACTIVATIONS:
        raise ValueError(f'group_norm: activation must be None, "relu", "gelu" or "silu", not {grouping.activation!r}')


def _lines(image: Operand, shape: tuple[int, int, int]) -> Operand:
    """Of an image that can be viewed as [batch, lines, length]."""
    layout = image.layout.reshaped(shape)
    assert layout
    return image.viewed(layout.swapped())
