"""Lets transformers' `generate` queue a step while the last one runs, by learning one step late whether to stop.

transformers does so for CUDA and MPS, and drops the extra step's tokens and scores itself.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._backend import defer, read_later
from vkgemm.torch._device.faults import flag_of, raise_faults
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.torch._dispatch.dispatch_cache import run_cached

_Read = Callable[[], NDArray[np.int64]]


class Streamer(Protocol):
    def put(self, tokens: torch.Tensor, /) -> None: ...

    def end(self) -> None: ...


class Cache(Protocol):
    @property
    def layers(self) -> Sequence[object]: ...

    def crop(self, tokens: int, /) -> None: ...


def _packet(unfinished: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """All that the host needs of a step: for each row, its token, whether it goes on, and any fault."""
    goes_on, chosen = (defer(as_array(each).reshape(-1)) for each in (unfinished, tokens))
    has_fault = defer(flag_of(as_array(tokens).device).array) != 0
    return as_tensor((chosen.astype(vg.int64) * 4 + (goes_on != 0) * 2 + has_fault).evaluate())


class LateStopCheck:
    """`is_returned` says that the cache outlives `generate`. Without `is_late`, each step is waited for."""

    def __init__(
        self,
        ids: torch.Tensor,
        max_length: int | None,
        cache: Cache,
        is_returned: bool,
        streamer: Streamer | None = None,
        is_late: bool = True,
    ) -> None:
        self._max_length, self._streamer, self._device = max_length, streamer, as_array(ids).device
        # Decided now: by the end, a stopping criterion or a hook may have taken the cache off the fast path.
        self._kept_cache = cache if is_returned and _is_replayed(cache) else None
        self._read_last: _Read | None = None
        self._is_late, self._is_first, self._extra_steps = is_late, True, 0

    @staticmethod
    def is_supported(cache: object, is_returned: bool, is_assistant: bool, is_compiled: bool = False) -> bool:
        """Whether a step costs the host less than the GPU, and one too many can be undone."""
        return not is_assistant and (_is_replayed(cache) or (is_compiled and not is_returned))

    def __call__(self, unfinished: torch.Tensor, tokens: torch.Tensor, length: int) -> bool:
        read = read_later(as_array(run_cached(_packet, unfinished, tokens)))
        if self.catch_up():
            return True
        is_last = self._max_length is not None and length >= self._max_length
        if self._is_first or is_last or not self._is_late:  # the first word should not wait for the second
            self._is_first = False
            return self._has_ended(read) or is_last
        self._read_last = read
        for layer in () if self._kept_cache is None else self._kept_cache.layers:
            if save := getattr(layer, "save", None):
                save()  # a recurrent state cannot drop a token, and so needs a copy to go back to
        return False

    def catch_up(self) -> bool:
        """Waits for a step that is still unread, and says whether the one queued since was too many."""
        if self.wait():
            self._extra_steps = 1
        return bool(self._extra_steps)

    def wait(self) -> bool:
        """The same before another step is queued. It says whether that one was the last."""
        read, self._read_last = self._read_last, None
        return bool(read and self._has_ended(read))

    def _has_ended(self, read: _Read) -> bool:
        packet = read()
        unfinished, tokens = packet & 2, packet >> 2
        raise_faults(self._device, is_flag_down=not packet[0] & 1)
        if self._streamer is not None:
            self._streamer.put(torch.from_numpy(tokens))
        return not unfinished.any()

    def finish(self) -> int:
        """The number of steps that ran past the end."""
        if self._kept_cache is not None and self._extra_steps:
            self._kept_cache.crop(-self._extra_steps)
        return self._extra_steps


def _is_replayed(cache: object) -> bool:
    """Whether `vkgemm.transformers` replays the steps on a cache. Its layers can then drop any of their tokens."""
    return any(getattr(each, "is_replayed", False) for each in getattr(cache, "layers", ())[:1])
