"""The elementwise functions, their conversions and views, `fuse`, and random numbers."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import F16, F32, expect, expect_each_close, expect_equal
from vkgemm._conformance.general.samples import DTYPES, hard_operands, on_device, ordinary
from vkgemm._conformance.layouts import LAYOUTS, Output
from vkgemm._core.dtypes import FLOAT_TYPES
from vkgemm._ops.general.expression import defer
from vkgemm._oracle import general, tolerances
from vkgemm._plan.general.operations import COMPARISONS, OPERATIONS, signature

_BINARY = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "maximum", "minimum", "atan2"),
    *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("bitwise_left_shift", "bitwise_right_shift", *COMPARISONS),
)
_STEEP = ("pow", "gelu", "gelu_tanh")  # far out, they magnify the rounding of an exponent
_QUICK = {
    "F32": OPERATIONS,
    "I64": ("floor_divide", "remainder", "pow", "less", "bitwise_left_shift"),
    "BOOL": ("add",),
}


def cases() -> Iterator[Case]:
    for format in DTYPES:
        for name in OPERATIONS:
            if _is_defined(name, format):
                run = functools.partial(_function, name, format)
                yield Case("elementwise", format, name, run, rare=name not in _QUICK.get(format, ()))
        for target in DTYPES:
            run, rare = (
                functools.partial(_conversion, format, target),
                (format, target) not in (("F32", "I64"), ("I64", "U8")),
            )
            yield Case("astype", format, f"extremes-to-{target}", run, rare=rare)
        for name in LAYOUTS:
            rare = (format, name) not in (("F16", "aligned"), ("I8", "contiguous"), ("I64", "transposed"))
            yield Case("elementwise", format, f"where-{name}", functools.partial(_views, format, name), rare=rare)
    for format in FLOAT_TYPES:
        yield Case("elementwise", format, "fused", functools.partial(_fused, format), rare=format != "F16")
        yield Case("elementwise", format, "fused-gates", functools.partial(_gates, format), rare=format != "BF16")
    yield Case("elementwise", "F32", "shifted-overlap", _shifted_overlap)
    for rows, width in ((67, 1000), (1, 70003), (9000, 4100)):
        yield Case("elementwise", "F16", f"{rows}x{width}", functools.partial(_large, rows, width), large=rows > 100)
    yield Case("random", "F32", "stream", _random_stream)


def _is_defined(name: str, format: str) -> bool:
    """Of the functions of floats, integers get one only, since they are converted first."""
    if name in ("cast", "where", "scramble"):
        return False
    try:
        return signature(name, (format,)).operands == format or name == "divide"
    except TypeError:
        return False


def _function(name: str, format: str, device: vg.Device) -> float:
    operands = list(hard_operands(generator(name), format, 1 + (name in _BINARY)))
    if name == "pow" and format in ("I8", "I32", "I64"):
        operands[1] &= np.iinfo(DTYPES[format]).max
    function = functools.partial(vg.gelu, approximate="tanh") if name == "gelu_tanh" else getattr(vg, name)
    actual, expected = function(*(on_device(device, x) for x in operands)).numpy(), general.elementwise(name, *operands)
    if expected.dtype == np.bool_ or (format not in FLOAT_TYPES and name != "divide"):
        return expect_equal(
            actual, expected.astype(actual.dtype) if name in ("floor", "ceil", "round", "trunc", "relu") else expected
        )
    tolerance = tolerances.STEEP_FUNCTION if name in _STEEP else tolerances.FUNCTION
    return expect_each_close(actual, expected, DTYPES[format] if format in FLOAT_TYPES else F32, tolerance)


def _conversion(source: str, target: str, device: vg.Device) -> float:
    (values,), dtype = hard_operands(generator(source), source, 1), DTYPES[target]
    actual = on_device(device, values).astype(dtype).numpy()
    if source in FLOAT_TYPES and dtype.kind in "iu":
        limits, floats = np.iinfo(dtype), np.nan_to_num(values.astype(np.float64))
        return expect_equal(actual, np.array([min(max(int(each), limits.min), limits.max) for each in floats], dtype))
    with np.errstate(all="ignore"):
        return expect_equal(actual, (values.astype(F32) if target in FLOAT_TYPES else values).astype(dtype))


def _views(format: str, layout: str, device: vg.Device) -> float:
    rng = generator(layout)
    picks, a, b = rng.random((5, 1)) < 0.5, ordinary(rng, format, (3, 5, 42)), ordinary(rng, format, (42,))
    out = Output(device, a.shape, F32, LAYOUTS[layout])
    chosen = vg.where(on_device(device, picks), on_device(device, a, LAYOUTS[layout]), on_device(device, b))
    vg.positive(chosen, out=out.view)
    expect_equal(chosen.numpy(), np.where(picks, a, b))
    return expect_equal(out.read(), np.where(picks, a, b).astype(F32))


def _long_formula(x: Any, y: Any) -> Any:
    for _ in range(4):
        x = vg.where(x > y, x * 0.3 + y, vg.tanh(x) - 1)
    return x


def _fused(format: str, device: vg.Device) -> float:
    """Bit for bit, and past the length of one chain."""
    rng = generator("fused")
    x, y = (on_device(device, ordinary(rng, format, shape)) for shape in ((7, 33), (33,)))
    return expect_equal(vg.fuse(_long_formula)(x, y).numpy(), _long_formula(x, y).numpy())


def _gates(format: str, device: vg.Device) -> float:
    """The modules that have only the functions of gates give the bits of the whole one, at both of their lengths."""
    x = on_device(device, next(hard_operands(generator("gates"), format, 1)))
    for function, count in itertools.product((vg.exp, vg.sigmoid, vg.silu), (4, 12)):
        chain = defer(x)
        for _ in range(count):
            chain = -chain
        expect_equal(function(chain).evaluate().numpy(), function(x).numpy())
    return 0.0


def _shifted_overlap(device: vg.Device) -> float:
    values = ordinary(generator("overlap"), "F32", (5000,))
    array = on_device(device, values)
    vg.multiply(array[:-8], array[8:], out=array[4:-4])
    return expect_equal(array.numpy(), np.concatenate([values[:4], values[:-8] * values[8:], values[-4:]]))


def _large(rows: int, width: int, device: vg.Device) -> float:
    x, y = (ordinary(generator("large"), "F16", shape) for shape in ((rows, width), (width,)))
    return expect_equal((on_device(device, x) * on_device(device, y)).numpy(), (x.astype(F32) * y).astype(F16))


def _random_stream(device: vg.Device) -> float:
    state = int(np.random.SeedSequence(7).generate_state(1, np.uint64)[0])
    bits, rng = general.split_mix(state, 3003).reshape(3, 7, 143), vg.random.default_rng(7, device=device)
    expect_equal(rng.random((7, 143)).numpy(), ((bits[0] >> np.uint64(40)) / 2**24).astype(F32))
    expect_equal(
        rng.integers(-5, 1000, (7, 143)).numpy(), (bits[1] % np.uint64(2**63) % np.uint64(1005)).astype(np.int32) - 5
    )
    radius = np.sqrt(-2 * np.log((bits[2] % np.uint64(2**32) + 0.5) / 2**32))
    expected = radius * np.cos((bits[2] >> np.uint64(40)) * np.pi / 2**23)
    error = float(np.abs(rng.standard_normal((7, 143)).numpy() - expected).max())
    expect(error < tolerances.SMALL_OPERATION, f"normal numbers are {error:.1e} off")
    return error
