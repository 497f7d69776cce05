"""The parts that the rows of `ARCHITECTURES` are made of. Each reads some of a config's fields from a GGUF file."""

from collections.abc import Callable

from vkgemm._checkpoints.errors import UnsupportedCheckpointError
from vkgemm._checkpoints.gguf_keys import Keys, Settings
from vkgemm._checkpoints.rope import gain_of_yarn, head_size, rope_parameters, share

Part = Callable[[Keys], Settings]

WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
ROUTED, SHARED, DENSE = "ffn_down_exps.weight", "ffn_down_shexp.weight", "ffn_down.weight"
SCORE_BIAS, TEMPERATURE = "exp_probs_b.bias", "attention.temperature_scale"
_YARN_STRENGTH = "rope.scaling.yarn_log_multiplier"


def fixed(**values: object) -> Part:
    """What llama.cpp knows of an architecture, and so no key states."""
    return lambda keys: values


def sizes(**names: str) -> Part:
    """Fields that are positive integers, each from the key that it names."""
    return lambda keys: {field: keys.size(key) for field, key in names.items()}


def numbers(**names: str) -> Part:
    """Fields that are positive numbers, each from the key that it names."""
    return lambda keys: {field: keys.number(key) for field, key in names.items()}


def has(**tensors: str) -> Part:
    """Flags, each set if a layer has the tensor that it names."""
    return lambda keys: {field: bool(keys.in_a_layer(name)) for field, name in tensors.items()}


def widths(**tensors: str) -> Part:
    """Fields that are each the last axis of one of a layer's tensors."""
    return lambda keys: {field: keys.width(name) for field, name in tensors.items()}


def soft_caps(**defaults: float) -> Part:
    """Caps on logits, whose keys have their fields' names. 0 is no cap."""
    return lambda keys: {name: keys.number(name, default) or None for name, default in defaults.items()}


def only(key: str, value: object) -> Part:
    """No field: the model knows one value of this key, and any other is refused."""

    def read(keys: Keys) -> Settings:
        keys.expect(key, value)
        return {}

    return read


def idle(*names: str) -> Part:
    """No field: the converter writes these keys, but they change nothing in this model's text."""

    def read(keys: Keys) -> Settings:
        for name in names:
            keys.get(name, 0)
        return {}

    return read


def stack(keys: Keys) -> Settings:
    return {"hidden_size": keys.size("embedding_length"), "num_hidden_layers": keys.layers}


def heads(keys: Keys) -> Settings:
    kv_heads = keys.size("attention.head_count_kv", keys.size("attention.head_count"))
    return {"num_key_value_heads": kv_heads, "head_dim": head_size(keys)}


def rope(keys: Keys) -> Settings:
    """A rope that turns the whole of each head, and is the same in every layer."""
    parameters = _whole_rope(keys)
    keys.expect("rope.freq_base_swa", parameters["rope_theta"])
    return {"rope_parameters": parameters}


def partial_rope(keys: Keys) -> Settings:
    """A rope that may turn only the first values of each head."""
    return {"rope_parameters": _partial_rope(keys)}


def two_ropes(local_base: float | None) -> Part:
    """Layers with a sliding window have no scaling. `local_base` is theirs by default, and None is the others'."""

    def read(keys: Keys) -> Settings:
        keys.expect("rope.scaling.attn_factor", 1)  # which llama.cpp applies to both
        base = keys.number("rope.freq_base_swa", local_base or keys.number("rope.freq_base", 10000.0))
        local = {"rope_type": "default", "rope_theta": base}
        return {"rope_parameters": {"full_attention": _whole_rope(keys), "sliding_attention": local}}

    return read


def layers_with_rope(keys: Keys) -> Settings:
    """Those that the file lists, or else all but every fourth. Despite the field's name, 1 means a rope."""
    if keys.has_list("attention.rope_pattern"):
        return {"no_rope_layers": list(map(int, keys.per_layer("attention.rope_pattern")))}
    return {"no_rope_layers": [int(layer % 4 != 3) for layer in range(keys.layers)]}


def window(keys: Keys) -> Settings:
    """A sliding window in every layer, or in none."""
    return {"sliding_window": keys.size(WINDOW, 0) or None}


def windows(period: int, default: int | None) -> Part:
    """A sliding window in the layers that the file lists, or else in all but the last of every `period`.

    A period of 0 means every layer. `default` is the window of a file that states none, and 0 is no window.
    """

    def read(keys: Keys) -> Settings:
        if keys.has_list(_PATTERN):
            slides = keys.per_layer(_PATTERN)
        else:
            step = keys.per_layer(_PATTERN, period)[0]
            slides = [not step or (layer + 1) % step != 0 for layer in range(keys.layers)]
        size = keys.size(WINDOW, default)
        kinds = ["sliding_attention" if size and slide else "full_attention" for slide in slides]
        return {"layer_types": kinds, "sliding_window": size} if size else {"layer_types": kinds}

    return read


def window_switch(keys: Keys) -> Settings:
    """Qwen's configs drop their window unless this is set."""
    return {"use_sliding_window": keys.size(WINDOW, 0) > 0}


def gemma_scale(layers_of_27b: int) -> Part:
    """What scales Gemma's attention logits. No key states it, so llama.cpp tells the one odd model by its layers."""

    def read(keys: Keys) -> Settings:
        per_head = keys.size("embedding_length") // keys.size("attention.head_count")
        return {"query_pre_attn_scalar": per_head if keys.size("block_count") == layers_of_27b else head_size(keys)}

    return read


def gemma_4_layers(keys: Keys) -> Settings:
    """Gemma 4's sliding and full layers differ in head size, and can differ in KV heads."""
    slides, local_head = keys.per_layer(_PATTERN), keys.size("attention.key_length_swa")
    if slides[-1] or not any(slides) or not keys.has_list(_PATTERN):
        raise UnsupportedCheckpointError("a Gemma 4 model must list its sliding layers, and end with a full one")
    sliding, full = slides.index(True), slides.index(False)
    kv_heads = keys.per_layer("attention.head_count_kv", keys.size("attention.head_count"))
    ffn_widths, experts = keys.per_layer("feed_forward_length"), keys.size("expert_count", 0)
    keys.expect("rope.dimension_count_swa", local_head)
    table = "per_layer_token_embd.weight" if "per_layer_token_embd.weight" in keys.file else "token_embd.weight"
    return {
        "head_dim": local_head,
        "global_head_dim": head_size(keys),
        "num_key_value_heads": kv_heads[sliding],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": not any(f"blk.{full}.attn_{part}.weight" in keys.file for part in ("v", "qkv")),
        "num_kv_shared_layers": keys.size("attention.shared_kv_layers", 0),
        "intermediate_size": ffn_widths[0],
        "use_double_wide_mlp": ffn_widths[-1] != ffn_widths[0],
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": keys.shape(table)[0],
        "enable_moe_block": experts > 0,
        "num_experts": experts or None,
        "top_k_experts": keys.size("expert_used_count") if experts else None,
        "moe_intermediate_size": keys.width(ROUTED) if experts else None,
    }


def delta_rule_layers(keys: Keys) -> Settings:
    """Qwen3.5 and Qwen3-Next mix attention with the gated delta rule."""
    period, value_heads = keys.size("full_attention_interval", 4), keys.size("ssm.time_step_rank")
    recurs = [(layer + 1) % period for layer in range(keys.layers)]
    if keys.has_list("attention.recurrent_layers"):
        recurs = keys.per_layer("attention.recurrent_layers")
    # With no sections, the position in the text turns every pair.
    sections = keys.get("rope.dimension_sections", [keys.size("rope.dimension_count", head_size(keys)) // 2, 0, 0])
    if not isinstance(sections, list):
        raise ValueError("its rope's sections are not a list")
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
        "rope_parameters": _partial_rope(keys) | {"mrope_section": sections[:3], "mrope_interleaved": True},
    }


def latent_attention(keys: Keys) -> Settings:
    """DeepSeek's, whose YaRN scales all of a head's logit, and not only the part that turns."""
    rotated, size = keys.size("rope.dimension_count"), keys.size("attention.key_length_mla", head_size(keys))
    parameters = rope_parameters(keys, rotated)
    if parameters["rope_type"] == "yarn" and (strength := keys.number(_YARN_STRENGTH, 0)):
        gain = keys.number("rope.scaling.attn_factor", 1.0)
        parameters |= {"mscale": 10 * strength, "mscale_all_dim": 10 * strength, "attention_factor": gain}
    return {
        "num_key_value_heads": keys.size("attention.head_count"),
        "q_lora_rank": keys.size("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": size - rotated,
        "v_head_dim": keys.size("attention.value_length_mla", 0) or keys.size("attention.value_length"),
        "rope_parameters": parameters,
    }


def grouped_experts(keys: Keys) -> Settings:
    """DeepSeek's router, which picks groups of experts first, and the experts that every token has."""
    return {
        "n_routed_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.width(ROUTED),
        "n_shared_experts": keys.size("expert_shared_count"),
        "n_group": keys.size("expert_group_count", 0) or 1,
        "topk_group": keys.size("expert_group_used_count", 0) or 1,
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
    }


def normed_shares(keys: Keys) -> Settings:
    """Whether the chosen experts' shares are scaled to a sum of 1."""
    return {"norm_topk_prob": bool(keys.get("expert_weights_norm", False))}


def dense_layers(field: str) -> Part:
    """How many layers come before the first with experts."""
    return lambda keys: {field: keys.size("leading_dense_block_count", 0)}


def ministral_rope(keys: Keys) -> Settings:
    """Queries grow with their position, by a step for each original context, in place of YaRN's own gain."""
    parameters = _whole_rope(keys)
    if parameters["rope_type"] == "yarn":
        gain, factor = keys.number("rope.scaling.attn_factor", 1.0), keys.number("rope.scaling.factor")
        strength = keys.number(_YARN_STRENGTH, 0)
        parameters["attention_factor"] = gain * gain_of_yarn(factor) / gain_of_yarn(factor, strength)
    original = keys.size("rope.scaling.original_context_length")
    growth = {"llama_4_scaling_beta": keys.number(TEMPERATURE, 0), "original_max_position_embeddings": original}
    return {"rope_parameters": parameters | growth}


def llama_4_layers(keys: Keys) -> Settings:
    """No key states Llama 4's chunks or its norm of q and k, so these are llama.cpp's rules. A window of 0 is none."""
    experts, step = keys.size("expert_count", 0), keys.size("interleave_moe_layer_step", 0)
    settings: Settings = {
        "intermediate_size_mlp": keys.size("feed_forward_length"),
        "num_local_experts": experts,
        "num_experts_per_tok": keys.size("expert_used_count", 0),
        "moe_layers": list(range(step - 1, keys.layers, step)) if step else [],
        "use_qk_norm": experts != 128,
    }
    if step:
        settings["intermediate_size"] = keys.width(ROUTED)
    if keys.get(WINDOW, 8192) != 0:
        keys.expect(WINDOW, 8192)
        return settings | layers_with_rope(keys)
    ropes = list(map(int, keys.per_layer("attention.rope_pattern", 1)))
    kinds = ["full_attention"] * keys.layers
    return settings | {"no_rope_layers": ropes, "layer_types": kinds, "attn_temperature_tuning": False}


def granite_scales(keys: Keys) -> Settings:
    return {
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "attention_multiplier": keys.number("attention.scale", 0) or head_size(keys) ** -0.5,
        "logits_scaling": keys.number("logit_scale", 0) or 1.0,
    }


def granite_hybrid_layers(keys: Keys) -> Settings:
    """Layers with no KV heads are Mamba-2. The converter uses `rope.scaling.finetuned` as the switch of the rope."""
    kv_heads, experts = keys.per_layer("attention.head_count_kv"), keys.size("expert_count", 0)
    inner, mamba_heads = keys.size("ssm.inner_size"), keys.size("ssm.time_step_rank")
    return {
        "layer_types": ["full_attention" if each else "linear_attention" for each in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": experts,
        "num_experts_per_tok": keys.size("expert_used_count", 0),
        "shared_intermediate_size": keys.width(SHARED if experts else DENSE),
        "mamba_expand": inner // keys.size("embedding_length"),
        "mamba_n_heads": mamba_heads,
        "mamba_d_head": inner // mamba_heads,
    }


def nemotron_h_layers(keys: Keys) -> Settings:
    """Each layer is one of attention, a feed-forward network and Mamba-2, which has the sizes of neither."""
    kv_heads, ffn_widths = keys.per_layer("attention.head_count_kv"), keys.per_layer("feed_forward_length")
    ffn, mamba_heads = "moe" if keys.in_a_layer(ROUTED) else "mlp", keys.size("ssm.time_step_rank")
    kinds = [ffn if width else "linear_attention" for width in ffn_widths]
    epsilon = keys.number("attention.layer_norm_rms_epsilon", 0) or keys.number("attention.layer_norm_epsilon")
    return {
        "layers_block_type": ["full_attention" if each else kind for each, kind in zip(kv_heads, kinds, strict=True)],
        "num_key_value_heads": max(kv_heads),
        "head_dim": head_size(keys),
        "intermediate_size": max(ffn_widths),
        "layer_norm_epsilon": epsilon,
        "mamba_num_heads": mamba_heads,
        "mamba_head_dim": keys.size("ssm.inner_size") // mamba_heads,
        "moe_latent_size": keys.size("moe_latent_size", 0) or None,
    }


def lfm_2_layers(keys: Keys) -> Settings:
    """LFM2's layers with no KV heads are convolutions."""
    kv_heads = keys.per_layer("attention.head_count_kv")
    return {
        "num_key_value_heads": max(kv_heads),
        "head_dim": head_size(keys),
        "layer_types": ["full_attention" if each else "conv" for each in kv_heads],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": bool(keys.in_a_layer("shortconv.in_proj.bias")),
        "block_auto_adjust_ff_dim": False,  # the file has the final width
    }


def phi_3_context(keys: Keys) -> Settings:
    """Phi-3's config overrides its rope's original context with its own."""
    original = keys.size("rope.scaling.original_context_length", 0) or keys.size("context_length")
    return {"original_max_position_embeddings": original}


def parallel_residual(keys: Keys) -> Settings:
    """StableLM has a key for this, but its converter may write it wrongly, and llama.cpp goes by the norms."""
    return {"use_parallel_residual": "blk.0.ffn_norm.weight" not in keys.file}


def one_kv_head(keys: Keys) -> Settings:
    """No field: the converter reorders the rows of any other Falcon."""
    if "blk.0.attn_norm_2.weight" in keys.file or keys.size("attention.head_count_kv", 0) != 1:
        raise UnsupportedCheckpointError("only the Falcon models that have one KV head are supported")
    return {}


def _whole_rope(keys: Keys) -> Settings:
    size = head_size(keys)
    if (rotated := keys.size("rope.dimension_count", size)) != size:
        raise UnsupportedCheckpointError(f"its model cannot turn only {rotated} of a head's {size} values")
    return rope_parameters(keys, size)


def _partial_rope(keys: Keys) -> Settings:
    size = head_size(keys)
    rotated = keys.size("rope.dimension_count", size)
    return {"partial_rotary_factor": share(rotated, size), **rope_parameters(keys, rotated)}
