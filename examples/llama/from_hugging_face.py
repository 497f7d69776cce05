"""A checkpoint from a Hugging Face name or folder, quantized as it is read."""

import json
import re
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from transformers import AutoConfig

import vkgemm as vg
from examples.llama.checkpoint import Checkpoint, Config, Tensor, positive_size, require_architecture
from examples.llama.rope import scaling

DEFAULT_FORMAT = "Q8_0"
DENSE = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# Formats with blocks of 256, and for rows that do not fill those, one with blocks of 32 that is no coarser.
FALLBACKS = {"Q2_K": "IQ4_NL", "Q3_K": "IQ4_NL", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
FORMATS = (*DENSE, "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL", *FALLBACKS)

TABLE, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def locate(name: str, patterns: list[str]) -> Path:
    """The folder itself, or the cached download of the model's files that match."""
    if Path(name).is_dir():
        return Path(name)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileNotFoundError(f"{name} is neither a folder nor a Hugging Face name")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the classes depend on the hub's version and its HTTP library
        raise OSError(f"{name} is not a folder, and could not be fetched from Hugging Face: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return contents


def load(name: str, format: str = DEFAULT_FORMAT) -> Checkpoint:
    """`format` is for the dense matrices. Those that the checkpoint has quantized stay as they are."""
    # The settings come first, so that a model which cannot run is refused before gigabytes are fetched.
    stated = read_json(locate(name, ["config.json"]) / "config.json")
    require_architecture(stated.get("model_type"))
    try:
        settings = AutoConfig.for_model(**stated)
    except Exception as error:  # a config's checks raise classes of the hub's
        raise ValueError(f"the config.json of {name} cannot be used: {error}") from None
    config, divisors = _config(settings)
    tensors: dict[str, Tensor] = {} if divisors is None else {"rope_freqs.weight": divisors}
    file = vg.load_safetensors(locate(name, ["model*.safetensors", "model.safetensors.index.json", "quant*.json"]))
    names = {key: _gguf_name(key) for key in file if not key.endswith("rotary_emb.inv_freq")}
    if not settings.tie_word_embeddings:
        if OUTPUT not in file:
            raise ValueError(f"{name} has neither {OUTPUT} nor tied embeddings")
    elif OUTPUT in file:  # transformers ties the two only where one is missing, or they are equal
        if TABLE not in file:
            names[OUTPUT] = "token_embd.weight"
        elif np.array_equal(file[TABLE], file[OUTPUT]):
            del names[OUTPUT]
    tensors |= {new: _encode(file[key], format, is_table=".layers." not in key) for key, new in names.items()}
    for idle in [name for name, w in tensors.items() if re.search(r"(output|ffn_\w+)\.bias", name) and not np.any(w)]:
        del tensors[idle]  # AutoGPTQ gives every layer a bias, of zeros
    return Checkpoint(config, tensors)


def _config(settings: Any) -> tuple[Config, NDArray[np.float32] | None]:
    """With the divisors of the rope's frequencies."""
    rope = settings.rope_parameters
    if settings.hidden_act != "silu":
        raise ValueError(f"a model with hidden_act = {settings.hidden_act!r} is not supported")
    if (part := rope.get("partial_rotary_factor", 1)) != 1:
        raise ValueError(f"a model with partial_rotary_factor = {part!r} is not supported")

    def size(key: str, default: int | None = None) -> int:
        return positive_size(key, getattr(settings, key, default))

    width, heads = size("hidden_size"), size("num_attention_heads")
    head_dim = size("head_dim", width // heads)
    divisors, gain = scaling(rope, head_dim)
    # transformers' Llama has no window, whatever its config.json says.
    slides = settings.model_type != "llama" and settings.sliding_window is not None
    kinds = settings.layer_types if slides and settings.model_type != "mistral" else []
    config = Config(
        layers=size("num_hidden_layers"),
        width=width,
        ffn_width=size("intermediate_size"),
        heads=heads,
        kv_heads=size("num_key_value_heads"),
        head_dim=head_dim,
        context=size("max_position_embeddings"),
        eps=settings.rms_norm_eps,
        rope_base=rope["rope_theta"],
        rope_style="neox",
        rope_gain=gain,
        window=size("sliding_window") if slides else None,
        full_layers=tuple(i for i, kind in enumerate(kinds) if kind == "full_attention"),
    )
    return config, divisors


def _gguf_name(key: str) -> str:
    stem, _, kind = key.rpartition(".")
    if match := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", stem):
        return f"blk.{match[1]}.{GGUF_NAMES.get(match[2], match[2])}.{kind}"
    return f"{GGUF_NAMES.get(stem, stem)}.{kind}"


def _encode(w: Tensor, format: str, is_table: bool) -> Tensor:
    if isinstance(w, vg.Quantized):
        return w
    if w.ndim != 2:
        return w.astype(np.float32)
    if format in DENSE:
        return w.astype(DENSE[format], copy=False)
    if is_table and format != "Q8_0":
        format = "Q6_K"  # errors in the output table reach the logits directly
    if w.shape[1] % 32:
        return w.astype(np.float16)
    return vg.quantize(w, FALLBACKS.get(format, format) if w.shape[1] % 256 else format)
