"""Captured calls that run again with one submission."""

import threading
from typing import TYPE_CHECKING

from vkgemm._core.errors import VkgemmError
from vkgemm._engine.executor import Capture
from vkgemm._engine.scope import Scope

if TYPE_CHECKING:
    from vkgemm._engine.device import Device


class Graph(Scope):
    """The calls that this thread makes inside `with device.capture()`. None of them runs until `replay()`."""

    def __init__(self, device: "Device", reorders: bool = False) -> None:
        self._device, self._reorders = device, reorders
        self._capture: Capture | None = None

    def __enter__(self) -> "Graph":
        from vkgemm._runtime.levels import LeveledRecording
        from vkgemm._runtime.stream import Recording

        with self._device._lock:
            executor = self._device._ready()
            if executor.capture():
                raise VkgemmError("capture: this thread is capturing already, and captures do not nest")
            recording = (LeveledRecording if self._reorders else Recording)(executor.context.stream)
            capture = Capture(recording, executor.context.pool.arena, self._reorders)
            self._open(executor.captures, threading.get_ident(), capture)
        return self

    def replay(self) -> None:
        """Run the calls on the arrays' present contents, without waiting for them."""
        with self._device._lock:
            executor = self._device._ready("replay")
            if self._capture is None:
                raise VkgemmError("replay: this graph's capture has not finished, or ended in an error")
            executor.replay(self._capture)

    def _close(self, entry: Capture, failed: bool) -> None:
        self._capture = None
        try:
            with self._device._lock:
                self._device._ready()
                entry.resting.clear()
                entry.recording.finish()  # after an error too, so that its command buffer can be used again
        except VkgemmError:
            if not failed:
                raise
        if not failed:
            self._capture = entry
