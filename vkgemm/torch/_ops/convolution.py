"""Convolution and its gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm import Array
from vkgemm.torch._compat import Kernel
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import as_array, empty_strided, optional_array
from vkgemm.torch._dispatch.runners import ArrayFunction
from vkgemm.torch._dispatch.signatures import tensors_in
from vkgemm.torch._ops.functions import require_floats

Sizes = Sequence[int]
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _require_fit(
    x: Sizes, w: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, transposed: bool, extra: Sizes, groups: int
) -> None:
    """What PyTorch's meta kernel lets through. The CPU's kernel then names the mistake."""
    has_axes = 3 <= len(x) == len(w) <= 5 and all(len(each) in (1, len(x) - 2) for each in (stride, padding, dilation))
    require(has_axes and all(x[1:]) and all(w), "it has no axes or elements to convolve")
    require(
        min(*stride, *dilation, groups) > 0 <= min(*padding, *extra), "a step is not positive, or a padding negative"
    )
    require(x[1] == (w[0] if transposed else w[1] * groups) and w[0] % groups == 0, "its channels do not match")
    fields = zip(*(list(each) * (len(x) - 2) for each in (extra, stride, dilation)), strict=False)
    require(not transposed or all(more < max(steps) for more, *steps in fields), "its output padding is too large")


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> Tensor:
    tensors, steps = tensors_in((x, weight, bias)), (stride, padding, dilation, transposed, extra, groups)
    require(all(each.is_floating_point() for each in tensors), "it needs floats")
    if len({(each.dtype, each.device) for each in tensors}) > 1:
        found = ", ".join(f"{each.dtype} on {each.device}" for each in tensors)
        raise RuntimeError(f"the input, the weight and the bias must have one dtype and device, not {found}")
    _require_fit(x.shape, weight.shape, *steps)
    like = torch.ops.aten.convolution(x.to("meta"), weight.to("meta"), None, *steps)
    require(min(like.shape[1:]) > 0 and (bias is None or bias.shape == like.shape[1:2]), "its sizes do not match")
    # The other devices keep the channels last if either operand has them so. The meta kernel never does.
    order = _CHANNELS_LAST.get(x.ndim)
    if order and any(each.is_contiguous(memory_format=order) and not each.is_contiguous() for each in (x, weight)):
        like = like.contiguous(memory_format=order)
    y = empty_strided(like.shape, like.stride(), x.dtype, x.device)
    vg.conv(
        as_array(x),
        as_array(weight),
        bias=optional_array(bias),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transposed=transposed,
        output_padding=extra if transposed else 0,
        out=as_array(y),
    )
    return y


def _backward(
    dy: Array,
    x: Array,
    weight: Array,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
    wants: Sequence[bool],
) -> tuple[Array | None, ...]:
    require_floats(dy, x, weight)
    _require_fit(x.shape, weight.shape, stride, padding, dilation, transposed, extra, groups)

    def gradient(name: str) -> Array:
        found: Array = vg.conv_backward(
            dy,
            x,
            weight,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            transposed=transposed,
            output_padding=extra if transposed else 0,
            only=name,
        )
        return found

    gradients = (gradient(name) if is_wanted else None for name, is_wanted in zip(("x", "weight"), wants, strict=False))
    return *gradients, channel_sums(dy) if wants[2] else None


def channel_sums(image: Array) -> Array:
    """In float32. An image at a time, since all together would need a copy if the channels come first."""
    sums: Array = vg.sum(image, tuple(range(2, image.ndim)), dtype=vg.float32).sum(0)
    return sums


CONVOLUTION: dict[str, Kernel] = {"convolution": _convolution}
CONVOLUTION_BACKWARD: dict[str, ArrayFunction] = {"convolution_backward": _backward}
