"""A checkpoint's multi-token head: it is found and checked before any weights load, and loads after the model's."""

import copy
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

import vkgemm as vg
from vkgemm._backend import GGUFModel
from vkgemm._checkpoints.gguf_head import OWN_TENSORS, HeadFile
from vkgemm._checkpoints.safetensors_head import LAYOUTS, HeadTensors
from vkgemm._checkpoints.sizes import StoredTensors, bytes_by_layer
from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers._generation.drafts.models import Head
from vkgemm.transformers._generation.install import install_forward
from vkgemm.transformers._loading.configs import read_config
from vkgemm.transformers._loading.host_weights import plain_tensor
from vkgemm.transformers._loading.memory_budget import Budget
from vkgemm.transformers._loading.models import Weights, check_tensors, empty_model, load_model
from vkgemm.transformers._loading.options import Options
from vkgemm.transformers._loading.sources import Source
from vkgemm.transformers._state.store import DEFAULT_FORMAT

# The head has full attention and, if the model has them, experts. Only the fields that a config has are set.
_ONE_LAYER: dict[str, object] = {
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "mlp_layer_types": ["sparse"],
    "first_k_dense_replace": 0,
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
    "vocab_size": 1,
    "tie_word_embeddings": True,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}


class StoredHead(NamedTuple):
    source: Source
    config: PreTrainedConfig
    tensors: HeadFile | HeadTensors
    nbytes: int

    def load(self, model: PreTrainedModel, format: str | None, budget: Budget) -> Head:
        weights, device = Weights(self.tensors, are_for_transformers=False, is_dense=False), model.device
        asked = Options(dtype=model.dtype)
        loaded = load_model(self.source, weights, self.config, GenerationConfig(), format, budget, asked)
        install_forward(loaded, DEFAULT_FORMAT)
        norms = [plain_tensor(self.tensors.own(name)).to(device) for name in OWN_TENSORS[:2]]
        stored = vg.asarray(self.tensors.own("eh_proj"), device=device_at(index_of(device)))
        layer, projection = cast(PreTrainedModel, loaded.base_model), QuantizedTensor.over(stored, model.dtype)
        return Head(layer, norms[0], norms[1], projection, self.config.rms_norm_eps)


def head_in(source: Source, tensors: StoredTensors | None, config: PreTrainedConfig, format: str | None) -> StoredHead:
    """A ValueError says why there is none that can be used."""
    head: HeadFile | HeadTensors | None = None
    text = config.get_text_config()
    if isinstance(tensors, GGUFModel):
        head = HeadFile.of(tensors)
    elif tensors is not None and text.model_type in LAYOUTS:
        head = HeadTensors.of(tensors, text.model_type, text.num_hidden_layers, text.hidden_size)
    if head is None:
        raise ValueError(f"{source.name!r} has no multi-token head that vkgemm reads")
    if isinstance(head, HeadFile):
        source = replace(source, gguf=head)
        config = read_config(source)
        check_tensors(source, config)
    else:
        config = copy.deepcopy(text)
        config.update({name: copy.copy(value) for name, value in _ONE_LAYER.items() if hasattr(text, name)})
        _check_layer(head, empty_model(config, None, source.trusts_code))
    own, width = [head.own(each) for each in OWN_TENSORS], config.hidden_size
    if [each.shape for each in own] != [(width,), (width,), (width, 2 * width)]:
        raise ValueError(f"the tensors of its head do not suit a width of {width}")
    return StoredHead(source, config, head, bytes_by_layer(head, format).total() + sum(each.nbytes for each in own))


def _check_layer(head: HeadTensors, empty: torch.nn.Module) -> None:
    """Tools that fine-tune or quantize a model may keep only a part of its head."""
    for name, weight in empty.named_parameters():
        experts, is_expert, _ = name.partition(".experts.")
        if name in head:
            is_whole = head.outline(name).shape == weight.shape
        else:  # a file may have each expert by itself, which transformers then stacks
            each_one = (f"{experts}.experts.{index}.down_proj.weight" for index in range(len(weight)))
            is_whole = bool(is_expert) and all(each in head for each in each_one)
        if not is_whole:
            raise ValueError(f"its head has no {name.removeprefix('model.layers.0.')} of {tuple(weight.shape)}")
