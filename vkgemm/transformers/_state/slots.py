"""Keys and values in `KVCache`s, which count their tokens on the device."""

import vkgemm as vg
from vkgemm._backend import keep_lengths_in, round_up
from vkgemm.transformers._state.store import AttentionOptions, Store


class Slots(Store):
    """Room for `capacity` tokens of each sequence in every layer."""

    def __init__(self, layers: int, batch: int, capacity: int, device: vg.Device) -> None:
        self.batch, self.capacity, self.device = batch, capacity, device
        # In one array, so that one dispatch sets them all. Each layer's start on 16 bytes.
        self._lengths = vg.zeros((layers, round_up(batch, 4)), vg.int32, device=device)
        self.layers: dict[int, vg.KVCache] = {}
        self.length: int | None = 0  # that the device has, if that is known

    def of_layer(self, layer: int, keys: vg.Array, format: str) -> vg.KVCache:
        if layer not in self.layers:
            _, heads, _, size = keys.shape
            cache = vg.KVCache(
                self.batch, heads, self.capacity, size, k_format=format, v_format=format, device=self.device
            )
            keep_lengths_in(cache, self._lengths[layer, : self.batch])
            self.layers[layer] = cache
        return self.layers[layer]

    def attend(
        self, layer: int, format: str, q: vg.Array, k: vg.Array, v: vg.Array, out: vg.Array, options: AttentionOptions
    ) -> None:
        self.of_layer(layer, k, format).attend(q, k, v, out=out, **options)

    def set_length(self, length: int) -> None:
        if length != self.length:
            self.length = None
            self._lengths[...] = length
            self.length = length
