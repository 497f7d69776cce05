"""Group norm and batch norm: one pass measures segments, and a second joins each group's and scales its channels."""

import math
from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ABSENT, SHADER_TYPES
from vkgemm._plan.checks import check_floats
from vkgemm._plan.copy import contiguous_as, copy
from vkgemm._plan.general.lines import Lines
from vkgemm._plan.layout import Layout, Shape, contiguous
from vkgemm._plan.loops import check_turns
from vkgemm._plan.matmul.problem import ACTIVATIONS
from vkgemm._plan.plan import Builder, Operand, Plan, Pointer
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
    statistics = [builder.output(contiguous("F32", (batch, groups))) for _ in range(2 * grouping.gives_statistics)]
    if not x.size:
        return builder.plan
    # With the channels last, each is measured by itself. Then each joins all of its group, so they must be few.
    is_last = has_channels_last(x) and group_size <= pixels
    y = result if is_last == has_channels_last(x) else scratch_image(builder, x.type, x.shape, is_last)
    by_channel = (batch, channels, pixels)
    measured = by_channel if is_last else (batch, groups, group_size * pixels)
    source = _viewable(builder, x, measured, is_last)
    lines = _lines(source, measured), _lines(source, by_channel), _lines(y, by_channel)
    _normalize(builder, *lines, (weight, bias), statistics, grouping)
    if y is not result:
        copy(builder, y, result)
    return builder.plan


def plan_batch_norm(
    caps: Caps, x: Layout, weight: Layout | None, bias: Layout | None, out: None, overlapping: bool, eps: float
) -> Plan:
    """For x [batch, channels, pixels] that has elements. It gives the result, and both statistics of each channel."""
    (batch, channels, pixels), builder = x.shape, Builder("batch_norm", caps, inputs=3)
    is_last = has_channels_last(x) or pixels == 1
    y = builder.output(image_layout(x.type, x.shape, is_last))
    statistics = [builder.output(contiguous("F32", (channels,))) for _ in range(2)]
    shape = (channels, 1, batch * pixels) if is_last else (channels, batch, pixels)
    source = _viewable(builder, x, x.shape, is_last, must_be_packed=is_last)
    source, y = (_lines(each.viewed(each.layout.permuted((1, 0, 2))), shape) for each in (source, y))
    if is_last:  # then it is one long image, with a group for each channel
        source, y = (each.viewed(each.layout.permuted((2, 1, 0))) for each in (source, y))
    grouping = Grouping(channels if is_last else 1, eps)
    _normalize(builder, source, source, y, (weight, bias), statistics, grouping, across_batch=not is_last)
    return builder.plan


def plan_given_norm(
    caps: Caps,
    x: Layout,
    weight: Layout | None,
    bias: Layout | None,
    mean: Layout,
    variance: Layout,
    out: None,
    overlapping: bool,
    eps: float,
) -> Plan:
    """A batch norm in inference, in one dispatch. x is as for `plan_batch_norm`."""
    builder = Builder("batch_norm", caps, inputs=5)
    y = builder.output(image_layout(x.type, x.shape, has_channels_last(x)))
    means, variances = (contiguous_as(builder, Operand(*each), mean.type).read() for each in ((3, mean), (4, variance)))
    constants, pointers = _factors(builder, (weight, bias))
    constants |= {"SCALES": True, "GIVEN_TYPE": SHADER_TYPES[mean.type]}
    given = {"means": means, "scales": variances, "parts": 0, "groupSize": 1, "groupParts": 0, "number": eps}
    lines = Lines(caps, _lines(Operand(0, x), x.shape), in_segments=True)
    lines.dispatch(builder, "group_norm", _lines(y, x.shape), constants, **pointers, **given)
    return builder.plan


def _factors(
    builder: Builder, factors: tuple[Layout | None, Layout | None]
) -> tuple[dict[str, int], dict[str, Pointer | int]]:
    """The constants and the arguments for the weight and the bias, which are in slots 1 and 2."""
    constants, pointers = dict[str, int](), dict[str, Pointer | int]()
    for slot, name, constant, layout in zip((1, 2), ("first", "second"), ("WEIGHT", "BIAS"), factors, strict=True):
        constants[f"{constant}_TYPE"] = SHADER_TYPES[layout.type] if layout else ABSENT
        pointers[name] = contiguous_as(builder, Operand(slot, layout), layout.type).read() if layout else 0
    return constants, pointers


def _normalize(
    builder: Builder,
    measured: Operand,
    x: Operand,
    y: Operand,
    factors: tuple[Layout | None, Layout | None],
    statistics: list[Operand],
    grouping: Grouping,
    across_batch: bool = False,
) -> None:
    """The operands are [outer, length, lines]. `measured` is x, or has a line for each group."""
    (outer, length, count), caps = measured.layout.shape, builder.caps
    group_lines = count // grouping.groups
    least_segment = 2 * math.isqrt(group_lines * length)  # so that joining the parts costs less than reading x
    first = Lines(caps, measured, True, least_segment)
    parts, group_parts = builder.scratch("F32", (outer, count, first.segments, 4)), group_lines * first.segments
    check_turns(builder, 2 * group_parts, f"a group of {group_lines * length:,} elements")
    shared = {"groupSize": x.layout.shape[2] // grouping.groups, "groupParts": group_parts, "number": grouping.eps}
    unused_y = parts.indexed((..., 0))
    first.dispatch(builder, "group_norm", unused_y, {}, parts=parts.write(), means=0, scales=0, **shared)

    constants, pointers = _factors(builder, factors)
    constants |= {"SCALES": True, "GIVES_STATISTICS": bool(statistics), "ACROSS_BATCH": across_batch}
    constants["ACTIVATION"] = ACTIVATIONS.index(grouping.activation)
    pointers |= zip(("means", "scales"), [each.write() for each in statistics] or (0, 0), strict=True)
    second = Lines(caps, x, True, 4 * group_parts)
    second.dispatch(builder, "group_norm", y, constants, parts=parts.read(), **pointers, **shared)


def _viewable(builder: Builder, x: Layout, shape: Shape, is_last: bool, must_be_packed: bool = False) -> Operand:
    """x, or a copy if it cannot be viewed in that shape."""
    packed = image_layout(x.type, x.shape, is_last)
    if x.reshaped(shape) and not (must_be_packed and Operand(0, x).strides != Operand(0, packed).strides):
        return Operand(0, x)
    source = scratch_image(builder, x.type, x.shape, is_last)
    copy(builder, Operand(0, x), source)
    return source


def _check(x: Layout, weight: Layout | None, bias: Layout | None, grouping: Grouping) -> None:
    check_floats("group_norm", x=x, weight=weight, bias=bias)
    if len(x.shape) < 2 or x.shape[1] % grouping.groups or (0 in x.shape[1:] and x.shape[0]):
        raise ValueError(f"group_norm: x {x.shape} must be [batch, channels, ...], in {grouping.groups} equal groups")
    if shapes := [each.shape for each in (weight, bias) if each and each.shape != x.shape[1:2]]:
        raise ValueError(f"group_norm: weight and bias must have shape {x.shape[1:2]}, not {shapes[0]}")
    if not isinstance(grouping.activation, str | None) or grouping.activation not in ACTIVATIONS:
        raise ValueError(f'group_norm: activation must be None, "relu", "gelu" or "silu", not {grouping.activation!r}')


def _lines(image: Operand, shape: Shape) -> Operand:
    """Of an image that can be viewed as [batch, lines, length]."""
    return image.viewed(image.reshaped(shape).layout.swapped())
