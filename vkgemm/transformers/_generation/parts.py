"""The parts of a model: the one that runs its text, and the towers that read images and sound."""

from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Whether the model is built round a text model, which has a config of its own."""
    return not config.is_encoder_decoder and config.get_text_config() is not config


def text_model_of(model: PreTrainedModel) -> PreTrainedModel:
    """The innermost model that holds the layers of text."""
    kinds = type(model.config), type(model.config.get_text_config())
    inner = [each for each in model.children() if isinstance(each, PreTrainedModel) and type(each.config) in kinds]
    return text_model_of(inner[0]) if len(inner) == 1 else model


def modules_for_text(root: Module) -> list[Module]:
    """All modules but those of the towers, which no step of text runs."""
    config = vars(root).get("config")
    kinds = {type(getattr(config, name, None)) for name in ("vision_config", "audio_config")}
    towers = [each for each in root.modules() if isinstance(each, PreTrainedModel) and type(each.config) in kinds]
    unused = {each for tower in towers for each in tower.modules()}
    return [each for each in root.modules() if each not in unused]
