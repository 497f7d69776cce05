"""A checkpoint from a GGUF file. The weights stay in the file's memory map, in the file's formats."""

from pathlib import Path
from typing import Any

import numpy as np

import vkgemm as vg
from examples.llama.checkpoint import Checkpoint, Config, positive_size, require_architecture
from examples.llama.rope import scaling

# Keys after `rope.scaling.`, and transformers' names for them.
YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


def load(path: Path) -> Checkpoint:
    file = vg.load_gguf(path)
    architecture = file.metadata.get("general.architecture")
    require_architecture(architecture)

    def get(key: str, default: Any = None) -> Any:
        value = file.metadata.get(f"{architecture}.{key}", default)
        if value is None:
            raise ValueError(f"{path} lacks the key {architecture}.{key}")
        return value

    def size(key: str, default: int | None = None) -> int:
        return positive_size(f"{architecture}.{key}", get(key, default))

    layers, width, heads = size("block_count"), size("embedding_length"), size("attention.head_count")
    head_dim = size("attention.key_length", width // heads)
    usual = {"rope.dimension_count": head_dim, "attention.causal": True, "attention.sliding_window_pattern": 0}
    for key, value in (usual | {"rope.scaling.yarn_ext_factor": 1, "rope.scaling.yarn_log_multiplier": 0}).items():
        if get(key, value) != value:
            raise ValueError(f"a model with {key} = {get(key)!r} is not supported")

    kind = get("rope.scaling.type", "linear")  # llama.cpp's reading of a factor with no type
    rope = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": get("rope.freq_base", 10000.0),
        "factor": get("rope.scaling.factor", get("rope.scale_linear", 0)) or 1.0,
        "original_max_position_embeddings": get("rope.scaling.original_context_length", 0) or size("context_length"),
    }
    rope |= {name: value for key, name in YARN_KEYS.items() if (value := get(f"rope.scaling.{key}", "")) != ""}
    divisors, gain = scaling(rope, head_dim)
    tensors = dict(file)
    if divisors is not None:  # Llama 3's scaling needs no key: the converter stores it as this tensor
        tensors["rope_freqs.weight"] = divisors * np.asarray(tensors.get("rope_freqs.weight", 1), np.float32)
    config = Config(
        layers=layers,
        width=width,
        ffn_width=size("feed_forward_length"),
        heads=heads,
        kv_heads=size("attention.head_count_kv", heads),
        head_dim=head_dim,
        context=size("context_length"),
        eps=get("attention.layer_norm_rms_epsilon"),
        rope_base=rope["rope_theta"],
        # The converter reorders the rows of Llama's Q and K, and leaves Qwen's as they are.
        rope_style="adjacent" if architecture == "llama" else "neox",
        rope_gain=gain * get("rope.scaling.attn_factor", 1.0),
        window=size("attention.sliding_window") if get("attention.sliding_window", 0) else None,
    )
    return Checkpoint(config, tensors, file.metadata)
