"""`embedding`, from dense and quantized tables."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import BF16, F16, F32, FLOATS, expect, expect_close
from vkgemm._conformance.layouts import ALIGNED, LAYOUTS, Layout, Output, Shape, upload
from vkgemm._oracle import small as reference
from vkgemm._oracle import tolerances
from vkgemm._weights.formats import FORMATS
from vkgemm._weights.samples import random_weights

_ROWS = 37


def cases() -> Iterator[Case]:
    def case(format: str, name: str, rare: bool = False, **options: Any) -> Case:
        return Case("embedding", format, name, functools.partial(_look_up, format, **options), rare=rare)

    for format in FORMATS:  # on CPU drivers, the cases of dequantize cover each decoder
        yield case(format, "k768", rare=format != "Q4_K")
    for format in FLOATS:
        yield case(format, "k768", rare=format != "BF16")
        yield case(format, "ragged", rare=format != "F16", k=41)
    for name, layout in LAYOUTS.items():
        yield case("F32", f"from-{name}", rare=name != "transposed", layout=layout)
        yield case("Q4_K", f"into-{name}", rare=name != "misaligned", out=layout)
    yield case("Q8_0", "k96", rare=True, k=96)
    yield case("Q4_K", "from-row-5", first_row=5)
    yield case("Q4_K", "to-float16", rare=True, dtype=F16)
    yield case("F32", "to-bfloat16", rare=True, dtype=BF16)
    yield case("Q4_K", "no-ids", ids_shape=(3, 0))
    yield case("Q6_K", "prompt", rare=True, k=4096, ids_shape=(2, 600))
    for format in ("Q4_K", "BF16"):
        yield Case("embedding", format, "host-ids", functools.partial(_host_ids, format))


def _look_up(
    format: str,
    device: vg.Device,
    k: int = 768,
    layout: Layout = ALIGNED,
    out: Layout = ALIGNED,
    dtype: np.dtype[Any] | None = None,
    first_row: int = 0,
    ids_shape: Shape = (3, 5),
) -> float:
    w, rows = random_weights(format, (_ROWS, k)), _ROWS - first_row
    ids = generator(format).integers(0, rows, ids_shape, np.int32)
    if ids.size:
        ids.flat[:7] = (0, rows - 1, rows - 1, rows, -1, 2**31 - 1, -(2**31))
    expected, dtype = reference.embedding(w[first_row:], ids), dtype or FLOATS.get(format, F32)
    output = Output(device, expected.shape, dtype, out)
    vg.embedding(upload(device, w, layout)[first_row:], upload(device, ids, layout), out=output.view)
    return expect_close(output.read(), expected, dtype, tolerances.DECODING)


def _host_ids(format: str, device: vg.Device) -> float:
    w = random_weights(format, (_ROWS, 768))
    table, errors = upload(device, w), []
    ids: Any
    for ids in ([[3, 36], [0, 3]], np.array([9], np.int64), 7):
        rows = vg.embedding(table, ids)
        expect(isinstance(rows, np.ndarray), f"host ids gave a {type(rows).__name__}")
        errors.append(expect_close(rows, reference.embedding(w, ids), table.dtype, tolerances.DECODING))
    return max(errors)
