"""The parts of transformers' `generate` that another decoding loop must call, or must know to be unchanged."""

from collections.abc import Callable
from typing import cast

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode
from transformers.generation.utils import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutputWithPast

__all__ = ["CausalLMOutputWithPast", "GenerateDecoderOnlyOutput"]

Arguments = dict[str, object]

_LOOP = ("generate", "_sample", "_has_unfinished_sequences")
_PREPARE, _UPDATE = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
_AS_WRITTEN = {name: getattr(GenerationMixin, name) for name in (*_LOOP, _PREPARE, _UPDATE)}


def has_usual_loop(model: PreTrainedModel) -> bool:
    return all(getattr(type(model), name, None) is _AS_WRITTEN[name] for name in _LOOP)


def has_usual_inputs(model: PreTrainedModel) -> bool:
    """Whether a step's inputs follow from the last one's as they do for most models."""
    return _is_as_written(model, _PREPARE) and has_usual_updates(model)


def has_usual_updates(model: PreTrainedModel) -> bool:
    """Whether it carries only the cache, the positions, the mask and the tokens' types from step to step."""
    return _is_as_written(model, _UPDATE) and not model.is_remote_code()


def _is_as_written(model: PreTrainedModel, method: str) -> bool:
    return getattr(getattr(model, method, None), "__func__", None) is _AS_WRITTEN[method]


def config_for(model: PreTrainedModel, given: object, arguments: Arguments) -> GenerationConfig:
    """The config that `generate` will make of the model's own, the one that it is given, and its other arguments."""
    return cast(Callable[..., tuple[GenerationConfig]], model._prepare_generation_config)(given, **arguments)[0]


def is_token_by_token(config: GenerationConfig) -> bool:
    return config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)


def will_compile(model: PreTrainedModel, config: GenerationConfig, arguments: Arguments) -> bool:
    return cast(Callable[..., bool], model._valid_auto_compile_criteria)(arguments, config)


def run_own_loop(model: PreTrainedModel, ids: Tensor, **arguments: object) -> object:
    return cast(Callable[..., object], model._sample)(ids, **arguments)


def prefill(
    model: PreTrainedModel, ids: Tensor, config: GenerationConfig, arguments: Arguments
) -> CausalLMOutputWithPast:
    """Runs the part of the prompt that the cache lacks."""
    return cast(Callable[..., CausalLMOutputWithPast], model._prefill)(ids, config, arguments)


def arguments_after(model: PreTrainedModel, outputs: CausalLMOutputWithPast, arguments: Arguments) -> Arguments:
    """The model's arguments, with the mask and the positions one token longer."""
    update = cast(Callable[..., Arguments], model._update_model_kwargs_for_generation)
    return update(outputs, arguments, is_encoder_decoder=False)


def pad_token_of(config: GenerationConfig) -> int | None:
    """The token that follows a row's end. `generate` takes the first end token if the config names none."""
    pad: Tensor | None = vars(config)["_pad_token_tensor"]
    return None if pad is None else int(pad)


def is_users(cache: object) -> bool:
    """Whether a cache was passed to `generate`."""
    return bool(getattr(cache, "_is_user_defined", False))
