"""Where in a loaded model our `forward` goes."""

from typing import cast

from transformers import PreTrainedModel

from vkgemm.transformers._compat.generation import has_usual_updates
from vkgemm.transformers._generation.forward import Forward
from vkgemm.transformers._generation.outer_forward import OuterForward
from vkgemm.transformers._generation.parts import is_multimodal, text_model_of
from vkgemm.transformers._state.cache import adopt_kv_layers, new_cache
from vkgemm.transformers._state.store import DEFAULT_FORMAT


def install_forward(model: PreTrainedModel, kv_format: str) -> None:
    """It refuses a `kv_format` that the model has no use for."""
    asks_format = kv_format.lower() != DEFAULT_FORMAT
    if asks_format and (model.config.is_encoder_decoder or not adopt_kv_layers(new_cache(model))):
        raise ValueError(f"kv_format={kv_format!r} needs a decoder with a cache of keys and values, which this lacks")
    if model.config.is_encoder_decoder:
        return
    text, base = text_model_of(model), cast(PreTrainedModel, model.base_model)
    text = base if text is model else text
    vars(text)["forward"] = Forward(text, kv_format, vars(text).get("forward"))
    # A model that carries more than usual from step to step may count positions and mark tokens in its own way.
    if base not in (model, text) and is_multimodal(base.config) and has_usual_updates(model):
        vars(base)["forward"] = OuterForward(base, kv_format, vars(base).get("forward"))
