"""`conv` and `conv_backward`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import AUTO, Case, Route, generator
from vkgemm._conformance.expect import F32, FLOATS, expect, expect_close
from vkgemm._conformance.images import CHANNELS_LAST, ORDERS, VIEWS, expect_pixels
from vkgemm._conformance.layouts import CONTIGUOUS, Layout, Output, Shape, upload
from vkgemm._conformance.routes import BFLOAT_ROUTE, SPLIT_ROUTE, STRIDED_ROUTE, following, routes_of
from vkgemm._conformance.small_call import placed
from vkgemm._oracle import tolerances, windows
from vkgemm._plan.windows.images import has_channels_last

_OTHERS = {route.name: route for route in routes_of("matmul", ("coopmat2", "packed", "plain"))}
_NARROW = (STRIDED_ROUTE, _OTHERS["coopmat2:matmul_workgroup"], _OTHERS["packed:matmul_packed"], _OTHERS["plain"], AUTO)
ROUTES = {"F16": _NARROW, "BF16": (BFLOAT_ROUTE, *_NARROW), "F32": (SPLIT_ROUTE, _OTHERS["plain"], AUTO)}
Floats = NDArray[np.float64]


class _Options(TypedDict, total=False):
    stride: windows.Sizes
    padding: windows.Sizes
    dilation: windows.Sizes
    groups: int
    transposed: bool
    output_padding: windows.Sizes


@dataclass(frozen=True)
class _Conv:
    name: str
    x: Shape
    w: Shape
    options: _Options = field(default_factory=_Options)
    layout: Layout = CONTIGUOUS  # of x, the weights and dy
    out: Layout | None = None
    has_bias: bool = True
    w_format: str | None = None
    splits: int | None = None
    change: Callable[[Floats, Floats], object] = lambda x, w: None
    large: bool = False

    def cases(
        self, *formats: str, every_route: bool = True, rare: bool = True, backward: bool = False
    ) -> Iterator[Case]:
        operation, run = ("conv_backward", self._backward) if backward else ("conv", self._forward)
        for format in formats or FLOATS:
            for route in ROUTES[format] if every_route else (AUTO,):
                call = functools.partial(run, format, route)
                yield Case(operation, format, self.name, call, route, large=self.large, rare=rare)

    def _operands(self, format: str) -> tuple[NDArray[np.floating], NDArray[np.floating], float]:
        """x, the weights, and the tolerance."""
        rng, w_format = generator(self.name), self.w_format or format
        x, w = rng.standard_normal(self.x), rng.standard_normal(self.w) / math.sqrt(max(math.prod(self.w[1:]), 1))
        self.change(x, w)
        tolerance = tolerances.FLOAT32_PRODUCT if format == w_format == "F32" else tolerances.PRODUCT
        return x.astype(FLOATS[format]), w.astype(FLOATS[w_format]), tolerance

    def _forward(self, format: str, route: Route, device: vg.Device) -> float:
        x, w, tolerance = self._operands(format)
        channels = w.shape[1] * self.options.get("groups", 1) if self.options.get("transposed") else len(w)
        bias = generator("bias").standard_normal(channels).astype(x.dtype) if self.has_bias else None
        with np.errstate(invalid="ignore"):
            expected = windows.conv(x, w, bias=bias, **self.options)
        image, weights = (upload(device, each, self.layout) for each in (x, w))
        added = None if bias is None else placed(device, bias, self.layout if self.out else CONTIGUOUS)
        out = None if self.out is None else Output(device, expected.shape, F32, self.out)
        with following(route, self.splits):
            y = vg.conv(image, weights, bias=added, **self.options, out=out.view if out else None, path=route.path)
        if not out and y.size and min(x.shape[1], y.shape[1], math.prod(y.shape[2:])) > 1:
            expect(has_channels_last(y._layout) == has_channels_last(image._layout), "the memory order changed")
        return expect_pixels(out.read() if out else y.numpy(), expected, F32 if out else x.dtype, tolerance)

    def _backward(self, format: str, route: Route, device: vg.Device) -> float:
        x, w, tolerance = self._operands(format)
        shape = (len(x), *windows.conv(x[:0], w, **self.options).shape[1:])
        dy = generator("dy").standard_normal(shape).astype(x.dtype)
        wanted_dx, wanted_dw = windows.conv_backward(dy, x, w, **self.options)
        with following(route, self.splits):
            arrays = (upload(device, each, self.layout) for each in (dy, x, w))
            dx, dw = (each.numpy() for each in vg.conv_backward(*arrays, **self.options, path=route.path))
        error = expect_close(dw.reshape(len(w), -1), wanted_dw.reshape(len(w), -1), w.dtype, tolerance)
        return max(error, expect_pixels(dx, wanted_dx, x.dtype, tolerance))


_USUAL = _Conv("3x3", (2, 24, 9, 12), (36, 24, 3, 3), {"padding": 1})
_GEOMETRIES = (
    _Conv("1x1", (3, 40, 7, 7), (18, 40, 1, 1)),
    _Conv("1x1-matrices", (3, 20, 16, 9), (22, 20, 1, 1), has_bias=False),
    _Conv("1x1-stride", (2, 16, 9, 8), (16, 16, 1, 1), {"stride": 2}),
    _Conv("three-channels", (2, 3, 21, 18), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    _Conv("patches", (2, 12, 24, 20), (20, 12, 10, 10), {"stride": 10}),
    _Conv("uneven", (2, 21, 12, 17), (19, 21, 2, 4), {"stride": (2, 3), "padding": (3, 1), "dilation": (3, 2)}),
    _Conv("shared-factor", (1, 8, 19, 9), (16, 8, 3, 2), {"stride": (4, 2), "dilation": (6, 2), "padding": (5, 0)}),
    _Conv("1d", (2, 20, 150), (17, 20, 5), {"stride": 2, "padding": 2}),
    _Conv("1d-long-window", (1, 16, 90), (16, 16, 70), {"padding": 35}),
    _Conv("3d", (2, 20, 5, 6, 7), (20, 20, 3, 3, 3), {"stride": (1, 2, 1), "padding": (0, 1, 1)}),
    _Conv("groups", (2, 48, 8, 9), (54, 16, 3, 3), {"groups": 3, "padding": 1}),
    _Conv("narrow-groups", (2, 24, 8, 9), (24, 4, 3, 3), {"groups": 6, "stride": 2}),
    _Conv("transposed", (2, 16, 5, 6), (16, 20, 4, 4), {"transposed": True, "stride": 2, "padding": 1}),
    _Conv("transposed-gaps", (2, 16, 9), (16, 16, 2), {"transposed": True, "stride": 3, "output_padding": 2}),
    _Conv(
        "transposed-3d-groups",
        (1, 16, 3, 4, 5),
        (16, 9, 2, 3, 3),
        {"transposed": True, "groups": 2, "stride": (1, 2, 2), "dilation": (2, 1, 3), "output_padding": (1, 1, 0)},
    ),
)
_DEPTHWISE = (
    _Conv("depthwise", (2, 20, 13, 10), (20, 1, 7, 7), {"groups": 20, "padding": 3}),
    _Conv("depthwise-doubled", (2, 10, 14, 9), (20, 1, 3, 2), {"groups": 10, "stride": 2, "dilation": (2, 1)}),
    _Conv("depthwise-tall", (1, 16, 15, 6), (16, 1, 11, 1), {"groups": 16, "padding": (5, 0)}),
    _Conv("depthwise-1d", (2, 16, 70), (16, 1, 31), {"groups": 16, "padding": 15}),
    _Conv("depthwise-3d", (1, 16, 4, 6, 5), (16, 1, 3, 3, 3), {"groups": 16, "padding": 1}),
    _Conv("depthwise-transposed", (2, 16, 6, 5), (16, 1, 3, 3), {"groups": 16, "transposed": True, "stride": 2}),
)


def _of_any_size(x: Floats, w: Floats) -> None:
    """A patch has one scale, so each band of rows has its own, with zeros between."""
    x *= np.array([1e-30, 1e-30, 0, 0, 1, 0, 0, 1e30, 1e30])[:, None]
    w *= np.resize([1e-4, 1, 1e4], (len(w), 1, 1, 1))


def _with_nan(x: Floats, w: Floats) -> None:
    x[0, 3, 4, 0] = np.nan


def cases() -> Iterator[Case]:
    for order, layout in ORDERS.items():
        for each in (_USUAL, *_GEOMETRIES, *_DEPTHWISE):
            call, is_usual = replace(each, name=f"{each.name}-{order}", layout=layout), each is _USUAL
            is_quick = order == "first" and each.name in ("uneven", "groups", "transposed", "depthwise")
            every_route = is_usual or (order == "first" and each.name in ("uneven", "3d", "groups"))
            for backward in (False, True):
                formats = FLOATS if is_usual else ("F16", "F32") if every_route or each in _DEPTHWISE else ("F16",)
                for case in call.cases(*formats, every_route=every_route, backward=backward):
                    is_main = is_usual and order == "first" and not backward
                    yield replace(case, rare=not (is_main or (is_quick and (case.format, case.route) == ("F16", AUTO))))
    for name, view in VIEWS.items():
        for each in (_USUAL, _DEPTHWISE[0]):
            viewed = replace(each, name=f"{each.name}-{name}", layout=view, out=view)
            yield from viewed.cases("F16", every_route=False, rare=name != "misaligned")
            yield from viewed.cases("F16", every_route=False, backward=True)
    yield from replace(_USUAL, name="to-float32", out=CONTIGUOUS, has_bias=False).cases()
    yield from replace(_USUAL, name="first-to-last", out=CHANNELS_LAST).cases("BF16")
    yield from replace(_USUAL, name="any-size", change=_of_any_size, has_bias=False).cases("BF16", "F32")
    yield from replace(_USUAL, name="nan", change=_with_nan).cases()
    yield from replace(_USUAL, name="float32-weights", w_format="F32").cases("F16")
    yield from replace(_USUAL, name="float16-weights", w_format="F16").cases("F32")
    yield from _Conv("split", (1, 128, 5, 6), (22, 128, 3, 3), splits=2).cases()
    yield from _Conv("split-groups", (1, 128, 5, 6), (40, 64, 3, 3), {"groups": 2}, splits=2).cases("F16")
    banded = _Conv("banded", (1, 8, 64, 66), (64, 8, 3, 3), {"stride": 2, "padding": 1})
    yield from banded.cases("F16", every_route=False, backward=True)
    bands_3d = _Conv("banded-3d", (2, 8, 3, 35, 32), (16, 8, 2, 3, 3), {"padding": (0, 0, 1)}, CHANNELS_LAST)
    yield from bands_3d.cases("F32", every_route=False, backward=True)
    yield from replace(_USUAL, name="odd-pixels", x=(2, 24, 9, 11)).cases()
    for name, x, w in (("no-images", (0, 8, 5), (8, 8, 3)), ("no-channels", (2, 0, 5), (8, 0, 3))):
        for backward in (False, True):
            yield from _Conv(name, x, w).cases("F32", every_route=False, rare=False, backward=backward)
    for each in (
        _Conv("large", (2, 320, 40, 36), (320, 320, 3, 3), {"padding": 1}, large=True),
        _Conv("large-3d", (1, 96, 3, 50, 42), (192, 96, 3, 3, 3), layout=CHANNELS_LAST, large=True),
        _Conv("large-1x1", (16, 64, 56, 56), (256, 64, 1, 1), large=True),
    ):
        yield from each.cases()
        yield from each.cases(every_route=False, backward=True)
