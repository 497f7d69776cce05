"""The one runner of a model's layers, for `generate`, batches, chat and the server.

It records a step once for each size, and fuses it. Whoever keeps the state then captures that as a graph.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

import vkgemm as vg
from vkgemm._backend import is_in_host, next_power_of_two
from vkgemm.torch._compat import NAME
from vkgemm.torch._compiler.folding import Folds
from vkgemm.torch._compiler.recording import record
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.handles import weights_of
from vkgemm.torch._quantization.quantize import matrices_of
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers._compat.layers import masks_by_layer_type
from vkgemm.transformers._compat.models import ModelOutput, can_choose_attention
from vkgemm.transformers._generation.parts import text_model_of
from vkgemm.transformers._generation.snapshot import Snapshot
from vkgemm.transformers._generation.step_inputs import Inputs, Layout, layout_of
from vkgemm.transformers._layers.latent import latent_layers, left_compressed
from vkgemm.transformers._state.attention_steps import join_head_steps, join_latent_steps
from vkgemm.transformers._state.cache import adopt, new_cache, windows_of
from vkgemm.transformers._state.delta_fusion import join_delta_layers
from vkgemm.transformers._state.recorded import RecordedCache
from vkgemm.transformers._state.recorded_states import PaddingMask
from vkgemm.transformers._state.recurrent_layer import RecurrentLayer
from vkgemm.transformers._state.store import Store, formats_of, layer_devices

MOST_RECORDINGS = 32
USUAL_WIDTH, MOST_STRETCH = 4096, 4
_REWRITES = (join_head_steps, join_latent_steps, join_delta_layers)


class Runner:
    """It serves a base model as that is now. After any change, a new runner takes its place."""

    def __init__(self, base: PreTrainedModel, kv_format: str) -> None:
        self._base = weakref.ref(base)  # a cycle would keep the weights on the device
        self.snapshot = Snapshot(base, is_called=False)
        cache = new_cache(base)
        self.formats = formats_of(text_model_of(base), len(cache.layers), kv_format)
        self.latents, self.folds = latent_layers(text_model_of(base)), Folds()
        self.layer_devices = layer_devices(text_model_of(base), len(cache.layers))
        self.devices = [each for each in dict.fromkeys(each.device for each in base.parameters()) if each.type == NAME]
        layers = adopt(cache)
        self._stateful, self._windows = set(layers), windows_of(layers)
        recurs = [isinstance(each, RecurrentLayer) for each in layers.values()]
        self.recurs, self._only_recurs = any(recurs), any(recurs) and all(recurs)
        # How many times the usual tokens a step may have. A narrow model's take no more memory, but a window's would.
        width = next_power_of_two(getattr(base.config.get_text_config(), "hidden_size", USUAL_WIDTH))
        by_width = 1 if self._windows else min(max(USUAL_WIDTH // width, 1), MOST_STRETCH)
        # Each step brings the host's weights across, whatever its tokens.
        self.is_bound_by_bus = any(is_in_host(weights_of(each.handle)) for each in _quantized_products(base))
        self.stretch = MOST_STRETCH if self.is_bound_by_bus else by_width
        self.refusal: str | None = None  # why no step can use a store, whether recorded or not
        if not (self._only_recurs or can_choose_attention(base)):
            self.refusal = "it has an attention of its own"
        elif not self._stateful:
            self.refusal = "some of its layers keep a kind of state that has no slots"
        self.output_type: Callable[..., ModelOutput] = ModelOutput
        self._steps: dict[Layout, Callable[..., Tensor]] = {}

    @property
    def obstacle(self) -> str | None:
        """Why the model's steps cannot be recorded."""
        return self.refusal or self.snapshot.obstacle

    def has_recorded(self, layout: Layout) -> bool:
        return layout in self._steps

    def step(self, inputs: Inputs, store: Store) -> Tensor:
        """The last hidden states of some tokens, whose state is in the store.

        An `attention_mask` among the inputs, `[b, tokens]`, is for the recurrent layers. Attention has the store's.
        The first step of each layout is the recording. Only the fused steps after it join weights.
        """
        require(not self.refusal, self.refusal or "")
        forward, layout = partial(self._forward, list(inputs)), layout_of(inputs)
        if self.snapshot.obstacle:
            return forward(store, *inputs.values())
        if recorded := self._steps.get(layout):
            return recorded(store, *inputs.values())
        with torch.inference_mode(False), torch.no_grad():
            hidden, recorded = record(forward, store, *inputs.values(), folds=self.folds, rewrites=_REWRITES)
        if len(self._steps) >= MOST_RECORDINGS:
            del self._steps[next(iter(self._steps))]
        self._steps[layout] = recorded
        return hidden

    def _forward(self, names: list[str], store: Store, *tensors: Tensor) -> Tensor:
        base = cast(PreTrainedModel, self._base())
        cache = RecordedCache(store, self.formats, self.latents, self._windows)
        given: dict[str, object] = dict(zip(names, tensors, strict=True))
        if (mask := given.get("attention_mask")) is not None:
            is_token = cast(Tensor, mask)
            given["attention_mask"] = (
                PaddingMask(is_token) if self._only_recurs else masks_by_layer_type(base.config, cache, is_token)
            )
        try:
            with left_compressed(self.latents):
                output = type(base).forward(base, **given, cache=cache, use_cache=True)
        except (AttributeError, TypeError, ValueError) as error:  # if the call is at fault, its own way says so again
            raise vg.UnsupportedError(f"it fails on our cache: {error}") from error
        require(isinstance(output, ModelOutput), "its config asks for tuples")
        require(cache.served == self._stateful, "some of its layers leave their cache alone")
        require(set(output.keys()) == {"last_hidden_state", "cache"}, "it gives more than its last hidden states")
        self.output_type = type(output)
        return cast(Tensor, output.last_hidden_state)


def _quantized_products(base: PreTrainedModel) -> list[QuantizedTensor]:
    weights = (getattr(each.module, each.name) for _, each in matrices_of(base) if not each.is_table)
    return [each for each in weights if isinstance(each, QuantizedTensor)]
