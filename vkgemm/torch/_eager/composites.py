"""ATen's operators that PyTorch would break into steps, though one kernel of ours does the whole.

Each way here raises `UnsupportedError` for what the kernel does not take, and for mistakes, which PyTorch then names.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm.torch._compat import Kernel, allows_fused_attention, composite, is_transformed, operator
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import as_array, as_tensor, optional_array, require_computable, require_uniform
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, is_unwatched, run_cached
from vkgemm.torch._dispatch.registry import BOTH_SIDES_OF_AUTOGRAD, register_kernel
from vkgemm.torch._eager import training_attention
from vkgemm.torch._fused.attention import attention, require_attention
from vkgemm.torch._fused.cross_entropy import cross_entropy
from vkgemm.torch._fused.linear import linear
from vkgemm.torch._fused.norms import layer_norm, rms_norm
from vkgemm.torch._ops import channel_norms
from vkgemm.torch._quantization.tensor import QuantizedTensor

NO_REDUCTION, MEAN = 0, 1  # and then the sum
WATCHED = "a mode, a transform or a subclass must see its steps"


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    require(allows_fused_attention() and not is_transformed(), "it must store its scores")
    if dropout_p or (mask is not None and mask.requires_grad and torch.is_grad_enabled()):
        require(0 <= dropout_p < 1 and is_unwatched((q, k, v, mask)), WATCHED)
        require_attention(q, k, v, mask, is_causal, scale, enable_gqa)
        return training_attention.attention(q, k, v, mask, is_causal, scale, dropout_p)
    args = (q, k, v, mask, is_causal, scale, enable_gqa, is_exact_attention(q))
    return run_cached(checked_attention, *args) if can_bypass_autograd(args[:4]) else checked_attention(*args)


def is_exact_attention(q: Tensor) -> bool:
    # `set_float32_matmul_precision` sets this too, but its own getter raises once this has been set directly.
    return q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"


def checked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    gqa: bool,
    is_exact: bool,
) -> Tensor:
    require_attention(q, k, v, mask, is_causal, scale, gqa)
    return attention(q, k, v, mask, is_causal, scale, is_exact)[0]


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignored: int = -100,
    smoothing: float = 0,
) -> Tensor:
    require(weight is None and not smoothing and not is_transformed(), "it has class weights or label smoothing")
    require(
        logits.ndim == 2 and target.dtype == torch.int64 and target.shape == logits.shape[:1], "it has no class a row"
    )
    require_uniform(logits)
    require_computable(logits, target)
    losses, _ = cross_entropy(logits, target, ignored)
    if reduction != NO_REDUCTION:
        losses = losses.sum() / (target != ignored).sum() if reduction == MEAN else losses.sum()
    return losses.to(logits.dtype)


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: bool,
) -> Tensor:
    require(can_bypass_autograd((x, weight, bias)), WATCHED)
    return layer_norm(x, shape, weight, bias, eps)


def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *_: bool
) -> Tensor:
    require(can_bypass_autograd((x, weight, bias)), WATCHED)
    return run_cached(_normed, channel_norms.group_norm, x, (weight, bias), groups, eps)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *_: bool,
) -> Tensor:
    require(not training and mean is not None and variance is not None, "it finds its own statistics")
    require(can_bypass_autograd((x, weight, bias, mean, variance)), WATCHED)
    return run_cached(_normed, channel_norms.given_norm, x, (weight, bias, mean, variance), eps)


def _normed(norm: Callable[..., vg.Array], x: Tensor, by_channel: Sequence[Tensor | None], *numbers: float) -> Tensor:
    require_uniform(x, *by_channel)
    return as_tensor(norm(as_array(x), *map(optional_array, by_channel), *numbers))


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if weight is None or eps is None or weight.shape != tuple(shape):
        raise vg.UnsupportedError("it needs a weight of its shape, and an epsilon")
    require(is_unwatched((x, weight)), WATCHED)
    return rms_norm(x, weight, eps)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if type(weight) is not QuantizedTensor:
        require(is_unwatched((x, weight, bias)), WATCHED)
        return linear(x, weight, bias)
    if x.ndim > 2 and x.stride(-3) != x.stride(-2) * x.shape[-2] and not is_unwatched((x, bias)):
        # PyTorch's steps would take each matrix of such an x by itself, and so decode the weights.
        return torch.nn.functional.linear(x.flatten(0, -2), weight, bias).view(*x.shape[:-1], len(weight))
    require(is_unwatched((x, bias)) and not weight.requires_grad, WATCHED)
    require(x.dtype == weight.dtype and x.device == weight.device, "its operands differ in dtype or device")
    require(not weight.is_transposed, "its weights are stored as [k, n]")
    return linear(x, weight.handle, bias, weight.stored_shape[0], weight.format)


def _fused_or_in_steps(fused: Kernel, in_steps: Kernel, /, *args: object, **kwargs: object) -> object:
    try:
        return fused(*args, **kwargs)
    except vg.UnsupportedError:
        pass  # so that PyTorch's own error does not come chained to ours
    return in_steps(*args, **kwargs)


_COMPOSITES: dict[str, Kernel] = {
    "scaled_dot_product_attention": _attention,
    "cross_entropy_loss": _cross_entropy,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "rms_norm": _rms_norm,
    "linear": _linear,
}


def register_composites() -> None:
    for name, fused in _COMPOSITES.items():
        register_kernel(name, partial(_fused_or_in_steps, fused, composite(operator(name))), *BOTH_SIDES_OF_AUTOGRAD)
