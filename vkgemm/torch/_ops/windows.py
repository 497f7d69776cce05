"""Convolution and pooling. A convolution is one product of its weights with a copy of its input's patches."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vkgemm.torch._compat import Kernel

aten = torch.ops.aten


class _Windows(NamedTuple):
    """Each field has a number for each spatial axis."""

    taps: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    counts: Sequence[int]

    @classmethod
    def of(cls, counts: Sequence[int], *fields: Sequence[int]) -> "_Windows":
        """One number may stand for all."""
        taps, stride, padding, dilation = (list(each) * (len(counts) // len(each)) for each in fields)
        return cls(taps, stride, padding, dilation, counts)

    def patches(self, x: Any) -> Any:
        """`[..., *taps, *counts]`, a view of x once that is padded."""
        sizes = x.shape[-len(self.taps) :]
        if self._padded(sizes) != list(sizes):
            padded = x.new_zeros((*x.shape[: -len(sizes)], *self._padded(sizes)))
            self._inside(padded, sizes).copy_(x)
            x = padded
        return self._view(x)

    def folded(self, patches: Any, sizes: Sequence[int]) -> Any:
        """The transpose of `patches`: each element is the sum of its copies."""
        rank = len(sizes)
        sums = patches.new_zeros((*patches.shape[: -2 * rank], *self._padded(sizes)), dtype=torch.float32)
        places = self._view(sums)
        if all(step == 1 and taps <= stride for taps, stride, _, step, _ in zip(*self, strict=True)):
            places.copy_(patches)  # no two windows meet
        else:
            for tap in itertools.product(*map(range, self.taps)):
                key = (..., *tap, *[slice(None)] * rank)
                places[key].add_(patches[key])
        return self._inside(sums, sizes).to(patches.dtype).contiguous()

    def _padded(self, sizes: Sequence[int]) -> list[int]:
        return [
            max(size + padding, (count - 1) * stride + (taps - 1) * step + 1)
            for size, taps, stride, padding, step, count in zip(sizes, *self, strict=True)
        ]

    def _inside(self, padded: Any, sizes: Sequence[int]) -> Any:
        return padded[(..., *(slice(first, first + size) for first, size in zip(self.padding, sizes, strict=True)))]

    def _view(self, x: Any) -> Any:
        rank = len(self.taps)
        steps = [a * b for each in (self.dilation, self.stride) for a, b in zip(x.stride()[-rank:], each, strict=True)]
        return x.as_strided((*x.shape[:-rank], *self.taps, *self.counts), (*x.stride()[:-rank], *steps))


def _like(op: Any, *args: Any) -> Any:
    """PyTorch's check of the arguments, and its shapes."""
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    if not all(each.is_floating_point() and each.numel() for each in tensors):
        raise NotImplementedError
    if len({(each.dtype, each.device) for each in tensors}) > 1:
        found = ", ".join(f"{each.dtype} on {each.device}" for each in tensors)
        raise RuntimeError(f"the input, the weight and the bias must have one dtype and device, not {found}")
    return op(*(each.to("meta") if isinstance(each, torch.Tensor) else each for each in args))


def _columns(x: Any, windows: _Windows, groups: int) -> Any:
    return windows.patches(x).reshape(len(x), groups, -1, math.prod(windows.counts))


def _matrices(weight: Any, groups: int) -> Any:
    return weight.reshape(groups, len(weight) // groups, -1)


def _by_group(y: Any, groups: int) -> Any:
    return y.reshape(len(y), groups, y.shape[1] // groups, -1)


def _gathered(x: Any, weight: Any, windows: _Windows, groups: int) -> Any:
    return (_matrices(weight, groups) @ _columns(x, windows, groups)).reshape(len(x), -1, *windows.counts)


def _spread(y: Any, weight: Any, windows: _Windows, groups: int, sizes: Sequence[int]) -> Any:
    columns = _matrices(weight, groups).mT @ _by_group(y, groups)
    return windows.folded(columns.reshape(len(y), -1, *windows.taps, *windows.counts), sizes)


def _convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    like = _like(aten.convolution, x, weight, bias, *options)
    if like.shape[0] != len(x) or x.shape[1] != (len(weight) if transposed else weight.shape[1] * groups):
        raise NotImplementedError  # the CPU has the error
    windows = _Windows.of((x if transposed else like).shape[2:], weight.shape[2:], stride, padding, dilation)
    y = _spread(x, weight, windows, groups, like.shape[2:]) if transposed else _gathered(x, weight, windows, groups)
    return y if bias is None else y.add_(bias.reshape(y.shape[1], *[1] * (x.ndim - 2)))


def _convolution_backward(dy: Any, x: Any, weight: Any, bias_sizes: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, (wants_x, wants_weight, wants_bias) = options
    if not x.numel() or not dy.numel():
        raise NotImplementedError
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


def _averaging(x: Any, size: Any, stride: Any = (), padding: Any = (0,), *options: Any) -> tuple[_Windows, Any]:
    """The windows, and what each one's sum is divided by."""
    like = _like(aten.avg_pool2d, x, size, stride, padding, *options)
    _, counts_padding, divisor = options + (False, True, None)[len(options) :]
    windows, lengths = _Windows.of(like.shape[-2:], size, stride or size, padding, (1,)), []
    for length, taps, step, pad, _, count in zip(x.shape[-2:], *windows, strict=True):
        first, margin = torch.arange(count, device=x.device) * step - pad, pad * counts_padding
        lengths.append((first + taps).clamp(max=length + margin) - first.clamp(min=-margin))
    return windows, divisor or lengths[0][:, None] * lengths[1]


def _average_pool(x: Any, *options: Any) -> Any:
    windows, divisors = _averaging(x, *options)
    return (windows.patches(x).sum((-4, -3), dtype=torch.float32) / divisors).to(x.dtype).contiguous()


def _average_pool_backward(dy: Any, x: Any, *options: Any) -> Any:
    windows, divisors = _averaging(x, *options)
    shares = (dy / divisors)[..., None, None, :, :]
    return windows.folded(shares.expand(*dy.shape[:-2], *windows.taps, *windows.counts), x.shape[-2:])


def _max_pool(x: Any, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), *ceil_mode: bool) -> Any:
    like, _ = _like(aten.max_pool2d_with_indices, x, size, stride, padding, dilation, *ceil_mode)
    windows, lines = _Windows.of(like.shape[-2:], size, stride or size, padding, dilation), []
    # Each window's rows, and its columns. One that lies in the padding repeats the window's nearest real one.
    for length, taps, step, pad, gap, count in zip(x.shape[-2:], *windows, strict=True):
        if gap > length:
            raise NotImplementedError  # a window may hold nothing but padding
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
