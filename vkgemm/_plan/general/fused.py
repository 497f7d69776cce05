"""A call of one or more elementwise steps."""

from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import FLOAT_TYPES
from vkgemm._plan.checks import broadcast_shapes, broadcasts_to
from vkgemm._plan.copy import copy
from vkgemm._plan.general.chain import convert, run_chain
from vkgemm._plan.general.operations import check_assignable
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.plan import Builder, Operand, Plan

LEAST_TURNED = 1 << 20  # elements; a smaller array stays in the cache, however it is read
SECTOR = 32  # elements, at most, of which a strided read uses one


def plan_chain(caps: Caps, *arguments: Any) -> Plan:
    """The arguments are each input's layout, `out`'s, whether that overlaps an input, and the steps."""
    *inputs, out, overlapping, steps = arguments
    op, _, type = steps[-1].signature
    shape = broadcast_shapes(*(layout.shape for layout in inputs))
    if shape is None:
        shapes = " and ".join(str(layout.shape) for layout in inputs if layout.shape)
        raise ValueError(f"{op}: the shapes {shapes} do not broadcast")
    if out:
        check_assignable(op, type, out.type)
        if not broadcasts_to(shape, out.shape):
            raise ValueError(f"{op}: out has shape {out.shape}, but the result has {shape}")
    builder = Builder(op, caps, len(inputs))
    result = builder.output(out or contiguous(type, shape))
    target = builder.scratch(type, shape) if overlapping else result
    run_chain(builder, steps, [_turned(builder, Operand(*each), target.layout) for each in enumerate(inputs)], target)
    if overlapping:
        convert(builder, target, result)
    return builder.plan


def _turned(builder: Builder, x: Operand, y: Layout) -> Operand:
    """A large input that lies across y is transposed first, which costs far less than reading it so."""
    layout = x.layout
    if layout.shape != y.shape or y.size < LEAST_TURNED or layout.type not in FLOAT_TYPES:
        return x
    order = tuple(sorted(range(len(y.shape)), key=lambda axis: (y.shape[axis] > 1, -abs(y.strides[axis]))))
    if abs(layout.strides[order[-1]]) < SECTOR or 1 not in x.strides or 0 in layout.strides:
        return x
    turned = builder.scratch(layout.type, layout.permuted(order).shape)
    copy(builder, x.viewed(layout.permuted(order)), turned)
    return turned.viewed(turned.layout.permuted(tuple(map(order.index, range(len(order))))))
