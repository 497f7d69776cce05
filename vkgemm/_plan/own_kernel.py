"""A user's kernel as one dispatch."""

import math
from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.plan import LAUNCH_US, Builder, Dispatch, Plan, Pointer
from vkgemm._plan.rates import rates_of

DEEPEST_WORKGROUP = 64  # the least that Vulkan allows on the third axis
# SPIR-V's capabilities whose features vkgemm never enables, and those that only some devices have.
NEVER_ENABLED = {10: "float64", 12: "64-bit atomics", 22: "int16 arithmetic"}
OPTIONAL = {
    9: ("float16 arithmetic", "float16"),
    63: ("subgroup arithmetic", "subgroup_ops"),
    65: ("subgroup shuffles", "subgroup_ops"),
    6019: ("integer dot products", "integer_dot"),
    6022: ("cooperative matrices", "matrix_shapes"),
}


class OwnKernel(NamedTuple):
    name: str
    module: str
    version: tuple[int, int]
    capabilities: frozenset[int]
    workgroup_size: tuple[int, ...]
    constants: tuple[tuple[str, int], ...]
    written: tuple[bool, ...]  # for each address


def plan_own_kernel(caps: Caps, kernel: OwnKernel, grid: tuple[int, int, int], numbers: bytes) -> Plan:
    _check(caps, kernel, grid)
    plan = Builder(kernel.name, caps, inputs=len(kernel.written)).plan
    arguments = {str(slot): Pointer(slot, written=written) for slot, written in enumerate(kernel.written)}
    # The rows of a workgroup of several axes need not be whole subgroups, so its subgroup size is not pinned.
    threads = kernel.workgroup_size[0] if kernel.workgroup_size[1:] == (1, 1) else 1
    estimate = LAUNCH_US + 64 * math.prod(grid + kernel.workgroup_size) / rates_of(caps).memory_bytes
    if math.prod(grid):
        dispatch = Dispatch(
            kernel.module, threads, grid, dict(kernel.constants), {**arguments, "numbers": numbers}, estimate
        )
        plan._dispatches.append(dispatch)
    return plan


def _check(caps: Caps, kernel: OwnKernel, grid: tuple[int, int, int]) -> None:
    lacking = [name for number, name in NEVER_ENABLED.items() if number in kernel.capabilities]
    lacking += [
        name for number, (name, field) in OPTIONAL.items() if number in kernel.capabilities and not getattr(caps, field)
    ]
    if kernel.version > (1, 6 if caps.api_version >= (1, 3) else 5):
        lacking.append("SPIR-V {}.{}".format(*kernel.version))
    if math.prod(kernel.workgroup_size) > caps.max_invocations or kernel.workgroup_size[2] > DEEPEST_WORKGROUP:
        lacking.append(f"workgroups of {kernel.workgroup_size}")
    if max(grid) > caps.max_workgroup_count:
        lacking.append(f"over {caps.max_workgroup_count:,} workgroups on one axis")
    if lacking:
        raise UnsupportedError(f"{kernel.name} needs {' and '.join(lacking)}, which vkgemm lacks on {caps.name}")
