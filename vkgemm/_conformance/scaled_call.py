"""One call of `scaled_mm`: its operands, its routes, and how its result is judged."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance import expect
from vkgemm._conformance.case import AUTO, Case, Route, generator
from vkgemm._conformance.expect import F32
from vkgemm._conformance.layouts import ALIGNED, Layout, Output, Shape, upload
from vkgemm._conformance.products import K, M, Weights, normal
from vkgemm._conformance.routes import following, routes_of
from vkgemm._core.dtypes import ELEMENT_TYPES
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.paths import PATHS, largest_matrix_shape, path_rejection

Rng = np.random.Generator
Scale = float | NDArray[Any]

# A strip is 1 x 128 and a block 128 x 128. There is also "one": 1 for each row.
A_SCALES = ("number", "scalar", "rows", "strips")
B_SCALES = (*A_SCALES, "blocks")

_PATHS = tuple(path for path in PATHS if path != "packed")  # which has no kernel for these types
_FLOAT8_ROUTES = routes_of("matmul", _PATHS)
_LARGEST = {"E4M3": 448.0, "E5M2": 57344.0}


def _integer_obstacle(path: str, device: vg.Device) -> str | None:
    caps = device.caps
    has_matrices = {
        "coopmat2": any(shape.operands == "I8" for shape in caps.workgroup_shapes),
        "coopmat": largest_matrix_shape(caps, "I32") is not None,
    }
    return path_rejection(path, caps) or (None if has_matrices.get(path, True) else "the device has no int8 matrices")


_INTEGER_ROUTES = (*(Route(path, None, functools.partial(_integer_obstacle, path)) for path in _PATHS), AUTO)


def typical_operand(type: str, rng: Rng, shape: Shape) -> NDArray[Any]:
    """Values that fill the type's range, as a quantizer leaves them."""
    if type == "I8":
        return rng.integers(-128, 128, shape, np.int8)
    largest = _LARGEST[type]
    return np.asarray((normal(rng, shape) * largest / 4).clip(-largest, largest).astype(ELEMENT_TYPES[type]))


class _Operands(NamedTuple):
    a: NDArray[Any]
    b: Weights
    a_scale: Scale
    b_scale: Scale
    expected: NDArray[Any]


@dataclass
class Scaled:
    """Described by how it differs from the usual call, whose n ends inside a second block of scales."""

    name: str
    a: str = "E4M3"
    b: str = "E4M3"
    m: int = M
    n: int = 131
    k: int = K
    a_scale: str = "rows"
    b_scale: str = "rows"
    make_a: Callable[[str, Rng, Shape], NDArray[Any]] = typical_operand
    make_b: Callable[[str, Rng, Shape], NDArray[Any]] = typical_operand
    scale_sizes: tuple[float, float] = (0.01, 0.001)
    scale_dtype: np.dtype[Any] = F32
    out_dtype: np.dtype[Any] | None = None
    accumulate: str = "float32"
    a_layout: Layout = ALIGNED
    b_layout: Layout = ALIGNED
    scale_layout: Layout = ALIGNED
    out_layout: Layout | None = ALIGNED  # None lets the library allocate the result
    splits: int | None = None
    exact: bool = False  # every element must be the true sum, rounded once
    own_pipelines: bool = False  # the forced routes count as rare
    large: bool = False
    rare: bool = False

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._operands: _Operands | None = None

    def cases(self) -> Iterator[Case]:
        for route in _INTEGER_ROUTES if self.a == "I8" else _FLOAT8_ROUTES:
            rare = self.rare or (self.own_pipelines and route is not AUTO)
            yield Case(
                "scaled_mm", self.b, self.name, functools.partial(self._run, route), route, large=self.large, rare=rare
            )

    def _shared_operands(self) -> _Operands:
        with self._lock:
            if self._operands is None:
                rng = generator(f"{self.b}/{self.name}")
                a = self.make_a(self.a, rng, (self.m, self.k))
                b = self._two_bit_weights(rng) if self.b == "INT2_ROW" else self.make_b(self.b, rng, (self.n, self.k))
                a_scale = self._scale(rng, self.a_scale, self.m, self.scale_sizes[0])
                b_scale = self._scale(rng, self.b_scale, self.n, self.scale_sizes[1])
                self._operands = _Operands(a, b, a_scale, b_scale, reference.scaled_mm(a, b, a_scale, b_scale))
            return self._operands

    def _two_bit_weights(self, rng: Rng) -> vg.Quantized:
        codes, rows = rng.integers(4, size=(self.n, self.k), dtype=np.uint8), (self.n, 1)
        if self.exact:
            return vg.from_groups(codes, 1.0, rng.integers(4, size=rows), bits=2, group_size=-1)
        return vg.from_groups(codes, rng.uniform(0.5, 2, rows), rng.uniform(0, 3, rows), bits=2, group_size=-1)

    def _scale(self, rng: Rng, kind: str, rows: int, size: float) -> Scale:
        if kind == "one":
            return np.ones((rows, 1), F32)
        if kind == "number":
            return float(np.float32(size))
        row_blocks, k_blocks = (-(-length // reference.SCALE_BLOCK) for length in (rows, self.k))
        shapes = {"scalar": (1, 1), "rows": (rows, 1), "strips": (rows, k_blocks), "blocks": (row_blocks, k_blocks)}
        return np.asarray((size * 2 ** rng.uniform(-2, 2, shapes[kind])).astype(self.scale_dtype))

    def _run(self, route: Route, device: vg.Device) -> float:
        host, dtype = self._shared_operands(), F32 if self.out_dtype is None else self.out_dtype
        out = Output(device, host.expected.shape, dtype, self.out_layout) if self.out_layout else None
        a_scale, b_scale = (
            scale if isinstance(scale, float) else upload(device, scale, self.scale_layout)
            for scale in (host.a_scale, host.b_scale)
        )
        with following(route, self.splits):
            result = vg.scaled_mm(
                upload(device, host.a, self.a_layout),
                upload(device, host.b, self.b_layout),
                a_scale,
                b_scale,
                out=out.view if out else None,
                out_dtype=self.out_dtype,
                accumulate=self.accumulate,
                path=route.path,
            )
        expect.expect(isinstance(result, vg.Array), f"an Array gave a {type(result).__name__}")
        actual = out.read() if out else np.asarray(result)
        if self.exact:
            return expect.expect_equal(actual, host.expected.astype(dtype))
        tolerance = tolerances.INTEGER_PRODUCT if self.a == "I8" else tolerances.PRODUCT
        return expect.expect_close(actual, host.expected, dtype, tolerance)
