"""Finds out which lane holds which matrix element, for the kernels built on shaders/lib/fragments.glsl.

Vulkan leaves that open. So we look, then multiply one known pair of matrices by what we saw. If either step
disagrees with the kernels' assumptions, the answer is None, and the portable kernels run instead.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._core.caps import LaneOrders, MatrixShape
from vkgemm._engine.launch import Request
from vkgemm._engine.trial import run_trial
from vkgemm._plan.kernel import plan_kernel
from vkgemm._plan.paths import path_rejection

if TYPE_CHECKING:
    from vkgemm._engine.device import Device

LANES = 32
_GROUP, _QUAD = np.divmod(np.arange(LANES)[:, None], 4)
_KS = 2 * _QUAD + np.array([0, 1, 8, 9])
# For each lane, the row-major indices of its elements, in the order in which the kernels give them.
A_INDICES = np.hstack([_GROUP * 16 + _KS, (_GROUP + 8) * 16 + _KS])
B_INDICES = _KS * 8 + _GROUP
SUM_INDICES = (_GROUP + np.array([0, 0, 8, 8])) * 8 + 2 * _QUAD + np.array([0, 1, 0, 1])


def find_lane_orders(device: "Device") -> LaneOrders | None:
    caps = device.caps
    shapes = {MatrixShape(16, 8, 16, "F16", sums) for sums in ("F32", "F16")}
    if path_rejection("coopmat", caps) or caps.subgroup_size != LANES or not shapes <= set(caps.matrix_shapes):
        return None
    orders = []
    for suffix in ("", ".half"):
        request = Request(plan_kernel, ("find_lanes" + suffix, LANES, 1, ("indices",)))
        held = run_trial(device, request, (), np.zeros((LANES, 16), np.uint32))
        a, b, sums = map(element_order, np.hsplit(held, [8, 12]), (A_INDICES, B_INDICES, SUM_INDICES))
        if a is None or b is None or sums is None or not _multiplies(device, suffix, a, b, sums):
            return None
        orders.append(sums)
    assert a is not None
    assert b is not None
    return LaneOrders(a, b, *orders)


def element_order(held: NDArray[Any], expected: NDArray[Any]) -> int | None:
    """Where each expected element sits among those held, one hex digit each, if that is the same in every lane."""
    places = (held[0][None, :] == expected[0][:, None]).argmax(axis=1)
    if not np.array_equal(held[:, places], expected):
        return None
    return sum(int(place) << 4 * i for i, place in enumerate(places))


def _multiplies(device: "Device", suffix: str, a_order: int, b_order: int, sums_order: int) -> bool:
    a, b = np.arange(256) ** 2 % 11 - 5, np.arange(128) ** 2 % 13 - 6  # small, so that float16 sums are exact
    constants = (("A_ORDER", a_order), ("B_ORDER", b_order), ("SUMS_ORDER", sums_order))
    request = Request(plan_kernel, ("check_lanes" + suffix, LANES, 1, ("a", "b", "sums"), constants))
    inputs = (a[A_INDICES].astype(np.float16), b[B_INDICES].astype(np.float16))
    sums = run_trial(device, request, inputs, np.zeros((LANES, 4), np.float32))
    return np.array_equal(sums, (a.reshape(16, 16) @ b.reshape(16, 8)).ravel()[SUM_INDICES])
