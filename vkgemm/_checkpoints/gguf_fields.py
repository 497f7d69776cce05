"""The parts that the rows of `ARCHITECTURES` are made of. Each reads some of a config's fields from a GGUF file."""

from collections.abc import Callable

from vkgemm._checkpoints.errors import UnsupportedCheckpointError
from vkgemm._checkpoints.gguf_keys import Keys, Settings
from vkgemm._checkpoints.rope import head_size, rope_parameters, share

Part = Callable[[Keys], Settings]

WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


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
    """Flags, each set if the first layer has the tensor that it names."""
    return lambda keys: {field: f"blk.0.{name}" in keys.file for field, name in tensors.items()}


def widths(**tensors: str) -> Part:
    """Fields that are each the last axis of one of the first layer's tensors."""
    return lambda keys: {field: keys.shape(f"blk.0.{name}")[-1] for field, name in tensors.items()}


def soft_caps(**defaults: float) -> Part:
    """Caps on logits, whose keys have their fields' names. 0 is no cap."""
    return lambda keys: {name: keys.number(name, default) or None for name, default in defaults.items()}


def only(key: str, value: object) -> Part:
    """No field: the model knows one value of this key, and any other is refused."""

    def read(keys: Keys) -> Settings:
        keys.expect(key, value)
        return {}

    return read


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


def two_ropes(keys: Keys) -> Settings:
    """Layers with a sliding window have a base of their own, and no scaling."""
    keys.expect("rope.scaling.attn_factor", 1)  # which llama.cpp applies to both
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10000.0)}
    return {"rope_parameters": {"full_attention": _whole_rope(keys), "sliding_attention": local}}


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
            slides = [not step or (layer + 1) % step != 0 for layer in range(keys.size("block_count"))]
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
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in keys.file,
        "num_kv_shared_layers": keys.size("attention.shared_kv_layers", 0),
        "intermediate_size": ffn_widths[0],
        "use_double_wide_mlp": ffn_widths[-1] != ffn_widths[0],
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": keys.shape(table)[0],
        "enable_moe_block": experts > 0,
        "num_experts": experts or None,
        "top_k_experts": keys.size("expert_used_count") if experts else None,
        "moe_intermediate_size": keys.shape("blk.0.ffn_down_exps.weight")[-1] if experts else None,
    }


def qwen_3_5_layers(keys: Keys) -> Settings:
    """Qwen3.5 mixes attention with the gated delta rule. The file also counts the layers that predict ahead."""
    layers = keys.size("block_count") - keys.size("nextn_predict_layers", 0)
    period, value_heads = keys.size("full_attention_interval", 4), keys.size("ssm.time_step_rank")
    recurs = [(layer + 1) % period for layer in range(layers)]
    if keys.has_list("attention.recurrent_layers"):
        recurs = keys.per_layer("attention.recurrent_layers")[:layers]
    sections = keys.get("rope.dimension_sections")
    if not isinstance(sections, list):
        raise ValueError("its rope's sections are not a list")
    mrope = {"mrope_section": [each for each in sections if each], "mrope_interleaved": True}
    return {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
        "rope_parameters": _partial_rope(keys) | mrope,
    }


def lfm_2_layers(keys: Keys) -> Settings:
    """LFM2's layers with no KV heads are convolutions."""
    kv_heads = keys.per_layer("attention.head_count_kv")
    return {
        "num_key_value_heads": max(kv_heads),
        "head_dim": head_size(keys),
        "layer_types": ["full_attention" if each else "conv" for each in kv_heads],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": any(name.endswith("shortconv.in_proj.bias") for name in keys.file),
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
