"""The GGUF architectures that load. Each row names a model type of transformers, and the parts of its config."""

from typing import NamedTuple

from vkgemm._checkpoints import gguf_fields as fields
from vkgemm._checkpoints.gguf_fields import Part, fixed, has, heads, numbers, only, rope, sizes, widths, window, windows


class Architecture(NamedTuple):
    model_type: str
    parts: tuple[Part, ...]  # where two set one field, the later one holds


def _row(model_type: str, *parts: Part) -> Architecture:
    return Architecture(model_type, parts)


_RMS_EPSILON, _EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_STACK = sizes(hidden_size="embedding_length", num_hidden_layers="block_count")
_CONTEXT = sizes(max_position_embeddings="context_length")
_DECODER = _STACK, _CONTEXT, sizes(num_attention_heads="attention.head_count")
_RMS = numbers(rms_norm_eps=_RMS_EPSILON)
_USUAL = *_DECODER, heads, _RMS
_FFN = sizes(intermediate_size="feed_forward_length")
_EXPERTS = sizes(num_experts="expert_count", num_experts_per_tok="expert_used_count")
_LOCAL_EXPERTS = sizes(num_local_experts="expert_count", num_experts_per_tok="expert_used_count")
_ROUTED, _SHARED = "ffn_down_exps.weight", "ffn_down_shexp.weight"
_WITH_SHARED_EXPERT = _EXPERTS, widths(moe_intermediate_size=_ROUTED, shared_expert_intermediate_size=_SHARED)
_BIASES = has(attention_bias="attn_q.bias", mlp_bias="ffn_up.bias")
_QWEN_WINDOWS = windows(0, default=0), fields.window_switch
_FINAL_CAP = fields.soft_caps(final_logit_softcapping=0)

ARCHITECTURES = {
    "llama": _row("llama", *_USUAL, _FFN, rope, _BIASES),
    "qwen2": _row("qwen2", *_USUAL, _FFN, rope, *_QWEN_WINDOWS),
    "qwen2moe": _row("qwen2_moe", *_USUAL, *_WITH_SHARED_EXPERT, rope, *_QWEN_WINDOWS),
    "qwen3": _row("qwen3", *_USUAL, _FFN, rope, *_QWEN_WINDOWS, has(attention_bias="attn_q.bias")),
    "qwen3moe": _row(
        "qwen3_moe",
        *(*_USUAL, _EXPERTS, widths(moe_intermediate_size=_ROUTED), fixed(norm_topk_prob=True)),
        *(rope, window, fields.window_switch),
    ),
    "qwen35": _row("qwen3_5_text", *_USUAL, _FFN, fields.qwen_3_5_layers),
    "qwen35moe": _row("qwen3_5_moe_text", *_USUAL, *_WITH_SHARED_EXPERT, fields.qwen_3_5_layers),
    "gemma2": _row(
        "gemma2",
        *(*_USUAL, _FFN, rope, windows(2, default=4096), fields.gemma_scale(46)),
        fields.soft_caps(attn_logit_softcapping=50.0, final_logit_softcapping=30.0),
    ),
    "gemma3": _row(
        "gemma3_text",
        *(*_USUAL, _FFN, fields.two_ropes, windows(6, default=0), fields.gemma_scale(62), _FINAL_CAP),
        fields.soft_caps(attn_logit_softcapping=0),
    ),
    "gemma4": _row(
        "gemma4_text", *_DECODER, _RMS, fields.gemma_4_layers, fields.two_ropes, windows(6, default=None), _FINAL_CAP
    ),
    "phi3": _row("phi3", *_USUAL, _FFN, fields.partial_rope, window, fields.phi_3_context),
    "gpt-oss": _row(
        "gpt_oss", *_USUAL, _LOCAL_EXPERTS, widths(intermediate_size=_ROUTED), rope, windows(2, default=None)
    ),
    "minimax-m2": _row(
        "minimax_m2",
        *(*_USUAL, _LOCAL_EXPERTS, widths(intermediate_size=_ROUTED), fields.partial_rope),
        only("expert_gating_func", 2),  # the sigmoid
    ),
    "lfm2": _row("lfm2", *_DECODER, _FFN, numbers(norm_eps=_RMS_EPSILON), rope, fields.lfm_2_layers),
    "falcon": _row(
        "falcon",
        *(*_DECODER, fields.one_kv_head, rope, numbers(layer_norm_epsilon=_EPSILON)),
        sizes(ffn_hidden_size="feed_forward_length", num_kv_heads="attention.head_count_kv"),
    ),
    "stablelm": _row(
        "stablelm",
        *(*_DECODER, heads, _FFN, numbers(layer_norm_eps=_EPSILON), fields.partial_rope, fields.parallel_residual),
        has(use_qkv_bias="attn_q.bias", qk_layernorm="attn_q_norm.weight"),
    ),
    "starcoder2": _row("starcoder2", *_DECODER, heads, _FFN, numbers(norm_epsilon=_EPSILON), rope, window),
    "nemotron": _row("nemotron", *_DECODER, heads, _FFN, numbers(norm_eps=_EPSILON), fields.partial_rope, _BIASES),
    "gpt2": _row("gpt2", *_DECODER, sizes(n_inner="feed_forward_length"), numbers(layer_norm_epsilon=_EPSILON)),
    "bloom": _row("bloom", _STACK, sizes(n_head="attention.head_count"), numbers(layer_norm_epsilon=_EPSILON)),
    "mamba": _row(
        "mamba",
        *(_STACK, _CONTEXT, numbers(layer_norm_epsilon=_RMS_EPSILON)),
        sizes(conv_kernel="ssm.conv_kernel", state_size="ssm.state_size", time_step_rank="ssm.time_step_rank"),
        sizes(intermediate_size="ssm.inner_size"),
    ),
}
# Other models that files give the same name. The first whose key is set takes the place of the row above.
VARIANTS = {
    "llama": {
        "expert_count": _row("mixtral", *_USUAL, _FFN, _LOCAL_EXPERTS, rope, window),
        fields.WINDOW: _row("mistral", *_USUAL, _FFN, rope, window),
    },
}
