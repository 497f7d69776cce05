"""Remembers the dispatches that a call came to, so that a like call goes straight to them.

Most of an eager operator's time on the host is in checks and planning, which depend only on what the key holds.
A function that reads any other state must take it as an argument, or call `forbid_repeats`. The key leaves out where a
view lies in its storage, so that a loop over rows needs one shortcut.
"""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

import vkgemm as vg
from vkgemm._engine.routine import ForeignBufferError, Routine, Start
from vkgemm._engine.trace import Trace, traced
from vkgemm._plan.layout import VECTOR_BYTES
from vkgemm.torch import _bounds
from vkgemm.torch._fixtures import FIXTURES
from vkgemm.torch._internals import Kernel, blank_tensor, has_modes, is_transformed
from vkgemm.torch._storages import storage_over
from vkgemm.torch._tensors import is_ours, set_storage

MOST_STEPS = 1 << 14  # in all the shortcuts together, each counting one more
_Tensor = torch.Tensor
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_BY_TEXT = {bool, float, complex}  # 0.0 equals -0.0, and 1 equals True


class _Arguments:
    """A call's tensors, where each starts, and a key for all that its work depends on."""

    __slots__ = ("_firsts", "key", "starts", "tensors")

    def __init__(self, function: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Any] = []
        self.starts: list[Start] = []
        self._firsts: dict[object, int] = {}  # for each buffer, the first tensor in it
        key = [function, torch.get_default_dtype(), *kwargs]
        self.key = tuple(key) if self._add((*args, *kwargs.values()) if kwargs else args, key) else None

    def _add(self, values: Iterable[Any], key: list[Any]) -> bool:
        """False if the call can have no shortcut."""
        for value in values:
            if isinstance(value, _Tensor):
                facts = vars(value.untyped_storage())
                whole = facts.get("array")
                if whole is None or value.is_neg():
                    return False
                dtype, buffer = value.dtype, whole._buffer
                start = whole._offset + value.storage_offset() * dtype.itemsize
                key += value.size(), value.stride(), dtype, start % VECTOR_BYTES, whole._device, facts.get("layout")
                place = len(self.starts)
                if (first := self._firsts.setdefault(buffer, place)) != place:  # they may overlap
                    key.append((first, start - self.starts[first][1]))
                self.tensors.append(value)
                self.starts.append((buffer, start))
            elif isinstance(value, list | tuple):
                key.append((len(value),))
                if not self._add(value, key):
                    return False
            else:
                key.append(repr(value) if type(value) in _BY_TEXT else value)
        return True


class _NewTensor(NamedTuple):
    dtype: Any
    device_index: int
    nbytes: int  # of its storage
    view: tuple[Any, ...]  # its offset, size and stride


class _Shortcut(NamedTuple):
    routine: Routine
    results: list[_NewTensor | int | None]  # a number is a place among the arguments' tensors
    container: Any  # None for a single result
    fixtures: list[Start]

    def run(self, given: _Arguments) -> Any:
        arrays = self.routine.run(given.starts + self.fixtures)
        if self.fixtures:  # one may be the flag of an index out of range
            _bounds.expect_checks(self.routine.device)
        results = []
        for each in self.results:
            if isinstance(each, _NewTensor):
                dtype, index, nbytes, view = each
                storage = storage_over(arrays.pop(0), nbytes, index)
                results.append(set_storage(blank_tensor(dtype, index), storage, *view))
            else:
                results.append(None if each is None else given.tensors[each])
        return self.container(results) if self.container else results[0]


_known: dict[Hashable, _Shortcut] = {}
_steps_known = 0


def run_shortcut(function: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`. It may write its arguments' elements, and give those or new tensors.

    The function is part of the key, so it must not be made anew for each call.
    """
    given = _Arguments(function, args, kwargs)
    shortcut = _known.get(given.key)
    try:
        if shortcut and shortcut.routine.is_current:
            return shortcut.run(given)
        if given.key is None:
            return function(*args, **kwargs)
        result, trace = traced(lambda: function(*args, **kwargs))
    except vg.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from None
    if not (trace and trace.events):
        return result
    after = _Arguments(function, args, kwargs)  # an `out` may have been resized
    if (after.key, after.starts) == (given.key, given.starts):
        with suppress(ForeignBufferError):
            _remember(given, trace, result)
    return result


def needs_no_record(*values: Any) -> bool:
    """Autograd, a subclass and a mode must each see an operator's steps, so a shortcut above them would hide those."""
    has_gradients = torch.is_grad_enabled()
    for each in values:
        if isinstance(each, _Tensor) and (type(each) not in _PLAIN or (has_gradients and each.requires_grad)):
            return False
    return not has_modes()


def is_unwatched(*tensors: Any) -> bool:
    """Whether nothing but autograd need see an operator's steps."""
    return all(type(each) in _PLAIN for each in tensors) and not (has_modes() or is_transformed())


def _remember(given: _Arguments, trace: Trace, result: Any) -> None:
    global _steps_known
    container = type(result) if type(result) in (tuple, list) else None
    places = {id(each): place for place, each in enumerate(given.tensors)}
    results: list[_NewTensor | int | None] = []
    arrays = []
    for each in result if container else [result]:
        if each is None or id(each) in places:
            results.append(places.get(id(each)))
        elif is_ours(each) and not each.is_neg() and hasattr(storage := each.untyped_storage(), "array"):
            view = each.storage_offset(), tuple(each.shape), each.stride()
            results.append(_NewTensor(each.dtype, each.get_device(), storage.nbytes(), view))
            arrays.append(storage.array)
        else:
            return
    buffers = {each._buffer for each in arrays}
    devices = {each.device for each in (*arrays, *(each.untyped_storage().array for each in given.tensors))}
    if len(devices) != 1 or len(buffers) < len(arrays) or any(buffer in buffers for buffer, _ in given.starts):
        return  # a view needs the very storage that it views
    used = {place.serial for event in trace.events for place in event.places}
    fixtures = [(each._buffer, each._offset) for each in list(FIXTURES.values()) if each._buffer.serial in used]
    routine = Routine(devices.pop(), trace, given.starts + fixtures, arrays)
    if _steps_known > MOST_STEPS:
        _known.clear()
        _steps_known = 0
    _steps_known += len(routine.steps) + 1
    _known[given.key] = _Shortcut(routine, results, container, fixtures)
