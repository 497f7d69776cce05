"""Lets transformers' `generate` queue a step while the last one runs, by learning one step late whether to stop.

transformers does so for CUDA and MPS, and undoes the extra step itself. It has no hook for another device, so this
takes the place of its class, and leaves those devices to it.
"""

import functools
import sys
from typing import Any

import torch

import vkgemm as vg
from vkgemm._engine.services import read_later
from vkgemm.torch._compat import NAME
from vkgemm.torch._device import faults as _bounds
from vkgemm.torch._device.tensors import as_array, as_tensor, is_ours
from vkgemm.torch._dispatch.dispatch_cache import run_shortcut


def _packet(unfinished: Any, tokens: Any) -> Any:
    """All that the host needs of a step: any fault, whether to go on, and the tokens."""
    flag = _bounds.flag_of(as_array(tokens).device)
    parts = flag, as_array(unfinished).any(), as_array(tokens)
    return as_tensor(vg.concat([each.astype(vg.int64).reshape(-1) for each in parts]))


class _LateCheck:
    def __init__(self, input_ids: Any, max_length: int | None, cache: Any, is_returned: bool, streamer: Any = None):
        self._max_length, self._cache, self._streamer = max_length, cache, streamer
        self._device = as_array(input_ids).device
        self._read_last: Any = None
        self._is_first, self._extra_steps = True, 0

    def __call__(self, unfinished: Any, tokens: Any, length: int) -> bool:
        read = read_later(as_array(run_shortcut(_packet, unfinished, tokens)))
        if self._read_last and self._has_ended(self._read_last):
            self._extra_steps = 1
            return True
        is_last = self._max_length is not None and length >= self._max_length
        if self._is_first or is_last:  # the first word should not wait for the second
            self._is_first = False
            return self._has_ended(read) or is_last
        self._read_last = read
        return False

    def _has_ended(self, read: Any) -> bool:
        packet = read()
        if packet[0]:
            _bounds.expect_checks(self._device)
            _bounds.raise_if_broken(self._device)
        if self._streamer is not None:
            self._streamer.put(torch.from_numpy(packet[2:]))
        return not packet[1]

    def finish(self) -> int:
        if _is_in_slots(self._cache):
            self._cache.crop(-self._extra_steps)
        return self._extra_steps


def _is_in_slots(cache: Any) -> bool:
    """As a cache is while `vkgemm.transformers` records its model's steps."""
    return any(getattr(each, "lease", None) for each in getattr(cache, "layers", ())[:1])


@functools.cache
def _replace_check(generation: Any) -> None:
    class AnyLateCheck(generation.DeferredStopCheck):  # type: ignore[misc]
        def __new__(cls, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
            return _LateCheck(input_ids, *args, **kwargs) if is_ours(input_ids) else super().__new__(cls)

        @classmethod
        def is_supported(cls, device: Any, cache: Any, is_returned: bool, *args: Any, **kwargs: Any) -> bool:
            if device.type != NAME:
                return bool(super().is_supported(device, cache, is_returned, *args, **kwargs))
            is_replayed = _is_in_slots(cache) or (kwargs.get("is_compiled", False) and not is_returned)
            return is_replayed and not kwargs.get("is_assistant", True)

    generation.DeferredStopCheck = AnyLateCheck


def overlap_steps() -> None:
    """It does nothing until transformers is imported, so it is called as each model is built."""
    if hasattr(generation := sys.modules.get("transformers.generation.utils"), "DeferredStopCheck"):
        _replace_check(generation)
