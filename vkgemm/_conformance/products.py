"""What the cases of `linear` and `matmul` share: their routes, their tolerance, and one problem run on each route."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance import expect
from vkgemm._conformance.case import AUTO, Case, Route, generator
from vkgemm._conformance.expect import BF16, F32
from vkgemm._conformance.layouts import ALIGNED, Layout, Output, Shape, upload
from vkgemm._conformance.routes import BFLOAT_ROUTE, BYTE_ROUTE, SPLIT_ROUTE, STRIDED_ROUTE, following, routes_of
from vkgemm._oracle import reference, small, tolerances
from vkgemm._plan.paths import FLOAT16_PATHS, PATHS
from vkgemm._weights.formats import DENSE_FORMATS, OWN_FORMATS
from vkgemm._weights.samples import random_weights

Weights = vg.Quantized | NDArray[Any]

# Each new shape may cost a pipeline on each route, so cases keep to this one unless the shape is their point.
M, N, K = 33, 65, 768

ROUTES = routes_of("matmul", PATHS)


def tolerance(format: str, x_dtype: np.dtype[Any] = F32, accumulate: str = "float32") -> float:
    if accumulate != "float32":
        return tolerances.RELAXED_SUMS
    return tolerances.FLOAT32_PRODUCT if format == "F32" and x_dtype == F32 else tolerances.PRODUCT


def is_rare(format: str) -> bool:
    """A few of our own formats stand for the others, which share their code."""
    return format in OWN_FORMATS and format not in ("INT2_ROW", "INT4_G128", "INT8_G128_F32", "FP8_G128", "NF4_G64")


def routes_for(format: str, x_dtype: np.dtype[Any]) -> tuple[Route, ...]:
    """With the kernels that only these operands can take."""
    if format == "F32" and x_dtype == F32:
        return (SPLIT_ROUTE, *ROUTES)
    if format == "BF16" and x_dtype == BF16:
        return (BFLOAT_ROUTE, STRIDED_ROUTE, *ROUTES)
    return (STRIDED_ROUTE, *ROUTES) if format in DENSE_FORMATS else ROUTES


def too_coarse(route: Route, tolerance: float) -> str | None:
    if route.path in FLOAT16_PATHS and route is not SPLIT_ROUTE and tolerance == tolerances.FLOAT32_PRODUCT:
        return "float16 arithmetic cannot keep the accuracy of float32 x float32"
    return None


def normal(rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
    return rng.standard_normal(shape, np.float32)


def typical_weights(format: str, rng: np.random.Generator, shape: Shape, size: float = 0.02) -> Weights:
    return random_weights(format, shape, int(rng.integers(1 << 32)), size=size)


@dataclass(frozen=True)
class _Operands:
    x: NDArray[Any]
    w: Weights
    bias: NDArray[Any] | None
    residual: NDArray[Any] | None
    prologue: dict[str, NDArray[Any]]
    expected: NDArray[Any]


@dataclass
class Linear:
    """One call of `linear`, described by how it differs from the usual one."""

    name: str
    format: str = "Q4_0"
    m: int = M
    n: int = N
    k: int = K
    batch: Shape = ()
    make_x: Callable[[np.random.Generator, Shape], NDArray[Any]] = normal
    make_w: Callable[[str, np.random.Generator, Shape], Weights] = typical_weights
    x_dtype: np.dtype[Any] = F32
    out_dtype: np.dtype[Any] | None = None
    accumulate: str = "float32"
    bias: np.dtype[Any] | None = None
    activation: str | None = None
    residual: np.dtype[Any] | None = None
    residual_is_out: bool = False
    norm: np.dtype[Any] | None = None
    gate: np.dtype[Any] | None = None
    gate_activation: str = "silu"
    x_layout: Layout = ALIGNED
    w_layout: Layout = ALIGNED
    residual_layout: Layout = ALIGNED
    out_layout: Layout | None = ALIGNED  # None lets the library allocate the result
    splits: int | None = None
    even_columns: bool = False  # measure each column against its own size, so that large ones hide no error
    large: bool = False
    rare: bool = False

    def __post_init__(self) -> None:
        self._tolerance = tolerance(self.format, self.x_dtype, self.accumulate)
        self._lock = threading.Lock()
        self._operands: _Operands | None = None

    def cases(self) -> Iterator[Case]:
        routes = routes_for(self.format, self.x_dtype) if self.accumulate == "float32" else ROUTES
        for route in (BYTE_ROUTE, AUTO) if self.accumulate == "int32" else routes:
            run = functools.partial(self._run, route)
            yield Case(
                "linear", self.format, self.name, run, route, too_coarse(route, self._tolerance), self.large, self.rare
            )

    def _shared_operands(self) -> _Operands:
        """Made once for all the routes, since the reference costs more than the call."""
        with self._lock:
            if self._operands is None:
                rng = generator(f"{self.format}/{self.name}")
                x = self.make_x(rng, (*self.batch, self.m, self.k)).astype(self.x_dtype)
                w = self.make_w(self.format, rng, (self.n, self.k))
                # Both are about as large as the product, so that neither hides its errors.
                bias, residual = (
                    None if dtype is None else (0.5 * normal(rng, shape)).astype(dtype)
                    for dtype, shape in ((self.bias, (self.n,)), (self.residual, (*x.shape[:-1], self.n)))
                )
                prologue, given = {}, x
                if self.norm is not None:
                    prologue["norm"] = normal(rng, (self.k,)).astype(self.norm)
                    given = small.rms_norm(x, prologue["norm"])
                if self.gate is not None:
                    prologue["gate"] = (3 * normal(rng, x.shape)).astype(self.gate)
                    given = small.swiglu(prologue["gate"], x, self.gate_activation)
                expected = reference.linear(given, w, bias, self.activation, residual)
                self._operands = _Operands(x, w, bias, residual, prologue, expected)
            return self._operands

    def _run(self, route: Route, device: vg.Device) -> float:
        host = self._shared_operands()
        dtype = self.x_dtype if self.out_dtype is None else self.out_dtype
        contents = host.residual if self.residual_is_out else np.nan
        out = Output(device, host.expected.shape, dtype, self.out_layout, contents) if self.out_layout else None
        if out and self.residual_is_out:
            residual: vg.Array | None = out.view
        else:
            residual = None if host.residual is None else upload(device, host.residual, self.residual_layout)
        with following(route, self.splits):
            result = vg.linear(
                upload(device, host.x, self.x_layout),
                upload(device, host.w, self.w_layout),
                None if host.bias is None else upload(device, host.bias),
                activation=self.activation,
                residual=residual,
                out=out.view if out else None,
                out_dtype=self.out_dtype,
                accumulate=self.accumulate,
                path=route.path,
                norm=upload(device, host.prologue["norm"]) if self.norm is not None else None,
                gate=upload(device, host.prologue["gate"]) if self.gate is not None else None,
                gate_activation=self.gate_activation,
            )
        expect.expect(isinstance(result, vg.Array), f"an Array gave a {type(result).__name__}")
        actual = out.read() if out else np.asarray(result)
        units = np.linalg.norm(host.expected, axis=0) if self.even_columns else 1.0
        return expect.expect_close(actual, host.expected, dtype, self._tolerance, np.where(units == 0, 1, units))
