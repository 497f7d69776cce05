"""A source's config, and its generation config."""

import json
from typing import cast

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig

from vkgemm._checkpoints.gguf_config import model_settings
from vkgemm._checkpoints.gguf_generation import generation_settings
from vkgemm.transformers._loading.sources import Source


def read_config(source: Source) -> PreTrainedConfig:
    config: PreTrainedConfig
    if source.gguf is None:
        config = source.read_with(AutoConfig.from_pretrained)
        return config
    settings = model_settings(source.gguf)
    try:
        config = AutoConfig.for_model(str(settings.pop("model_type")), **settings)
    except Exception as error:  # a config's own checks raise classes of the hub's, and quote the file as it is
        cause = "".join(filter(str.isprintable, " ".join(str(error).split())))
        raise ValueError(f"{source.name!r}: {cause}") from None
    return config


def takes_images(config: PreTrainedConfig) -> bool:
    """Whether it is a vision-language model's. A checkpoint of only the text may have the same class of config."""
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or getattr(config, "vision_config", True) is None:
        return False
    name = cast(type, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]).__name__
    return not any(each.endswith("ForCausalLM") and each != name for each in config.architectures or ())


def read_generation_config(source: Source, config: PreTrainedConfig) -> GenerationConfig:
    """The source's own, or else the one that its `config` implies."""
    if source.gguf is not None:
        generation = GenerationConfig.from_model_config(config)
        generation.update(**generation_settings(source.gguf.metadata))
        return generation
    if path := source.holds("generation_config.json"):
        return GenerationConfig.from_pretrained(path.parent)
    # Older models have these settings in their config's file, and `AutoConfig` drops them.
    path = source.holds("config.json")
    return GenerationConfig.from_model_config(json.loads(path.read_bytes()) if path else config)
