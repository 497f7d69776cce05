"""A chain of elementwise steps as one dispatch of shaders/general/chain.comp."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import FLOAT8_TYPES, FLOAT_TYPES
from vkgemm._plan.checks import broadcast_shapes, broadcasts_to
from vkgemm._plan.general.operations import OPERATIONS, Signature, check_assignable
from vkgemm._plan.general.walk import MOST_INPUTS, TYPE_NUMBERS, Walk
from vkgemm._plan.layout import contiguous
from vkgemm._plan.plan import Builder, Operand, Plan

MODULE_STEPS = (1, 4, 16)  # a module with room for more takes longer to compile
MOST_STEPS = MODULE_STEPS[-1]
_NOT_SIMPLE = {"floor_divide", "remainder", "pow", "atan2", *OPERATIONS[OPERATIONS.index("exp") :], *FLOAT8_TYPES}


class Step(NamedTuple):
    signature: Signature
    operands: tuple[int, ...]  # an input's slot, or MOST_INPUTS plus the number of an earlier step

    def packed(self) -> int:
        operation, operand_type, result_type = self.signature
        a, b, c = (*self.operands, *self.operands[:1] * 2)[:3]
        on_floats = operand_type in (*FLOAT_TYPES, *FLOAT8_TYPES)
        return (
            OPERATIONS.index(operation) | a << 8 | b << 13 | c << 18 | TYPE_NUMBERS[result_type] << 23 | on_floats << 27
        )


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
    run_chain(builder, steps, [Operand(slot, layout) for slot, layout in enumerate(inputs)], target)
    if overlapping:
        convert(builder, target, result)
    return builder.plan


def run_chain(builder: Builder, steps: Sequence[Step], inputs: Sequence[Operand], y: Operand) -> None:
    type = steps[-1].signature.result
    if type != y.layout.type:
        steps = (*steps, Step(Signature("cast", type, y.layout.type), (MOST_INPUTS + len(steps) - 1,)))
    if y.layout.size:
        constants = {f"STEP_{number}": step.packed() for number, step in enumerate(steps)} | {"STEP_COUNT": len(steps)}
        needs = [*(part for step in steps for part in step.signature), *(each.layout.type for each in inputs)]
        room = min(each for each in MODULE_STEPS if each >= len(steps))
        Walk(inputs, y).dispatch(builder, f"chain.{'simple' * _NOT_SIMPLE.isdisjoint(needs)}{room}", constants)


def convert(builder: Builder, source: Operand, target: Operand) -> None:
    """Between any two types that have arithmetic, with broadcasting."""
    run_chain(builder, [Step(Signature("cast", source.layout.type, target.layout.type), (0,))], [source], target)
