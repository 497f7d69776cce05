"""`argmax` and `topk_softmax`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import F32, FLOATS, expect_close, expect_equal
from vkgemm._conformance.layouts import ALIGNED, LAYOUTS, Layout, Output, Shape, upload
from vkgemm._oracle import small as reference
from vkgemm._oracle import tolerances

_I32: np.dtype[Any] = np.dtype(np.int32)


def cases() -> Iterator[Case]:
    def argmax(format: str, name: str, shape: Shape, layout: Layout = ALIGNED, rare: bool = False) -> Case:
        return Case("argmax", format, name, functools.partial(_argmax, FLOATS[format], shape, layout), rare=rare)

    def topk(format: str, name: str, shape: Shape, k: int, layout: Layout = ALIGNED, rare: bool = False) -> Case:
        run = functools.partial(_topk, FLOATS[format], shape, k, layout)
        return Case("topk_softmax", format, name, run, rare=rare)

    for format in FLOATS:
        yield argmax(format, "ragged", (3, 5, 41), rare=format != "F16")
        yield topk(format, "ragged", (3, 5, 41), 4, rare=format != "BF16")
    for name, layout in LAYOUTS.items():
        yield argmax("BF16", name, (3, 5, 64), layout, rare=name != "transposed")
        yield topk("F32", name, (3, 5, 64), 8, layout, rare=name != "stepped")
    for n in (1, 2, 1000, 4096, 49152, 128256, 151937):
        yield argmax("F32", f"n{n}", (3, 5, n), rare=n not in (1, 49152))
    for n, k in ((1, 1), (8, 2), (8, 8), (128, 1), (256, 8), (1100, 10), (49152, 40)):
        yield topk("F32", f"{k}-of-{n}", (3, 5, n), k, rare=(n, k) not in ((8, 8), (1100, 10)))
    yield argmax("F32", "many-rows", (70, 1000, 8), rare=True)
    yield topk("F32", "many-rows", (70, 1000, 8), 2, rare=True)
    yield Case("argmax", "F32", "host-vector", _vector)


def _logits(shape: Shape) -> NDArray[Any]:
    """The first five rows: ties throughout, all negative, the best last, past exp()'s range, and mostly masked."""
    logits = generator(f"{shape}").standard_normal(shape) * 3
    rows = logits.reshape(-1, shape[-1])
    rows[0] = np.minimum(np.round(rows[0]), 2)
    rows[1] -= 1000
    rows[2, -1] = 20
    rows[3] += 1000
    rows[4, :-2] = -np.inf
    return logits


def _argmax(dtype: np.dtype[Any], shape: Shape, layout: Layout, device: vg.Device) -> float:
    logits, n = _logits(shape), shape[-1]
    rows = logits.reshape(-1, n)
    rows[5] = -np.inf
    rows[6, [0, n // 2, -1]] = np.inf, np.nan, -np.nan  # the first NaN wins, whatever its sign
    rows[7, [n // 3, -1]] = -np.nan, np.nan
    rows[8, : n // 2], rows[8, n // 2 :] = -0.0, 0.0  # which are equal
    rows[9, [n // 2, -1]] = np.inf
    logits = logits.astype(dtype)
    out = Output(device, shape[:-1], _I32, layout, contents=-1)
    vg.argmax(upload(device, logits, layout), out=out.view)
    return expect_equal(out.read(), logits.astype(np.float64).argmax(axis=-1).astype(_I32))


def _vector(device: vg.Device) -> float:
    logits = generator("vector").standard_normal(1000).astype(F32)
    out = np.empty((), _I32)
    vg.argmax(upload(device, logits), out=out)
    return expect_equal(out, np.asarray(logits.argmax(), _I32))


def _topk(dtype: np.dtype[Any], shape: Shape, k: int, layout: Layout, device: vg.Device) -> float:
    logits = _logits(shape).astype(dtype)
    expected, expected_ids = reference.topk_softmax(logits, k)
    weights, ids = Output(device, expected.shape, F32, layout), Output(device, expected.shape, _I32, layout, -1)
    on_device = upload(device, logits, layout)
    vg.topk_softmax(on_device, k, out=(weights.view, ids.view))
    own_weights, own_ids = vg.topk_softmax(on_device, k)
    expect_equal(ids.read(), expected_ids, "the choice")
    expect_equal(own_ids.numpy(), expected_ids, "the choice")
    return max(
        expect_close(found, expected, F32, tolerances.SMALL_OPERATION)
        for found in (weights.read(), own_weights.numpy())
    )
