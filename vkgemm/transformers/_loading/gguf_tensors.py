"""Gives a GGUF file's tensors the names that the transformers model has, and joins those that it holds as one."""

from collections.abc import Container, Sequence
from functools import partial

import gguf
import torch
from transformers import PreTrainedModel

import vkgemm as vg
from vkgemm._backend import GGUFModel
from vkgemm._checkpoints.gguf_tensors import restored_tensors
from vkgemm._checkpoints.sizes import layer_of
from vkgemm.torch._quantization.quantize import matrices_of
from vkgemm.transformers._compat.gguf import interleaves_gate_and_up
from vkgemm.transformers._compat.pretrained import Readers
from vkgemm.transformers._layers.gate_and_up import can_part
from vkgemm.transformers._loading.host_weights import tensor_of

_HEAD = "lm_head.weight"
# By how a name ends, what the `gguf` package does not know: each way that a layer of a file may hold that tensor.
_IN_A_LAYER = {
    "experts.gate_up_proj": ["ffn_gate_exps.weight ffn_up_exps.weight", "ffn_gate_up_exps.weight"],
    "experts.gate_up_proj_bias": ["ffn_gate_exps.bias ffn_up_exps.bias"],
    "experts.gate_proj": ["ffn_gate_exps.weight"],
    "experts.up_proj": ["ffn_up_exps.weight"],
    "experts.down_proj": ["ffn_down_exps.weight"],
    "experts.down_proj_bias": ["ffn_down_exps.bias"],
    "shared_mlp.input_linear.weight": ["ffn_gate_shexp.weight ffn_up_shexp.weight", "ffn_gate.weight ffn_up.weight"],
    "input_linear.gate_proj.weight": ["ffn_gate_shexp.weight", "ffn_gate.weight"],
    "input_linear.up_proj.weight": ["ffn_up_shexp.weight", "ffn_up.weight"],
    "shared_mlp.output_linear.weight": ["ffn_down_shexp.weight", "ffn_down.weight"],
    "router.weight": ["ffn_gate_inp.weight"],
    "router.scale": ["ffn_gate_inp.scale"],
    "per_expert_scale": ["ffn_down_exps.scale"],
    "e_score_correction_bias": ["exp_probs_b.bias"],
    "expert_bias": ["exp_probs_b.bias"],
    "sinks": ["attn_sinks.weight"],
    "layer_scalar": ["layer_output_scale.weight"],
    "in_proj_qkv.weight": ["attn_qkv.weight"],
    "in_proj_z.weight": ["attn_gate.weight"],
    "in_proj_a.weight": ["ssm_alpha.weight"],
    "in_proj_b.weight": ["ssm_beta.weight"],
    "dt_bias": ["ssm_dt.bias"],
}


def modules_of_two_formats(model: PreTrainedModel, file: GGUFModel) -> tuple[str, ...]:
    """The modules that would join a gate and an up whose formats differ, and that can have them apart."""

    def format_of(source: str) -> object:
        return stored.format if isinstance(stored := file[source], vg.Quantized) else stored.dtype

    mixed = (
        name.rpartition(".")[0]
        for name, sources in _sources(model, file).items()
        if len({format_of(each) for each in sources if each in file}) > 1
    )
    return tuple(name for name in mixed if can_part(model.get_submodule(name)))


def renamed_readers(model: PreTrainedModel, file: GGUFModel, device: torch.device) -> Readers:
    """Readers of the file's tensors under the model's names. A file with more tensors, or fewer, is refused."""
    sources, state = _sources(model, file), model.state_dict()
    wanted = {source: tuple(state[name].shape) for name, each in sources.items() for source in each}
    tensors = restored_tensors(file, wanted)
    refuse_mismatch(str(file.path), model, sorted(wanted.keys() - tensors), sorted(tensors.keys() - wanted))
    transposed = {name for name, matrix in matrices_of(model) if matrix.is_transposed}

    def read(name: str) -> torch.Tensor:
        parts = [tensor_of(tensors[source].read(), device) for source in sources[name]]
        has_experts = ".experts." in name
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, int(has_experts))
        if "experts.gate_up" in name and interleaves_gate_and_up(model.get_submodule(name.rpartition(".")[0])):
            whole = whole.index_select(1, torch.arange(whole.shape[1], device=device).view(2, -1).T.flatten())
        return whole.transpose(-2, -1) if name in transposed else whole

    return {name: partial(read, name) for name in sources}


def refuse_mismatch(checkpoint: str, model: PreTrainedModel, missing: Sequence[str], unused: Sequence[str]) -> None:
    """transformers would go on with random weights, or without some."""
    for problem, names in ("has no use for", unused), ("lacks", missing):
        if names:
            raise ValueError(
                f"{checkpoint!r}: as a {type(model).__name__}, it {problem} {len(names)} tensors: {names[:3]}"
            )


def _sources(model: PreTrainedModel, file: GGUFModel) -> dict[str, list[str]]:
    architecture = file.metadata["general.architecture"]
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, file.metadata[f"{architecture}.block_count"])
    sources = {name: _sources_of(name, names, file) for name in model.state_dict() if name != _HEAD}
    return sources | ({_HEAD: ["output.weight"]} if "output.weight" in file else {})  # or else it is the embedding


def _sources_of(name: str, names: gguf.TensorNameMap, file: Container[str]) -> list[str]:
    """The names in the file of the tensors that make up one of the model's."""
    if ways := next((ways for end, ways in _IN_A_LAYER.items() if name.endswith(f".{end}")), None):
        choices = [[f"blk.{layer_of(name)}.{part}" for part in way.split()] for way in ways]
        return next((each for each in choices if each[0] in file), choices[0])
    module, _, leaf = name.rpartition(".")
    path, suffix = (module, f".{leaf}") if leaf in ("weight", "bias") else (name, "")
    within = path.partition(".")[2]
    found = next(filter(None, map(names.get_name, (path, within, f"backbone.{within}"))), None)
    return [found + suffix if found else name]
