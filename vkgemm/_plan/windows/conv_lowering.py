"""Turns a convolution, its transpose and its weights' gradient into products whose kernels gather their own patches."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.copy import PIECE, aligned_rows, as_rows, copy, fill_zeros, padded_copy, rows_are_aligned
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.matmul.calls import epilogue_rows
from vkgemm._plan.matmul.choice import FEWEST_PACKED_CHANNELS
from vkgemm._plan.matmul.lowering import Epilogue, multiply, sum_splits
from vkgemm._plan.matmul.patches import Patches, Window
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.rows import Rows, view_as_rows
from vkgemm._plan.plan import Builder, Operand, next_power_of_two, round_up
from vkgemm._plan.windows.images import MOST_PIXELS, has_channels_last, scratch_image
from vkgemm._plan.windows.sliding import convolve_depthwise

MOST_PHASES = 4096
LEAST_FOLDED = 1 << 16  # elements of dy; with fewer, the copies cost more than the zeros that they save


class _Phase(NamedTuple):
    """Along one axis, every stride'th result of a transposed convolution is a plain one with some of the taps."""

    results: slice
    taps: slice
    padding: int
    dilation: int


class Convolver:
    """Images are [batch, channels, *sizes], with any strides."""

    def __init__(self, builder: Builder, groups: int, path: str | None) -> None:
        self._builder, self._groups, self._path = builder, groups, path
        self._pixels: dict[Operand, Rows] = {}  # the phases share one copy of their image

    def gather(self, x: Operand, w: Operand, bias: Operand | None, y: Operand, window: Window) -> None:
        """w is [y's channels, x's / groups, *taps]."""
        self._convolve(x, self._by_groups(w, 0), bias, y, window)

    def spread(self, x: Operand, w: Operand, bias: Operand | None, y: Operand, window: Window) -> None:
        """The transpose of `gather`, with w as [x's channels, y's / groups, *taps]."""
        builder, w, sizes = self._builder, _swapped(self._by_groups(w, 0), 1, 2), y.layout.shape[2:]
        count = math.prod(map(min, window.stride, sizes))
        if count > MOST_PHASES:
            raise UnsupportedError(f"{builder.operation}: the strides {window.stride} multiply to over {MOST_PHASES}")
        # With the channels last, a phase's pixels are whole vectors.
        is_staged = count > 1 and not (has_channels_last(y.layout) or self._is_depthwise(w))
        target = scratch_image(builder, y.layout.type, y.layout.shape, True) if is_staged else y
        for phases in itertools.product(*map(_phases, sizes, *window)):
            results, taps, padding, dilation = zip(*phases, strict=True)
            part = w.indexed((..., *taps))
            plain = Window(part.layout.shape[3:], (1,) * len(sizes), padding, dilation)
            self._convolve(x, part, bias, target.indexed((..., *results)), plain)
        if is_staged:
            copy(builder, target, y)

    def correlate(self, x: Operand, dy: Operand, dw: Operand, window: Window) -> None:
        """The gradient of `gather`'s weights: a convolution of x by dy, in which batch and channels change places."""
        if not (x.layout.size and dw.layout.size):
            fill_zeros(self._builder, dw)
            return
        partial_bytes = 4 * x.layout.shape[0] * dw.layout.size
        is_small = dw.layout.is_contiguous and partial_bytes <= x.layout.nbytes + dy.layout.nbytes
        if is_small and (rows := self._pointwise_rows(window, x, dy)):
            _correlate_by_image(self._builder, rows[0], rows[1], dw)
            return
        x, dy, window = _with_more_images(self._builder, x, dy, window)
        swapped = Window(dy.layout.shape[2:], window.dilation, window.padding, window.stride)
        w = _moved(self._by_groups(dy, 1), 0, 2)
        self._multiply(_moved(self._by_groups(x, 1), 0, -1), w, None, _swapped(dw, 0, 1), swapped)

    def _by_groups(self, operand: Operand, axis: int) -> Operand:
        shape = operand.layout.shape
        return operand.reshaped((*shape[:axis], self._groups, shape[axis] // self._groups, *shape[axis + 1 :]))

    def _is_depthwise(self, w: Operand) -> bool:
        return w.layout.shape[2] == 1 and self._groups > 1 and self._path is None

    def _pointwise_rows(self, window: Window, *images: Operand) -> list[Rows] | None:
        """With one tap and the channels first, each image is a matrix that a product of float16 reads where it lies."""
        is_pointwise = {*window.taps, *window.stride, self._groups} == {1} and not any(window.padding)
        if not is_pointwise or self._path or len({each.layout.shape[2:] for each in images}) > 1:
            return None
        found = []
        for image in images:
            batch, channels, *sizes = image.layout.shape
            layout = image.layout.reshaped((batch, channels, math.prod(sizes)))
            if not (layout and layout.type == "F16" and layout.is_contiguous and rows_are_aligned(layout)):
                return None
            found.append(Rows(image.viewed(layout), channels, layout.shape[2], layout.shape[2], batch, channels))
        return found

    def _convolve(self, x: Operand, w: Operand, bias: Operand | None, y: Operand, window: Window) -> None:
        """w is [groups, y's channels in each, x's, *taps]."""
        if not y.layout.size:
            return
        if not w.layout.size and bias:
            copy(self._builder, _swapped(bias.viewed(bias.layout.broadcast(_swapped(y, 1, -1).layout.shape)), 1, -1), y)
        elif not w.layout.size:
            fill_zeros(self._builder, y)
        elif self._is_depthwise(w):
            convolve_depthwise(self._builder, x, w, bias, y, window)
        elif not bias and w.layout.shape[1] >= FEWEST_PACKED_CHANNELS and (rows := self._pointwise_rows(window, x, y)):
            _convolve_by_image(
                self._builder, rows[0], _weight_rows(self._builder, _moved(w, 2, -1), w.layout.type), rows[1]
            )
        else:
            self._multiply(_swapped(_moved(self._by_groups(x, 1), 2, -1), 0, 1), w, bias, y, window)

    def _multiply(self, x: Operand, w: Operand, bias: Operand | None, y: Operand, window: Window) -> None:
        """x is [groups, batch, *sizes, channels]."""
        builder, (groups, n), counts = self._builder, w.layout.shape[:2], y.layout.shape[2:]
        m, taps = y.layout.size // (groups * n), math.prod(window.taps)
        if max(groups * m, math.prod(x.layout.shape[:-1]), y.layout.shape[0] * n) > MOST_PIXELS:
            raise UnsupportedError(f"{builder.operation}: the batch is past the kernels' 32 bits; split it")
        if x not in self._pixels:
            self._pixels[x] = _pixel_rows(builder, x)
        # A kernel narrows only 16-bit pixels, so float32 ones get float32 weights.
        w_rows = _weight_rows(builder, _moved(w, 2, -1), "F32" if x.layout.type == "F32" else w.layout.type)
        x_rows = self._pixels[x]._replace(patches=Patches(window, x.layout.shape[2:-1], counts))
        problem = Problem(m, n, w_rows.k, x_rows.type, w_rows.type, groups, taps=taps)
        epilogue = _in_place(y, m, n) if groups == 1 else None
        target = epilogue or Epilogue(builder.scratch(y.layout.type, (groups * m, n)))
        if bias:
            bias = aligned_rows(builder, bias, 4) if target.is_across else epilogue_rows(builder, bias, 1, groups * n)
        multiply(builder, problem, x_rows, w_rows, target._replace(bias=bias), self._path)
        if not epilogue:
            staged = target.y.reshaped((groups, y.layout.shape[0], *counts, n))
            copy(builder, _moved(_swapped(staged, 0, 1), -1, 2), self._by_groups(y, 1))


def _convolve_by_image(builder: Builder, x: Rows, w: Rows, y: Rows) -> None:
    """The weights take the place of a product's x, so that each image is its w, stored across."""
    problem = Problem(w.height, x.k, x.height, w.type, x.type, x.batches, w_across=True)
    target = Epilogue(y.operand.reshaped((y.batches * y.height, y.k)))
    multiply(builder, problem, w._replace(k=x.height), x, target, None)


def _correlate_by_image(builder: Builder, x: Rows, dy: Rows, dw: Operand) -> None:
    by_image = builder.scratch("F32", (x.batches * dy.height, round_up(x.height, 4)))
    target = Epilogue(by_image.indexed((slice(None), slice(x.height))))
    multiply(builder, Problem(dy.height, x.height, x.k, dy.type, x.type, x.batches), dy, x, target, None)
    sum_splits(builder, by_image, x.batches, Epilogue(dw.reshaped((dy.height, x.height))))


def _phases(size: int, taps: int, stride: int, padding: int, dilation: int) -> Iterator[_Phase]:
    """The taps go backwards, so that they meet x in its order."""
    common = math.gcd(stride, dilation)
    step = stride // common
    for first in range(min(stride, size)):
        tried = range(taps - 1, max(taps - 1 - step, -1), -1)
        last = next((tap for tap in tried if (first + padding - tap * dilation) % stride == 0), None)
        kept = slice(0) if last is None else slice(last, None, -step)
        before = ((last or 0) * dilation - first - padding) // stride
        yield _Phase(slice(first, None, stride), kept, before, dilation // common)


def _with_more_images(builder: Builder, x: Operand, dy: Operand, window: Window) -> tuple[Operand, Operand, Window]:
    """A batch under one piece would be padded with zeros. So its images are cut into bands, which overlap in x."""
    batch, _, *counts = dy.layout.shape
    axis = max(range(len(counts)), key=lambda axis: (math.gcd(PIECE, counts[axis]), -axis))
    bands = math.gcd(max(PIECE // next_power_of_two(batch), 1), counts[axis])
    height, stride = counts[axis] // bands, window.stride[axis]
    length = (height - 1) * stride + window.spans[axis]
    if bands == 1 or dy.layout.size < LEAST_FOLDED or length > 2 * height * stride:
        return x, dy, window
    x = _in_bands(builder, x, 2 + axis, bands, length, height * stride, window.padding[axis])
    padding = (*window.padding[:axis], 0, *window.padding[axis + 1 :])
    return x, _in_bands(builder, dy, 2 + axis, bands, height, height, 0), window._replace(padding=padding)


def _in_bands(
    builder: Builder, image: Operand, axis: int, bands: int, length: int, advance: int, padding: int
) -> Operand:
    layout = image.layout
    shape = (*layout.shape[:axis], length, *layout.shape[axis + 1 :])
    whole = scratch_image(builder, layout.type, (bands * shape[0], *shape[1:]), has_channels_last(layout))
    by_band = _moved(whole.reshaped((bands, *shape)), axis + 1, 1)

    def inside(band: int) -> tuple[int, ...]:
        return tuple(min(max(each + padding - band * advance, 0), length) for each in (0, layout.shape[axis]))

    for (start, end), group in itertools.groupby(range(bands), inside):
        alike = list(group)
        target = by_band.indexed(slice(alike[0], alike[-1] + 1))
        for margin in (slice(start), slice(end, None)):
            fill_zeros(builder, target.indexed((slice(None), margin)))
        if start < end:
            first = _moved(image, axis, 0).indexed(slice(alike[0] * advance - padding + start, None))
            target, strides = target.indexed((slice(None), slice(start, end))), first.layout.strides
            overlapping = first.layout._replace(shape=target.layout.shape, strides=(advance * strides[0], *strides))
            copy(builder, first.viewed(overlapping), target)
    return whole


def _pixel_rows(builder: Builder, x: Operand) -> Rows:
    groups, channels, pixels = x.layout.shape[0], x.layout.shape[-1], math.prod(x.layout.shape[1:-1])
    # The exponents of rows have a place for every row between two groups, so these must lie one after another.
    rows = view_as_rows(x, groups, pixels) if rows_are_aligned(x.layout) else None
    if not (rows and rows.batches == groups and rows.batch_rows == pixels * (groups > 1)):
        rows = view_as_rows(padded_copy(builder, x), groups, pixels)
    assert rows
    return rows._replace(k=round_up(channels, PIECE))


def _weight_rows(builder: Builder, w: Operand, type: str) -> Rows:
    """Of w [groups, n, *taps, channels], with the channels padded as a pixel's are."""
    groups, n, *taps, channels = w.layout.shape
    padded = round_up(channels, PIECE)
    shape = (groups, n, math.prod(taps) * padded)
    lying = w.layout.reshaped(shape) if (channels, w.layout.type) == (padded, type) else None
    if lying and rows_are_aligned(lying) and (rows := view_as_rows(w.viewed(lying), groups, n)):
        return rows
    ordered = builder.scratch(type, (groups, n, *taps, padded))
    copy(builder, w, ordered)
    return Rows(ordered.viewed(contiguous(type, shape)), n, shape[2], shape[2], groups, n * (groups > 1))


def _in_place(y: Operand, m: int, n: int) -> Epilogue | None:
    """If a kernel can write this image itself."""
    if rows := as_rows(_moved(y, 1, -1).layout, (m, n)):
        return Epilogue(y.viewed(rows))
    for image, pixels in ((y, m // y.layout.shape[0]), (_swapped(y, 0, 1), m)):
        if image.layout.is_contiguous:
            return Epilogue(y.viewed(Layout(y.layout.type, (m, n), (pixels, 1))), is_across=True)
    return None


def _moved(operand: Operand, axis: int, place: int) -> Operand:
    axes = list(range(len(operand.layout.shape)))
    axes.insert(axes[place], axes.pop(axis))
    return operand.viewed(operand.layout.permuted(tuple(axes)))


def _swapped(operand: Operand, one: int, other: int) -> Operand:
    axes = list(range(len(operand.layout.shape)))
    axes[one], axes[other] = axes[other], axes[one]
    return operand.viewed(operand.layout.permuted(tuple(axes)))
