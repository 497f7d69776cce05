"""`vkgemm::attention`: q `[b, hq, lq, d]` over k and v `[b, hkv, lk, ...]`, and each row's log-sum-exp."""

import math

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import as_array, as_tensor, optional_array, require_computable, require_uniform
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd
from vkgemm.torch._fused.operator import FusedOperator

MOST_HEAD_SIZE = 256  # which every device's shared memory holds, in both passes


def require_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None, enable_gqa: bool
) -> None:
    require_uniform(q, k, v)
    require_computable(q, mask)
    require(q.ndim == k.ndim == v.ndim == 4, "its operands do not have four axes")
    may_refuse = can_bypass_autograd((q, k, v))  # it runs at once, so the kernel itself can say what is too wide
    require(may_refuse or max(q.shape[3], v.shape[3]) <= MOST_HEAD_SIZE, f"a head is over {MOST_HEAD_SIZE}")
    has_groups = q.shape[1] == k.shape[1] or (enable_gqa and q.shape[1] % k.shape[1] == 0)
    fit = has_groups and q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3] and k.shape[:3] == v.shape[:3]
    require(fit, "its operands broadcast, or do not match")
    require(not isinstance(scale, float) or math.fabs(scale) < 1e38, "its scale is not finite")
    if mask is not None:
        require(not is_causal, "it has two masks")
        sizes = zip(reversed(mask.shape), (k.shape[2], *reversed(q.shape[:3])), strict=False)
        fits = 2 <= mask.ndim <= 4 and all(size == wanted or size == 1 for size, wanted in sizes)
        require(fits and mask.dtype in (torch.bool, torch.float32, q.dtype), "its mask does not match")


def _blank(x: Tensor, size: int) -> Tensor:
    """A result like x. Tokens come before heads in memory, as the layers on either side want them."""
    return x.new_empty(x.shape[0], x.shape[2], x.shape[1], size).transpose(1, 2)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    is_exact: bool,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The sinks get no gradient."""
    out = _blank(q, v.shape[3])
    _, lse = vg.attention(
        as_array(q),
        as_array(k),
        as_array(v),
        mask=optional_array(mask),
        causal="upper_left" if is_causal else False,
        scale=scale,
        qk_precision="float32" if is_exact else "float16",
        softcap=softcap,
        sinks=optional_array(sinks),
        path="plain" if is_exact else None,
        return_lse=True,
        out=as_array(out),
    )
    return out, as_tensor(lse)


def _backward(
    dy: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    is_exact: bool,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> list[Tensor]:
    gradients = vg.attention_backward(
        as_array(dy),
        as_array(q),
        as_array(k),
        as_array(v),
        as_array(out),
        as_array(lse),
        mask=optional_array(mask),
        causal="upper_left" if is_causal else False,
        scale=scale,
        qk_precision="float32" if is_exact else "float16",
        softcap=softcap,
        sinks=optional_array(sinks),
    )
    return [as_tensor(each).transpose(1, 2).contiguous().transpose(1, 2) for each in gradients]


attention = FusedOperator(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale, bool is_exact,"
    " float? softcap=None, Tensor? sinks=None) -> (Tensor, Tensor)",
    _forward,
    lambda q, k, v, *_: (_blank(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)),
)
attention.set_backward_kernel(_backward, lambda q, k, v, *_: [_blank(each, each.shape[3]) for each in (q, k, v)])
