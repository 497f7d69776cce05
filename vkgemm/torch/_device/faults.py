"""Faults that only the device can see, such as an index out of range. The first is raised with the next value read."""

from typing import Any

import vkgemm as vg
from vkgemm._ops.general.expression import defer
from vkgemm.torch._device.constants import fixture

Fault = tuple[type[Exception], str]
_OUT_OF_RANGE = IndexError, "an earlier operator on vk had an index out of range, so its result is wrong"

_codes: dict[Fault, int] = {}
_unread: set[vg.Device] = set()  # those whose flags may have been raised


def flag_of(device: vg.Device) -> vg.Array:
    """0, or the code of a fault."""
    return fixture(device, 0)


def checked(indices: Any, size: int, wraps: bool = False) -> Any:
    """`wraps` allows negative ones, which count from the end."""
    flag_any(indices, lambda each: (each < -size * wraps) | (each >= size), _OUT_OF_RANGE)
    return indices


def flag_any(values: Any, is_wrong: Any, fault: Fault) -> None:
    flag, code = flag_of(values.device), _codes.setdefault(fault, len(_codes) + 1)
    found = is_wrong(defer(values.reshape(()) if values.size == 1 else values))
    found = found if values.size == 1 else defer(found.evaluate().any())
    vg.where(found & (defer(flag) == 0), code, defer(flag)).call(flag).run()
    expect_checks(values.device)


def expect_checks(device: vg.Device) -> None:
    _unread.add(device)


def raise_if_broken(device: vg.Device) -> None:
    if device in _unread:
        _unread.discard(device)
        if code := flag_of(device).item():
            flag_of(device)[...] = 0
            kind, message = next(fault for fault, each in list(_codes.items()) if each == code)
            raise kind(message)
