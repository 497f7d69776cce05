"""Builds a source's model, checks that it fits, and fills it with the source's weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

import vkgemm as vg
from vkgemm._checkpoints.errors import UnsupportedCheckpointError
from vkgemm._checkpoints.sizes import StoredTensors, is_quantized
from vkgemm._checkpoints.weight_files import fetch_safetensors
from vkgemm.transformers import _layers
from vkgemm.transformers._compat.complex_rope import use_real_ropes
from vkgemm.transformers._compat.llama4 import route_experts
from vkgemm.transformers._compat.pretrained import (
    CUSTOM_GENERATE,
    Loaded,
    Readers,
    from_pretrained,
    use_custom_generate,
)
from vkgemm.transformers._compat.quantizer import Storage
from vkgemm.transformers._layers.gate_and_up import part_gate_and_up
from vkgemm.transformers._loading import quantizer  # noqa: F401  (which registers what `Storage` means)
from vkgemm.transformers._loading.configs import takes_images
from vkgemm.transformers._loading.gguf_tensors import modules_of_two_formats, refuse_mismatch, renamed_readers
from vkgemm.transformers._loading.host_weights import readers_of
from vkgemm.transformers._loading.memory_budget import Budget, sizes_in, stored_sizes
from vkgemm.transformers._loading.options import Options, refuse
from vkgemm.transformers._loading.placement import placement_for
from vkgemm.transformers._loading.sources import Source

_SIXTEEN_BITS: dict[object, str] = {torch.float16: "F16", torch.bfloat16: "BF16"}


class Weights(NamedTuple):
    tensors: StoredTensors | None  # None if only transformers can read them, as with `pytorch_model.bin`
    are_for_transformers: bool  # whether it can find and read them by itself
    is_dense: bool


def open_weights(
    source: Source, config: PreTrainedConfig, format: str | None, budget: Budget, asked: Options
) -> Weights:
    """The checkpoint's tensors, fetched but not yet read."""
    if source.gguf is not None:
        given = {**asked.others, "variant": asked.variant, "use_safetensors": asked.use_safetensors}
        refuse(given, ["variant", "use_safetensors", "key_mapping"], "does not apply to a GGUF file")
        return Weights(source.gguf, are_for_transformers=False, is_dense=False)
    # We decode quantized layers ourselves, so transformers must not see their config.
    stated = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
    is_dense = not any(stated)
    if is_dense and not source.is_local:  # before a download. The file's type is not known yet
        empty, is_trainable = _empty_as_asked(source, config, asked), _asks_to_train(format, asked)
        budget = budget._replace(host_limit=0) if is_trainable else budget
        budget.check(empty, sizes_in(empty, None if is_trainable else format or "F16"))
    files, stated_name = None, getattr(config, "transformers_weights", None)
    if asked.use_safetensors is not False:
        files = fetch_safetensors(source.fetch, asked.variant, stated_name, is_dense and not asked.use_safetensors)
    if files is not None:
        return Weights(vg.load_safetensors(files.path), files.has_usual_name, is_dense)
    if not is_dense:
        raise UnsupportedCheckpointError(
            f"{source.name!r} is quantized, so its weights must come from safetensors files"
        )
    return Weights(None, are_for_transformers=True, is_dense=True)


def _asks_to_train(format: str | None, asked: Options) -> bool:
    return asked.dtype is not None and not format


def _empty_as_asked(source: Source, config: PreTrainedConfig, asked: Options) -> PreTrainedModel:
    return empty_model(config, config.dtype if asked.dtype == "auto" else asked.dtype, source.trusts_code)


def load_model(
    source: Source,
    stored: Weights,
    config: PreTrainedConfig,
    generation: GenerationConfig,
    format: str | None,
    budget: Budget,
    asked: Options,
) -> PreTrainedModel:
    """The model, on the devices of `budget`. `format` is for its dense matrices."""
    tensors, are_for_transformers, is_dense = stored
    is_trainable = is_dense and _asks_to_train(format, asked)
    budget = budget._replace(host_limit=0) if is_trainable else budget  # ordinary parameters are on the device
    own_format = None if is_trainable else _SIXTEEN_BITS.get(config.dtype)
    empty = _empty_as_asked(source, config, asked)
    if tensors is None or is_trainable or (is_dense and format):
        sizes = sizes_in(empty, format or own_format)
    else:
        sizes = stored_sizes(empty, tensors, format)
    budget.check(empty, sizes, is_quantized=tensors is not None and is_quantized(tensors))
    placement = placement_for(empty, asked.device_map, sizes, budget)

    options: dict[str, object] = {
        "config": empty.config,
        "dtype": empty.dtype,
        "device_map": placement.device_map,
        "generation_config": generation,
        "use_kernels": False,
        **_layers.implementations_for(empty),
    }
    weights: str | Readers
    if tensors is None or (is_trainable and are_for_transformers):
        weights, storage = source.name, Storage(format=format or own_format)
        options |= {**source.options, "variant": asked.variant, "use_safetensors": asked.use_safetensors}
    else:
        refuse(asked.others, ["adapter_kwargs", "disable_mmap"], "needs a dense checkpoint, a dtype and no format")
        device, storage = next(iter(budget.limits)), Storage(format=format)
        if source.gguf is None:
            weights = readers_of(tensors, None if is_trainable else device)
        else:
            storage.apart = modules_of_two_formats(empty, source.gguf)
            part_gate_and_up(empty, storage.apart)
            weights = renamed_readers(empty, source.gguf, device)
    if not is_trainable:
        storage.in_host, options["quantization_config"] = placement.in_host, storage
    model = _checked(source, from_pretrained(type(empty), weights, options | asked.others))
    use_real_ropes(model)
    if source.trusts_code and source.gguf is None and source.holds(CUSTOM_GENERATE):
        use_custom_generate(model, source.name, source.options)
    return model


def check_tensors(source: Source, config: PreTrainedConfig) -> None:
    """Refuse a GGUF file that has more tensors than the model, or fewer. None is read."""
    assert source.gguf is not None
    renamed_readers(outline_of(source, config), source.gguf, torch.device("meta"))


def outline_of(source: Source, config: PreTrainedConfig) -> PreTrainedModel:
    """The modules that the source's model will have, on the meta device."""
    empty = empty_model(config, None, source.trusts_code)
    if source.gguf is not None:
        part_gate_and_up(empty, modules_of_two_formats(empty, source.gguf))
    return empty


def empty_model(config: PreTrainedConfig, dtype: torch.dtype | str | None, trusts_code: bool) -> PreTrainedModel:
    for_text = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    family = transformers.AutoModelForImageTextToText if takes_images(config) else for_text
    build: Callable[..., PreTrainedModel] = family.from_config
    with torch.device("meta"):
        model = build(config, dtype=dtype or torch.float32, trust_remote_code=trusts_code)
    route_experts(model)
    return model


def _checked(source: Source, loaded: Loaded) -> PreTrainedModel:
    """The model, if it is the checkpoint's."""
    # AWQ may scale a layer's activations.
    unused = [name for name in loaded.unused if source.gguf is not None or name.endswith(".act.scales")]
    refuse_mismatch(source.name, loaded.model, loaded.missing, unused)
    return loaded.model
