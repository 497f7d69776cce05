"""Remembers the one launch that a call came to, so that a like call goes straight there.

Most of an eager operator's time on the host is in checks and planning, which depend only on what the key holds.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

import vkgemm as vg
from vkgemm._engine.launch import Request, launch
from vkgemm._ops.call import Call
from vkgemm._plan.layout import VECTOR_BYTES
from vkgemm.torch._expected import MOST_REMEMBERED, Expected
from vkgemm.torch._internals import Kernel


class _Place:
    """All that a launch needs of an array."""

    __slots__ = ("_buffer", "_offset")

    def __init__(self, tensor: Any) -> None:
        whole = tensor.untyped_storage().array
        self._buffer, self._offset = whole._buffer, whole._offset + tensor.storage_offset() * tensor.itemsize


class _Shortcut(NamedTuple):
    device: vg.Device
    request: Request
    sources: tuple[Any, ...]  # for each operand its place among the arguments, or else itself: a number, or None
    expected: Expected | None  # None if the first argument is the result


_known: dict[Hashable, _Shortcut] = {}


def _key(name: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """None if the call can have no shortcut."""
    key = [name, torch.get_default_dtype(), *kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, torch.Tensor):
            whole = getattr(value.untyped_storage(), "array", None)
            if whole is None or value.is_neg():
                return None
            alignment = (whole._offset + value.storage_offset() * value.itemsize) % VECTOR_BYTES
            key += value.size(), value.stride(), value.dtype, alignment, whole.device
        else:  # 0.0 equals -0.0, and 1 equals True
            key.append(
                tuple(value) if type(value) is list else repr(value) if isinstance(value, int | float) else value
            )
    return tuple(key)


def remember(name: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], call: Call, new: Expected | None) -> None:
    """`call` is all the work of the operator, and its result is a new tensor or else the first argument."""
    key = _key(name, args, kwargs)
    tensors = {place: each for place, each in enumerate(args) if isinstance(each, torch.Tensor)}
    if key is None or call.on_host or not all(each.numel() for each in tensors.values()):
        return
    places = {_Place(each)._buffer: place for place, each in tensors.items()}
    sources = [places.get(each._buffer, each) if isinstance(each, vg.Array) else each for each in call.inputs]
    if len(places) == len(tensors) and not any(isinstance(each, vg.Array) for each in sources):
        if len(_known) >= MOST_REMEMBERED:
            _known.clear()
        _known[key] = _Shortcut(call.device, call.request, tuple(sources), new)


def run_shortcut(name: Hashable, otherwise: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    shortcut = _known.get(_key(name, args, kwargs))
    if shortcut is None:
        return otherwise(*args, **kwargs)
    device, request, sources, expected = shortcut
    operands = [_Place(args[each]) if type(each) is int else each for each in sources]
    result = expected.new() if expected else args[0]
    target = _Place(result)
    if not expected and any(
        each != 0 and found._buffer is target._buffer for each, found in zip(sources, operands, strict=True)
    ):
        return otherwise(*args, **kwargs)  # they may overlap
    try:
        launch(device, request, (*operands, target))
    except vg.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from None
    return result
