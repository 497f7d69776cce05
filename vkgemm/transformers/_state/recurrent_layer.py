"""A layer's recurrent state, and the last inputs of its convolution. Neither grows, so neither can drop a token.

To go back, it needs an `Undo`: from `save`, or from each step while transformers' `record_past` is on.
"""

from collections.abc import Callable
from typing import Literal, cast

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor, is_ours
from vkgemm.transformers._compat.models import (
    RECURRENT_FIELDS,
    LinearAttentionLayer,
    recorded_tokens,
    restore_states,
    states_of,
)
from vkgemm.transformers._state.layer import Place, StateLayer
from vkgemm.transformers._state.slots import reorder
from vkgemm.transformers._state.undo import Undo, copies_of

LEAST_UNDOABLE = 16  # of a call's last tokens, under `record_past`


class RecurrentLayer(StateLayer, LinearAttentionLayer):
    def __init__(self) -> None:
        LinearAttentionLayer.__init__(self)
        self._undos: dict[Literal["short", "long"] | int, Undo] = {}  # by the kind of `save`, or a step's first token
        self._owes_copy = False  # a `save` that is left to the next step, whose graph can copy for all layers at once
        self.has_own_past = False  # transformers' code has run under `record_past`, and only it can undo that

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

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **options: object
    ) -> Tensor:
        inputs = LinearAttentionLayer.update_conv_state(self, conv_states, state_idx, conv_kernel_size, **options)
        self.has_own_past = self.record_past
        return inputs

    def _states(self) -> dict[str, vg.Array]:
        if self.place:
            return self.place.lease.slots.states.get(self.place.layer, {}) if self.length else {}
        return {name: as_array(each) for name, each in states_of(self).items()}

    def enter_slots(self, place: Place, format: str) -> None:
        length = self.token_count()
        place.lease.slots.set_states(place.layer, self._states())
        for name in RECURRENT_FIELDS:
            vars(self).pop(name, None)
        self._own_undos()
        self.place, self.length = place, length

    def leave_slots(self) -> None:
        if self.place:
            self.prepare_step(is_undoable=False)
            # As in transformers, only the convolution's inputs have the model's dtype.
            dtypes = {"convolution": DTYPES[self.place.dtype], "recurrence": vg.float32}
            states = {name: as_tensor(each.astype(dtypes[name])) for name, each in self._states().items()}
            self.place, self.is_replayed = None, False
            self._hold(states, self.length)

    def _hold(self, states: dict[str, Tensor], length: int) -> None:
        restore_states(self, states, length)
        self.has_own_past = False

    def undoable_tokens(self, count: int) -> int:
        """How many of a call's last tokens must run in steps that give an `Undo`."""
        if self.record_past or self.is_tentative:
            return min(count, max(recorded_tokens(self) + 1, LEAST_UNDOABLE))
        return int(self._owes_copy and count == 1)

    def prepare_step(self, is_undoable: bool) -> None:
        if self._owes_copy and not is_undoable:
            self._save_now("short")
        self._own_undos()

    def remember(self, undo: Undo, length: int, tokens: int) -> None:
        """Takes the undo of a step of so many tokens, which began at that length."""
        if self._owes_copy:
            self._undos["short"], self._owes_copy = undo._replace(updates=(), length=length), False
        if self.record_past or self.is_tentative:
            self._undos[length] = undo._replace(
                updates=undo.updates if tokens > 1 else (), length=length, tokens=tokens - 1
            )

    def _own_undos(self) -> None:
        if self._undos:
            self._undos = {key: each.owned() for key, each in self._undos.items()}

    def save(self, for_long: bool = False) -> None:
        if self.place and not for_long:
            self._undos.pop("short", None)
            self._owes_copy = True
        elif self.place or all(map(is_ours, states_of(self).values())):
            self._save_now("long" if for_long else "short")

    def _save_now(self, kind: Literal["short", "long"]) -> None:
        self._undos[kind] = Undo(copies_of(self._states()), length=self.token_count())
        self._owes_copy &= kind == "long"

    def croppable_to(self, length: int) -> int:
        undos = [min(each.length + each.tokens, length) for each in self._undos.values() if each.length <= length]
        return max([*undos, self.token_count() if self.token_count() <= length else 0])

    def crop(self, tokens_to_remove: int) -> None:
        length = self.token_count() + int(tokens_to_remove)
        undo = next((each for each in self._undos.values() if each.reaches(length)), None)
        if undo and tokens_to_remove < 0:
            self._go_back(undo, length)
        elif self.place and self.record_past and tokens_to_remove < 0:
            raise RuntimeError(
                f"a recurrent layer has no record of its last {-tokens_to_remove} tokens. Ask for that many in "
                "`activate_past_recording(recurrent_states_to_keep=...)`, before the call that adds them"
            )
        elif tokens_to_remove or (self.record_past and not self.place):
            cast(Callable[[int], None], super(StateLayer, self).crop)(tokens_to_remove)  # or its own error
            self.has_own_past = False
        self.settle_at(length)

    def settle_at(self, length: int) -> None:
        """Its states are now those of this length, so the steps' undos are of no more use."""
        self.length = length if self.place else self.length
        self._undos = {key: each for key, each in self._undos.items() if isinstance(key, str) and each.length <= length}

    def _go_back(self, undo: Undo, length: int) -> None:
        self._owes_copy = False
        if self.place and undo.states:
            states = self.place.lease.slots.states[self.place.layer]
            undo.write({name: as_tensor(each) for name, each in states.items()}, length)
        elif self.place:
            self.place.lease.slots.set_states(self.place.layer, {})
        else:
            held = states_of(self)
            wide = {name: torch.empty_like(each, dtype=torch.float32) for name, each in undo.states.items()}
            undo.write(wide, length)
            self._hold({name: each.to(held[name].dtype) for name, each in wide.items()}, length)
        self.length = length

    def _forget(self) -> None:
        self._undos, self._owes_copy, self.has_own_past = {}, False, False

    def reset(self) -> None:
        self._forget()
        LinearAttentionLayer.reset(self)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self._forget()
        if self.place and is_ours(beam_idx) and len(beam_idx) == self.place.lease.slots.batch:
            for each in self._states().values():
                reorder(each, beam_idx)
        else:
            LinearAttentionLayer.reorder_cache(self, beam_idx)
