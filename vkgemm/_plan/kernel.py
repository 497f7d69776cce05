"""A plan of one dispatch, for the kernels that probe and measure a device."""

from vkgemm._core.caps import Caps
from vkgemm._plan.plan import Builder, Plan, Pointer

Values = tuple[tuple[str, int], ...]


def plan_kernel(
    caps: Caps,
    module: str,
    threads: int,
    groups: int,
    arrays: tuple[str, ...],
    constants: Values = (),
    numbers: Values = (),
) -> Plan:
    """`arrays` names the shader's addresses, in the order of the operands. It writes the last."""
    builder = Builder(module, caps, len(arrays))
    pointers = {name: Pointer(slot, written=name == arrays[-1]) for slot, name in enumerate(arrays)}
    builder.dispatch(module, threads, groups, dict(constants), pointers | dict(numbers))
    return builder.plan
