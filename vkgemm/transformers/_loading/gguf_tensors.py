"""Gives a GGUF file's tensors the names and the row order that the transformers model has."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gguf
import numpy as np
import torch
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor

from vkgemm.torch._quantization.quantize import matrices_of
from vkgemm.transformers._loading.host_weights import tensor_of

IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# transformers keeps a layer's experts in one tensor, or two, where the `gguf` package knows them one by one.
_EXPERTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_OTHER_NAMES = {
    "e_score_correction_bias": "exp_probs_b.bias",
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "per_expert_scale": "ffn_down_exps.scale",
    "scale": "ffn_gate_inp.scale",
}


def tensors_for(model: Any, file: Any, device: Any) -> dict[str, Callable[[], Any]]:
    """For each of the model's names, what reads its tensor. Tensors that it has no place for keep their own names."""
    architecture = file.metadata["general.architecture"]
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, file.metadata[f"{architecture}.block_count"])
    processor = TENSOR_PROCESSORS.get(architecture, TensorProcessor)(config=model.config.to_dict())
    transposed = {name for name, matrix in matrices_of(model) if matrix.is_transposed}

    def read(name: str, sources: list[str]) -> Any:
        parts = [_undone(processor, source, file[source], device) for source in sources]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        if len(parts) > 1 and not model.get_submodule(name.rpartition(".")[0]).is_concatenated:
            whole = whole.index_select(1, torch.arange(whole.shape[1], device=device).view(2, -1).T.flatten())
        return whole.transpose(-2, -1) if name in transposed else whole

    readers, unused = {}, set(file) - set(IN_THE_CONFIG)
    for name in model.state_dict():
        sources = _sources_of(name, names, file)
        if sources and unused.issuperset(sources):
            readers[name] = partial(read, name, sources)
            unused.difference_update(sources)
    return readers | {name: partial(tensor_of, file[name], device) for name in unused}


def _sources_of(name: str, names: Any, file: Any) -> list[str]:
    module, _, leaf = name.rpartition(".")
    block = next((f"blk.{part}." for part in name.split(".") if part.isdigit()), "")
    if leaf == "gate_up_proj" and (joined := f"{block}ffn_gate_up_exps.weight") in file:
        return [joined]
    if module.endswith("experts") and (parts := _EXPERTS.get(leaf.removesuffix("_bias"))):
        return [f"{block}ffn_{part}_exps.{'bias' if leaf.endswith('_bias') else 'weight'}" for part in parts]
    if leaf in _OTHER_NAMES:
        return [block + _OTHER_NAMES[leaf]]
    path, suffix = (module, f".{leaf}") if leaf in ("weight", "bias") else (name, "")
    found = names.get_name(path) or names.get_name(path.partition(".")[2])
    return [found + suffix] if found else []


def _undone(processor: Any, name: str, stored: Any, device: Any) -> Any:
    """Without what llama.cpp's converter did to it."""
    if len(stored.shape) == 1 or ".ssm_" in name or ".shortconv.conv" in name:
        return tensor_of(processor.process(weights=np.asarray(stored), name=name).weights, device)
    tensor = tensor_of(stored, device)
    if len(stored.shape) > 2 or ".attn_" not in name:
        return tensor
    # A layer's rows are in the order of its biases.
    rows = np.arange(len(stored))
    order = processor.process(weights=rows, name=name.replace(".weight", ".bias")).weights
    return tensor if np.array_equal(order, rows) else tensor.index_select(0, torch.from_numpy(order).to(device))


def as_stored(file: Mapping[str, Any], device: Any) -> dict[str, Callable[[], Any]]:
    return {name: partial(lambda name: tensor_of(file[name], device), name) for name in file}
