"""The GGUF architectures that load. A row has a model type, the parts of its config, and the steps for its tensors."""

from typing import NamedTuple

from vkgemm._checkpoints import gguf_fields as fields
from vkgemm._checkpoints import gguf_steps as steps
from vkgemm._checkpoints.gguf_fields import (
    DENSE,
    ROUTED,
    SHARED,
    Part,
    fixed,
    has,
    heads,
    idle,
    numbers,
    only,
    rope,
    sizes,
    stack,
    widths,
    window,
    windows,
)
from vkgemm._checkpoints.gguf_steps import Step, norms_from_zero, rope_halves


class Architecture(NamedTuple):
    model_type: str  # of transformers
    parts: tuple[Part, ...]  # where two set one field, the later one holds
    steps: tuple[Step, ...] = ()

    def undoing(self, *steps: Step) -> "Architecture":
        return self._replace(steps=steps)


def _row(model_type: str, *parts: Part) -> Architecture:
    return Architecture(model_type, parts)


_RMS_EPSILON, _EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_CONTEXT = sizes(max_position_embeddings="context_length")
_DECODER = stack, _CONTEXT, sizes(num_attention_heads="attention.head_count")
_RMS = numbers(rms_norm_eps=_RMS_EPSILON)
_USUAL = *_DECODER, heads, _RMS
_FFN = sizes(intermediate_size="feed_forward_length")
_EXPERTS = sizes(num_experts="expert_count", num_experts_per_tok="expert_used_count")
_LOCAL_EXPERTS = sizes(num_local_experts="expert_count", num_experts_per_tok="expert_used_count")
_WITH_SHARED_EXPERT = _EXPERTS, widths(moe_intermediate_size=ROUTED, shared_expert_intermediate_size=SHARED)
_BIASES = has(attention_bias="attn_q.bias", mlp_bias="ffn_up.bias")
_QWEN_WINDOWS = windows(0, default=0), fields.window_switch
_FINAL_CAP = fields.soft_caps(final_logit_softcapping=0)
_SOFTMAX, _SIGMOID = only("expert_gating_func", 1), only("expert_gating_func", 2)
_GROUPED_SIGMOID = fields.grouped_experts, fields.normed_shares, _SIGMOID
_DENSE_LAYERS = fields.dense_layers("first_k_dense_replace")

# What several rows of one family share.
_MISTRAL = _row("mistral", *_USUAL, _FFN, rope, window).undoing(rope_halves)
_QWEN_3 = *_USUAL, _FFN, rope, *_QWEN_WINDOWS, has(attention_bias="attn_q.bias")
_QWEN_3_MOE = (
    *(*_USUAL, _EXPERTS, widths(moe_intermediate_size=ROUTED), fixed(norm_topk_prob=True)),
    *(rope, window, fields.window_switch),
)
_NO_PICTURES = idle("rope.dimension_sections", "n_deepstack_layers")  # in text, a token's three positions are equal
_QWEN_3_5_STEPS = norms_from_zero, steps.value_heads_by_key_head
_DEEPSEEK = *_DECODER, _RMS, _FFN, fields.latent_attention, fields.grouped_experts, _DENSE_LAYERS
_GRANITE = *_DECODER, _RMS, rope, fields.granite_scales, _BIASES
# A Granite 4 with no recurrent layer has their sizes all the same.
_GRANITE_ATTENTION = (
    *(heads, only("rope.scaling.finetuned", True)),
    idle("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"),
)
_GRANITE_MOE = *_GRANITE, *_GRANITE_ATTENTION, _FFN, _LOCAL_EXPERTS
_LFM_2 = *_DECODER, _FFN, numbers(norm_eps=_RMS_EPSILON), rope, fields.lfm_2_layers
_NEMOTRON_H = (
    *(_CONTEXT, sizes(hidden_size="embedding_length", num_attention_heads="attention.head_count")),
    *(fields.nemotron_h_layers, has(use_conv_bias="ssm_conv1d.bias", mlp_bias="ffn_up.bias")),
    sizes(conv_kernel="ssm.conv_kernel", ssm_state_size="ssm.state_size", n_groups="ssm.group_count"),
    idle("rope.dimension_count", "rope.freq_base"),  # it has no rope
)

ARCHITECTURES = {
    "llama": _row("llama", *_USUAL, _FFN, rope, _BIASES).undoing(rope_halves),
    "llama4": _row("llama4_text", *_USUAL, rope, fields.llama_4_layers),
    "mistral3": _MISTRAL,
    "smollm3": _row("smollm3", *_USUAL, _FFN, rope, _BIASES, fields.layers_with_rope).undoing(rope_halves),
    "qwen2": _row("qwen2", *_USUAL, _FFN, rope, *_QWEN_WINDOWS),
    "qwen2moe": _row("qwen2_moe", *_USUAL, *_WITH_SHARED_EXPERT, rope, *_QWEN_WINDOWS),
    "qwen3": _row("qwen3", *_QWEN_3),
    "qwen3moe": _row("qwen3_moe", *_QWEN_3_MOE),
    "qwen3vl": _row("qwen3", *_QWEN_3, _NO_PICTURES),
    "qwen3vlmoe": _row("qwen3_moe", *_QWEN_3_MOE, _NO_PICTURES),
    # The file, like Qwen3.5's model, has apart what Qwen3-Next's joins, and the parts may differ in format.
    "qwen3next": _row("qwen3_5_moe_text", *_USUAL, *_WITH_SHARED_EXPERT, fields.delta_rule_layers).undoing(
        norms_from_zero, steps.projections_by_kind
    ),
    "qwen35": _row("qwen3_5_text", *_USUAL, _FFN, fields.delta_rule_layers).undoing(*_QWEN_3_5_STEPS),
    "qwen35moe": _row("qwen3_5_moe_text", *_USUAL, *_WITH_SHARED_EXPERT, fields.delta_rule_layers).undoing(
        *_QWEN_3_5_STEPS
    ),
    "gemma2": _row(
        "gemma2",
        *(*_USUAL, _FFN, rope, windows(2, default=4096), fields.gemma_scale(46)),
        fields.soft_caps(attn_logit_softcapping=50.0, final_logit_softcapping=30.0),
    ).undoing(norms_from_zero),
    "gemma3": _row(
        "gemma3_text",
        *(*_USUAL, _FFN, fields.two_ropes(1e4), windows(6, default=0), fields.gemma_scale(62), _FINAL_CAP),
        fields.soft_caps(attn_logit_softcapping=0),
    ).undoing(norms_from_zero),
    "gemma4": _row(
        "gemma4_text",
        *_DECODER,
        _RMS,
        fields.gemma_4_layers,
        fields.two_ropes(1e4),
        windows(6, default=None),
        _FINAL_CAP,
    ).undoing(steps.unshared_keys_only),
    "phi3": _row("phi3", *_USUAL, _FFN, fields.partial_rope, window, fields.phi_3_context),
    "gpt-oss": _row(
        "gpt_oss", *_USUAL, _LOCAL_EXPERTS, widths(intermediate_size=ROUTED), rope, windows(2, default=None)
    ),
    "minimax-m2": _row(
        "minimax_m2",
        *(*_USUAL, _LOCAL_EXPERTS, widths(intermediate_size=ROUTED), fields.partial_rope),
        _SIGMOID,
    ),
    "deepseek2": _row("deepseek_v2", *_DEEPSEEK, _SOFTMAX, fixed(topk_method="group_limited_greedy")).undoing(
        steps.one_latent_projection
    ),
    "glm4moe": _row(
        "glm4_moe",
        *(*_USUAL, _FFN, fields.partial_rope, *_GROUPED_SIGMOID, _DENSE_LAYERS),
        has(attention_bias="attn_q.bias", use_qk_norm="attn_q_norm.weight"),
    ),
    "granite": _row("granite", *_GRANITE, *_GRANITE_ATTENTION, widths(intermediate_size=DENSE)).undoing(rope_halves),
    "granitemoe": _row("granitemoe", *_GRANITE_MOE).undoing(rope_halves),
    "granitehybrid": _row(
        "granitemoehybrid",
        *(*_GRANITE, _FFN, fields.granite_hybrid_layers, has(mamba_conv_bias="ssm_conv1d.bias")),
        sizes(mamba_d_conv="ssm.conv_kernel", mamba_d_state="ssm.state_size", mamba_n_groups="ssm.group_count"),
    ).undoing(rope_halves),
    "olmo2": _row("olmo2", *_USUAL, _FFN, rope),
    "lfm2": _row("lfm2", *_LFM_2),
    "lfm2moe": _row(
        "lfm2_moe",
        *(*_LFM_2, _EXPERTS, widths(moe_intermediate_size=ROUTED), fields.dense_layers("num_dense_layers")),
        *(_SIGMOID, has(use_expert_bias=fields.SCORE_BIAS)),
    ),
    "nemotron_h": _row("nemotron_h", *_NEMOTRON_H).undoing(rope_halves),
    "nemotron_h_moe": _row(
        "nemotron_h", *_NEMOTRON_H, *_GROUPED_SIGMOID, widths(moe_shared_expert_intermediate_size=SHARED)
    ).undoing(rope_halves),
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
    "nemotron": _row(
        "nemotron", *_DECODER, heads, _FFN, numbers(norm_eps=_EPSILON), fields.partial_rope, _BIASES
    ).undoing(norms_from_zero),
    "gpt2": _row("gpt2", *_DECODER, sizes(n_inner="feed_forward_length"), numbers(layer_norm_epsilon=_EPSILON)),
    "bloom": _row("bloom", stack, sizes(n_head="attention.head_count"), numbers(layer_norm_epsilon=_EPSILON)).undoing(
        steps.qkv_by_head
    ),
    "mamba": _row(
        "mamba",
        *(stack, _CONTEXT, numbers(layer_norm_epsilon=_RMS_EPSILON)),
        sizes(conv_kernel="ssm.conv_kernel", state_size="ssm.state_size", time_step_rank="ssm.time_step_rank"),
        sizes(intermediate_size="ssm.inner_size"),
    ),
}
# Other models that files give the same name. The first whose key is set, or whose tensor is there, replaces the row.
VARIANTS = {
    "llama": {
        "expert_count": _row("mixtral", *_USUAL, _FFN, _LOCAL_EXPERTS, rope, window).undoing(rope_halves),
        fields.WINDOW: _MISTRAL,
    },
    "mistral3": {
        fields.TEMPERATURE: _row("ministral3", *_USUAL, _FFN, fields.ministral_rope, window).undoing(rope_halves)
    },
    "deepseek2": {  # GLM-4.7-Flash is such a model too
        fields.SCORE_BIAS: _row("deepseek_v3", *_DEEPSEEK, *_GROUPED_SIGMOID).undoing(steps.one_latent_projection)
    },
    "granitemoe": {
        SHARED: _row("granitemoeshared", *_GRANITE_MOE, widths(shared_intermediate_size=SHARED)).undoing(rope_halves)
    },
    "olmo2": {fields.WINDOW: _row("olmo3", *_USUAL, _FFN, fields.two_ropes(None), windows(4, default=None))},
}
