"""A layer's keys and values. It keeps every token, even under a sliding window."""

from collections.abc import Callable
from typing import cast

from torch import Tensor
from transformers import DynamicLayer

from vkgemm._backend import next_power_of_two, round_up
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor, is_ours
from vkgemm.transformers._state.layer import Lease, Place, StateLayer
from vkgemm.transformers._state.slots import Slots, reorder

REORDERED_TOKENS = 64  # a multiple of these moves with a beam, so that few plans serve all lengths


def _tensor_property(name: str) -> Tensor:
    def read(layer: "KVLayer") -> object:
        layer.leave_slots()
        return vars(layer)[name]

    def write(layer: "KVLayer", value: Tensor | None) -> None:
        layer.leave_slots()
        vars(layer)[name] = value

    return cast(Tensor, property(read, write))


class KVLayer(StateLayer, DynamicLayer):
    keys, values = _tensor_property("keys"), _tensor_property("values")
    format: str | None = None  # that the user asked for, which then holds when the model runs its own way too

    def __init__(self) -> None:
        cast(Callable[[], None], super().__init__)()

    def token_count(self) -> int:
        return self.length if self.place else DynamicLayer.get_seq_length(self)

    get_seq_length = token_count

    def enter_slots(self, place: Place, format: str) -> None:
        if length := self.token_count():
            keys, values = as_array(self.keys), as_array(self.values)
            require(keys.shape == values.shape, "its keys and values differ in size")
            place.lease.slots.of_layer(place.layer, keys, format).append(keys, values)
        vars(self).update(place=place, length=length, keys=None, values=None, is_initialized=True)

    def leave_slots(self) -> None:
        if self.place and self.length:
            keys, values = self._decoded(self.place)
            vars(self).update(place=None, keys=keys, values=values, device=keys.device)
        elif self.place:
            vars(self).update(place=None, is_initialized=False)

    def _decoded(self, place: Place) -> tuple[Tensor, Tensor]:
        stored, dtype = place.lease.slots.layers[place.layer], DTYPES[place.dtype]
        keys, values = (as_tensor(each[:, :, : self.length].astype(dtype)) for each in (stored.k, stored.v))
        return keys, values

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """For a model that runs its own way."""
        self.is_replayed = False
        if not self.format or not is_ours(key_states) or key_states.requires_grad or value_states.requires_grad:
            self.leave_slots()  # autograd needs the very tensors
            return DynamicLayer.update(self, key_states, value_states, *args, **kwargs)
        if key_states.shape != value_states.shape:
            raise ValueError(f"kv_format={self.format!r} needs keys and values of one size, which this model lacks")
        keys, length = as_array(key_states), self.token_count() + key_states.shape[2]
        if not self.place or self.place.lease.slots.capacity < length or self.place.lease.slots.batch != len(keys):
            slots = Slots(1, len(keys), next_power_of_two(length), keys.device)
            self.enter_slots(Place(Lease(slots), 0, key_states.dtype), self.format)
        assert self.place
        stored = self.place.lease.slots.of_layer(self.place.layer, keys, self.format)
        self.place.lease.slots.length = None
        stored.lengths[...] = self.length
        stored.append(keys, as_array(value_states))
        self.length = length
        return self._decoded(self.place)

    def crop(self, tokens_to_remove: int) -> None:
        if self.place and tokens_to_remove <= 0:
            self.length = max(self.length + int(tokens_to_remove), 0)
        else:
            DynamicLayer.crop(self, tokens_to_remove)

    def save(self, for_long: bool = False) -> None:
        """It can come back to any length."""

    def croppable_to(self, length: int) -> int:
        return length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        stored = self.place.lease.slots.layers.get(self.place.layer) if self.place else None
        if (
            stored
            and stored.k.format in ("F16", "BF16", "F32")
            and is_ours(beam_idx)
            and len(beam_idx) == len(stored.k)
        ):
            for each in (stored.k, stored.v):
                reorder(each[:, :, : round_up(self.length, REORDERED_TOKENS)], beam_idx)
        else:  # blocks cannot be picked by an index
            cast(Callable[[Tensor], None], super().reorder_cache)(beam_idx)
