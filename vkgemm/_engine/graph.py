"""Captured calls that run again with one submission."""

import threading
from types import TracebackType
from typing import TYPE_CHECKING

from vkgemm._core.errors import VkgemmError
from vkgemm._engine.executor import Capture

if TYPE_CHECKING:
    from vkgemm._engine.device import Device


class Graph:
    """The calls that this thread makes inside `with device.capture()`. None of them runs until `replay()`."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._capture: Capture | None = None

    def __enter__(self) -> "Graph":
        from vkgemm._runtime.stream import Recording

        with self._device._session() as executor:
            if executor.capture():
                raise VkgemmError("capture: this thread is capturing already, and captures do not nest")
            context = executor.context
            executor.captures[threading.get_ident()] = Capture(Recording(context.stream), context.pool.arena)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        capture = self._device._executor.captures.pop(threading.get_ident())
        self._capture = None
        try:
            with self._device._session():
                capture.recording.finish()  # after an error too: an open command buffer cannot be used again
        except VkgemmError:
            if kind is None:
                raise
        if kind is None:
            self._capture = capture

    def replay(self) -> None:
        """Run the calls on the arrays' present contents, without waiting for them."""
        with self._device._session("replay") as executor:
            if self._capture is None:
                raise VkgemmError("replay: this graph's capture has not finished, or ended in an error")
            executor.replay(self._capture)
