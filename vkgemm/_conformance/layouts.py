"""Device views inside larger arrays, whose margins show up a read or a write out of bounds."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.expect import expect_equal

Shape = tuple[int, ...]
_SENTINEL = -7168.0  # exact in every dtype


@dataclass(frozen=True)
class Layout:
    """`view` takes an ndarray or an `Array` of shape `outer(shape)` to one of `shape`."""

    outer: Callable[[Shape], Shape]
    view: Callable[[Any, Shape], Any]


def _framed(margin: int, step: int = 1) -> Layout:
    """Margins on the first and last axes only, so that batches stay evenly spaced and kernels use the view itself."""

    def margins(shape: Shape) -> list[tuple[int, int]]:
        return [(margin if axis in (0, len(shape) - 1) else 0, size * step) for axis, size in enumerate(shape)]

    def outer(shape: Shape) -> Shape:
        *leading, last = (size + 2 * edge for edge, size in margins(shape))
        return (*leading, last + -last % margin)

    return Layout(outer, lambda array, shape: array[tuple(slice(at, at + size, step) for at, size in margins(shape))])


def _swap_last_axes(array: Any) -> Any:
    *leading, rows, columns = range(len(array.shape))
    return array.transpose(*leading, columns, rows)


def _swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def _tokens_first(shape: Shape) -> Shape:
    return (shape[0], shape[2], shape[1], shape[3])


ALIGNED = _framed(8)  # every row starts on 16 bytes
CONTIGUOUS = Layout(lambda shape: (math.prod(shape) + 512,), lambda array, shape: array[256:-256].reshape(shape))
TRANSPOSED = Layout(
    lambda shape: ALIGNED.outer(_swapped(shape)),
    lambda array, shape: _swap_last_axes(ALIGNED.view(array, _swapped(shape))),
)
TOKENS_FIRST = Layout(  # [b, h, l, d] stored as [b, l, h, d]
    lambda shape: ALIGNED.outer(_tokens_first(shape)),
    lambda array, shape: ALIGNED.view(array, _tokens_first(shape)).transpose(0, 2, 1, 3),
)
LAYOUTS = {
    "aligned": ALIGNED,
    "contiguous": CONTIGUOUS,
    "misaligned": _framed(1),
    "stepped": _framed(1, step=2),
    "transposed": TRANSPOSED,
}


def _surrounded(values: NDArray[Any], layout: Layout, margin_value: float) -> NDArray[Any]:
    outer = np.full(layout.outer(values.shape), margin_value, values.dtype)
    layout.view(outer, values.shape)[...] = values
    return outer


def upload(device: vg.Device, values: NDArray[Any] | vg.Quantized, layout: Layout = ALIGNED) -> vg.Array:
    """An input with NaN all round it. Integers get a large value instead, and quantized weights go up as they are."""
    if isinstance(values, vg.Quantized):
        return vg.asarray(values, device=device)
    margin = 127 if values.dtype.kind == "i" else np.nan
    view: vg.Array = layout.view(vg.asarray(_surrounded(values, layout, margin), device=device), values.shape)
    return view


class Output:
    """A view to write to, with sentinels all round it. It starts as NaN unless `contents` are given."""

    def __init__(
        self, device: vg.Device, shape: Shape, dtype: np.dtype[Any], layout: Layout = ALIGNED, contents: Any = np.nan
    ) -> None:
        self._layout = layout
        self._outer = vg.asarray(_surrounded(np.full(shape, contents, dtype), layout, _SENTINEL), device=device)
        self.view: vg.Array = layout.view(self._outer, shape)

    def read(self) -> NDArray[Any]:
        """The contents, once the sentinels are seen to be intact."""
        outer = np.array(self._outer.numpy())
        inner = self._layout.view(outer, self.view.shape)
        contents: NDArray[Any] = inner.copy()
        inner[...] = _SENTINEL
        if not (outer == outer.dtype.type(_SENTINEL)).all():
            expect_equal(outer, np.full_like(outer, _SENTINEL), "the margin around the output")
        return contents
