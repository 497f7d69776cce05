"""Remembers the dispatches that a call came to, so that a like call goes straight to them.

Most of an eager operator's time on the host is in checks and planning, which depend only on what the key holds.
A function that reads any other state must take it as an argument, or call `forbid_repeats`. The key leaves out where a
view lies in its storage, so that a loop over rows needs one shortcut.
"""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch

import vkgemm as vg
from vkgemm._engine.routine import ForeignBufferError, Routine, Start
from vkgemm._engine.trace import Trace, traced
from vkgemm._plan.layout import VECTOR_BYTES
from vkgemm.torch._compat import Kernel, blank_tensor, has_modes, is_transformed
from vkgemm.torch._device import faults as _bounds
from vkgemm.torch._device.constants import FIXTURES
from vkgemm.torch._device.storages import storage_over
from vkgemm.torch._device.tensors import is_ours, set_storage

MOST_STEPS = 1 << 14  # in all the shortcuts together, each counting one more
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_BY_VALUE = {type(None), int, FunctionType}
_BY_TEXT = {bool, float, complex}  # 0.0 equals -0.0, and 1 equals True


def _describe(values: Iterable[Any], key: list[Any], tensors: list[Any], starts: list[Start]) -> bool:
    """Adds all that a call's work depends on to the key, and lists its tensors. False if it can have no shortcut."""
    for value in values:
        kind = type(value)
        if kind in _BY_VALUE:
            key.append(value)
        elif kind in _PLAIN or isinstance(value, torch.Tensor):
            facts = value.untyped_storage().__dict__
            whole = facts.get("array")
            if whole is None or value.is_neg():
                return False
            dtype = value.dtype
            start = whole._offset + value.storage_offset() * dtype.itemsize
            key += value.size(), value.stride(), dtype, start % VECTOR_BYTES, whole._device, facts.get("layout")
            tensors.append(value)
            starts.append((whole._buffer, start))
        elif isinstance(value, (list, tuple)):
            key.append((len(value),))
            if not _describe(value, key, tensors, starts):
                return False
        else:
            key.append(repr(value) if kind in _BY_TEXT else value)
    return True


def _call_of(function: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any], list[Start]]:
    """Its key or None, its tensors, and where each starts."""
    key: list[Any] = [function, torch.get_default_dtype(), *kwargs]
    tensors: list[Any] = []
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
    dtype: Any
    device_index: int
    nbytes: int  # of its storage
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]


class _Shortcut(NamedTuple):
    routine: Routine
    results: list[_NewTensor | int | None]  # a number is a place among the arguments' tensors
    container: Any  # None for a single result
    fixtures: list[Start]

    def run(self, tensors: list[Any], starts: list[Start]) -> Any:
        routine, wanted, container, fixtures = self
        arrays = routine.run(starts + fixtures)
        if fixtures:  # one may be the flag of an index out of range
            _bounds.expect_checks(routine.device)
        results = []
        for each in wanted:
            if type(each) is _NewTensor:
                dtype, index, nbytes, offset, size, stride = each
                storage = storage_over(arrays.pop(0), nbytes, index)
                results.append(set_storage(blank_tensor(dtype, index), storage, offset, size, stride))
            else:
                results.append(tensors[each] if type(each) is int else None)
        return container(results) if container else results[0]


_known: dict[Hashable, _Shortcut] = {}
_steps_known = 0


def run_shortcut(function: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`. It may write its arguments' elements, and give those or new tensors.

    The function is part of the key, so it must not be made anew for each call.
    """
    key, tensors, starts = _call_of(function, args, kwargs)
    shortcut = _known.get(key)
    try:
        if shortcut and shortcut.routine.is_current:
            return shortcut.run(tensors, starts)
        if key is None:
            return function(*args, **kwargs)
        result, trace = traced(partial(function, *args, **kwargs))
    except vg.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from None
    if trace and trace.events and _call_of(function, args, kwargs)[::2] == (key, starts):  # or an `out` was resized
        with suppress(ForeignBufferError):
            _remember(key, tensors, starts, trace, result)
    return result


def needs_no_record(*values: Any) -> bool:
    """Of tensors, or None. Autograd, a subclass and a mode must each see the steps, which a shortcut would hide."""
    has_gradients = torch.is_grad_enabled()
    for each in values:
        if each is not None and (type(each) not in _PLAIN or (has_gradients and each.requires_grad)):
            return False
    return not has_modes()


def is_unwatched(*tensors: Any) -> bool:
    """Whether nothing but autograd need see an operator's steps."""
    return _PLAIN.issuperset(map(type, tensors)) and not (has_modes() or is_transformed())


def _remember(key: Hashable, tensors: list[Any], starts: list[Start], trace: Trace, result: Any) -> None:
    global _steps_known
    container = type(result) if type(result) in (tuple, list) else None
    places = {id(each): place for place, each in enumerate(tensors)}
    results: list[_NewTensor | int | None] = []
    arrays = []
    for each in result if container else [result]:
        if each is None or id(each) in places:
            results.append(places.get(id(each)))
        elif is_ours(each) and not each.is_neg() and hasattr(storage := each.untyped_storage(), "array"):
            view = each.storage_offset(), tuple(each.shape), each.stride()
            results.append(_NewTensor(each.dtype, each.get_device(), storage.nbytes(), *view))
            arrays.append(storage.array)
        else:
            return
    buffers = {each._buffer for each in arrays}
    devices = {each.device for each in (*arrays, *(each.untyped_storage().array for each in tensors))}
    if len(devices) != 1 or len(buffers) < len(arrays) or any(buffer in buffers for buffer, _ in starts):
        return  # a view needs the very storage that it views
    used = {place.serial for event in trace.events for place in event.places}
    fixtures = [(each._buffer, each._offset) for each in list(FIXTURES.values()) if each._buffer.serial in used]
    routine = Routine(devices.pop(), trace, starts + fixtures, arrays)
    if _steps_known > MOST_STEPS:
        _known.clear()
        _steps_known = 0
    _steps_known += len(routine.calls) + 1
    _known[key] = _Shortcut(routine, results, container, fixtures)
