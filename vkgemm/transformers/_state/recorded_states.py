"""The recurrent states that a model sees while its step is recorded."""

from typing import NoReturn, cast

from torch import Tensor

import vkgemm as vg
from vkgemm.torch._compiler.recording import opaque_step
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import as_array, as_tensor, optional_array
from vkgemm.transformers._state.opaque import Opaque
from vkgemm.transformers._state.store import Store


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
    state, counts = store.state(layer, "recurrence", (v.shape[2], k.shape[3], v.shape[3])), store.counts_for(q.shape[1])
    y = vg.gated_delta_rule(queries, keys, values, decays, rates, state, lengths=counts, normalize_qk=normalize_qk)
    return as_tensor(y)


@opaque_step
def _convolve(
    store: Store, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    state, counts = store.state(layer, "convolution", tuple(weight.shape)), store.counts_for(x.shape[1])
    inputs, taps = as_array(x), as_array(weight)
    return as_tensor(
        vg.causal_conv(inputs, taps, state, bias=optional_array(bias), activation=activation, lengths=counts)
    )


class RecordedStates:
    """The part of a recorded cache that recurrent layers use."""

    store: Store
    served: set[int]  # the layers that have used their state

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
