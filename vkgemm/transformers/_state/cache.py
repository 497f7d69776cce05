"""A layer of transformers' `DynamicCache` whose tokens may be in slots. Whoever reads its tensors gets them back."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, PreTrainedModel

from vkgemm._backend import next_power_of_two
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor, is_ours
from vkgemm.transformers._compat.models import KV_LAYERS
from vkgemm.transformers._state.slots import Slots


def new_cache(model: PreTrainedModel) -> DynamicCache:
    return DynamicCache(config=model.config)


class Lease:
    """One cache's use of some slots. When it ends, `release` may give them to the next."""

    def __init__(self, slots: Slots, release: Callable[[], None] = lambda: None) -> None:
        self.slots, self._release = slots, release

    def __del__(self) -> None:
        self._release()


class _Place(NamedTuple):
    lease: Lease
    layer: int  # among those of the slots
    dtype: torch.dtype  # of the model's tensors


def _tensor_property(name: str) -> Tensor:
    def read(layer: "SlotLayer") -> object:
        layer.leave_slots()
        return vars(layer)[name]

    def write(layer: "SlotLayer", value: Tensor | None) -> None:
        layer.leave_slots()
        vars(layer)[name] = value

    return cast(Tensor, property(read, write))


class SlotLayer(DynamicLayer):
    """It keeps every token, even under a sliding window."""

    keys, values = _tensor_property("keys"), _tensor_property("values")
    place: _Place | None = None
    length = 0  # in the slots
    format: str | None = None  # that the user asked for, which then holds when the model runs its own way too
    is_replayed = False  # whether the last step on it was a recorded one

    def __init__(self) -> None:
        cast(Callable[[], None], super().__init__)()

    @property
    def lease(self) -> Lease | None:
        return self.place.lease if self.place else None

    def enter_slots(self, lease: Lease, layer: int, format: str, dtype: torch.dtype) -> None:
        """Moves the tokens into a layer of the slots, which must be empty."""
        if length := self.get_seq_length():
            keys, values = as_array(self.keys), as_array(self.values)
            require(keys.shape == values.shape, "its keys and values differ in size")
            lease.slots.of_layer(layer, keys, format).append(keys, values)
        vars(self).update(place=_Place(lease, layer, dtype), length=length, keys=None, values=None, is_initialized=True)

    def leave_slots(self) -> None:
        if self.place and self.length:
            keys, values = self._decoded(self.place)
            vars(self).update(place=None, keys=keys, values=values, device=keys.device)
        elif self.place:
            vars(self).update(place=None, is_initialized=False)

    def _decoded(self, place: _Place) -> tuple[Tensor, Tensor]:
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
            return super().update(key_states, value_states, *args, **kwargs)
        if key_states.shape != value_states.shape:
            raise ValueError(f"kv_format={self.format!r} needs keys and values of one size, which this model lacks")
        keys, length = as_array(key_states), self.get_seq_length() + key_states.shape[2]
        if not self.place or self.place.lease.slots.capacity < length or self.place.lease.slots.batch != len(keys):
            slots = Slots(1, len(keys), next_power_of_two(length), keys.device)
            slots.length = None
            self.enter_slots(Lease(slots), 0, self.format, key_states.dtype)
        assert self.place
        stored = self.place.lease.slots.of_layer(self.place.layer, keys, self.format)
        self.place.lease.slots.length = None
        stored.lengths[...] = self.length
        stored.append(keys, as_array(value_states))
        self.length = length
        return self._decoded(self.place)

    def get_seq_length(self) -> int:
        return self.length if self.place else super().get_seq_length()

    def crop(self, tokens_to_remove: int) -> None:
        if self.place and tokens_to_remove <= 0:
            self.length = max(self.length + int(tokens_to_remove), 0)
        else:
            super().crop(tokens_to_remove)

    def __getstate__(self) -> dict[str, object]:
        self.leave_slots()
        return vars(self)


def can_drop_tokens(cache: DynamicCache) -> bool:
    """Whether it can be cropped to any length. A full sliding window or a recurrent state has nothing to go back to."""
    return all(
        type(each) in (SlotLayer, *KV_LAYERS) and not 0 < each.get_max_length() <= each.get_seq_length()
        for each in cast(list[DynamicLayer], cache.layers)
    )


def adopt(cache: object, in_part: bool = False) -> list[SlotLayer]:
    """Gives an ordinary cache our layers, and lists them. Unless `in_part`, that is all of its layers or none.

    A layer that holds tokens already is left, since it may have dropped some.
    """
    if type(cache) is not DynamicCache or cache.offloading:
        return []
    free = [type(each) in KV_LAYERS and not cast(DynamicLayer, each).get_seq_length() for each in cache.layers]
    if any(free) and (in_part or all(free)):
        cache.layers[:] = (SlotLayer() if is_free else each for each, is_free in zip(cache.layers, free, strict=True))
    ours = [each for each in cache.layers if type(each) is SlotLayer]
    return ours if in_part or len(ours) == len(cache.layers) else []
