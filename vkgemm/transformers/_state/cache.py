"""Gives transformers' `DynamicCache` our layers."""

from collections.abc import Iterable, Mapping
from typing import cast

from transformers import DynamicCache, DynamicLayer, PreTrainedModel

from vkgemm.transformers._compat.models import (
    KV_LAYERS,
    DummyLayer,
    LinearAttentionLayer,
    is_new_recurrent_layer,
    recorded_tokens,
)
from vkgemm.transformers._state.kv_layer import KVLayer
from vkgemm.transformers._state.layer import StateLayer
from vkgemm.transformers._state.recurrent_layer import RecurrentLayer


def new_cache(model: PreTrainedModel) -> DynamicCache:
    return DynamicCache(config=model.config)


def lay_out(cache: object, model: PreTrainedModel) -> None:
    """Gives a cache that was made with no config the layers that it would grow. They keep every token."""
    if type(cache) is DynamicCache and not cache.layers and not cache.offloading:
        kinds = list(map(type, new_cache(model).layers))
        cache.layers += [KVLayer() for _ in kinds if set(kinds) <= set(KV_LAYERS)]


def _kind_for(layer: object) -> type[KVLayer | RecurrentLayer] | None:
    """None for a layer that holds tokens already, since it may have dropped some."""
    if type(layer) in KV_LAYERS and not cast(DynamicLayer, layer).get_seq_length():
        return KVLayer
    return RecurrentLayer if is_new_recurrent_layer(layer) else None


def _in_place_of(layer: object) -> KVLayer | RecurrentLayer:
    if type(layer) in KV_LAYERS:
        return KVLayer(getattr(layer, "sliding_window", None))
    ours = RecurrentLayer()
    if isinstance(layer, LinearAttentionLayer) and layer.record_past:
        ours.activate_past_recording(recorded_tokens(layer))
    return ours


def _stateful(cache: DynamicCache) -> dict[int, object]:
    """By their places. A layer with no attention keeps nothing, and nor does one that shares another's keys."""
    return {place: each for place, each in enumerate(cache.layers) if type(each) is not DummyLayer}


def adopt(cache: object) -> dict[int, StateLayer]:
    """The layers of an ordinary cache that keep something, which become ours. None does unless all can."""
    if type(cache) is not DynamicCache or cache.offloading:
        return {}
    layers = _stateful(cache)
    if not isinstance(next(iter(layers.values()), None), StateLayer):
        for place, each in layers.items() if all(map(_kind_for, layers.values())) else ():
            layers[place] = cache.layers[place] = _in_place_of(each)
    ours = {
        n: each for n, each in layers.items() if isinstance(each, StateLayer) and not vars(each).get("has_own_past")
    }
    return ours if len(ours) == len(layers) else {}


def windows_of(layers: Mapping[int, StateLayer]) -> dict[int, int]:
    return {place: each.window for place, each in layers.items() if isinstance(each, KVLayer) and each.window}


def may_forget(cache: DynamicCache) -> bool:
    """Whether a layer has a recurrent state or a window, and so needs `save` in order to go far back."""
    ours = (each if isinstance(each, StateLayer) else _kind_for(each) and _in_place_of(each) for each in cache.layers)
    return any(isinstance(each, RecurrentLayer) or (isinstance(each, KVLayer) and each.window) for each in ours)


def adopt_kv_layers(cache: object) -> list[KVLayer]:
    """The same for only the layers of keys and values, whatever the others are."""
    if type(cache) is not DynamicCache or cache.offloading:
        return []
    if not adopt(cache):
        cache.layers[:] = (_in_place_of(each) if _kind_for(each) is KVLayer else each for each in cache.layers)
    return [each for each in cache.layers if isinstance(each, KVLayer)]


def croppable_to(cache: DynamicCache, length: int) -> int:
    """The greatest length, up to this one, that a cache can be cropped to. That may be 0, for a new start."""
    for each in cast(Iterable[DynamicLayer], _stateful(cache).values()):
        if isinstance(each, StateLayer):
            length = each.croppable_to(length)
        elif type(each) not in KV_LAYERS or 0 < each.get_max_length() <= each.get_seq_length():
            return length if length == cache.get_seq_length() else 0  # it has nothing to go back to
    return length
