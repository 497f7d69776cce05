"""`softmax`, `layer_norm` and the gradient of a norm, in which one workgroup takes a whole line."""

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ABSENT
from vkgemm._plan.checks import check_floats
from vkgemm._plan.copy import packed_copy
from vkgemm._plan.general.lines import BATCH, Lines, as_lines, three_axes
from vkgemm._plan.general.walk import TYPE_NUMBERS
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.plan import Builder, Operand, Plan
from vkgemm._plan.rates import has_few_registers


def plan_softmax(caps: Caps, x: Layout, out: None, overlapping: bool, options: tuple[str, int]) -> Plan:
    op, axis = options
    check_floats(op, x=x)
    builder = Builder(op, caps, inputs=1)
    result = builder.output(contiguous(x.type, x.shape))
    if x.size:
        source, target = (
            as_lines(builder, each, three_axes(x.shape, axis, axis + 1)) for each in (Operand(0, x), result)
        )
        lines = Lines(caps, source, in_segments=False)
        lines.dispatch(builder, "softmax", target, {"LOGARITHM": op == "log_softmax", "HOLDS_LINE": lines.holds_line})
    return builder.plan


def plan_layer_norm(
    caps: Caps,
    x: Layout,
    weight: Layout | None,
    bias: Layout | None,
    out: None,
    overlapping: bool,
    options: tuple[float, bool],
) -> Plan:
    eps, gives_statistics = options
    check_floats("layer_norm", x=x, weight=weight, bias=bias)
    shapes = [layout.shape for layout in (weight, bias) if layout]
    first = len(x.shape) - (len(shapes[0]) if shapes else 1)
    if not 0 <= first < len(x.shape) or any(shape != x.shape[first:] for shape in shapes):
        raise ValueError(f"layer_norm: x {x.shape} must have an axis, and weight and bias its last axes, not {shapes}")
    builder = Builder("layer_norm", caps, inputs=3)
    result = builder.output(contiguous(x.type, x.shape))
    names = ("means", "scales") * gives_statistics
    statistics = {name: builder.output(contiguous("F32", x.shape[:first])).write() for name in names}
    if not x.size:
        return builder.plan
    source, target = (
        as_lines(builder, each, three_axes(x.shape, first, len(x.shape))) for each in (Operand(0, x), result)
    )
    types = [TYPE_NUMBERS[layout.type] if layout else ABSENT for layout in (weight, bias)]
    scale, shift = (
        _in_vectors(builder, Operand(slot, each)).read() if each else 0 for slot, each in ((1, weight), (2, bias))
    )
    lines = Lines(caps, source, in_segments=False)
    constants = {"WEIGHT_TYPE": types[0], "BIAS_TYPE": types[1], "HOLDS_LINE": lines.holds_line}
    module = "layer_norm" + ".statistics" * gives_statistics
    lines.dispatch(builder, module, target, constants, first=scale, second=shift, number=eps, **statistics)
    return builder.plan


def plan_norm_backward(
    caps: Caps,
    dy: Layout,
    x: Layout,
    weight: Layout | None,
    means: Layout | None,
    scales: Layout | None,
    out: None,
    overlapping: bool,
    options: tuple[float, bool],
) -> Plan:
    eps, gives_normed = options
    check_floats("norm_backward", dy=dy, x=x, weight=weight)
    builder = Builder("norm_backward", caps, inputs=5)
    result = builder.output(contiguous(x.type, x.shape))
    normed = builder.output(contiguous("F32", x.shape)).write() if gives_normed else 0
    source, target = (as_lines(builder, each, (*x.shape, 1)) for each in (Operand(1, x), result))
    beside = {
        name: _in_vectors(builder, Operand(slot, each)).read() if each else 0
        for name, slot, each in (("first", 0, dy), ("second", 2, weight), ("means", 3, means), ("scales", 4, scales))
    }
    lines = Lines(caps, source, in_segments=False, batch=BATCH // 2 if has_few_registers(caps) else BATCH)
    constants = {"WEIGHT_TYPE": TYPE_NUMBERS[weight.type] if weight else ABSENT, "HOLDS_LINE": lines.holds_line}
    constants |= {"FIRST_TYPE": TYPE_NUMBERS[dy.type], "IS_CENTRED": means is not None, "GIVES_NORMED": gives_normed}
    lines.dispatch(builder, "norm_backward", target, constants, number=eps, normed=normed, **beside)
    return builder.plan


def _in_vectors(builder: Builder, operand: Operand) -> Operand:
    return (
        operand if operand.layout.is_contiguous and not operand.layout.misalignment else packed_copy(builder, operand)
    )
