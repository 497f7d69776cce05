"""A graph over several devices: those of each in turn, with copies through the host between them."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from vkgemm._engine.array import Array, empty
from vkgemm._engine.device import Device
from vkgemm._engine.graph import Graph
from vkgemm._engine.trace import forbid_repeats


class _ThisThread(threading.local):
    relay: "Relay | None" = None


_this_thread = _ThisThread()


class _Transfer(NamedTuple):
    source: Array
    target: Array

    def replay(self) -> None:
        self.target.copy_from(self.source.numpy())


class Relay:
    """As `Graph`, for the calls on all of some devices. `hand_over` is the one way from one to another."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._open: dict[Device, tuple[Graph, ExitStack]] = {}
        self._steps: list[Graph | _Transfer] = []

    def __enter__(self) -> "Relay":
        try:
            for device in self._devices:
                self._begin(device)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        _this_thread.relay = self
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        _this_thread.relay = None
        with ExitStack() as ends:
            for graph, scope in self._open.values():
                ends.callback(scope.__exit__, kind, error, None)
                self._steps.append(graph)
            self._open = {}

    def replay(self) -> None:
        for step in self._steps:
            step.replay()

    def _begin(self, device: Device) -> None:
        scope = ExitStack()
        self._open[device] = scope.enter_context(Graph(device, reorders=True)), scope

    def _hand_over(self, source: Array, device: Device) -> Array:
        """Only the source's device must catch up. Nothing captured so far reads the new array."""
        graph, scope = self._open.pop(source.device)
        scope.close()
        target = empty(source.shape, source.dtype, device=device)
        self._steps += graph, _Transfer(source, target)
        self._begin(source.device)
        return target


def hand_over(source: Array, device: Device) -> Array:
    """A contiguous copy of a dense array on another device, which a `Relay` makes again at each replay."""
    forbid_repeats()
    relay = _this_thread.relay
    return relay._hand_over(source, device) if relay else source.to_device(device)
