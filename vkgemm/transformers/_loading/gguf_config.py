"""A transformers config from a GGUF file's metadata.

transformers' tables name most keys. Its own reader takes seconds over a vocabulary, sees one shard, and drops the keys
that those tables lack. Here a key either reaches the config, or is known to change nothing, or is refused.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.integrations.ggml import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config

from vkgemm._weights.gguf.messages import about, quote
from vkgemm._weights.gguf.model import GGUFModel, load_gguf
from vkgemm._weights.gguf.vocabulary import stop_ids
from vkgemm.transformers._loading.gguf_keys import Keys
from vkgemm.transformers._loading.gguf_rope import rope_parameters

Settings = dict[str, Any]

SPELLINGS = {"qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe", "gpt-oss": "gpt_oss", "minimax-m2": "minimax_m2"}
WITHOUT_ROPE = ("gpt2", "bloom", "mamba")
# Those that transformers reads as causal models.
ARCHITECTURES = (
    *("llama", "qwen2", "qwen3", "phi3", "gemma2", "gemma3", "gemma4", "falcon", "stablelm", "starcoder2", "nemotron"),
    *(*WITHOUT_ROPE, *SPELLINGS, *GGUF_CONFIG_ARCHS),
)
# Keys that transformers' tables drop. Each sets those of its fields that the config has.
MORE_KEYS = {
    "context_length": ("n_positions",),
    "feed_forward_length": ("n_inner", "ffn_hidden_size"),
    "attention.head_count_kv": ("num_kv_heads",),
    "attention.layer_norm_epsilon": ("layer_norm_epsilon", "norm_eps"),
    "attention.shared_kv_layers": ("num_kv_shared_layers",),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input",),
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
}


def config_of(path: Path) -> Any:
    """Its `rope_parameters` state the file's `rope_*.weight` tensors too, so the model's rope needs no mending."""
    file = load_gguf(path)
    try:
        return AutoConfig.for_model(**_settings(file))
    except KeyError as error:
        raise ValueError(about(Path(path), f"it lacks {error}")) from None
    except Exception as error:  # a config's own checks raise classes of the hub's, and quote the file as it is
        cause = "".join(filter(str.isprintable, " ".join(str(error).split())))
        raise ValueError(about(Path(path), cause)) from None


def _settings(file: GGUFModel) -> Settings:
    keys = Keys(file.metadata)
    if keys.architecture not in ARCHITECTURES:
        known = ", ".join(sorted(ARCHITECTURES))
        raise ValueError(f"the architecture {quote(keys.architecture)} is not supported; these are: {known}")
    if keys.size("block_count") > len(file):
        raise ValueError(f"its {len(file)} tensors are too few for {keys.size('block_count')} layers")
    is_new = keys.architecture in GGUF_CONFIG_ARCHS
    settings: Settings = get_gguf_config(keys, tuple(file)) if is_new else _from_tables(keys)
    if keys.architecture not in WITHOUT_ROPE:
        settings |= _attention(keys, file, settings)
    settings |= _particulars(keys, file, settings)
    keys.refuse_unread(settings["model_type"])
    vocabulary, stops = file["token_embd.weight"].shape[0], stop_ids(file.metadata)
    for field, key in ("bos_token_id", "bos_token_id"), ("pad_token_id", "padding_token_id"):
        id = keys.get(f"tokenizer.ggml.{key}", -1)
        settings[field] = id if 0 <= id < vocabulary else None
    settings["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
    return settings | {"vocab_size": vocabulary, "tie_word_embeddings": "output.weight" not in file}


def _from_tables(keys: Keys) -> Settings:
    name = model_type = SPELLINGS.get(keys.architecture, keys.architecture)
    if name in ("gemma3", "gemma4"):
        model_type += "_text"
    elif name == "llama" and keys.own("expert_count"):
        model_type = "mixtral"
    elif name == "llama" and keys.own("attention.sliding_window"):
        model_type = "mistral"
    settings = {"model_type": model_type, **GGUF_CONFIG_DEFAULTS_MAPPING.get(name, {})}
    fields = CONFIG_MAPPING[model_type].__dataclass_fields__
    pairs = [(key, field) for key, field in GGUF_CONFIG_MAPPING[name].items() if field and not key.startswith("rope.")]
    pairs += [(key, field) for key, names in MORE_KEYS.items() for field in names if field in fields]
    for key, field in pairs:
        value = keys.own(key)
        if isinstance(value, list) and name != "gemma4":
            raise ValueError(f"{keys.architecture}.{key} differs from layer to layer, which is not supported")
        if value is not None:
            settings[field] = value
    # Left out, these would be the values of whichever model gave the config its defaults.
    keys.size("embedding_length")
    if keys.own("attention.layer_norm_rms_epsilon", keys.own("attention.layer_norm_epsilon")) is None:
        raise ValueError("it lacks the epsilon of its norms")
    if "num_key_value_heads" in fields:
        settings.setdefault("num_key_value_heads", keys.size("attention.head_count"))
    return settings


def _attention(keys: Keys, file: GGUFModel, settings: Settings) -> Settings:
    model_type = settings["model_type"]
    fields = CONFIG_MAPPING[model_type].__dataclass_fields__
    usual_size = keys.size("embedding_length") // keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", usual_size)
    rotated = keys.size("rope.dimension_count", head_size)
    more: Settings = {"head_dim": head_size} if "head_dim" in fields or head_size != usual_size else {}
    rope = settings.get("rope_parameters", {}) | rope_parameters(keys, file, rotated)
    if model_type.startswith(("phi3", "stablelm", "nemotron", "minimax", "qwen3_5")):
        part = rotated / head_size  # which transformers multiplies back and rounds down
        rope["partial_rotary_factor"] = part if int(head_size * part) == rotated else math.nextafter(part, 1)
    elif rotated != head_size:
        raise ValueError(f"transformers' {model_type} model cannot turn only {rotated} of a head's {head_size} values")
    if keys.architecture in ("gemma3", "gemma4"):
        local = {"rope_type": "default", "rope_theta": keys.own("rope.freq_base_swa", 10000.0)}
        rope = {"full_attention": rope, "sliding_attention": local}
    if "sliding_window" in fields:
        window = keys.own("attention.sliding_window") or None
        if window or not model_type.startswith(("gemma", "gpt_oss")):  # these always have one
            more["sliding_window"] = window
        if window and "use_sliding_window" in fields:
            more |= {"use_sliding_window": True, "layer_types": ["sliding_attention"] * keys.size("block_count")}
    return more | {"rope_parameters": rope}


def _particulars(keys: Keys, file: GGUFModel, settings: Settings) -> Settings:
    """What llama.cpp takes from the tensors, or knows of an architecture, and so no key states."""

    def has(name: str) -> bool:
        return f"blk.0.{name}" in file

    def width(name: str) -> int:
        return int(file[f"blk.0.ffn_down_{name}.weight"].shape[-1])

    match settings["model_type"]:
        case "llama" | "nemotron":
            return {"attention_bias": has("attn_q.bias"), "mlp_bias": has("ffn_up.bias")}
        case "qwen3":
            return {"attention_bias": has("attn_q.bias")}
        case "qwen2_moe":
            return {"moe_intermediate_size": width("exps"), "shared_expert_intermediate_size": width("shexp")}
        case "qwen3_moe":
            return {"moe_intermediate_size": width("exps")}
        case "minimax_m2" if settings.pop("scoring_func", 2) != 2:
            raise ValueError("transformers' minimax_m2 model scores experts only by the sigmoid")
        case "gpt_oss" | "minimax_m2":
            return {"intermediate_size": width("exps")}
        case "phi3":
            original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
            return {"original_max_position_embeddings": original}
        case "gemma2" | "gemma3_text":
            is_27b = keys.size("block_count") == (46 if keys.architecture == "gemma2" else 62)
            per_head = keys.size("embedding_length") // keys.size("attention.head_count")
            return {"query_pre_attn_scalar": per_head if is_27b else settings["head_dim"]}
        case "gemma4_text":
            experts = width("exps") if keys.own("expert_count") else None
            return _gemma_4_layers(keys, file) | {"enable_moe_block": bool(experts), "moe_intermediate_size": experts}
        case "stablelm":
            return {
                "use_qkv_bias": has("attn_q.bias"),
                "use_parallel_residual": not has("ffn_norm.weight"),
                "qk_layernorm": has("attn_q_norm.weight"),
            }
        case "falcon" if has("attn_norm_2.weight") or keys.own("attention.head_count_kv") != 1:
            raise ValueError("only the Falcon models that have one KV head are supported")
    return {}


def _gemma_4_layers(keys: Keys, file: GGUFModel) -> Settings:
    """Its sliding and its full layers differ in head size, and can differ in KV heads."""
    slides = keys["gemma4.attention.sliding_window_pattern"]
    sliding, full = slides.index(True), slides.index(False)
    kv_heads, widths = (
        np.broadcast_to(keys[f"gemma4.{key}"], len(slides)).tolist()
        for key in ("attention.head_count_kv", "feed_forward_length")
    )
    head_size = keys.size("attention.key_length_swa")
    if keys.size("rope.dimension_count_swa", head_size) != head_size:
        raise ValueError("transformers' gemma4_text model cannot turn only a part of a sliding layer's heads")
    return {
        "layer_types": ["sliding_attention" if slide else "full_attention" for slide in slides],
        "head_dim": head_size,
        "num_key_value_heads": kv_heads[sliding],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in file,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "vocab_size_per_layer_input": file.get("per_layer_token_embd.weight", file["token_embd.weight"]).shape[0],
    }
