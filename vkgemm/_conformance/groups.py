"""`linear` on weights in groups, with the zeros and the orders that checkpoints really have."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import Case
from vkgemm._conformance.expect import F16, F32, expect
from vkgemm._conformance.layouts import Shape
from vkgemm._conformance.products import Linear, M, N, is_rare, typical_weights
from vkgemm._weights.formats import GROUP_FORMATS
from vkgemm._weights.group_blocks import header_dtype

Rng = np.random.Generator
# From the shape [n, groups, group size] and the largest code, to the codes and each group's zero.
_MakeCodes = Callable[[Rng, Shape, int], tuple[NDArray[Any], NDArray[Any]]]


def cases() -> Iterator[Case]:
    for group in (_large, _zeros, _whole_rows, _act_order):
        for problem in group():
            yield from problem.cases()


def _large() -> Iterator[Linear]:
    yield Linear("large", "INT4_G128", m=2048, n=4096, k=512, large=True)
    yield Linear("large-ragged", "INT8_G32_F32", m=1031, n=4099, k=800, large=True)
    yield Linear("large-ragged", "INT2_ROW", m=1031, n=2051, k=800, large=True)
    yield Linear("large-few-rows", "INT4_G64", m=16, n=4096, k=4096, large=True)
    yield Linear("large-one-row", "INT4_G128", m=1, n=1024, k=14336, large=True)
    for format in ("INT3_G128", "FP8_G128", "NF4_G64", "NVFP4_ROW"):
        yield Linear("large-ragged", format, m=1031, n=2051, k=896, large=True)
        yield Linear("large-one-row", format, m=1, n=1024, k=14336, large=True)
    yield Linear("large-act-order", "INT4_G128", m=515, n=4096, k=4096, make_w=_reordered, large=True)


def _zeros() -> Iterator[Linear]:
    kinds = {"whole": _whole_zeros, "fractional": _fractional_zeros, "lopsided": _lopsided_zeros}
    for format in GROUP_FORMATS:
        for name, make_codes in kinds.items():
            make_w = functools.partial(_weights, make_codes)
            for m, n in ((M, N), (1, 128)):
                rare = is_rare(format) or m == 1
                yield Linear(f"{name}-zeros-m{m}", format, m, n, make_w=make_w, rare=rare)
    yield Linear("split", "INT4_G128", splits=2, rare=True)
    yield Linear("float16-sums", "INT4_G128", accumulate="float16", rare=True)


def _whole_rows() -> Iterator[Linear]:
    for bits in (2, 4, 8):
        for m, k in ((M, 32), (M, 160), (M, 2912), (1, 2912)):
            yield Linear(f"m{m}-k{k}", f"INT{bits}_ROW", m, k=k, rare=True)
        yield Linear("k2912-split", f"INT{bits}_ROW", k=2912, splits=2, rare=True)
    yield Linear("k160", "FP8_ROW", k=160, rare=True)
    yield Linear("k192", "NVFP4_ROW", k=192, rare=True)
    yield Linear("k0", "INT2_ROW", k=0)


def _act_order() -> Iterator[Linear]:
    problem = functools.partial(Linear, format="INT4_G128", make_w=_reordered)
    yield problem("act-order")
    yield problem("act-order-norm", m=1, n=128, norm=F32, bias=F32, residual=F32, rare=True)
    yield problem("act-order-gate", x_dtype=F16, gate=F16, activation="silu", rare=True)


def _reordered(format: str, rng: Rng, shape: Shape) -> vg.Quantized:
    w: Any = typical_weights(format, rng, shape)
    return vg.Quantized(w.blocks, format, shape[-1], order=rng.permutation(shape[-1]).astype(np.int32))


def _whole_zeros(rng: Rng, shape: Shape, top: int) -> tuple[NDArray[Any], NDArray[Any]]:
    return rng.integers(top + 1, size=shape), rng.integers(top + 1, size=shape[:-1])


def _fractional_zeros(rng: Rng, shape: Shape, top: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """HQQ's zeros may also lie outside the codes' range."""
    return rng.integers(top + 1, size=shape), top * rng.uniform(-0.5, 1.5, shape[:-1])


def _lopsided_zeros(rng: Rng, shape: Shape, top: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Codes close to a zero near either end, so that `code * scale - zero * scale` cancels."""
    zeros = np.abs(rng.choice((0, top), shape[:-1]) - top * rng.uniform(0, 0.1, shape[:-1]))
    return np.rint(rng.normal(zeros[..., None], 0.7, shape)).clip(0, top).astype(np.uint8), zeros


def _weights(make_codes: _MakeCodes, format: str, rng: Rng, shape: Shape) -> vg.Quantized:
    row, (n, k) = GROUP_FORMATS[format], shape
    size, dtype = min(row.block_weights, k), header_dtype(row)
    codes, zeros = make_codes(rng, (n, k // size, size), 2**row.bits - 1)
    scales = rng.uniform(0.005, 0.02, zeros.shape).astype(dtype)
    w = vg.from_groups(codes.reshape(shape), scales, zeros.astype(dtype), bits=row.bits, group_size=size)
    expect(w.format == format, f"from_groups chose {w.format}")
    return w
