"""A layer's recurrent state, and the last inputs of its convolution. Neither grows, so neither can drop a token.

To go back, it needs a copy from `save`.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor, is_ours
from vkgemm.transformers._compat.models import RECURRENT_FIELDS, LinearAttentionLayer, restore_states, states_of
from vkgemm.transformers._state.layer import Place, StateLayer
from vkgemm.transformers._state.slots import reorder


class _Copy(NamedTuple):
    length: int
    states: dict[str, Tensor]


class RecurrentLayer(StateLayer, LinearAttentionLayer):
    def __init__(self) -> None:
        LinearAttentionLayer.__init__(self)
        self._copies: dict[bool, _Copy] = {}

    def __getattr__(self, name: str) -> object:
        """transformers' fields are absent while the state is in slots, so any use of one comes here."""
        if name not in RECURRENT_FIELDS or not self.place:
            raise AttributeError(name)
        self.leave_slots()
        return vars(self)[name]

    def token_count(self) -> int:
        return self.length if self.place else int(LinearAttentionLayer.get_seq_length(self))

    def get_seq_length(self) -> int:
        return self.length if self.place else LinearAttentionLayer.get_seq_length(self)

    def _states(self) -> dict[str, vg.Array]:
        if self.place:
            return self.place.lease.slots.states.get(self.place.layer, {}) if self.length else {}
        return {name: as_array(each) for name, each in states_of(self).items()}

    def enter_slots(self, place: Place, format: str) -> None:
        length = self.token_count()
        place.lease.slots.set_states(place.layer, self._states())
        for name in RECURRENT_FIELDS:
            vars(self).pop(name, None)
        self.place, self.length = place, length

    def leave_slots(self) -> None:
        if self.place:
            # As in transformers, only the convolution's inputs have the model's dtype.
            dtypes = {"convolution": DTYPES[self.place.dtype], "recurrence": vg.float32}
            states = {name: as_tensor(each.astype(dtypes[name])) for name, each in self._states().items()}
            self.place, self.is_replayed = None, False
            restore_states(self, states, self.length)

    def save(self, for_long: bool = False) -> None:
        if self.place or all(map(is_ours, states_of(self).values())):
            states = {name: as_tensor(each.astype(each.dtype)) for name, each in self._states().items()}
            self._copies[for_long] = _Copy(self.token_count(), states)

    def croppable_to(self, length: int) -> int:
        lengths = (self.token_count(), *(each.length for each in self._copies.values()))
        return max((each for each in lengths if each <= length), default=0)

    def crop(self, tokens_to_remove: int) -> None:
        length = self.token_count() + int(tokens_to_remove)
        copy = next((each for each in self._copies.values() if each.length == length), None)
        if self.record_past or tokens_to_remove > 0 or (tokens_to_remove and not copy):
            cast(Callable[[int], None], super(StateLayer, self).crop)(tokens_to_remove)  # or its own error
        elif copy and tokens_to_remove and self.place:
            self.place.lease.slots.set_states(self.place.layer, {n: as_array(each) for n, each in copy.states.items()})
            self.length = length
        elif copy and tokens_to_remove:
            dtypes = {name: each.dtype for name, each in states_of(self).items()}
            restore_states(self, {name: each.to(dtypes[name]) for name, each in copy.states.items()}, length)
        self._copies = {key: each for key, each in self._copies.items() if each.length <= length}

    def reset(self) -> None:
        self._copies.clear()
        LinearAttentionLayer.reset(self)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self._copies.clear()
        if self.place and is_ours(beam_idx) and len(beam_idx) == self.place.lease.slots.batch:
            for each in self._states().values():
                reorder(each, beam_idx)
        else:
            LinearAttentionLayer.reorder_cache(self, beam_idx)
