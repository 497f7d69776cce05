"""Convolution and pooling. A convolution is one product of its weights with a copy of its input's patches."""

import itertools
import math
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor

from vkgemm.torch._compat import Kernel
from vkgemm.torch._device.errors import require
from vkgemm.torch._dispatch.signatures import tensors_in

aten = torch.ops.aten
Sizes = Sequence[int]


class _Windows(NamedTuple):
    """Each field has a number for each spatial axis."""

    taps: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    counts: Sizes

    @classmethod
    def of(cls, counts: Sizes, *fields: Sizes) -> "_Windows":
        """One number may stand for all."""
        taps, stride, padding, dilation = (list(each) * (len(counts) // len(each)) for each in fields)
        return cls(taps, stride, padding, dilation, counts)

    def patches(self, x: Tensor) -> Tensor:
        """`[..., *taps, *counts]`, a view of x once that is padded."""
        sizes = x.shape[-len(self.taps) :]
        if self._padded(sizes) != list(sizes):
            padded = x.new_zeros((*x.shape[: -len(sizes)], *self._padded(sizes)))
            self._inside(padded, sizes).copy_(x)
            x = padded
        return self._view(x)

    def folded(self, patches: Tensor, sizes: Sizes) -> Tensor:
        """The transpose of `patches`: each element is the sum of its copies."""
        rank = len(sizes)
        sums = patches.new_zeros((*patches.shape[: -2 * rank], *self._padded(sizes)), dtype=torch.float32)
        places = self._view(sums)
        if all(step == 1 and taps <= stride for taps, stride, _, step, _ in zip(*self, strict=True)):
            places.copy_(patches)  # no two windows meet
        else:
            for tap in itertools.product(*map(range, self.taps)):
                key: tuple[EllipsisType | int | slice, ...] = (..., *tap, *[slice(None)] * rank)
                places[key].add_(patches[key])
        return self._inside(sums, sizes).to(patches.dtype).contiguous()

    def _padded(self, sizes: Sizes) -> list[int]:
        return [
            max(size + padding, (count - 1) * stride + (taps - 1) * step + 1)
            for size, taps, stride, padding, step, count in zip(sizes, *self, strict=True)
        ]

    def _inside(self, padded: Tensor, sizes: Sizes) -> Tensor:
        for axis, (first, size) in enumerate(zip(self.padding, sizes, strict=True), -len(sizes)):
            padded = padded.narrow(axis, first, size)
        return padded

    def _view(self, x: Tensor) -> Tensor:
        rank = len(self.taps)
        steps = [a * b for each in (self.dilation, self.stride) for a, b in zip(x.stride()[-rank:], each, strict=True)]
        return x.as_strided((*x.shape[:-rank], *self.taps, *self.counts), (*x.stride()[:-rank], *steps))


def _like(op: Kernel, *args: object) -> Tensor:
    """The first result on the meta device, for PyTorch's check of the arguments, and its shape."""
    tensors = tensors_in(args)
    require(all(each.is_floating_point() and each.numel() for each in tensors), "it needs floats, and some elements")
    if len({(each.dtype, each.device) for each in tensors}) > 1:
        found = ", ".join(f"{each.dtype} on {each.device}" for each in tensors)
        raise RuntimeError(f"the input, the weight and the bias must have one dtype and device, not {found}")
    return tensors_in(op(*(each.to("meta") if isinstance(each, Tensor) else each for each in args)))[0]


def _columns(x: Tensor, windows: _Windows, groups: int) -> Tensor:
    return windows.patches(x).reshape(len(x), groups, -1, math.prod(windows.counts))


def _matrices(weight: Tensor, groups: int) -> Tensor:
    return weight.reshape(groups, len(weight) // groups, -1)


def _by_group(y: Tensor, groups: int) -> Tensor:
    return y.reshape(len(y), groups, y.shape[1] // groups, -1)


def _gathered(x: Tensor, weight: Tensor, windows: _Windows, groups: int) -> Tensor:
    return (_matrices(weight, groups) @ _columns(x, windows, groups)).reshape(len(x), -1, *windows.counts)


def _spread(y: Tensor, weight: Tensor, windows: _Windows, groups: int, sizes: Sizes) -> Tensor:
    columns = _matrices(weight, groups).mT @ _by_group(y, groups)
    return windows.folded(columns.reshape(len(y), -1, *windows.taps, *windows.counts), sizes)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    like = _like(aten.convolution, x, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    channels = len(weight) if transposed else weight.shape[1] * groups
    require(like.shape[0] == len(x) and x.shape[1] == channels, "its channels do not match its weight's")
    windows = _Windows.of((x if transposed else like).shape[2:], weight.shape[2:], stride, padding, dilation)
    y = _spread(x, weight, windows, groups, like.shape[2:]) if transposed else _gathered(x, weight, windows, groups)
    return y if bias is None else y.add_(bias.reshape(y.shape[1], *[1] * (x.ndim - 2)))


def _convolution_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wants: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    wants_x, wants_weight, wants_bias = wants
    require(x.numel() and dy.numel(), "a tensor is empty")
    wide, narrow = (dy, x) if transposed else (x, dy)  # the one that has the patches, and the other
    windows, dx, d_weight = _Windows.of(narrow.shape[2:], weight.shape[2:], stride, padding, dilation), None, None
    if wants_x:
        dx = _gathered(dy, weight, windows, groups) if transposed else _spread(dy, weight, windows, groups, x.shape[2:])
    if wants_weight:
        # The batch joins the positions, so that one product adds over both.
        rank = len(windows.counts)
        columns = windows.patches(wide).movedim(0, 1 + rank).reshape(groups, -1, narrow[:, 0].numel())
        d_weight = (narrow.transpose(0, 1).reshape(groups, -1, columns.shape[2]) @ columns.mT).reshape(weight.shape)
    return dx, d_weight, dy.sum([0, *range(2, dy.ndim)]) if wants_bias else None


def _averaging(
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[_Windows, Tensor | int]:
    """The windows, and what each one's sum is divided by."""
    like = _like(aten.avg_pool2d, x, size, stride, padding, ceil_mode, counts_padding, divisor)
    windows, lengths = _Windows.of(like.shape[-2:], size, stride or size, padding, (1,)), []
    for length, taps, step, pad, _, count in zip(x.shape[-2:], *windows, strict=True):
        first, margin = torch.arange(count, device=x.device) * step - pad, pad * counts_padding
        lengths.append((first + taps).clamp(max=length + margin) - first.clamp(min=-margin))
    return windows, divisor or lengths[0][:, None] * lengths[1]


_averaging_of: Callable[..., tuple[_Windows, Tensor | int]] = _averaging  # for options that are only passed on


def _average_pool(x: Tensor, *options: object) -> Tensor:
    windows, divisors = _averaging_of(x, *options)
    return (windows.patches(x).sum((-4, -3), dtype=torch.float32) / divisors).to(x.dtype).contiguous()


def _average_pool_backward(dy: Tensor, x: Tensor, *options: object) -> Tensor:
    windows, divisors = _averaging_of(x, *options)
    shares = (dy / divisors)[..., None, None, :, :]
    return windows.folded(shares.expand(*dy.shape[:-2], *windows.taps, *windows.counts), x.shape[-2:])


def _max_pool(
    x: Tensor, size: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,), *ceil_mode: bool
) -> tuple[Tensor, Tensor]:
    like = _like(aten.max_pool2d_with_indices, x, size, stride, padding, dilation, *ceil_mode)
    windows, lines = _Windows.of(like.shape[-2:], size, stride or size, padding, dilation), []
    # Each window's rows, and its columns. One that lies in the padding repeats the window's nearest real one.
    for length, taps, step, pad, gap, count in zip(x.shape[-2:], *windows, strict=True):
        require(gap <= length, "a window may hold nothing but padding")
        first = torch.arange(count, device=x.device)[:, None] * step - pad
        every = first + torch.arange(taps, device=x.device) * gap
        lines.append(every.clamp(first % gap, length - 1 - (length - 1 - first) % gap))
    places = (lines[0][:, None, :, None] * x.shape[-1] + lines[1][:, None]).flatten(2)
    values, chosen = x.flatten(-2)[..., places].max(-1)
    return values, places.expand(*chosen.shape, -1).gather(-1, chosen[..., None]).squeeze(-1)


WINDOWED: dict[str, Kernel] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "avg_pool2d": _average_pool,
    "avg_pool2d_backward": _average_pool_backward,
    "max_pool2d_with_indices": _max_pool,
}
