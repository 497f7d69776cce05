"""The cache that a model sees while its step is recorded. It holds nothing that changes from step to step."""

from collections.abc import Callable
from typing import NoReturn, cast

from torch import Tensor
from transformers import Cache, DynamicLayer

import vkgemm as vg
from vkgemm.torch._compiler.recording import opaque_step
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import as_array, as_tensor, optional_array
from vkgemm.transformers._state.store import AttentionOptions, Store

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OTHER_USES = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "bool", "index", "len", "iter", "getitem")


class Opaque:
    """It stands for a value that only the device has. Any use of it as a number or a tensor ends the recording."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def refuse(self, *_: object) -> NoReturn:
        raise vg.UnsupportedError(self.reason)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Python and its libraries probe for these
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, function: Callable[..., object], *_: object) -> NoReturn:
        raise vg.UnsupportedError(f"it gives its keys, its mask or its cache's length to {function.__name__}")


for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), *_OTHER_USES):
    setattr(Opaque, f"__{_name}__", Opaque.refuse)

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
        keys, values = (None, None) if layer in cache.served else (k, v)  # a later layer may share them
        cache.served.add(layer)
        return _attend(cache.store, layer, cache.formats[layer], q, keys, values, scale, window, softcap, sinks)


class PendingState(Opaque):
    """What a recurrent layer gets as its state. Only our delta rule can use it."""

    def __init__(self, store: Store, layer: int) -> None:
        super().__init__("its recurrence has no kernel")
        self._store, self._layer = store, layer

    def apply_delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalize_qk: bool) -> Tensor:
        return _apply_delta_rule(self._store, self._layer, q, k, v, g, beta, normalize_qk)


@opaque_step
def _apply_delta_rule(
    store: Store, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalize_qk: bool
) -> Tensor:
    queries, keys, values, decays, rates = map(as_array, (q, k, v, g, beta))
    return as_tensor(store.apply_delta_rule(layer, queries, keys, values, decays, rates, normalize_qk))


@opaque_step
def _convolve(
    store: Store, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    return as_tensor(store.convolve(layer, as_array(x), as_array(weight), optional_array(bias), activation))


@opaque_step
def _attend(
    store: Store,
    layer: int,
    format: str,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    # A cache of 16 bits or fewer has rounded the keys already, so an exact q would buy nothing.
    options: AttentionOptions = {"path": "plain"} if format.lower() == "f32" else {"qk_precision": "float16"}
    options["scale"] = scale
    if window and window < store.capacity:
        options["window"] = (window - 1, 0)
    if softcap:
        options["softcap"] = softcap
    if sinks is not None:
        options["sinks"] = as_array(sinks)
    out = q.new_empty(len(q), q.shape[2], q.shape[1], q.shape[3])
    by_head = as_array(out).transpose(0, 2, 1, 3)
    if k is None or v is None:
        store.attend_again(layer, as_array(q), by_head, options)
    else:
        store.attend(layer, format, as_array(q), as_array(k), as_array(v), by_head, options)
    return out


class _RecordedLayer(DynamicLayer):
    def __init__(self) -> None:
        cast(Callable[[], None], super().__init__)()
        self.keys = self.values = cast(Tensor, Opaque("it reads its cache's tensors by itself"))

    def get_seq_length(self) -> int:
        ON_DEVICE.refuse()


class RecordedCache(Cache):
    def __init__(self, store: Store, formats: list[str]) -> None:
        super().__init__(layers=[_RecordedLayer() for _ in formats])
        self.store, self.formats, self.served = store, formats, set[int]()

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        require(layer_idx < len(self.formats), "it has more layers than its cache")
        pending = cast(Tensor, PendingKV(self, layer_idx, key_states, value_states))
        return pending, pending

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        """x is `[b, tokens, channels]`."""
        self.served.add(layer)
        return _convolve(self.store, layer, x, weight, bias, activation)

    def get_conv_state(self, *_: object, **__: object) -> NoReturn:
        raise vg.UnsupportedError("it works on its recurrent state by itself")

    update_conv_state = has_previous_state = get_conv_state

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        require(not state_idx, "a layer has several recurrent states")
        return cast(Tensor, PendingState(self.store, layer_idx))

    def update_recurrent_state(self, recurrent_states: object, *_: object, **__: object) -> Tensor:
        require(isinstance(recurrent_states, PendingState), "its recurrence has no kernel")  # which has updated it
        return cast(Tensor, recurrent_states)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return cast(int, ON_DEVICE)

    def get_mask_sizes(self, *_: object, **__: object) -> tuple[int, int]:
        return cast(tuple[int, int], (ON_DEVICE, ON_DEVICE))
