"""Remembers the dispatches that a call came to, so that a like call goes straight to them.

Most of an eager operator's time on the host is in checks and planning, which depend only on what the key holds.
A function that reads any other state must take it as an argument, or call `forbid_repeats`. The key leaves out where a
view lies in its storage, so that a loop over rows needs one entry.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import VECTOR_BYTES, ForeignBufferError, Routine, Start, Trace, start_of, traced
from vkgemm.torch._compat import Kernel, blank_tensor, has_modes, is_transformed
from vkgemm.torch._device.constants import DEVICE_CONSTANTS
from vkgemm.torch._device.faults import flag_of, inherit_checks, this_thread
from vkgemm.torch._device.storages import memory_of, storage_over
from vkgemm.torch._device.tensors import is_ours, set_storage
from vkgemm.torch._dispatch.signatures import Args, Kwargs

Result = TypeVar("Result")

MOST_STEPS = 1 << 14  # in all the entries together, each counting one more
_PLAIN = {Tensor, torch.nn.Parameter}
_BY_VALUE = {type(None), int, FunctionType}
_BY_TEXT = {bool, float, complex}  # 0.0 equals -0.0, and 1 equals True


def can_bypass_autograd(values: Iterable[object]) -> bool:
    """Whether a call on these may hide its steps. Autograd, a subclass, a mode and a transform must each see them."""
    has_gradients = torch.is_grad_enabled()
    for each in values:
        if isinstance(each, Tensor) and (type(each) not in _PLAIN or (has_gradients and each.requires_grad)):
            return False
    return not (has_modes() or is_transformed())


def is_unwatched(values: Iterable[object]) -> bool:
    """Whether nothing but autograd need see the steps of a call on these."""
    for each in values:
        if isinstance(each, Tensor) and type(each) not in _PLAIN:
            return False
    return not (has_modes() or is_transformed())


def _describe(values: Iterable[object], key: list[object], tensors: list[Tensor], starts: list[Start]) -> bool:
    """Adds all that a call's work depends on to the key, and lists its tensors. False if it cannot be cached."""
    for value in values:
        kind = type(value)
        if kind in _BY_VALUE:
            key.append(value)
        elif isinstance(value, Tensor):
            notes = value.untyped_storage().__dict__
            whole = notes.get("array")
            if whole is None or value.is_neg():
                return False
            if (unread := notes.get("unread")) and unread is not this_thread.unread:
                inherit_checks(notes)
            dtype, (buffer, start) = value.dtype, start_of(whole)
            start += int(value.storage_offset()) * dtype.itemsize
            key += value.size(), value.stride(), dtype, start % VECTOR_BYTES, whole.device, notes.get("layout")
            tensors.append(value)
            starts.append((buffer, start))
        elif isinstance(value, (list, tuple)):
            key.append((len(value),))
            if not _describe(value, key, tensors, starts):
                return False
        else:
            key.append(repr(value) if kind in _BY_TEXT else value)
    return True


def _call_of(function: Kernel, args: Args, kwargs: Kwargs) -> tuple[Hashable, list[Tensor], list[Start]]:
    """A call's key or None, its tensors, and where each starts."""
    key: list[object] = [function, torch.get_default_dtype(), *kwargs]
    tensors: list[Tensor] = []
    starts: list[Start] = []
    if not _describe((*args, *kwargs.values()) if kwargs else args, key, tensors, starts):
        return None, tensors, starts
    if len(dict(starts)) < len(starts):  # some share a buffer, and may overlap
        firsts: dict[object, int] = {}
        for place, (buffer, start) in enumerate(starts):
            first = firsts.setdefault(buffer, place)
            key.append((first, start - starts[first][1]))
    return tuple(key), tensors, starts


class _NewTensor(NamedTuple):
    dtype: torch.dtype
    device_index: int
    nbytes: int  # of its storage
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]


class _Entry(NamedTuple):
    routine: Routine
    results: list[_NewTensor | int | None]  # a number is a place among the arguments' tensors
    container: Callable[[list[Tensor | None]], object] | None  # None for a single result
    constants: list[Start]

    def run(self, tensors: list[Tensor], starts: list[Start]) -> object:
        routine, wanted, container, constants = self
        if constants:  # one may be the flag of faults
            with flag_of(routine.device):
                arrays = routine.run(starts + constants)
        else:
            arrays = routine.run(starts)
        results: list[Tensor | None] = []
        for each in wanted:
            if type(each) is _NewTensor:
                dtype, index, nbytes, offset, size, stride = each
                storage = storage_over(arrays.pop(0), nbytes, index)
                results.append(set_storage(blank_tensor(dtype, index), storage, offset, size, stride))
            else:
                results.append(tensors[each] if type(each) is int else None)
        return container(results) if container else results[0]


_entries: dict[Hashable, _Entry] = {}
_steps_held = 0


def run_cached(function: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
    """`function(*args, **kwargs)`. It may write its arguments' elements, and give those or new tensors.

    The function is part of the key, so it must not be made anew for each call.
    """
    key, tensors, starts = _call_of(function, args, kwargs)
    entry = _entries.get(key)
    try:
        if entry and entry.routine.is_current:
            return cast("Result", entry.run(tensors, starts))
        if key is None:
            return function(*args, **kwargs)
        result, trace = traced(partial(function, *args, **kwargs))
    except vg.OutOfMemoryError as error:  # as `with_torch_errors` does, without the cost of its call
        raise torch.OutOfMemoryError(str(error)) from None
    if trace and trace.events and _call_of(function, args, kwargs)[::2] == (key, starts):  # or an `out` was resized
        with suppress(ForeignBufferError):
            _remember(key, tensors, starts, trace, result)
    return result


def _remember(key: Hashable, tensors: list[Tensor], starts: list[Start], trace: Trace, result: object) -> None:
    global _steps_held
    container = tuple if type(result) is tuple else list if type(result) is list else None
    places = {id(each): place for place, each in enumerate(tensors)}
    results: list[_NewTensor | int | None] = []
    arrays = []
    for each in cast(Sequence[object], result) if container else [result]:
        if each is None or id(each) in places:
            results.append(places.get(id(each)))
        elif is_ours(each) and not each.is_neg() and "array" in vars(storage := each.untyped_storage()):
            view = int(each.storage_offset()), tuple(each.shape), each.stride()
            results.append(_NewTensor(each.dtype, each.get_device(), storage.nbytes(), *view))
            arrays.append(memory_of(storage))
        else:
            return
    buffers = {start_of(each)[0] for each in arrays}
    devices = {each.device for each in (*arrays, *(memory_of(each.untyped_storage()) for each in tensors))}
    if len(devices) != 1 or len(buffers) < len(arrays) or any(buffer in buffers for buffer, _ in starts):
        return  # a view needs the very storage that it views
    used = {place.serial for event in trace.events for place in event.places}
    constants = [each for each in map(start_of, list(DEVICE_CONSTANTS.values())) if each[0].serial in used]
    routine = Routine(devices.pop(), trace, starts + constants, arrays)
    if _steps_held > MOST_STEPS:
        _entries.clear()
        _steps_held = 0
    _steps_held += len(routine.calls) + 1
    _entries[key] = _Entry(routine, results, container, constants)
