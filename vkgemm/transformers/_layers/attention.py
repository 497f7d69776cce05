"""Attention and its mask: on the store inside a recorded step, and otherwise on the tensors that a cache gives."""

from contextlib import suppress
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

import vkgemm as vg
from vkgemm.torch._compat import NAME, allows_fused_attention
from vkgemm.torch._device.errors import require
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, is_unwatched
from vkgemm.torch._eager.composites import WATCHED, is_exact_attention
from vkgemm.torch._fused.attention import attention as fused_attention
from vkgemm.torch._fused.attention import require_attention
from vkgemm.transformers._compat.layers import causal_mask_function, repeat_kv, usual_attention, usual_mask
from vkgemm.transformers._layers.latent import attend_to_latent
from vkgemm.transformers._state.opaque import Opaque
from vkgemm.transformers._state.recorded import ON_DEVICE, CausalMask, PendingKV

_ODD_MASK = Opaque("its mask is not the usual causal one")


def mask(*, q_offset: object = 0, **options: object) -> object:
    """An odd mask fails a recording only where a layer uses it."""
    if q_offset is not ON_DEVICE:
        if options["q_length"] not in (1, options["kv_length"]):
            options["allow_is_causal_skip"] = False  # so that with no mask, the queries are always the last tokens
        return usual_mask(q_offset=q_offset, **options)
    window, config = cast(int | None, options.get("local_size")), options["config"]
    is_window = window and window == getattr(config, "sliding_window", None) and not options.get("use_vmap")
    is_causal = options["mask_function"] is causal_mask_function or is_window
    return CausalMask(window) if is_causal and not getattr(config, "attention_chunk_size", None) else _ODD_MASK


def attention(
    module: Module,
    q: Tensor,
    k: Tensor | PendingKV,
    v: Tensor | PendingKV,
    attention_mask: Tensor | CausalMask | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    dropout: float = 0.0,
    **others: object,
) -> tuple[Tensor, None]:
    """q is `[b, heads, tokens, d]`, and the result `[b, tokens, heads, dv]`. `s_aux` holds the sinks."""
    is_causal = bool(getattr(module, "is_causal", True)) if is_causal is None else is_causal
    if isinstance(k, PendingKV) or isinstance(v, PendingKV) or isinstance(attention_mask, Opaque):
        is_usual = isinstance(attention_mask, CausalMask) and is_causal and others.get("position_bias") is None
        require(isinstance(k, PendingKV) and v is k and is_usual, "its attention is not the usual causal one")
        window = cast(CausalMask, attention_mask).window
        if cast(PendingKV, k).is_latent:
            require(not (window or softcap) and s_aux is None, "its latent attention has a window, a cap or sinks")
            return attend_to_latent(module, q, cast(PendingKV, k), scaling or q.shape[3] ** -0.5), None
        return cast(PendingKV, k).attend(q, scaling, window, softcap, s_aux), None
    is_composed, queries, keys = softcap is not None or s_aux is not None, q.shape[2], k.shape[2]
    # SDPA would take fewer queries for the first tokens. Gemma 4 drops those before the layers that share keys.
    is_causal = is_causal and attention_mask is None and queries > 1
    if is_causal and queries < keys:
        attention_mask, is_causal = _causal_mask(q, k), False
    if not is_composed:
        options = {"scaling": scaling, "is_causal": is_causal, "dropout": dropout, **others}
        return usual_attention(module, q, k, v, attention_mask, **options)[0], None
    scale = scaling or q.shape[3] ** -0.5
    with suppress(vg.UnsupportedError):
        require(not dropout, "it has dropout")
        return _fused(q, k, v, attention_mask, is_causal, scale, softcap, s_aux), None
    return _in_steps(q, k, v, _causal_mask(q, k) if is_causal else attention_mask, scale, softcap, s_aux, dropout), None


def _causal_mask(q: Tensor, k: Tensor) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    return torch.ones((1, 1, queries, keys), dtype=torch.bool, device=q.device).tril(keys - queries)


def _fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """For a soft cap or sinks, which `scaled_dot_product_attention` lacks."""
    require(not torch.compiler.is_compiling(), WATCHED)
    require(allows_fused_attention() and is_unwatched((q, k, v, mask)) and can_bypass_autograd([mask]), WATCHED)
    if torch.is_autocast_enabled(NAME):
        q, k, v = (each.to(torch.get_autocast_dtype(NAME)) for each in (q, k, v))
    require_attention(q, k, v, mask, is_causal, scale, enable_gqa=True)
    fixed = None if sinks is None else sinks.detach()
    y, lse = fused_attention(q, k, v, mask, is_causal, scale, is_exact_attention(q), cap or None, fixed)
    if sinks is not None and not can_bypass_autograd([sinks]):
        # The factor is 1, and its derivative is minus the sink's weight, as is that of each key's share.
        weights = (sinks.detach()[:, None] - lse).exp()
        y = y * (1 - weights * (sinks - sinks.detach())[:, None])[..., None].to(y.dtype)
    return y.transpose(1, 2).contiguous()


def _in_steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    """The same with its scores stored."""
    k, v = (repeat_kv(each, q.shape[1] // k.shape[1]) for each in (k, v))
    logits = (q @ k.mT).float() * scale
    logits = (logits / cap).tanh() * cap if cap else logits
    if mask is not None:
        logits = logits + mask if mask.is_floating_point() else logits.masked_fill(~mask, torch.finfo(logits.dtype).min)
    if sinks is not None:
        logits = torch.cat([logits, sinks.float()[:, None, None].expand(*logits.shape[:3], 1)], 3)
    weights = torch.nn.functional.dropout(logits.softmax(3)[..., : k.shape[2]], dropout)
    return (weights.to(v.dtype) @ v).transpose(1, 2).contiguous()
