"""The right answers for the operations on images, in float64 NumPy, one tap at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vkgemm._oracle.reference import ACTIVATIONS

Floats = NDArray[np.float64]
Sizes = int | Sequence[int]
_Key = tuple[slice, ...]


def _wide(values: ArrayLike) -> Floats:
    return np.asarray(values).astype(np.float64)


class Windows:
    """Which elements of a wide image each tap joins to which of a narrow one."""

    def __init__(self, taps: Sequence[int], stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1) -> None:
        self.taps = np.array(taps)
        self.stride, self.padding, self.dilation = (np.resize(each, len(taps)) for each in (stride, padding, dilation))
        self._reach = (self.taps - 1) * self.dilation + 1 - 2 * self.padding

    def narrow_sizes(self, wide: Sequence[int], ceil_mode: bool = False) -> list[int]:
        counts = (wide - self._reach + (self.stride - 1) * ceil_mode) // self.stride + 1
        return list(counts - (ceil_mode & ((counts - 1) * self.stride >= wide + self.padding)))

    def wide_sizes(self, narrow: Sequence[int], more: Sizes) -> list[int]:
        return list((np.array(narrow) - 1) * self.stride + self._reach + more)

    def joins(self, wide: Sequence[int], narrow: Sequence[int]) -> Iterator[tuple[_Key, _Key, _Key]]:
        """For each tap that meets the wide image, the keys of the weights and of both images."""
        for tap in itertools.product(*map(range, self.taps)):
            offsets = tap * self.dilation - self.padding
            firsts = np.maximum(-(offsets // self.stride), 0)
            ends = np.minimum((wide - offsets - 1) // self.stride + 1, narrow)
            if (firsts < ends).all():
                met = map(slice, firsts * self.stride + offsets, (ends - 1) * self.stride + offsets + 1, self.stride)
                yield _key(slice(at, at + 1) for at in tap), _key(met), _key(map(slice, firsts, ends))


def _key(axes: Iterable[slice]) -> _Key:
    return (slice(None), slice(None), *axes)


def _grouped(image: Floats, groups: int) -> Floats:
    return image.reshape(len(image), groups, image.shape[1] // groups, math.prod(image.shape[2:]))


def _convolved(x: Floats, w: Floats, windows: Windows, groups: int, sizes: Sequence[int], spreads: bool) -> Floats:
    y = np.zeros((len(x), w.shape[1] * groups if spreads else len(w), *sizes))
    for tap, wide, narrow in windows.joins(*(sizes, x.shape[2:])[:: 1 if spreads else -1]):
        matrices = w[tap].reshape(groups, len(w) // groups, w.shape[1])
        source, target = (x[narrow], y[wide]) if spreads else (x[wide], y[narrow])
        target += ((matrices.swapaxes(1, 2) if spreads else matrices) @ _grouped(source, groups)).reshape(target.shape)
    return y


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    groups: int = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    **steps: Sizes,
) -> Floats:
    x, w = _wide(x), _wide(weight)
    windows = Windows(w.shape[2:], **steps)
    sizes = windows.wide_sizes(x.shape[2:], output_padding) if transposed else windows.narrow_sizes(x.shape[2:])
    y = _convolved(x, w, windows, groups, sizes, transposed)
    return y if bias is None else y + _wide(bias).reshape(y.shape[1], *[1] * len(sizes))


def conv_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    *,
    groups: int = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    **steps: Sizes,
) -> tuple[Floats, Floats]:
    dy, x, w = _wide(dy), _wide(x), _wide(weight)
    windows, dw = Windows(w.shape[2:], **steps), np.zeros_like(w)
    wide, narrow = (dy, x) if transposed else (x, dy)
    for tap, in_wide, in_narrow in windows.joins(wide.shape[2:], narrow.shape[2:]):
        products = _grouped(narrow[in_narrow], groups) @ _grouped(wide[in_wide], groups).swapaxes(2, 3)
        dw[tap] = products.sum(0).reshape(dw[tap].shape)
    return _convolved(dy, w, windows, groups, x.shape[2:], not transposed), dw


def max_pool(x: ArrayLike, windows: Windows, ceil_mode: bool = False) -> tuple[Floats, NDArray[np.int64]]:
    x = _wide(x)
    y = np.full((*x.shape[:2], *windows.narrow_sizes(x.shape[2:], ceil_mode)), -np.inf)
    indices, places = np.full(y.shape, -1, np.int64), np.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
    for _, wide, narrow in windows.joins(x.shape[2:], y.shape[2:]):
        wins = (x[wide] > y[narrow]) | np.isnan(x[wide]) | (indices[narrow] < 0)
        y[narrow], indices[narrow] = np.where(wins, x[wide], y[narrow]), np.where(wins, places[wide], indices[narrow])
    return y, indices


def max_pool_gradient(dy: ArrayLike, indices: NDArray[np.int64], shape: Sequence[int]) -> Floats:
    dx = np.zeros((math.prod(shape[:2]), math.prod(shape[2:])))
    np.add.at(dx, (np.arange(len(dx))[:, None], indices.reshape(len(dx), -1)), _wide(dy).reshape(len(dx), -1))
    return dx.reshape(shape)


def averaging(sizes: Sequence[int], windows: Windows, ceil_mode: bool, count_padding: bool) -> list[Floats]:
    """For each axis, the matrix that pools it."""
    matrices = []
    counts = windows.narrow_sizes(sizes, ceil_mode)
    for size, count, taps, stride, padding in zip(
        sizes, counts, windows.taps, windows.stride, windows.padding, strict=True
    ):
        taps_met = np.arange(size + 2 * padding) - stride * np.arange(count)[:, None]
        padded = (taps_met >= 0) & (taps_met < taps)
        inside = padded[:, padding : padding + size]
        matrices.append(inside / (padded if count_padding else inside).sum(1, keepdims=True))
    return matrices


def resizing(sizes: Sequence[int], resized: Sequence[int], mode: str, align_corners: bool = False) -> list[Floats]:
    """The same for resizing. PyTorch defines each element's place in float32."""
    matrices = []
    for size, count in zip(sizes, resized, strict=True):
        step = np.float32(size - align_corners) / np.float32(max(count - align_corners, 1))
        half = np.float32(0.5 * (mode != "nearest" and not align_corners))
        places = (np.arange(count, dtype=np.float32) + half) * step
        places = np.clip(places - half if mode == "linear" else np.floor(places), 0, size - 1)
        matrices.append(np.maximum(1 - abs(_wide(places)[:, None] - np.arange(size)), 0))
    return matrices


def along_each_axis(x: ArrayLike, matrices: Sequence[Floats]) -> Floats:
    y = _wide(x)
    for matrix in matrices:
        y = np.tensordot(y, matrix, (2, 1))
    return y


def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike = 1,
    bias: ArrayLike = 0,
    eps: float = 1e-5,
    activation: str | None = None,
) -> tuple[Floats, Floats, Floats]:
    x = _wide(x)
    lines = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    mean, scale = lines.mean(2), 1 / np.sqrt(lines.var(2) + eps)
    normed = ((lines - mean[..., None]) * scale[..., None]).reshape(x.shape)
    y = np.moveaxis(np.moveaxis(normed, 1, -1) * _wide(weight) + _wide(bias), -1, 1)
    return ACTIVATIONS[activation](y) if activation else y, mean, scale
