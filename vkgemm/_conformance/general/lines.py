"""Reductions, running totals, `softmax`, norms and sorting, along each axis."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import F32, expect_close, expect_equal
from vkgemm._conformance.general.samples import DTYPES, SPECIAL_FLOATS, on_device, ordinary
from vkgemm._conformance.layouts import LAYOUTS, Shape
from vkgemm._core.dtypes import FLOAT_TYPES
from vkgemm._ops.general.along_lines import norm_backward
from vkgemm._oracle import general, tolerances


class Problem(NamedTuple):
    shape: Shape
    axis: int
    layout: str = "contiguous"


_PROBLEMS = {
    "rows": Problem((3, 5, 70), 2, "aligned"),
    "columns": Problem((2, 45, 37), 1, "misaligned"),
    "first-axis": Problem((9, 4, 6), 0, "transposed"),
    "short": Problem((300, 3), 1),
    "one-element": Problem((4, 1), 1),
    "long-row": Problem((2, 70001), 1),
    "long-columns": Problem((9001, 11), 0, "stepped"),
    "many-rows": Problem((100, 700), 1),
    "many-odd-rows": Problem((130, 509), 1, "aligned"),
    "many-columns": Problem((260, 256), 0),
    "large-rows": Problem((4096, 4100), 1),
    "large-columns": Problem((4096, 4100), 0),
    "large-line": Problem((1, 9_000_001), 1),
}
_QUICK = {("F32", "rows"), ("F32", "columns"), ("F32", "long-row"), ("F16", "many-rows"), ("I64", "long-columns")}
Check = Callable[[vg.Array, NDArray[Any], int], float]


def cases() -> Iterator[Case]:
    families: dict[str, dict[str, Check]] = {
        "reduce": {name: functools.partial(_total, name) for name in ("sum", "max", "min", "mean", "any", "std")},
        "vecdot": {"broadcast": _vecdot},
        "cumsum": {"sum": functools.partial(_total, "cumsum")},
        "softmax": {name: functools.partial(_softmax, name) for name in ("softmax", "log_softmax")},
        "layer_norm": {"both": _layer_norm, "statistics": _layer_norm_statistics},
        "norm_backward": {name: functools.partial(_norm_backward, name == "layer") for name in ("rms", "layer")},
        "sort": {"sort": _sort, "first": _first_extremes},
    }
    for operation, checks in families.items():
        for format in DTYPES if operation in ("reduce", "cumsum", "sort") else FLOAT_TYPES:
            for number, (kind, check) in enumerate(checks.items()):
                for name, problem in _PROBLEMS.items():
                    is_usual = (format, name) in _QUICK and (number == 0 or name == "rows")
                    if format in ("F32", "I64") or name in ("rows", "columns"):
                        run = functools.partial(_run, check, format, problem)
                        yield Case(operation, format, f"{kind}-{name}", run, large="large" in name, rare=not is_usual)
    yield Case("reduce", "F32", "special-values", _special_values)
    yield Case("reduce", "I32", "products", _products)
    yield Case("softmax", "F32", "masks-and-extremes", _extreme_softmax)
    yield Case("layer_norm", "F32", "any-size", _extreme_layer_norm)


def _run(check: Check, format: str, problem: Problem, device: vg.Device) -> float:
    values = ordinary(generator(str(problem)), format, problem.shape)
    if format in FLOAT_TYPES:
        values += values.dtype.type(3)  # a sum near zero has no relative accuracy
    return check(on_device(device, values, LAYOUTS[problem.layout]), values, problem.axis)


def _total(name: str, x: vg.Array, values: NDArray[Any], axis: int) -> float:
    is_float = x.format in FLOAT_TYPES
    actual, expected = (
        getattr(x, name)(axis).numpy(),
        getattr(values.astype(np.float64) if is_float else values, name)(axis),
    )
    if expected.dtype.kind != "f":
        return expect_equal(actual, expected.astype(np.int64) if name in ("sum", "cumsum") else expected)
    return expect_close(actual, expected, x.dtype if is_float else F32, tolerances.SMALL_OPERATION)


def _vecdot(x: vg.Array, values: NDArray[np.floating], axis: int) -> float:
    """By itself, and by one line. The error is measured against the terms' sizes, since their sum may cancel."""
    wide, axis = values.astype(np.float64), axis - values.ndim
    line = ordinary(generator("line"), "F32", (values.shape[axis], *[1] * (-1 - axis)))
    error = expect_close(
        vg.vecdot(x, x, axis=axis).numpy(), (wide * wide).sum(axis), x.dtype, tolerances.SMALL_OPERATION
    )
    found, terms = vg.vecdot(x, on_device(x.device, line), axis=axis, dtype=F32).numpy(), wide * line
    sizes = 2 * abs(terms).sum(axis)  # added to both, and twice so that no total is 0
    return max(
        error, expect_close((found + sizes).astype(F32), terms.sum(axis) + sizes, F32, tolerances.SMALL_OPERATION)
    )


def _layer_norm_statistics(x: vg.Array, values: NDArray[np.floating], axis: int) -> float:
    wide, (_, *found) = values.astype(np.float64), vg.layer_norm(x, return_statistics=True)
    wanted = np.stack([wide.mean(-1), 1 / np.sqrt(wide.var(-1) + 1e-5)], -1)
    return expect_close(np.stack([each.numpy() for each in found], -1), wanted, F32, tolerances.SMALL_OPERATION)


def _softmax(name: str, x: vg.Array, values: NDArray[Any], axis: int) -> float:
    actual, expected = getattr(vg, name)(x, axis).numpy(), getattr(general, name)(values, axis)
    return expect_close(actual.swapaxes(axis, -1), expected.swapaxes(axis, -1), x.dtype, tolerances.SMALL_OPERATION)


def _layer_norm(x: vg.Array, values: NDArray[Any], axis: int) -> float:
    weight, bias = (ordinary(generator(format), format, values.shape[axis:]) for format in (x.format, "F32"))
    actual = vg.layer_norm(x, on_device(x.device, weight), on_device(x.device, bias)).numpy()
    expected = general.layer_norm(values, weight, bias)
    return expect_close(actual, expected, x.dtype, tolerances.SMALL_OPERATION)


def _norm_backward(is_centred: bool, x: vg.Array, values: NDArray[np.floating], axis: int) -> float:
    """The axes before `axis` are rows. The error is measured against the terms' sizes, since they may cancel."""
    values = values.reshape(math.prod(values.shape[:axis]), -1)
    dy, weight = ordinary(generator("dy"), x.format, values.shape), ordinary(generator("w"), "F32", values.shape[1:])
    x, (gradient, factors) = x.reshape(values.shape), (on_device(x.device, each) for each in (dy, weight))
    _, means, scales = vg.layer_norm(x, return_statistics=True)
    dx, normed = norm_backward(gradient, x, factors, (means, scales) if is_centred else 1e-5, True)
    wanted, wanted_normed = general.norm_backward(dy, values, weight, 1e-5, is_centred)
    sizes = abs(dy * weight).max(1, keepdims=True) * (scales.numpy()[:, None] if is_centred else 1 / values.max())
    return max(
        expect_close(
            np.hstack([dx.numpy(), sizes.astype(x.dtype)]),
            np.hstack([wanted, sizes]),
            x.dtype,
            tolerances.SMALL_OPERATION,
        ),
        expect_close(np.asarray(normed), wanted_normed, F32, tolerances.SMALL_OPERATION),
    )


def _sort(x: vg.Array, values: NDArray[Any], axis: int) -> float:
    keys = values.astype(np.float64) if x.format in FLOAT_TYPES else values
    order, k = np.argsort(keys, axis, kind="stable"), min(values.shape[axis], 40)
    expect_equal(vg.argsort(x, axis).numpy(), order.astype(np.int32))
    falling = np.argsort(-keys if x.format in FLOAT_TYPES else ~values, axis, kind="stable").take(range(k), axis)
    largest, places = vg.topk(x, k, axis)
    expect_equal(places.numpy(), falling.astype(np.int32))
    expect_equal(largest.numpy(), np.take_along_axis(values, falling, axis))
    return expect_equal(vg.sort(x, axis).numpy(), np.take_along_axis(values, order, axis))


def _first_extremes(x: vg.Array, values: NDArray[Any], axis: int) -> float:
    keys = values.astype(np.float64) if x.format in FLOAT_TYPES else values
    expect_equal(x.argmin(axis).numpy(), keys.argmin(axis).astype(np.int32))
    return expect_equal(x.argmax(axis).numpy(), keys.argmax(axis).astype(np.int32))


def _special_values(device: vg.Device) -> float:
    values = generator("special").choice(np.array(SPECIAL_FLOATS, F32), (200, 3))
    x = on_device(device, values)
    for name in ("max", "min", "all"):
        expect_equal(getattr(x, name)(1).numpy(), getattr(values, name)(1))
    return expect_equal(vg.argsort(x, 0).numpy(), np.argsort(values, 0, kind="stable").astype(np.int32))


def _products(device: vg.Device) -> float:
    """Odd factors, so that the low 64 bits never become zero."""
    values = ordinary(generator("products"), "I32", (2, 3000)) | 1
    x = on_device(device, values)
    expect_equal(x.cumprod(1).numpy(), values.cumprod(1, np.int64))
    return expect_equal(x.prod(1).numpy(), values.prod(1, np.int64))


def _extreme_softmax(device: vg.Device) -> float:
    values = ordinary(generator("extreme"), "F32", (8, 72))
    values[0, :70], values[1], values[2, 5], values[3, 71] = -np.inf, -np.inf, np.nan, np.inf
    values[4], values[5], values[6] = np.finfo(F32).min, values[5] * 1e37, values[6] + 1e4
    return max(_softmax(name, on_device(device, values), values, 1) for name in ("softmax", "log_softmax"))


def _extreme_layer_norm(device: vg.Device) -> float:
    values = generator("extreme").uniform(0.5, 1, (7, 72)) * np.array([1, 1e-30, 1e19, 3e38, 1, 1, 1])[:, None]
    values[4], values[5, 3], values[6, 9] = values[4] + 1e5, np.nan, np.inf
    x = on_device(device, values.astype(F32))
    return max(
        expect_close(
            vg.layer_norm(x, eps=eps).numpy(), general.layer_norm(x.numpy(), eps=eps), F32, tolerances.SMALL_OPERATION
        )
        for eps in (0.0, 1e-5)
    )
