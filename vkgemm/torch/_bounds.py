"""Indices out of range. Only the device can see them, so the error comes with the next value that is read."""

from typing import Any

import vkgemm as vg
from vkgemm._ops.general.expression import defer
from vkgemm.torch._fixtures import fixture

_unread: set[vg.Device] = set()  # those whose flags may have been raised


def _flag(device: vg.Device) -> vg.Array:
    return fixture(device, False)


def checked(indices: Any, size: int, wraps: bool = False) -> Any:
    """`wraps` allows negative ones, which count from the end."""
    flag, values = _flag(indices.device), defer(indices.reshape(()) if indices.size == 1 else indices)
    is_outside = (values < -size * wraps) | (values >= size)
    (defer(flag) | (is_outside if indices.size == 1 else is_outside.evaluate().any())).call(flag).run()
    expect_checks(indices.device)
    return indices


def expect_checks(device: vg.Device) -> None:
    _unread.add(device)


def raise_if_broken(device: vg.Device) -> None:
    if device in _unread:
        _unread.discard(device)
        if _flag(device).item():
            _flag(device)[...] = False
            raise IndexError("an earlier operator on vk had an index out of range, so its result is wrong")
