"""What a model and its cache keep to themselves."""

from types import FunctionType
from typing import cast

import torch
from torch import Tensor
from transformers import DynamicLayer, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DummyLayer, DynamicSlidingWindowLayer, LinearAttentionLayer
from transformers.utils.generic import ModelOutput

__all__ = [
    "KV_LAYERS",
    "POSITION_SHIFT",
    "RECURRENT_FIELDS",
    "DummyLayer",
    "LinearAttentionLayer",
    "ModelOutput",
    "can_choose_attention",
    "implementations_of",
    "is_new_recurrent_layer",
    "is_output_hook",
    "recorded_tokens",
    "restore_states",
    "states_of",
]

# The layers of a `DynamicCache` that hold keys and values, and nothing else.
KV_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
# Where a model with multimodal rope notes how far the last prompt's images moved its positions. A call that is given
# positions does not read it.
POSITION_SHIFT = "rope_deltas"
# What a recurrent layer knows of its sequences.
RECURRENT_FIELDS = set(vars(LinearAttentionLayer())) - {"number_of_states", "record_past"}


def is_new_recurrent_layer(layer: object) -> bool:
    """Whether it is one with one state, which has seen no token."""
    if type(layer) is not LinearAttentionLayer:
        return False
    return layer.number_of_states == 1 and not layer.has_previous_state[0]


def recorded_tokens(layer: LinearAttentionLayer) -> int:
    """How many of a call's last tokens `crop` must be able to drop, under `record_past`."""
    return int(getattr(layer, "recurrent_states_to_keep", 0))


def states_of(layer: LinearAttentionLayer) -> dict[str, Tensor]:
    inputs, taps = layer.conv_states[0], layer.conv_kernel_size[0]
    if inputs is not None and taps and inputs.shape[-1] != taps:  # under `record_past` it has any number
        inputs = torch.nn.functional.pad(inputs, (taps - inputs.shape[-1], 0))
    found = {"convolution": inputs, "recurrence": layer.recurrent_states[0]}
    return {name: each for name, each in found.items() if each is not None and layer.has_previous_state[0]}


def restore_states(layer: LinearAttentionLayer, states: dict[str, Tensor], length: int) -> None:
    """Makes a layer hold copies of these, as after so many tokens."""
    vars(layer).update({name: each for name, each in vars(LinearAttentionLayer()).items() if name in RECURRENT_FIELDS})
    if layer.record_past:
        layer.activate_past_recording(recorded_tokens(layer))  # which drops its history
    if "convolution" in states:
        layer.update_conv_state(states["convolution"].clone() if layer.record_past else states["convolution"])
    if "recurrence" in states:
        layer.lazy_initialization(recurrent_states=states["recurrence"])
        cast(Tensor, layer.recurrent_states[0]).copy_(states["recurrence"])
    layer.cumulative_length_linear.fill_(length)


def can_choose_attention(model: PreTrainedModel) -> bool:
    """Whether it is a decoder whose layers look their attention up by name, and may be given a mask as SDPA is."""
    asks_by_name = model._supports_sdpa and model._can_set_attn_implementation()
    return bool(model.is_backend_compatible() or asks_by_name) and not model.config.is_encoder_decoder


def implementations_of(config: PreTrainedConfig) -> set[str | None]:
    """The names under which a model looks up its attention and its experts."""
    return {config._attn_implementation, config._experts_implementation}


def is_output_hook(hook: object) -> bool:
    """Whether a hook is one that `output_hidden_states` leaves behind. It does nothing in a call that does not ask."""
    return isinstance(hook, FunctionType) and hook.__globals__["__name__"] == "transformers.utils.output_capturing"
