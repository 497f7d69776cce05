"""The one protocol of a cache's layers, whatever they keep: its state is in slots, or in transformers' own tensors.

A recorded step works on the slots. Whoever else reads the layer's tensors gets them back first.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch

from vkgemm.transformers._state.slots import Slots


class Lease:
    """One cache's use of some slots. When it ends, `release` may give them to the next."""

    def __init__(self, slots: Slots, release: Callable[[], None] = lambda: None) -> None:
        self.slots, self._release = slots, release

    def __del__(self) -> None:
        self._release()


class Place(NamedTuple):
    lease: Lease
    layer: int  # among those of the slots
    dtype: torch.dtype  # of the model's tensors


class StateLayer(ABC):
    place: Place | None = None
    length = 0  # of the sequences, while the state is in slots
    is_replayed = False  # whether the last step on it was a recorded one
    is_tentative = False  # the step in hand has a few drafts, which may be taken back

    @property
    def lease(self) -> Lease | None:
        return self.place.lease if self.place else None

    @abstractmethod
    def token_count(self) -> int: ...

    @abstractmethod
    def enter_slots(self, place: Place, format: str) -> None:
        """Moves the state into a layer of some slots, over whatever that held. `format` is for keys and values."""

    @abstractmethod
    def leave_slots(self) -> None: ...

    def make_room(self, end: int) -> None:  # noqa: B027
        """Comes before steps that write up to this length, padding included."""

    @abstractmethod
    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last tokens. As in transformers, their number is given as a negative one."""

    @abstractmethod
    def save(self, for_long: bool = False) -> None:
        """Makes sure that `crop` can come back to this length, until the next `save` with the same argument."""

    @abstractmethod
    def croppable_to(self, length: int) -> int:
        """The greatest length, up to this one, that `crop` can come back to. That may be 0, for a new start."""

    def __getstate__(self) -> dict[str, object]:
        self.leave_slots()
        return vars(self)
