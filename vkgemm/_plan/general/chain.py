"""A chain of elementwise steps as one dispatch of shaders/general/chain.comp."""

from collections.abc import Sequence
from typing import NamedTuple

from vkgemm._core.dtypes import FLOAT8_TYPES, FLOAT_TYPES
from vkgemm._plan.general.operations import OPERATIONS, Signature
from vkgemm._plan.general.walk import MOST_INPUTS, TYPE_NUMBERS, Walk
from vkgemm._plan.plan import Builder, Operand

MODULE_STEPS = (1, 4, 16)  # a module with room for more takes longer to compile
GATE_STEPS = (8, 16)
MOST_STEPS = MODULE_STEPS[-1]
_OF_GATES = {"exp", "sigmoid", "silu"}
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


def run_chain(builder: Builder, steps: Sequence[Step], inputs: Sequence[Operand], y: Operand) -> None:
    type = steps[-1].signature.result
    if type != y.layout.type:
        steps = (*steps, Step(Signature("cast", type, y.layout.type), (MOST_INPUTS + len(steps) - 1,)))
    if y.layout.size:
        constants = {f"STEP_{number}": step.packed() for number, step in enumerate(steps)} | {"STEP_COUNT": len(steps)}
        needs = [*(part for step in steps for part in step.signature), *(each.layout.type for each in inputs)]
        Walk(inputs, y).dispatch(builder, _module_for(len(steps), _NOT_SIMPLE.intersection(needs)), constants)


def _module_for(count: int, long_ones: set[str]) -> str:
    """The one that compiles soonest."""
    if long_ones and long_ones <= _OF_GATES and count > MODULE_STEPS[1]:
        return f"chain.gates{min(each for each in GATE_STEPS if each >= count)}"
    return f"chain.{'' if long_ones else 'simple'}{min(each for each in MODULE_STEPS if each >= count)}"


def convert(builder: Builder, source: Operand, target: Operand) -> None:
    """Between any two types that have arithmetic, with broadcasting."""
    run_chain(builder, [Step(Signature("cast", source.layout.type, target.layout.type), (0,))], [source], target)
