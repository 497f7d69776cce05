"""A checkpoint from a Hugging Face name or folder, quantized as it is read."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig

import vkgemm as vg
from examples.llama.checkpoint import Checkpoint, Tensor, read_settings, require_architecture
from vkgemm._checkpoints import formats
from vkgemm._checkpoints.weight_files import fetch_safetensors

DEFAULT_FORMAT = "Q8_0"
DENSE: dict[str, type[np.generic]] = {"F32": np.float32, **formats.DENSE}
FORMATS = ("F32", *formats.FORMATS)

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
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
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
    config, tensors = read_settings(settings.to_dict(), "neox")
    if (files := fetch_safetensors(partial(locate, name))) is None:
        raise FileNotFoundError(f"{name} holds no .safetensors file")
    file = vg.load_safetensors(files.path)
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
    chosen = formats.layer_format(format, w.shape[0], w.shape[1], is_table)
    return vg.quantize(w, chosen) if chosen else w.astype(np.float16)
