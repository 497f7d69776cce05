"""A transformers config from a GGUF file's metadata.

transformers' tables name most keys. Its own reader takes seconds over a vocabulary, sees one shard, and drops the keys
that those tables lack. Here a key either reaches the config, or is known to change nothing, or is refused.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.integrations.ggml import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config

from vkgemm._weights.gguf.messages import about
from vkgemm._weights.gguf.model import GGUFModel, load_gguf
from vkgemm._weights.gguf.vocabulary import stop_ids

Settings = dict[str, Any]

# The architectures that transformers reads as causal models, where it spells them otherwise.
SPELLINGS = {"qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe", "gpt-oss": "gpt_oss", "minimax-m2": "minimax_m2"}
ARCHITECTURES = (
    *("llama", "qwen2", "qwen3", "phi3", "gemma2", "gemma3", "falcon", "stablelm", "starcoder2", "nemotron"),
    *("gpt2", "bloom", "mamba", *SPELLINGS, *GGUF_CONFIG_ARCHS),
)
WITHOUT_ROPE = ("gpt2", "bloom", "mamba")
# Keys that transformers' tables drop. Each sets those of its fields that the config has.
MORE_KEYS = {
    "context_length": ("n_positions",),
    "feed_forward_length": ("n_inner", "ffn_hidden_size"),
    "attention.head_count_kv": ("num_kv_heads",),
    "attention.layer_norm_epsilon": ("layer_norm_epsilon", "norm_eps"),
    "expert_count": ("num_local_experts",),
    "expert_used_count": ("num_experts_per_tok",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
}
# The tensors' shapes say the same, or the key describes training.
IDLE_KEYS = {
    *("context_length", "feed_forward_length", "vocab_size", "attention.head_count", "attention.head_count_kv"),
    *("attention.value_length", "expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length", "use_parallel_residual", "tensor_data_layout"),
}
LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


class Keys(Mapping[str, Any]):
    """A file's metadata, which notes what has been read."""

    def __init__(self, file: GGUFModel) -> None:
        self.metadata, self.architecture = file.metadata, file.metadata.get("general.architecture")
        self.unread = {key: value for key, value in file.metadata.items() if key.startswith(f"{self.architecture}.")}

    def __getitem__(self, key: str) -> Any:
        self.unread.pop(key, None)
        return self.metadata[key]

    def __iter__(self) -> Any:
        return iter(self.metadata)

    def __len__(self) -> int:
        return len(self.metadata)

    def own(self, key: str, default: Any = None) -> Any:
        return self.get(f"{self.architecture}.{key}", default)

    def size(self, key: str) -> int:
        value = self[f"{self.architecture}.{key}"]
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{self.architecture}.{key} must be one positive integer, not {value!r:.60}")
        return value


def config_of(path: Path) -> Any:
    file = load_gguf(path)
    try:
        return AutoConfig.for_model(**_settings(file))
    except KeyError as error:
        raise ValueError(about(Path(path), f"it lacks {error}")) from None
    except Exception as error:  # a config's own checks raise classes of the hub's
        raise ValueError(about(Path(path), " ".join(str(error).split()))) from error


def _settings(file: GGUFModel) -> Settings:
    keys = Keys(file)
    if keys.architecture not in ARCHITECTURES:
        raise ValueError(f"the architecture {keys.architecture!r} is not one of {', '.join(sorted(ARCHITECTURES))}")
    if keys.architecture in GGUF_CONFIG_ARCHS:
        keys.metadata = {"tokenizer.ggml.tokens": None} | keys.metadata
        settings: Settings = get_gguf_config(keys, tuple(file))
    else:
        settings = _from_tables(keys, file)
    if keys.architecture not in WITHOUT_ROPE:
        settings |= _attention(keys, file, settings)
    settings |= _particulars(keys, file, settings)
    for key, value in keys.unread.items():
        is_off = not value or (key.endswith(("_scale", "group_count", "group_used_count")) and value == 1)
        if key.split(".", 1)[1] not in IDLE_KEYS and is_off == key.endswith("attention.causal"):
            raise ValueError(f"transformers' {settings['model_type']} model cannot apply {key!r} = {value!r:.60}")
    vocabulary, stops = file["token_embd.weight"].shape[0], stop_ids(file.metadata)
    ids = {
        "bos_token_id": keys.get("tokenizer.ggml.bos_token_id"),
        "pad_token_id": keys.get("tokenizer.ggml.padding_token_id"),
    }
    return settings | {
        "vocab_size": vocabulary,
        "tie_word_embeddings": "output.weight" not in file,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        **{name: id if id is not None and 0 <= id < vocabulary else None for name, id in ids.items()},
    }


def _from_tables(keys: Keys, file: GGUFModel) -> Settings:
    name = model_type = SPELLINGS.get(keys.architecture, keys.architecture)
    if name == "gemma3":
        model_type = "gemma3_text"
    elif name == "llama":  # llama.cpp calls all three so
        model_type = (
            "mixtral" if keys.own("expert_count") else "mistral" if keys.own("attention.sliding_window") else name
        )
    settings = {"model_type": model_type, **GGUF_CONFIG_DEFAULTS_MAPPING.get(name, {})}
    fields = CONFIG_MAPPING[model_type].__dataclass_fields__
    pairs = [(key, field) for key, field in GGUF_CONFIG_MAPPING[name].items() if field and not key.startswith("rope.")]
    pairs += [(key, field) for key, names in MORE_KEYS.items() for field in names if field in fields]
    for key, field in pairs:
        if isinstance(value := keys.own(key), list):
            raise ValueError(f"{keys.architecture}.{key} differs from layer to layer, which is not supported")
        if value is not None:
            settings[field] = value
    # Or the sizes would be those of whichever model gave the config its defaults.
    for key in "block_count", "embedding_length":
        keys.size(key)
    if "num_key_value_heads" in fields:
        settings.setdefault("num_key_value_heads", keys.size("attention.head_count"))
    return settings


def _attention(keys: Keys, file: GGUFModel, settings: Settings) -> Settings:
    model_type = settings["model_type"]
    fields = CONFIG_MAPPING[model_type].__dataclass_fields__
    usual_size = keys.size("embedding_length") // keys.size("attention.head_count")
    head_size = keys.own("attention.key_length", usual_size)
    rotated = keys.own("rope.dimension_count", head_size)
    more: Settings = {"head_dim": head_size} if "head_dim" in fields or head_size != usual_size else {}
    rope = settings.get("rope_parameters", {}) | _rope(keys, file, rotated)
    if model_type.startswith(("phi3", "stablelm", "nemotron", "minimax", "qwen3_5")):
        # transformers multiplies back and rounds down.
        fraction = rotated / head_size
        rope["partial_rotary_factor"] = (
            fraction if int(head_size * fraction) == rotated else math.nextafter(fraction, 1)
        )
    elif rotated != head_size:
        raise ValueError(
            f"transformers' {model_type} model cannot rotate only {rotated} of a head's {head_size} values"
        )
    if model_type == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": keys.own("rope.freq_base_swa", 10000.0)}
        rope = {"full_attention": rope, "sliding_attention": local}
    if "sliding_window" in fields:
        window = keys.own("attention.sliding_window") or None
        if window or not model_type.startswith(("gemma", "gpt_oss")):
            more["sliding_window"] = window
        if "use_sliding_window" in fields and window:
            more |= {"use_sliding_window": True, "layer_types": ["sliding_attention"] * keys.size("block_count")}
    return more | {"rope_parameters": rope}


def _rope(keys: Keys, file: GGUFModel, rotated: int) -> Settings:
    """As llama.cpp reads it: a factor with no type is linear, and tensors divide the frequencies."""
    base, kind = keys.own("rope.freq_base", 10000.0), keys.own("rope.scaling.type", "linear")
    factor = keys.own("rope.scaling.factor", keys.own("rope.scale_linear")) or 1.0
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise ValueError(f"the rope scaling {kind!r} is not supported")
    if not 0 < factor < math.inf:
        raise ValueError(f"the rope scaling's factor must be positive, not {factor}")
    factor, gain = 1.0 if kind == "none" else factor, keys.own("rope.scaling.attn_factor", 1.0)
    context = keys.size("context_length")
    original = keys.own("rope.scaling.original_context_length") or context
    rope = {"rope_theta": base, "original_max_position_embeddings": original}
    tables = [name for name in ("rope_freqs", "rope_factors_short", "rope_factors_long") if f"{name}.weight" in file]
    if kind == "yarn":
        if tables:
            raise ValueError(f"YaRN together with {tables[0]}.weight is not supported")
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            "attention_factor": gain * (1 + 0.1 * math.log(factor)),
            "beta_fast": keys.own("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.own("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys.architecture != "gpt-oss",
        }
    if not tables and gain == 1:
        return {"rope_theta": base} | (
            {"rope_type": "linear", "factor": factor} if factor != 1 else {"rope_type": "default"}
        )
    divisors = [factor * np.asarray(file[f"{name}.weight"], float) for name in tables] or [
        np.full(rotated // 2, factor)
    ]
    if tables == ["rope_freqs"] and gain == 1 and _is_llama_3(divisors[0], base):
        return {"rope_type": "llama3", "rope_theta": base, "factor": float(divisors[0].max()), **LLAMA_3}
    # LongRoPE can state any table, but looks at the positions on the host in every step.
    lists = {"short_factor": divisors[0].tolist(), "long_factor": divisors[-1].tolist()}
    return rope | lists | {"rope_type": "longrope", "factor": context / original, "attention_factor": gain}


def _is_llama_3(divisors: Any, base: float) -> bool:
    low, high, context = LLAMA_3.values()
    turns = context * base ** -np.linspace(0, 1, len(divisors), endpoint=False) / (2 * np.pi)
    kept = np.interp(turns, [low, high], [0, 1])
    return bool(np.allclose(1 / divisors, kept + (1 - kept) / divisors.max(), rtol=1e-5, atol=0))


def _particulars(keys: Keys, file: GGUFModel, settings: Settings) -> Settings:
    """What llama.cpp takes from the tensors, or knows of an architecture, and so no key states."""

    def has(name: str) -> bool:
        return f"blk.0.{name}" in file

    def rows(name: str) -> int:
        return int(file[f"blk.0.{name}.weight"].shape[-2])

    match settings["model_type"]:
        case "llama" | "nemotron":
            return {"attention_bias": has("attn_q.bias"), "mlp_bias": has("ffn_up.bias")}
        case "qwen3":
            return {"attention_bias": has("attn_q.bias")}
        case "qwen2_moe":
            return {
                "moe_intermediate_size": rows("ffn_up_exps"),
                "shared_expert_intermediate_size": rows("ffn_up_shexp"),
            }
        case "qwen3_moe":
            return {"moe_intermediate_size": rows("ffn_up_exps")}
        case "gpt_oss":
            return {"intermediate_size": rows("ffn_up_exps")}
        case "minimax_m2":
            if settings.pop("scoring_func", 2) != 2:
                raise ValueError("transformers' minimax_m2 model scores experts only by the sigmoid")
            return {"intermediate_size": rows("ffn_up_exps")}
        case "phi3":
            return {
                "original_max_position_embeddings": keys.own(
                    "rope.scaling.original_context_length", keys.size("context_length")
                )
            }
        case "gemma2" | "gemma3_text":
            is_27b = keys.size("block_count") == (46 if keys.architecture == "gemma2" else 62)
            per_head = keys.size("embedding_length") // keys.size("attention.head_count")
            return {"query_pre_attn_scalar": per_head if is_27b else settings["head_dim"]}
        case "stablelm":
            parallel = not has("ffn_norm.weight")
            return {
                "use_qkv_bias": has("attn_q.bias"),
                "use_parallel_residual": parallel,
                "qk_layernorm": has("attn_q_norm.weight"),
            }
        case "falcon" if has("attn_norm_2.weight") or keys.own("attention.head_count_kv") != 1:
            raise ValueError("transformers reads only the Falcon models that have one KV head")
    return {}
