"""Takes a recurrent layer back into a step: its states from before the step, and its kernels again on fewer tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

import vkgemm as vg
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.transformers._state.slots import Slots
from vkgemm.transformers._state.store import Bounds, Update


class Undo(NamedTuple):
    """It leads to any length from `length` to `length + tokens`."""

    states: dict[str, Tensor]
    updates: Sequence[Update] = ()
    length: int = 0
    tokens: int = 0
    is_borrowed: bool = False  # from a graph, whose next run overwrites its tensors

    def reaches(self, length: int) -> bool:
        return self.length <= length <= self.length + self.tokens

    def owned(self) -> "Undo":
        if not self.is_borrowed:
            return self
        updates = [Update(kernel, tuple(map(_copy_of, arguments))) for kernel, arguments in self.updates]
        return Undo(copies_of(_arrays(self.states)), updates, self.length, self.tokens)

    def write(self, states: Mapping[str, Tensor], length: int) -> None:
        """Makes `states` those of that length."""
        names, count = list(self.states), length - self.length
        pairs = [(states[name], self.states[name]) for name in names]
        run_cached(_redo, names, pairs, self.updates if count else (), count)

    def redo(self, states: Mapping[str, vg.Array], bounds: Bounds) -> None:
        """The same, where the device says how many of the step's tokens each sequence keeps."""
        for name, state in states.items():
            state.copy_from(as_array(self.states[name]))
        for kernel, arguments in self.updates:
            kernel(lambda name, _: states[name], bounds, *arguments)


def undoably(slots: Slots, step: Callable[[], Tensor]) -> tuple[Tensor, dict[int, Undo]]:
    """`step()`, and an undo for each recurrent layer. The copies come first, where none waits for another."""
    before = {layer: copies_of(states) for layer, states in slots.states.items()}
    slots.updates = updates = dict[int, list[Update]]()
    try:
        hidden = step()
    finally:
        slots.updates = None
    for layer in slots.states.keys() - before.keys():  # the step has made these states
        before[layer] = {
            name: as_tensor(vg.zeros(each.shape, device=each.device)) for name, each in slots.states[layer].items()
        }
    return hidden, {layer: Undo(before[layer], each, is_borrowed=True) for layer, each in updates.items()}


def copies_of(states: Mapping[str, vg.Array]) -> dict[str, Tensor]:
    return {name: as_tensor(each.astype(each.dtype)) for name, each in states.items()}


def _arrays(states: Mapping[str, Tensor]) -> dict[str, vg.Array]:
    return {name: as_array(each) for name, each in states.items()}


def _copy_of(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _redo(names: list[str], pairs: list[tuple[Tensor, Tensor]], updates: Sequence[Update], count: int) -> None:
    states = {name: as_array(target) for name, (target, _) in zip(names, pairs, strict=True)}
    first = as_array(pairs[0][0])
    bounds: Bounds = {"lengths": vg.full(len(first), count, vg.int32, device=first.device)} if updates else {}
    Undo({name: source for name, (_, source) in zip(names, pairs, strict=True)}, updates).redo(states, bounds)
