"""Which library quantized a checkpoint, and which of its tensors make up each layer."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from vkgemm._weights.gguf.messages import BadFileError, quote
from vkgemm._weights.safetensors import bitsandbytes, compressed_tensors, floats, gptq
from vkgemm._weights.safetensors.file import Stored
from vkgemm._weights.safetensors.folder import read_json
from vkgemm._weights.safetensors.layer import FLOATS, Config, Layer, Parts

Reader = Callable[[Parts], Layer]

METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "bitsandbytes")
_ACTIVATION_SCALE = re.compile(
    r"(?P<owner>.*)(?P<joint>[._])(?:input|output|activation|(?P<cache>q|k|v|kv|prob))_(?:global_)?"
    r"(?:scale(?:_ub)?|zero_point)"
)
_SIDE_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_PARTS = re.compile(r"(\.(qzeros|g_idx|weight_(scale|zero_point|shape|g_idx)|weight\.(absmax|quant_map))|_scale_inv)$")


def read_config(folder: Path) -> dict[str, Any]:
    """Empty if nothing in the folder says that the model is quantized."""
    model = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    holders = (model, model.get("text_config") or {})
    found = (holder.get(key) for holder in holders for key in ("quantization_config", "compression_config"))
    config = dict(next(filter(None, found), {}))
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        config.setdefault("quant_method", "bitsandbytes")
    for name, method in _SIDE_CONFIGS.items():
        if (folder / name).is_file() and config.get("quant_method", method) in _SIDE_CONFIGS.values():
            config = {"quant_method": method} | config | read_json(folder / name)
    if config:
        config["quant_method"] = str(config.get("quant_method")).lower()
    return config


def check_config(config: Config) -> None:
    method = config["quant_method"]
    if method not in METHODS:
        raise BadFileError(f"its quant_method is {quote(method)}; these are read: {', '.join(METHODS)}")
    if method in ("gptq", "awq"):
        gptq.check_config(config)
    elif method == "compressed-tensors":
        compressed_tensors.check_config(config)
    elif "weight_scale_semantics" in config:
        raise BadFileError("its FP8 weights are GPTQModel's, whose scales mean something else, and are not read")


def find_layers(tensors: Mapping[str, Stored], config: Config) -> Iterator[tuple[str, str, Reader]]:
    """Each quantized layer's name, the stem of its parts' names, and its reader."""
    method = config.get("quant_method")
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        has_scales = f"{name}_scale" in tensors or f"{name}_scale_inv" in tensors
        if last == "qweight":
            reader = {"gptq": gptq.gptq_layer, "awq": gptq.awq_layer}.get(method or "", _unexplained)
            yield f"{module}.weight", module, partial(reader, config=config)
        elif (name.endswith("_packed") and f"{name[:-7]}_scale" in tensors) or last == "weight_packed":
            reader = compressed_tensors.compressed_layer if method == "compressed-tensors" else _unexplained
            yield name[:-7], name[:-7], partial(reader, config=config)
        elif method == "compressed-tensors" and has_scales and len(tensor.shape) > 1:
            yield name, name, partial(compressed_tensors.compressed_layer, config=config)
        elif tensor.type.startswith(("F8_E4", "F8_E5")) and has_scales:
            yield name, name, partial(floats.fp8_layer, config=config)
        elif name.endswith(("_blocks", ".blocks")) and (method == "mxfp4" or tensor.shape[2:][-1:] == (16,)):
            if tensor.type == "U8":
                yield name[:-7], name[:-7], partial(floats.gpt_oss_layer, separator=name[-7])
        elif bitsandbytes.STATE in name:
            stem, _, kind = name.partition(bitsandbytes.STATE)
            yield stem, stem, partial(bitsandbytes.four_bit_layer, kind=kind)
        elif last == "SCB":
            yield f"{module}.weight", module, bitsandbytes.eight_bit_layer


def _unexplained(parts: Parts, config: Config) -> Layer:
    raise BadFileError("it is packed, but no config beside the file says how; keep it with its config.json")


def is_activation_scale(tensor: Stored, modules: set[str], config: Config) -> bool:
    """Whether a quantizer added the tensor for activations or the KV cache, which stay floats here.

    A model's own parameters have such names too, as Gemma 3n's `altup.correct_output_scale` does. `modules` are the
    quantized layers.
    """
    if not (match := _ACTIVATION_SCALE.fullmatch(tensor.name)):
        return False
    if match["owner"] in modules:
        return True
    # The cache's belong to the attention module. Each is one number, unless the config gives a scheme for them.
    is_cache_scale = math.prod(tensor.shape) == 1 or bool(config.get("kv_cache_scheme"))
    return bool(match["cache"]) and match["joint"] == "." and is_cache_scale


def check_left_over(tensor: Stored, modules: set[str], config: Config) -> None:
    """A tensor that no reader took must not be something that its layer's meaning depends on."""
    module, _, last = tensor.name.rpartition(".")
    if module in modules and last != "bias":
        raise BadFileError(f"{quote(tensor.name)} belongs to a quantized layer, and its meaning is unknown")
    holds_codes = tensor.type.startswith("F8") or (tensor.type not in FLOATS and last.endswith(("weight", "scales")))
    if config and (holds_codes or _PARTS.search(tensor.name)):
        raise BadFileError(
            f"{quote(tensor.name)} is part of a quantized layer whose other parts are missing or of an unknown kind; "
            "if they are in another shard, pass the model's folder"
        )
