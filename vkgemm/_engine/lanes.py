"""Finds the device's lane order: it looks at one subgroup's matrices, and checks a product made from what it saw."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._core.caps import MatrixShape
from vkgemm._core.lanes import ROW, LaneOrder, Placement
from vkgemm._engine.launch import Request
from vkgemm._engine.trial import run_trial
from vkgemm._plan.atom import atom_of
from vkgemm._plan.kernel import plan_kernel
from vkgemm._plan.paths import path_rejection

if TYPE_CHECKING:
    from vkgemm._engine.device import Device

Shape = tuple[int, int, int]

SHAPES = ((16, 8, 16), (16, 16, 16), (8, 16, 16), (8, 8, 16), (8, 8, 8))  # the hardware's own come first
UNWRITTEN = -(1 << 31)


def find_lane_order(device: "Device") -> LaneOrder | None:
    """None if the direct kernels can use none."""
    for shape in () if path_rejection("coopmat", device.caps) else SHAPES:
        if found := _look(device, shape, "F32"):
            in_half = _look(device, shape, "F16")
            order = LaneOrder(*shape, found[0], found[1], found[2], in_half[2] if in_half else None)
            if atom_of(order):
                return order
    return None


def placements_in(report: NDArray[Any], shape: Shape) -> list[Placement] | None:
    """Those of A, B and the sums, from what shaders/lanes/find_lanes.comp wrote."""
    (m, n, k), lists = shape, [[row[row != UNWRITTEN].tolist() for row in lanes] for lanes in report.swapaxes(0, 1)]
    sizes = ((m, k), (k, n), (m, n))
    found = list(filter(None, (Placement.of(places, *size) for places, size in zip(lists, sizes, strict=False))))
    if len(found) < 3:
        return None
    squares = np.arange(ROW * ROW).reshape(ROW, ROW) ** 2
    product = ((squares % 11 - 5)[:, :k] @ (squares % 13 - 6)[:k]).ravel()
    return found if np.array_equal(lists[3], product[lists[2]] + np.arange(found[2].length)) else None


def _look(device: "Device", shape: Shape, sums: str) -> list[Placement] | None:
    if MatrixShape(*shape, "F16", sums) not in device.caps.matrix_shapes:
        return None
    module, lanes = "find_lanes" + ".half" * (sums == "F16"), device.caps.subgroup_size
    request = Request(plan_kernel, (module, lanes, 1, ("report",), tuple(zip("MNK", shape, strict=True))))
    (report,) = run_trial(device, request, [np.full((lanes, 4, ROW), UNWRITTEN, np.int32)], read=[0])
    return placements_in(report, shape)
