"""A checkpoint from a Hugging Face name or folder, quantized as it is read."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

import vkgemm as vg
from examples.llama.checkpoint import Checkpoint, Config, Tensor, positive_size, require_architecture

DEFAULT_FORMAT = "Q8_0"
DENSE = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# Formats with blocks of 256, and for rows that do not fill those, one with blocks of 32 that is no coarser.
FALLBACKS = {"Q2_K": "IQ4_NL", "Q3_K": "IQ4_NL", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
FORMATS = (*DENSE, "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL", *FALLBACKS)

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
    # The settings come first, so that a model which cannot run is refused before gigabytes are fetched.
    settings = read_json(locate(name, ["config.json"]) / "config.json")
    require_architecture(settings.get("model_type"))
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    try:
        config = _config(settings, rope)
        tensors: dict[str, Tensor] = dict(_rope_factors(config, rope))
    except KeyError as error:
        raise ValueError(f"the config.json of {name} lacks {error}") from None
    for key, w in _read(locate(name, ["model*.safetensors", "model.safetensors.index.json"])):
        is_tied_copy = key == "lm_head.weight" and settings.get("tie_word_embeddings")
        if not is_tied_copy and not key.endswith("rotary_emb.inv_freq"):
            tensors[_gguf_name(key)] = _encode(w, format, is_table=".layers." not in key)
    if "output.weight" not in tensors and not settings.get("tie_word_embeddings"):
        raise ValueError(f"{name} has neither lm_head.weight nor tied embeddings")
    return Checkpoint(config, tensors)


def _config(settings: dict[str, Any], rope: dict[str, Any]) -> Config:
    for key in "quantization_config", "use_sliding_window":
        if settings.get(key):
            raise ValueError(f"a model with {key} is not supported")
    for key, usual in ("hidden_act", "silu"), ("partial_rotary_factor", 1):
        if (value := settings.get(key, rope.get(key, usual))) != usual:
            raise ValueError(f"a model with {key} = {value!r} is not supported")

    def size(key: str, default: int | None = None) -> int:
        return positive_size(key, default if settings.get(key) is None else settings[key])

    width, heads = size("hidden_size"), size("num_attention_heads")
    return Config(
        layers=size("num_hidden_layers"),
        width=width,
        ffn_width=size("intermediate_size"),
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", width // heads),
        context=size("max_position_embeddings"),
        eps=settings["rms_norm_eps"],
        rope_base=rope.get("rope_theta", settings.get("rope_theta", 10000.0)),
        rope_style="neox",
    )


def _rope_factors(config: Config, rope: dict[str, Any]) -> dict[str, NDArray[Any]]:
    """Llama 3 slows the long waves by `factor`, keeps the short ones, and blends between them."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return {}
    if kind != "llama3":
        raise ValueError(f"the rope scaling {kind!r} is not supported; only Llama 3's is")
    frequencies = config.rope_base ** (-np.arange(0, config.head_dim, 2) / config.head_dim)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return {"rope_freqs.weight": (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)}


def _read(folder: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    index = folder / "model.safetensors.index.json"
    shards = sorted(set(read_json(index).get("weight_map", {}).values())) if index.exists() else ["model.safetensors"]
    paths = [folder / Path(shard).name for shard in shards]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise FileNotFoundError(f"{folder} lacks {', '.join(missing)}; only safetensors weights are read")
    for path in paths:
        try:
            with safe_open(path, framework="numpy") as file:
                for key in file.offset_keys():
                    yield key, file.get_tensor(key)
        except SafetensorError as error:
            raise ValueError(f"{path} cannot be read: {error}") from None


def _gguf_name(key: str) -> str:
    stem, _, kind = key.rpartition(".")
    if match := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", stem):
        return f"blk.{match[1]}.{GGUF_NAMES.get(match[2], match[2])}.{kind}"
    return f"{GGUF_NAMES.get(stem, stem)}.{kind}"


def _encode(w: NDArray[Any], format: str, is_table: bool) -> Tensor:
    if w.ndim != 2:
        return w.astype(np.float32)
    if format in DENSE:
        return w.astype(DENSE[format], copy=False)
    if is_table and format != "Q8_0":
        format = "Q6_K"  # errors in the output table reach the logits directly
    if w.shape[1] % 32:
        return w.astype(np.float16)
    return vg.quantize(w, FALLBACKS.get(format, format) if w.shape[1] % 256 else format)
