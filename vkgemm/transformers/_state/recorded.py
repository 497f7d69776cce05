"""The cache that a model sees while its step is recorded. It holds nothing that changes from step to step."""

from collections.abc import Callable, Container, Mapping
from typing import cast

from torch import Tensor
from transformers import Cache, DynamicLayer

from vkgemm.torch._device.errors import require
from vkgemm.transformers._state.attention_steps import attend, attend_latent
from vkgemm.transformers._state.opaque import Opaque
from vkgemm.transformers._state.recorded_states import RecordedStates
from vkgemm.transformers._state.store import Store

ON_DEVICE = Opaque("it reads the cache's length on the host")


class CausalMask(Opaque):
    def __init__(self, window: int | None) -> None:
        super().__init__("it works on its mask by itself")
        self.window = window

    def __getitem__(self, index: object) -> "CausalMask":
        """Only a slice that keeps all of it."""
        if not (isinstance(index, tuple) and all(each in (slice(None), slice(0, None)) for each in index)):
            self.refuse()
        return self


class PendingKV(Opaque):
    """What a layer's `update` gives as both keys and values. Only our attention can use it."""

    def __init__(self, cache: "RecordedCache", layer: int, keys: Tensor, values: Tensor) -> None:
        super().__init__("it works on its cached keys or values by itself")
        self._cache, self._layer, self._keys, self._values = cache, layer, keys, values

    def attend(
        self, q: Tensor, scale: float | None, window: int | None, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        cache, layer, k, v = self._cache, self._layer, self._keys, self._values
        require(k.shape == v.shape and q.shape[2:] == k.shape[2:], "its keys and values differ in size")
        require(cache.windows.get(layer, window) == window, "its cache has a sliding window that its mask lacks")
        keys, values = (None, None) if layer in cache.served else (k, v)  # a later layer may share them
        cache.served.add(layer)
        return attend(cache.store, layer, cache.formats[layer], q, keys, values, scale, window, softcap, sinks)

    @property
    def is_latent(self) -> bool:
        return self._layer in self._cache.latents

    def attend_latent(self, queries: tuple[Tensor, Tensor], weights: tuple[Tensor, Tensor], scale: float) -> Tensor:
        cache, layer = self._cache, self._layer
        require(layer not in cache.served, "its layers share compressed keys")
        cache.served.add(layer)
        return attend_latent(
            cache.store, layer, cache.formats[layer], queries, (self._keys, self._values), weights, scale
        )


class _RecordedLayer(DynamicLayer):
    def __init__(self) -> None:
        cast(Callable[[], None], super().__init__)()
        self.keys = self.values = cast(Tensor, Opaque("it reads its cache's tensors by itself"))

    def get_seq_length(self) -> int:
        ON_DEVICE.refuse()


class RecordedCache(RecordedStates, Cache):
    def __init__(self, store: Store, formats: list[str], latents: Container[int], windows: Mapping[int, int]) -> None:
        Cache.__init__(self, layers=[_RecordedLayer() for _ in formats])
        self.store, self.formats, self.served = store, formats, set[int]()
        self.latents, self.windows = latents, windows

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        require(layer_idx < len(self.formats), "it has more layers than its cache")
        pending = cast(Tensor, PendingKV(self, layer_idx, key_states, value_states))
        return pending, pending

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return cast(int, ON_DEVICE)

    def get_mask_sizes(self, *_: object, **__: object) -> tuple[int, int]:
        return cast(tuple[int, int], (ON_DEVICE, ON_DEVICE))
