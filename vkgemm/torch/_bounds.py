"""Faults that only the device can see, such as an index out of range. The error comes with the next value read."""

from typing import Any

import vkgemm as vg
from vkgemm._ops.general.expression import defer
from vkgemm.torch._fixtures import fixture

_unread: set[vg.Device] = set()  # those whose flags may have been raised


_OUT_OF_RANGE, _NOT_FINITE = 2, 1  # the greater is reported


def checked(indices: Any, size: int, wraps: bool = False) -> Any:
    """`wraps` allows negative ones, which count from the end."""
    values = _deferred(indices)
    _flag_any(indices, (values < -size * wraps) | (values >= size), _OUT_OF_RANGE)
    return indices


def check_finite(states: Any) -> None:
    _flag_any(states, ~vg.isfinite(_deferred(states)), _NOT_FINITE)


def _deferred(array: Any) -> Any:
    return defer(array.reshape(()) if array.size == 1 else array)


def _flag_any(array: Any, is_wrong: Any, fault: int) -> None:
    flag = _flag(array.device)
    is_any_wrong = is_wrong if array.size == 1 else defer(is_wrong.evaluate().any())
    vg.maximum(defer(flag), is_any_wrong.astype(flag.dtype) * fault).call(flag).run()
    expect_checks(array.device)


def _flag(device: vg.Device) -> vg.Array:
    return fixture(device, 0)


def expect_checks(device: vg.Device) -> None:
    _unread.add(device)


def raise_if_broken(device: vg.Device) -> None:
    if device in _unread:
        _unread.discard(device)
        if fault := _flag(device).item():
            _flag(device)[...] = 0
            if fault == _OUT_OF_RANGE:
                raise IndexError("an earlier operator on vk had an index out of range, so its result is wrong")
            raise FloatingPointError(
                "the model's activations are NaN or infinite. If they passed float16's 65,504, load it with "
                'kv_format="bf16" and no float16 dtype. Otherwise its weights are damaged'
            )
