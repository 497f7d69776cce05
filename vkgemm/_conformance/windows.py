"""Pooling and resizing with their gradients, and `group_norm`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import F32, FLOATS, expect_close, expect_equal
from vkgemm._conformance.images import ORDERS, VIEWS, expect_pixels
from vkgemm._conformance.layouts import CONTIGUOUS, Layout, Shape, upload
from vkgemm._conformance.small_call import placed
from vkgemm._ops.call import describe
from vkgemm._ops.windows import batch_norm, gradient_of
from vkgemm._oracle import tolerances, windows

TOLERANCE = tolerances.SMALL_OPERATION


class _Image(NamedTuple):
    shape: Shape
    dtype: np.dtype[np.generic]
    layout: Layout

    def noise(self, shape: Shape | None = None) -> NDArray[np.floating]:
        return generator(str(shape)).standard_normal(shape or self.shape).astype(self.dtype)


_Check = Callable[[_Image, vg.Device], float]


def _max_pool(taps: Shape, ceil_mode: bool, steps: dict[str, int], image: _Image, device: vg.Device) -> float:
    x = np.round(image.noise() * 2).astype(image.dtype)  # with many ties
    x.flat[5:7], x[0, 1] = np.nan, -np.inf
    wanted, places = windows.max_pool(x, windows.Windows(taps, **steps), ceil_mode)
    options = {**steps, "ceil_mode": ceil_mode, "return_indices": True}
    call = describe("max_pool", vg.max_pool, (upload(device, x, image.layout), taps), options)
    y, indices = call.run()
    expect_equal(y.numpy(), wanted.astype(image.dtype))
    expect_equal(indices.numpy(), places, "the indices")
    dy = abs(image.noise(y.shape))  # a pixel may have one sum alone, which must not cancel
    dx = gradient_of(call, upload(device, dy), indices).run().numpy()
    return expect_pixels(dx, windows.max_pool_gradient(dy, places, x.shape), image.dtype, TOLERANCE)


def _linear_map(
    operation: object,
    size: Shape,
    options: dict[str, object],
    matrices: list[windows.Floats],
    image: _Image,
    device: vg.Device,
) -> float:
    """An operation that multiplies each axis by a matrix, so that its gradient takes their transposes."""
    x = image.noise()
    call = describe("check", operation, (upload(device, x, image.layout), size), options)
    y = call.run().numpy()
    error, dy = expect_pixels(y, windows.along_each_axis(x, matrices), image.dtype, TOLERANCE), image.noise(y.shape)
    dx = gradient_of(call, upload(device, dy, image.layout)).run().numpy()
    wanted = windows.along_each_axis(dy, [each.T for each in matrices])
    return max(error, expect_pixels(dx, wanted, image.dtype, TOLERANCE))


def _avg_pool(
    taps: Shape, ceil_mode: bool, counts: bool, steps: dict[str, int], image: _Image, device: vg.Device
) -> float:
    matrices = windows.averaging(image.shape[2:], windows.Windows(taps, **steps), ceil_mode, counts)
    options: dict[str, object] = {**steps, "ceil_mode": ceil_mode, "count_padding": counts}
    return _linear_map(vg.avg_pool, taps, options, matrices, image, device)


def _resize(size: Shape, mode: str, align_corners: bool, image: _Image, device: vg.Device) -> float:
    matrices = windows.resizing(image.shape[2:], size, mode, align_corners)
    return _linear_map(vg.resize, size, {"mode": mode, "align_corners": align_corners}, matrices, image, device)


def _group_norm(groups: int, activation: str | None, offset: float, image: _Image, device: vg.Device) -> float:
    x, (weight, bias) = (image.noise() + offset).astype(image.dtype), image.noise((2, image.shape[1]))
    wanted, *statistics = windows.group_norm(x, groups, weight, bias, 1e-3, activation)
    arrays = (
        upload(device, x, image.layout),
        groups,
        placed(device, weight, CONTIGUOUS),
        placed(device, bias, CONTIGUOUS),
    )
    y, *found = vg.group_norm(*arrays, 1e-3, activation=activation, return_statistics=True)
    expect_close(np.stack([each.numpy() for each in found], -1), np.stack(statistics, -1), F32, TOLERANCE)
    rows = (len(x), math.prod(x.shape[1:]))
    return expect_close(y.numpy().reshape(rows), wanted.reshape(rows), image.dtype, TOLERANCE)


def _batch_norm(image: _Image, device: vg.Device) -> float:
    """With its own statistics, and then with those given. It is a group norm of all the images side by side."""
    x, (weight, bias) = (image.noise() + 3).astype(image.dtype), image.noise((2, image.shape[1]))
    joined = np.moveaxis(x, 0, 1)[None]
    wanted, (mean,), (scale,) = windows.group_norm(joined, x.shape[1], weight, bias, 1e-3)
    arrays = upload(device, x, image.layout), placed(device, weight, CONTIGUOUS), placed(device, bias, CONTIGUOUS)
    y, *found = batch_norm(*arrays, 1e-3).run()
    expect_close(np.stack([each.numpy() for each in found]), np.stack([mean, scale]), F32, TOLERANCE)
    given = (placed(device, each.astype(np.float32), CONTIGUOUS) for each in (mean, scale**-2 - 1e-3))
    results = y, batch_norm(*arrays, 1e-3, *given).run()
    return max(expect_pixels(each.numpy(), np.moveaxis(wanted[0], 0, 1), image.dtype, TOLERANCE) for each in results)


_SHAPE = (2, 12, 11, 14)
_HALVING = {"stride": 2, "padding": 1}
# The first of each operation runs in every type and view.
_CHECKS: dict[str, dict[str, tuple[Shape, _Check]]] = {
    "max_pool": {
        "3x3": (_SHAPE, partial(_max_pool, (3, 3), False, _HALVING)),
        "dilated-ceil": (_SHAPE, partial(_max_pool, (2, 3), True, {"stride": 3, "dilation": 2})),
        "tall": (_SHAPE, partial(_max_pool, (9, 2), False, {"stride": 1})),
        "1d": ((2, 9, 70), partial(_max_pool, (4,), True, _HALVING)),
        "3d": ((1, 9, 5, 6, 7), partial(_max_pool, (2, 3, 2), False, _HALVING)),
    },
    "avg_pool": {
        "3x3": (_SHAPE, partial(_avg_pool, (3, 3), True, True, _HALVING)),
        "inside-only": (_SHAPE, partial(_avg_pool, (3, 4), True, False, _HALVING)),
        "1d": ((2, 9, 70), partial(_avg_pool, (5,), False, True, {"stride": 7})),
        "3d": ((1, 9, 5, 6, 7), partial(_avg_pool, (2, 3, 2), False, False, _HALVING)),
    },
    "resize": {
        "doubled": (_SHAPE, partial(_resize, (22, 28), "nearest", False)),
        "nearest": (_SHAPE, partial(_resize, (37, 5), "nearest", False)),
        "exact": (_SHAPE, partial(_resize, (7, 33), "nearest-exact", False)),
        "linear": (_SHAPE, partial(_resize, (25, 6), "linear", False)),
        "corners": (_SHAPE, partial(_resize, (1, 31), "linear", True)),
        "1d": ((2, 9, 70), partial(_resize, (211,), "linear", False)),
        "3d": ((1, 9, 1, 6, 7), partial(_resize, (3, 9, 4), "linear", True)),
    },
    "batch_norm": {
        "rows": ((5, 12, 49), _batch_norm),
        "segments": ((3, 9, 9000), _batch_norm),
        "one-pixel": ((70, 12, 1), _batch_norm),
    },
    "group_norm": {
        "silu": (_SHAPE, partial(_group_norm, 3, "silu", 0)),
        "large-mean": (_SHAPE, partial(_group_norm, 12, None, 30)),
        "segments": ((1, 40, 72, 64), partial(_group_norm, 4, "gelu", 1)),
        "one-group": ((2, 6, 3, 41, 37), partial(_group_norm, 1, "relu", 0)),
        "wide-groups": ((3, 600, 2, 1), partial(_group_norm, 2, None, 0)),
        "no-sizes": ((5, 24), partial(_group_norm, 2, None, 0)),
    },
}


def cases() -> Iterator[Case]:
    for operation, checks in _CHECKS.items():
        for place, (name, (shape, check)) in enumerate(checks.items()):
            ways = [*product(("F32",) if place else FLOATS, ORDERS), *product(() if place else ("F16",), VIEWS)]
            for format, view in ways:
                run = partial(check, _Image(shape, FLOATS[format], (ORDERS | VIEWS)[view]))
                is_quick = (format, view) == ("F32", "first") or (format, view) == ("F16", "last")
                yield Case(operation, format, f"{name}-{view}", run, rare=not is_quick)
    for view, layout in ORDERS.items():
        run = partial(_group_norm, 32, "silu", 1, _Image((1, 128, 256, 256), FLOATS["F16"], layout))
        yield Case("group_norm", "F16", f"large-{view}", run, large=True)
