"""`matmul`: NumPy's rule for batches, broadcasting and vectors, and quantized operands either way round."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm._conformance.case import Case, Route, generator
from vkgemm._conformance.expect import BF16, F16, F32, expect_close
from vkgemm._conformance.layouts import ALIGNED, TRANSPOSED, Layout, Output, Shape, upload
from vkgemm._conformance.products import (
    ROUTES,
    K,
    M,
    N,
    is_rare,
    normal,
    routes_for,
    tolerance,
    too_coarse,
    typical_weights,
)
from vkgemm._conformance.routes import STRIDED_ROUTE, following
from vkgemm._oracle import reference
from vkgemm._weights.formats import DENSE_FORMATS, FORMATS


@dataclass(frozen=True)
class _Matmul:
    """`a @ b`, where `b` is `w` or, with `transpose_w`, `w` with its last two axes swapped."""

    name: str
    format: str
    a_shape: Shape
    w_shape: Shape
    transpose_w: bool = False
    a_dtype: np.dtype[Any] = F32
    a_layout: Layout = ALIGNED
    out_layout: Layout = ALIGNED
    splits: int | None = None
    large: bool = False
    rare: bool = False
    row_powers: int = 0  # w's stored rows grow by up to this power of two, and a's columns shrink to match

    def cases(self) -> Iterator[Case]:
        sums_across_blocks = self.format in FORMATS and not self.transpose_w
        limit = tolerance(self.format, self.a_dtype)
        routes = (STRIDED_ROUTE, *ROUTES) if sums_across_blocks else routes_for(self.format, self.a_dtype)
        if self.row_powers and self.format != "F32":  # the other kernels scale each column of w as a whole
            routes = (STRIDED_ROUTE,)
        is_weighed = self.format != "F16" and not self.transpose_w
        for route in routes:
            excuse = too_coarse(route, limit)
            if sums_across_blocks and route.path not in ("plain", None) and route is not STRIDED_ROUTE:
                excuse = "only the plain and strided kernels sum across the rows of quantized weights"
            if route is STRIDED_ROUTE and is_weighed and len(self.w_shape) > 2:
                excuse = "the strided kernel sums across the rows of one batch only, unless they are float16"
            yield Case(
                "matmul",
                self.format,
                self.name,
                functools.partial(self._run, route),
                route,
                excuse,
                self.large,
                self.rare,
            )

    def _run(self, route: Route, device: vg.Device) -> float:
        rng = generator(f"{self.format}/{self.name}")
        a, w = normal(rng, self.a_shape).astype(self.a_dtype), typical_weights(self.format, rng, self.w_shape)
        if len(self.a_shape) == len(self.w_shape) == 1:
            # A lone sum has no row to be measured against, so it must not cancel.
            a, w = np.abs(a), np.abs(np.asarray(w))
        if self.row_powers:
            powers = rng.integers(-self.row_powers, self.row_powers, self.w_shape[0])
            a, w = np.ldexp(a, -powers), np.ldexp(np.asarray(w, F32), powers[:, None]).astype(np.asarray(w).dtype)
        if isinstance(w, vg.Quantized):
            expected = reference.matmul(a, w.T if self.transpose_w else w)
            b = upload(device, w).T if self.transpose_w else upload(device, w)
        else:
            w = w.swapaxes(-1, -2) if self.transpose_w else w
            expected, b = reference.matmul(a, w), upload(device, w, TRANSPOSED if self.transpose_w else ALIGNED)

        out = Output(device, expected.shape, self.a_dtype, self.out_layout) if expected.ndim else None
        with following(route, self.splits):
            result = vg.matmul(upload(device, a, self.a_layout), b, out=out.view if out else None, path=route.path)
        actual = out.read() if out else np.asarray(result)
        return expect_close(actual, expected, self.a_dtype, tolerance(self.format, self.a_dtype))


def _dense() -> Iterator[_Matmul]:
    for format in DENSE_FORMATS:
        yield _Matmul("2d", format, (M, K), (K, N))
    yield _Matmul("odd-k", "F16", (9, 255), (255, 129))
    yield _Matmul("a-transposed", "F16", (M, K), (K, N), a_layout=TRANSPOSED)
    yield _Matmul("batches", "F16", (3, M, K), (3, K, N))
    yield _Matmul("batches-split", "F16", (3, M, K), (3, K, N), splits=2)
    yield _Matmul("batches-b-transposed", "BF16", (3, M, K), (3, N, K), transpose_w=True, a_dtype=BF16)
    yield _Matmul("batches-out-transposed", "F16", (3, M, K), (3, K, N), out_layout=TRANSPOSED)
    yield _Matmul("broadcast-a", "F16", (M, K), (3, K, N))
    yield _Matmul("broadcast-b", "F16", (3, 11, K), (K, N))
    yield _Matmul("broadcast-both", "F16", (2, 1, M, K), (3, K, N))
    yield _Matmul("broadcast-inner", "F16", (2, 3, M, K), (2, 1, K, N))
    yield _Matmul("vector-matrix", "F16", (K,), (K, 128))
    yield _Matmul("vector-batches", "F16", (K,), (3, K, 128))
    yield _Matmul("matrix-vector", "F16", (M, K), (K,))
    yield _Matmul("batches-vector", "F16", (3, M, K), (K,))
    yield _Matmul("vector-vector", "F16", (K,), (K,))
    yield _Matmul("no-batches", "F16", (0, M, K), (0, K, N))
    yield _Matmul("k0", "F16", (3, M, 0), (3, 0, N))


def _across() -> Iterator[_Matmul]:
    """Sizes in whole pieces, so that operands which are stored across k are read where they lie."""
    for name, layout in (("a", ALIGNED), ("a.T", TRANSPOSED)):
        for b, transposed in (("b", False), ("b.T", True)):
            w_shape = (72, 200) if transposed else (200, 72)
            yield _Matmul(f"halves-{name}-{b}", "F16", (40, 200), w_shape, transposed, F16, layout)
            yield _Matmul(f"bfloats-{name}-{b}", "BF16", (40, 200), w_shape, transposed, BF16, layout, rare=True)
    bfloats = functools.partial(_Matmul, a_dtype=BF16, a_layout=TRANSPOSED, rare=True)
    yield bfloats("bfloats-odd-k", "BF16", (3, 40, 203), (3, 203, 72))
    yield bfloats("bfloats-split", "BF16", (16, 1000), (1000, 72), splits=2)
    yield bfloats("bfloats-large", "BF16", (1288, 1032), (1032, 3080), large=True)
    across = functools.partial(_Matmul, a_dtype=F16, a_layout=TRANSPOSED)
    yield across("halves-odd-k", "F16", (40, 203), (203, 72))
    yield across("halves-split", "F16", (16, 1000), (1000, 72), splits=2)
    yield across("halves-batches", "F16", (3, 40, 200), (3, 200, 72))
    yield across("halves-broadcast-a", "F16", (40, 200), (3, 200, 72))
    yield across("halves-broadcast-both", "F16", (2, 1, 40, 200), (3, 200, 72))
    yield across("halves-large", "F16", (1288, 1032), (1032, 3080), large=True)
    yield _Matmul("halves-many-batches", "F16", (40, 264, 64), (40, 264, 64), True, F16, large=True)
    yield _Matmul("across-large", "Q4_K", (520, 1027), (1027, 4352), large=True)
    yield _Matmul("across-large", "F32", (1288, 1032), (1032, 1544), large=True)
    for format in ("BF16", "F32"):
        yield _Matmul("across", format, (40, 203), (203, 72), a_layout=TRANSPOSED)
        yield _Matmul("across-batches", format, (3, 40, 200), (3, 200, 72), a_layout=TRANSPOSED, rare=True)
    yield _Matmul("across-uneven-rows", "BF16", (40, 203), (203, 72), row_powers=100)
    yield _Matmul("across-uneven-rows", "F32", (40, 203), (203, 72), row_powers=40)


def _quantized() -> Iterator[_Matmul]:
    for format in FORMATS:
        rare = is_rare(format)
        yield _Matmul("w-transposed", format, (M, K), (N, K), transpose_w=True, rare=rare)
        yield _Matmul("w", format, (M, N), (N, K), rare=rare)
    yield _Matmul("w-k160", "INT4_ROW", (M, N), (N, 160), rare=True)
    yield _Matmul("batches-w-transposed", "Q4_K", (3, M, K), (3, N, K), transpose_w=True)
    yield _Matmul("broadcast-w-transposed", "Q4_0", (2, 1, M, K), (3, N, K), transpose_w=True)
    yield _Matmul("vector-w-transposed", "Q4_0", (K,), (128, K), transpose_w=True)
    yield _Matmul("batches-w", "Q4_K", (3, M, N), (3, N, K))
    yield _Matmul("vector-w", "Q4_0", (N,), (N, 96))


def cases() -> Iterator[Case]:
    for problem in (*_dense(), *_across(), *_quantized()):
        yield from problem.cases()
