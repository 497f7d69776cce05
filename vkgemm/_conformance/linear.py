"""`linear` over formats, shapes, dtypes, epilogues and views."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._conformance.case import Case
from vkgemm._conformance.expect import BF16, F16, F32
from vkgemm._conformance.layouts import CONTIGUOUS, LAYOUTS, TRANSPOSED, Shape
from vkgemm._conformance.products import Linear, normal
from vkgemm._weights.formats import CHECKPOINT_FORMATS, DENSE_FORMATS, FORMATS, OWN_FORMATS, TYPICAL_FORMATS


def cases() -> Iterator[Case]:
    # The large ones go first, so that a pool of threads does not end by waiting for one of them.
    for group in (_large, _formats, _edges, _splits, _dtypes, _byte_products, _epilogues, _prologues, _views):
        for problem in group():
            yield from problem.cases()


def _formats() -> Iterator[Linear]:
    for format in (*DENSE_FORMATS, *FORMATS):
        yield Linear("ragged", format, rare=format in CHECKPOINT_FORMATS and format not in TYPICAL_FORMATS)
        yield Linear("one-row", format, m=1, n=128, rare=format in OWN_FORMATS)


def _edges() -> Iterator[Linear]:
    """Sizes at which a tile or an unrolled loop could read or write too far."""
    yield Linear("m512-n576-k576", m=512, n=576, k=576)
    for k in (32, 96, 2880):
        yield Linear(f"k{k}", k=k)
    for k in (1, 255, 1025, 1057):
        for m in range(1, 10):
            yield Linear(f"m{m}-n129-k{k}", "F16", m=m, n=129, k=k)
    for format in ("Q4_0", "F16"):
        yield Linear("m0", format, m=0)
        yield Linear("n0", format, n=0)
        yield Linear("k0", format, k=0)
    yield Linear("k0-epilogue", k=0, bias=F32, activation="relu", residual=F32)
    yield Linear("batched", m=11, batch=(1, 3))


def _splits() -> Iterator[Linear]:
    for k in (2304, 11008):
        yield Linear(f"m16-n16-k{k}", "Q4_K", m=16, n=16, k=k)
        yield Linear(f"m16-n16-k{k}-split", "Q4_K", m=16, n=16, k=k, splits=2)
    yield Linear("split-odd-k", "F16", m=9, n=129, k=1057, splits=2)
    # The epilogue must be applied once, after the slices are added.
    yield Linear("split-epilogue", splits=2, out_dtype=F16, bias=F32, activation="gelu", residual=F32)
    yield Linear("split-residual-is-out", splits=2, residual=F32, residual_is_out=True)


def _dtypes() -> Iterator[Linear]:
    yield Linear("x-float16", x_dtype=F16, out_layout=None)
    yield Linear("x-bfloat16", "BF16", x_dtype=BF16, out_layout=None)
    yield Linear("x-float16-out-float32", "F32", x_dtype=F16, out_dtype=F32, out_layout=None)
    yield Linear("x-bfloat16-out-float16", "Q4_K", m=3, n=128, x_dtype=BF16, out_dtype=F16)
    yield Linear("out-bfloat16", "F16", n=128, out_dtype=BF16)
    for format in ("Q4_K", "F32"):
        yield Linear("float16-sums", format, accumulate="float16")


def _byte_products() -> Iterator[Linear]:
    problem = functools.partial(Linear, accumulate="int32")
    for format in TYPICAL_FORMATS:
        yield problem("byte-products", format, rare=format not in ("Q4_0", "Q4_K", "IQ4_NL"))
    yield problem("byte-products-k96", k=96)
    yield problem("byte-products-split", splits=2, bias=F32, activation="gelu")
    yield problem("byte-products-any-size", make_x=_rows_of_any_size)
    yield problem("large-byte-products", "Q4_K", m=1031, n=4099, k=768, large=True)


def _epilogues() -> Iterator[Linear]:
    # n = 128 takes the vector stores, and the usual n the scalar ones.
    yield Linear("bias-relu", bias=F32, activation="relu")
    yield Linear("bias-gelu-residual", n=128, bias=F16, activation="gelu", residual=BF16)
    yield Linear("silu-residual", "F16", m=1, activation="silu", residual=F16)
    # Only float32's tolerance tells the exact GELU from the tanh approximation.
    yield Linear("bias-gelu", "F32", bias=BF16, activation="gelu")
    yield Linear("residual-is-out", residual=F32, residual_is_out=True)
    yield Linear("residual-transposed", residual=F32, residual_layout=TRANSPOSED)


def _prologues() -> Iterator[Linear]:
    """A few rows take them inside the direct kernel, and everything else in a pass before."""
    yield Linear("norm", norm=F32)
    yield Linear("gate", gate=F16)
    for m in (1, 3, 8, 40):
        sized = functools.partial(Linear, m=m, rare=True)
        yield sized(f"m{m}-norm-any-size", "Q4_K", norm=BF16, make_x=_rows_of_any_size)
        yield sized(
            f"m{m}-norm-ends-of-range", "Q4_K", norm=BF16, make_x=_rows_at_the_ends, x_dtype=BF16, out_dtype=F32
        )
        yield sized(f"m{m}-norm-ragged", "F16", k=1000, norm=F16, x_dtype=F16, out_dtype=F32)
        yield sized(f"m{m}-norm-odd-k", "F16", k=1001, norm=F32)
        yield sized(f"m{m}-norm-split", norm=F32, splits=2)
        yield sized(f"m{m}-gate-residual", k=2880, gate=F16, x_dtype=F16, out_dtype=F32, residual=F32)
        yield sized(f"m{m}-gate", "Q6_K", gate=F32)
        yield sized(f"m{m}-gate-x-transposed", gate=F32, x_layout=TRANSPOSED)
    for activation in ("gelu_tanh", "sigmoid"):
        yield Linear(f"gate-{activation}", gate=F32, gate_activation=activation, rare=True)
        yield Linear(f"m1-gate-{activation}", m=1, gate=F32, gate_activation=activation, rare=activation == "sigmoid")
    # Small dense weights, such as a router's, whose kernel takes the prologue itself.
    router = functools.partial(Linear, format="F32", n=8, k=264)
    yield router("router-norm", m=1, norm=F32)
    yield router("router-norm-any-size", m=4, norm=BF16, make_x=_rows_of_any_size, rare=True)
    yield router("router-gate", m=2, gate=F32, gate_activation="gelu_tanh", rare=True)
    yield Linear("large-norm", "Q4_K", m=1, n=9000, k=4096, norm=F32, large=True)
    yield Linear("large-gate", "Q4_K", m=1, n=4096, k=14336, gate=F32, large=True)
    yield Linear("large-gate", "IQ3_S", m=1, n=3840, k=15360, gate=F32, large=True)
    for m, n, k in ((3, 1100, 4096), (4, 5120, 4096), (8, 4100, 2048)):
        yield Linear(f"large-m{m}-norm", "Q6_K", m=m, n=n, k=k, norm=F32, make_x=_rows_of_any_size, large=True)
    yield Linear("large-m4-gate", "Q4_K", m=4, n=2048, k=14336, gate=F32, large=True)
    yield Linear("batched-gate", m=2, batch=(2,), gate=F32, rare=True)
    yield Linear("k0-gate", k=0, gate=F32)


def _rows_of_any_size(rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
    return np.asarray(normal(rng, shape) * np.resize([1e30, 1e-12, 23000, 1e-3], shape[0])[:, None])


def _rows_at_the_ends(rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
    return np.asarray(rng.uniform(-1, 1, shape) * np.resize([3e38, 3e-38], shape[0])[:, None])


def _views() -> Iterator[Linear]:
    for name, layout in LAYOUTS.items():
        yield Linear(f"x-{name}", x_layout=layout)
        yield Linear(f"w-{name}", "F16", w_layout=layout)
        yield Linear(f"out-{name}", out_layout=layout)
    yield Linear("out-misaligned-n128", m=1, n=128, out_layout=LAYOUTS["misaligned"])
    yield Linear("x-contiguous-odd-k", "F16", m=9, n=129, k=1057, x_layout=CONTIGUOUS, w_layout=CONTIGUOUS)


def _large() -> Iterator[Linear]:
    """Enough work that the planner takes its big tiles."""
    yield Linear("large", m=2048, n=4096, k=512, large=True)
    yield Linear("large-ragged", "Q4_K", m=1031, n=4099, k=768, bias=F32, activation="silu", large=True)
    yield Linear("large-ragged", "F16", m=2053, n=2051, k=520, x_dtype=F16, large=True)
    yield Linear("large-float16-sums", "Q8_0", m=512, n=4096, k=1024, accumulate="float16", large=True)
    for format in (*DENSE_FORMATS, *TYPICAL_FORMATS):
        yield Linear("tall-tiles", format, m=1021, n=2045, k=512, large=True)
    yield Linear("large-few-rows", "Q6_K", m=16, n=4096, k=4096, large=True)
    yield Linear("large-one-row", "Q4_K", m=1, n=1024, k=14336, large=True)
