"""The `generate` of a loaded model: transformers' own, with our loop for greedy and sampled decoding."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from transformers import GenerationMixin, PreTrainedModel

from vkgemm.torch._eager.stop_check import Streamer
from vkgemm.transformers._compat.generation import Arguments, config_for, has_usual_loop, is_token_by_token
from vkgemm.transformers._generation.decoding import decode
from vkgemm.transformers._generation.drafts.drafts import Drafts

_OTHER_WAYS = ("assistant_model", "custom_generate", "synced_gpus")
# Our loop gathers no such outputs, and transformers keeps the tokenizer that the last two need from any other loop.
_NOT_COVERED = ("output_attentions", "output_hidden_states", "is_assistant", "stop_strings", "token_healing")


def takes_our_loop(model: PreTrainedModel) -> bool:
    return has_usual_loop(model) and not model.config.is_encoder_decoder and "generate" not in vars(model)


def install_generate(model: PreTrainedModel, drafts: Drafts | None) -> None:
    if takes_our_loop(model):
        vars(model)["generate"] = Generate(model, drafts)


class Generate:
    """Like a bound method, it still works when nothing else holds the model, as in `load(name)[0].generate(ids)`.

    To hold the model would be a cycle, which keeps the weights on the device. So it holds the model's attributes, and
    leaves them when the model goes.
    """

    def __init__(self, model: PreTrainedModel, drafts: Drafts | None = None) -> None:
        attributes, self.drafts = vars(model), drafts
        self._kind, self._attributes = type(model), attributes
        self._model = weakref.ref(model, lambda _: attributes.pop("generate", None))
        self.__name__, self.__doc__ = "generate", GenerationMixin.generate.__doc__

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.__self__, self.drafts)

    @property
    def __self__(self) -> PreTrainedModel:
        if (model := self._model()) is None:
            model = object.__new__(self._kind)
            vars(model).update(self._attributes)
        return model

    @property
    def __wrapped__(self) -> Callable[..., object]:
        """transformers' own method, which is also where `inspect.signature` looks."""
        model = self.__self__
        return partial(cast(Callable[..., object], cast(type[GenerationMixin], type(model)).generate), model)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if _is_covered(self.__self__, args, kwargs):
            streamer = cast(Streamer | None, kwargs.get("streamer"))
            kwargs["custom_generate"] = partial(decode, streamer=streamer, drafts=self.drafts)
        return self.__wrapped__(*args, **kwargs)


def _is_covered(model: PreTrainedModel, args: tuple[object, ...], kwargs: Arguments) -> bool:
    if len(args) > 2 or any(kwargs.get(name) is not None for name in _OTHER_WAYS) or not has_usual_loop(model):
        return False
    if torch.distributed.is_available() and torch.distributed.is_initialized():  # ranks may have to stop together
        return False
    others = dict(kwargs)
    given = others.pop("generation_config", args[1] if len(args) == 2 else None)
    config = config_for(model, given, others)
    return is_token_by_token(config) and not any(getattr(config, name) for name in _NOT_COVERED)
