"""Our attention and experts, as implementations that transformers' models can choose."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

import vkgemm as vg
from vkgemm.torch._compiler.recording import whole_step
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.torch._dispatch.dispatch_cache import run_shortcut
from vkgemm.torch._quantization.tensor import QuantizedTensor, weights_of
from vkgemm.transformers._state.slots import ON_DEVICE, Arrival, Reach

NAME = "vkgemm"


def implementations_for(model: Any) -> dict[str, str]:
    """A model that does not use the interface keeps its own attention, whose operators reach ours all the same."""
    return {"experts_implementation": NAME} | ({"attn_implementation": NAME} if model.is_backend_compatible() else {})


def _mask(*, q_offset: Any = 0, **options: Any) -> Any:
    """An odd mask fails a recording only where a layer uses it."""
    if q_offset is not ON_DEVICE:
        return sdpa_mask(q_offset=q_offset, **options)
    window, config = options.get("local_size"), options["config"]
    is_window = window and window == getattr(config, "sliding_window", None) and not options.get("use_vmap")
    is_causal = options["mask_function"] is causal_mask_function or is_window
    return Reach(window) if is_causal and not getattr(config, "attention_chunk_size", None) else ON_DEVICE


def _attention(module: Any, q: Any, k: Any, v: Any, attention_mask: Any, **options: Any) -> tuple[Any, None]:
    mask, scale, cap, sinks = (
        attention_mask,
        options.get("scaling"),
        options.pop("softcap", None),
        options.pop("s_aux", None),
    )
    if isinstance(k, Arrival):
        is_causal = options.get("is_causal") is not False and getattr(module, "is_causal", True)
        if v is not k or not isinstance(mask, Reach) or not is_causal or options.get("position_bias") is not None:
            raise NotImplementedError("its attention is not the usual causal one")
        return k.attend(q, scale, mask.window, cap, sinks), None
    if cap is None and sinks is None:
        return sdpa_attention_forward(module, q, k, v, mask, **options)[0], None
    k, v = (repeat_kv(each, q.shape[1] // k.shape[1]) for each in (k, v))
    logits = (q @ k.mT).float() * (scale or q.shape[3] ** -0.5)
    logits = (logits / cap).tanh() * cap if cap else logits
    if mask is None and q.shape[2] > 1 and getattr(module, "is_causal", True):
        mask = torch.ones(logits.shape[2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        logits = logits + mask if mask.is_floating_point() else logits.masked_fill(~mask, torch.finfo(logits.dtype).min)
    if sinks is not None:
        logits = torch.cat([logits, sinks.float()[:, None, None].expand(*logits.shape[:3], 1)], 3)
    weights = torch.nn.functional.dropout(logits.softmax(3)[..., : k.shape[2]], options.get("dropout", 0.0))
    return (weights.to(v.dtype) @ v).transpose(1, 2).contiguous(), None


def _experts(module: Any, x: Any, ids: Any, shares: Any) -> Any:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or module.has_post_expert_norm:
        return type(module).forward.__wrapped__(module, x, ids, shares)  # one expert at a time
    first = "gate_up_proj" if module.has_gate else "up_proj"
    hidden = _routed(module, first, x, ids, None)
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    return _routed(module, "down_proj", hidden, ids, shares)


def _routed(module: Any, name: str, x: Any, ids: Any, shares: Any) -> Any:
    weights = getattr(module, name)
    weights = weights.mT if module.is_transposed else weights
    if isinstance(weights, QuantizedTensor):
        weights = weights.decoded() if weights.is_transposed else weights.handle
    y = _moe_linear(x, weights, ids.int(), shares)
    if not module.has_bias:
        return y
    biases = getattr(module, f"{name}_bias")[ids]
    return y + (biases if shares is None else (biases * shares[..., None]).sum(1)).to(y.dtype)


@whole_step
def _moe_linear(*tensors: Any) -> Any:
    return run_shortcut(_plan_experts, *tensors)


def _plan_experts(x: Any, weights: Any, ids: Any, shares: Any) -> Any:
    experts = weights_of(weights) if weights.ndim == 1 else as_array(weights)
    return as_tensor(
        vg.moe_linear(as_array(x), experts, as_array(ids), weights=None if shares is None else as_array(shares))
    )


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
ExpertsInterface.register(NAME, _experts)
