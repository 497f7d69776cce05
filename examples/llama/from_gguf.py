"""A checkpoint from a GGUF file. The weights stay in the file's memory map, in the file's formats."""

from pathlib import Path
from typing import Any

import vkgemm as vg
from examples.llama.checkpoint import Checkpoint, Config, positive_size, require_architecture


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

    # Llama 3's scaling needs no key: the converter stores it as the tensor rope_freqs.weight.
    if (scaling := get("rope.scaling.type", "none")) != "none":
        raise ValueError(f"the rope scaling {scaling!r} is not supported; only Llama 3's is")
    if get("rope.scale_linear", 1.0) != 1.0:
        raise ValueError("the rope scaling 'linear' is not supported; only Llama 3's is")
    width, heads = size("embedding_length"), size("attention.head_count")
    head_dim = size("attention.key_length", width // heads)
    if get("rope.dimension_count", head_dim) != head_dim:
        raise ValueError("rope over a part of each head is not supported")
    config = Config(
        layers=size("block_count"),
        width=width,
        ffn_width=size("feed_forward_length"),
        heads=heads,
        kv_heads=size("attention.head_count_kv", heads),
        head_dim=head_dim,
        context=size("context_length"),
        eps=get("attention.layer_norm_rms_epsilon"),
        rope_base=get("rope.freq_base", 10000.0),
        # The converter reorders the rows of Llama's Q and K, and leaves Qwen's as they are.
        rope_style="adjacent" if architecture == "llama" else "neox",
    )
    return Checkpoint(config, file, file.metadata)
