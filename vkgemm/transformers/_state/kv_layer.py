"""A layer's keys and values. Under a sliding window it keeps what that can see, and one step's tokens more."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor
from transformers import DynamicLayer

import vkgemm as vg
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


class _Window(NamedTuple):
    """A copy of the last tokens before `length`. It waits on the host, since it is seldom needed."""

    length: int
    keys: NDArray[np.generic]
    values: NDArray[np.generic]


class KVLayer(StateLayer, DynamicLayer):
    keys, values = _tensor_property("keys"), _tensor_property("values")
    format: str | None = None  # that the user asked for, which then holds when the model runs its own way too
    window: int | None = None
    _first_kept = 0  # earlier tokens are gone, and read as zeros
    _saved: _Window | None = None

    def __init__(self, window: int | None = None) -> None:
        cast(Callable[[], None], super().__init__)()
        self.window = window
        self.is_sliding = window is not None  # a window's mask takes its sizes from the first such layer

    def token_count(self) -> int:
        return self.length if self.place else DynamicLayer.get_seq_length(self)

    get_seq_length = token_count

    def _stored(self) -> vg.KVCache | None:
        return self.place.lease.slots.layers.get(self.place.layer) if self.place else None

    def enter_slots(self, place: Place, format: str) -> None:
        if length := self.token_count():
            keys, values, slots = as_array(self.keys), as_array(self.values), place.lease.slots
            if place.layer in slots.latents:
                joined = vg.concat([keys, values], axis=3)
                slots.of_layer(place.layer, joined, format, keys.shape[3]).append(joined)
            else:
                require(keys.shape == values.shape, "its keys and values differ in size")
                stored = slots.of_layer(place.layer, keys, format)
                first = max(length - stored.k.shape[2], 0)
                _write(stored, first, keys[:, :, first:], values[:, :, first:])
                self._first_kept = max(self._first_kept, first)
        vars(self).update(place=place, length=length, keys=None, values=None, is_initialized=True)

    def make_room(self, end: int) -> None:
        if self._first_kept:
            self._check_window()
        if self.place and (ring := self.place.lease.slots.rings.get(self.place.layer)):
            self._first_kept = max(self._first_kept, end - ring)

    def _can_go_on_from(self, length: int) -> bool:
        return not length or max(length - (self.window or length) + 1, 0) >= self._first_kept or not self._first_kept

    def _check_window(self) -> None:
        if not self.token_count():
            self._first_kept = 0
        if not self._can_go_on_from(self.token_count()):
            raise RuntimeError("a pass that was cut short has overwritten this cache's sliding window; start a new one")

    def leave_slots(self) -> None:
        if self.place and self.length:
            keys, values = self._decoded(self.place)
            vars(self).update(place=None, keys=keys, values=values, device=keys.device)
        elif self.place:
            vars(self).update(place=None, is_initialized=False)

    def _decoded(self, place: Place) -> tuple[Tensor, Tensor]:
        stored, dtype = place.lease.slots.layers[place.layer], DTYPES[place.dtype]
        sides = (
            (stored.v, stored.k[..., stored.v.shape[3] :])
            if place.layer in place.lease.slots.latents
            else (stored.k, stored.v)
        )
        first = min(self._first_kept, self.length) if stored.ring else 0
        keys, values = (as_tensor(_tokens(each, first, self.length, dtype)) for each in sides)
        padding = (0, 0, first, 0)
        return (
            (torch.nn.functional.pad(keys, padding), torch.nn.functional.pad(values, padding))
            if first
            else (keys, values)
        )

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """For a model that runs its own way."""
        self.is_replayed = False
        self._check_window()
        if not self.format or not is_ours(key_states) or key_states.requires_grad or value_states.requires_grad:
            self.leave_slots()  # autograd needs the very tensors
            return DynamicLayer.update(self, key_states, value_states, *args, **kwargs)
        if key_states.shape != value_states.shape:
            raise ValueError(f"kv_format={self.format!r} needs keys and values of one size, which this model lacks")
        keys, length = as_array(key_states), self.token_count() + key_states.shape[2]
        slots = self.place.lease.slots if self.place else None
        if not slots or slots.capacity < length or slots.batch != len(keys) or slots.rings or slots.latents:
            slots = Slots([keys.device], len(keys), next_power_of_two(length))
            self.enter_slots(Place(Lease(slots), 0, key_states.dtype), self.format)
        assert self.place
        slots.length = None
        _write(slots.of_layer(self.place.layer, keys, self.format), self.length, keys, as_array(value_states))
        self.length = length
        return self._decoded(self.place)

    def crop(self, tokens_to_remove: int) -> None:
        length = max(self.token_count() + int(tokens_to_remove), 0)
        if self.croppable_to(length) != length:
            raise ValueError(
                f"a layer with a sliding window has dropped the tokens that a crop to {length:,} would need. "
                "A cache made as DynamicCache(), with no config, keeps them all"
            )
        if self.place and tokens_to_remove <= 0:
            self.length = length
        else:
            DynamicLayer.crop(self, tokens_to_remove)
        if self._saved and not self._can_go_on_from(length):
            self._restore(self._saved)
        if self._saved and self._saved.length > length:
            self._saved = None

    def _restore(self, saved: _Window) -> None:
        self._first_kept = saved.length - saved.keys.shape[2]
        if self.place and (stored := self._stored()):
            self.place.lease.slots.length = None
            _write(stored, self._first_kept, saved.keys, saved.values)
        else:
            for held, tokens in ((self.keys, saved.keys), (self.values, saved.values)):
                held[:, :, self._first_kept :] = torch.from_numpy(tokens.astype(np.float32))

    def save(self, for_long: bool = False) -> None:
        """A ring has room to go back one step, and any other layer to any length."""
        if not (for_long and self.window and (length := self.token_count())):
            return
        first = max(length - self.window, self._first_kept)
        if stored := self._stored():
            dtype = stored.k.dtype if stored.k.format in ("F16", "BF16") else np.float32
            keys, values = (_tokens(each, first, length, dtype).numpy() for each in (stored.k, stored.v))
        else:
            keys, values = (each[:, :, first:].detach().float().cpu().numpy() for each in (self.keys, self.values))
        self._saved = _Window(length, keys, values)

    def croppable_to(self, length: int) -> int:
        if self._can_go_on_from(length):
            return length
        return self._saved.length if self._saved and self._saved.length <= length else 0

    def reset(self) -> None:
        self._saved, self._first_kept = None, 0
        DynamicLayer.reset(self)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        stored, self._saved = self._stored(), None
        if (
            self.place
            and stored
            and stored.k.format in ("F16", "BF16", "F32")
            and is_ours(beam_idx)
            and len(beam_idx) == len(stored.k)
        ):
            for each in (stored.k,) if self.place.layer in self.place.lease.slots.latents else (stored.k, stored.v):
                reorder(each[:, :, : round_up(self.length, REORDERED_TOKENS)], beam_idx)
        else:  # blocks cannot be picked by an index
            cast(Callable[[Tensor], None], super().reorder_cache)(beam_idx)


def _write(
    stored: vg.KVCache, first: int, keys: vg.Array | NDArray[np.generic], values: vg.Array | NDArray[np.generic]
) -> None:
    stored.lengths[...] = first
    stored.append(keys, values)


def _tokens(held: vg.Array, first: int, end: int, dtype: DTypeLike) -> vg.Array:
    """A copy of some, in their order, which in a ring may wrap round."""
    start = first % held.shape[2]
    wrapped = start + end - first - held.shape[2]
    front = held[:, :, start : start + end - first].astype(dtype)
    return vg.concat([front, held[:, :, :wrapped].astype(dtype)], axis=2) if wrapped > 0 else front
