"""The routes of an operation, and how to hold the planner to one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from vkgemm._conformance.case import AUTO, Route
from vkgemm._plan.paths import has_bfloat_matrices, path_rejection
from vkgemm._plan.selection import restricted

if TYPE_CHECKING:
    from vkgemm import Device


def routes_of(family: str, paths: Sequence[str]) -> tuple[Route, ...]:
    """Each path, with its kernels apart, and then the planner's own choice."""
    kernels = {"coopmat": (f"{family}_coopmat", f"{family}_direct"), "packed": ("matmul_packed",)}
    if family == "matmul":
        kernels["coopmat2"] = ("matmul_coopmat2", "matmul_workgroup")
    forced = (
        Route(path, kernel, functools.partial(_obstacle, path, kernel))
        for path in paths
        for kernel in kernels.get(path, (None,))
    )
    return (*forced, AUTO)


def _obstacle(path: str, kernel: str | None, device: Device) -> str | None:
    if rejection := path_rejection(path, device.caps):
        return rejection
    if kernel and kernel.endswith("_direct") and device.caps.lane_orders is None:
        return "the direct kernels cannot use this device's lane order"
    if kernel == "matmul_bfloat" and not has_bfloat_matrices(device.caps):
        return "the device has no bfloat16 matrices"
    return None


def _byte_obstacle(device: Device) -> str | None:
    has_dots = device.caps.integer_dot
    return path_rejection("packed", device.caps) or (None if has_dots else "the device has no integer dot products")


STRIDED_ROUTE, SPLIT_ROUTE, BFLOAT_ROUTE = (
    Route("coopmat", kernel, functools.partial(_obstacle, "coopmat", kernel))
    for kernel in ("matmul_strided", "matmul_split", "matmul_bfloat")
)
BYTE_ROUTE = Route("packed", "matmul_bytes", _byte_obstacle)  # for accumulate="int32" alone


def following(route: Route, splits: int | None = None) -> AbstractContextManager[Any]:
    """Holds the planner to the route's kernel. The call inside still passes `path=route.path`."""
    fields = {name: value for name, value in (("kernel", route.kernel), ("splits", splits)) if value is not None}
    return restricted(**fields) if fields else nullcontext()
