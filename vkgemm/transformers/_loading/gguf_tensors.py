"""Gives a GGUF file's tensors the names and the row order that the transformers model has."""

from functools import partial

import gguf
import numpy as np
import torch
from transformers import PreTrainedModel

from vkgemm._backend import GGUFModel
from vkgemm._checkpoints.rope import TABLES
from vkgemm._checkpoints.sizes import layer_of
from vkgemm.torch._quantization.quantize import matrices_of
from vkgemm.transformers._compat.gguf import Unconvert, interleaves_gate_and_up, unconverter
from vkgemm.transformers._compat.pretrained import Readers
from vkgemm.transformers._loading.host_weights import Stored, readers_of, tensor_of

# transformers keeps a layer's experts in one tensor, or two, where the `gguf` package knows them one by one.
_EXPERTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_OTHER_NAMES = {
    "e_score_correction_bias": "exp_probs_b.bias",
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "per_expert_scale": "ffn_down_exps.scale",
    "scale": "ffn_gate_inp.scale",
}


def renamed_readers(model: PreTrainedModel, file: GGUFModel, device: torch.device) -> Readers:
    """Readers of the file's tensors under the model's names. Those that it has no place for keep their own."""
    architecture = file.metadata["general.architecture"]
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, file.metadata[f"{architecture}.block_count"])
    unconvert = unconverter(architecture, model.config)
    transposed = {name for name, matrix in matrices_of(model) if matrix.is_transposed}

    def read(name: str, sources: list[str]) -> torch.Tensor:
        parts = [_unconverted(unconvert, source, file[source], device) for source in sources]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        if len(parts) > 1 and interleaves_gate_and_up(model.get_submodule(name.rpartition(".")[0])):
            whole = whole.index_select(1, torch.arange(whole.shape[1], device=device).view(2, -1).T.flatten())
        return whole.transpose(-2, -1) if name in transposed else whole

    readers, unused = {}, set(file) - set(TABLES)  # the config has those
    for name in model.state_dict():
        sources = _sources_of(name, names, file)
        if sources and unused.issuperset(sources):
            readers[name] = partial(read, name, sources)
            unused.difference_update(sources)
    return {**readers, **{name: read for name, read in readers_of(file, device).items() if name in unused}}


def _sources_of(name: str, names: gguf.TensorNameMap, file: GGUFModel) -> list[str]:
    """The names in the file of the tensors that make up one of the model's."""
    module, _, leaf = name.rpartition(".")
    block = f"blk.{layer}." if (layer := layer_of(name)) else ""
    if leaf == "gate_up_proj" and (joined := f"{block}ffn_gate_up_exps.weight") in file:
        return [joined]
    if module.endswith("experts") and (parts := _EXPERTS.get(leaf.removesuffix("_bias"))):
        return [f"{block}ffn_{part}_exps.{'bias' if leaf.endswith('_bias') else 'weight'}" for part in parts]
    if leaf in _OTHER_NAMES:
        return [block + _OTHER_NAMES[leaf]]
    path, suffix = (module, f".{leaf}") if leaf in ("weight", "bias") else (name, "")
    found = names.get_name(path) or names.get_name(path.partition(".")[2])
    return [found + suffix] if found else []


def _unconverted(unconvert: Unconvert, name: str, stored: Stored, device: torch.device) -> torch.Tensor:
    """The tensor without what llama.cpp's converter did to it."""
    if len(stored.shape) == 1 or name.endswith((".ssm_a", ".ssm_conv1d.weight")):  # which are never quantized
        return tensor_of(unconvert(name, np.asarray(stored)), device)
    tensor = tensor_of(stored, device)
    if len(stored.shape) > 2 or ".attn_" not in name:
        return tensor
    # A layer's rows are in the order of its biases.
    rows = np.arange(len(stored))
    order = unconvert(name.replace(".weight", ".bias"), rows)
    return tensor if np.array_equal(order, rows) else tensor.index_select(0, torch.from_numpy(order).to(device))
