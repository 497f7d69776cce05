"""Keys and values in `KVCache`s, which count on the device, and the stand-in for a cache that a recorded step sees."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from transformers import Cache, DynamicLayer

import vkgemm as vg
from vkgemm._plan.plan import round_up
from vkgemm.torch._compiler.recording import whole_step
from vkgemm.torch._device.tensors import as_array

ON_DEVICE = object()  # the number of earlier tokens, which a recording must not hold
LARGE_BIAS = 16  # of queries or keys. Qwen2's reach hundreds, and then float16 loses the logits


class Unrecordable(Exception):
    """The model must run an operator at a time. The text says why."""


class Reach(NamedTuple):
    """In place of a causal mask."""

    window: int | None


class Store(ABC):
    """Where a recorded step keeps its keys and values."""

    capacity: int

    @abstractmethod
    def attend(self, index: int, format: str, q: Any, k: Any, v: Any, out: Any, **options: Any) -> None:
        """Adds k and v to a layer, and writes q's causal attention to `out`. All four are `Array`s."""


class Slots(Store):
    """Room for `capacity` tokens of each sequence in every layer, and the graphs that hold its addresses."""

    def __init__(self, layers: int, batch: int, capacity: int, device: vg.Device) -> None:
        self.batch, self.capacity = batch, capacity
        # In one array, so that one dispatch sets them all. Each layer's start on 16 bytes.
        self._lengths = vg.zeros((layers, round_up(batch, 4)), vg.int32, device=device)
        self.layers: dict[int, vg.KVCache] = {}
        self.graphs: dict[int, Any] = {}  # by their tokens
        self.length: int | None = 0  # that the device has, if that is known

    def of_layer(self, index: int, keys: vg.Array, format: str) -> vg.KVCache:
        if index not in self.layers:
            _, heads, _, size = keys.shape
            formats = {"k_format": format, "v_format": format}
            self.layers[index] = vg.KVCache(self.batch, heads, self.capacity, size, device=keys.device, **formats)
            self.layers[index]._lengths = self._lengths[index, : self.batch]
        return self.layers[index]

    def attend(self, index: int, format: str, q: Any, k: Any, v: Any, out: Any, **options: Any) -> None:
        self.of_layer(index, k, format).attend(q, k, v, out=out, **options)

    def set_length(self, length: int) -> None:
        if length != self.length:
            self.length = None
            self._lengths[...] = length
            self.length = length


class Arrival:
    """What a layer's `update` gives as both keys and values. Only our attention can use it, and only once."""

    def __init__(self, cache: "RecordedCache", index: int, keys: Any, values: Any) -> None:
        self._cache, self._index, self._states = cache, index, [keys, values]

    def attend(self, q: Any, *options: Any) -> Any:
        cache, (k, v) = self._cache, self._states
        if self._index in cache.served or k.shape != v.shape or q.shape[2:] != k.shape[2:]:
            raise NotImplementedError("its layers share keys, or have values of another size")
        cache.served.add(self._index)
        return _attend(cache.store, self._index, cache.formats[self._index], q, k, v, *options)


@whole_step
def _attend(store: Store, index: int, format: str, q: Any, k: Any, v: Any, *options: Any) -> Any:
    scale, window, softcap, sinks = options
    out = q.new_empty(len(q), q.shape[2], q.shape[1], q.shape[3])
    extras = {"window": window and window < store.capacity and (window - 1, 0), "softcap": softcap}
    extras = {name: each for name, each in extras.items() if each}
    extras |= {"path": "plain"} if format.lower() == "f32" else {}
    extras |= {} if sinks is None else {"sinks": as_array(sinks)}
    q, k, v = map(as_array, (q, k, v))
    store.attend(index, format, q, k, v, as_array(out).transpose(0, 2, 1, 3), scale=scale, **extras)
    return out


class RecordedCache(Cache):  # type: ignore[misc]
    def __init__(self, store: Store, formats: list[str]) -> None:
        super().__init__(layers=[DynamicLayer() for _ in formats])
        self.store, self.formats, self.served = store, formats, set[int]()

    def update(self, keys: Any, values: Any, layer_idx: int, *_: Any, **__: Any) -> tuple[Arrival, Arrival]:
        arrival = Arrival(self, layer_idx, keys, values)
        return arrival, arrival

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return ON_DEVICE

    def get_mask_sizes(self, *_: Any, **__: Any) -> Any:
        return ON_DEVICE, ON_DEVICE

    def get_seq_length(self, layer_idx: int = 0) -> int:
        raise NotImplementedError("it reads the cache's length on the host")


def formats_of(model: Any, layers: int, asked: str) -> list[str]:
    formats = [asked] * layers
    for module in model.modules():
        if hasattr(module, "is_causal") and getattr(module, "layer_idx", None) in range(layers):
            biases = [each.detach() for name, each in module.named_parameters() if name.endswith("bias")]
            if any(each.abs().max().item() > LARGE_BIAS for each in biases):
                formats[module.layer_idx] = "f32"
    return formats
