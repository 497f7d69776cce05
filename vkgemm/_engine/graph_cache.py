"""Work that comes again and again: it runs once, is captured the second time, and is replayed from then on."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from vkgemm._engine.device import Device
from vkgemm._engine.relay import Relay

Inputs = TypeVar("Inputs")
Result = TypeVar("Result")


class CachedGraph(Generic[Inputs, Result]):
    """One size of work. The caller writes each call's values into `inputs`, whose addresses the graph holds."""

    def __init__(self, devices: Sequence[Device], inputs: Inputs, cost: int) -> None:
        self.devices, self.inputs, self.cost = devices, inputs, cost
        self.has_run = False
        self._captured: tuple[Relay, Result] | None = None

    @property
    def is_captured(self) -> bool:
        return self._captured is not None

    def run(self, work: Callable[[Inputs], Result]) -> Result:
        """`work(inputs)`. Once it is captured, each run overwrites the last one's result."""
        if not self.has_run:  # a capture could not make caches or join weights
            result, self.has_run = work(self.inputs), True
            return result
        if self._captured is None:
            with Relay(self.devices) as graph:
                result = work(self.inputs)
            self._captured = graph, result
        graph, result = self._captured
        graph.replay()
        return result


class GraphCache(Generic[Inputs, Result]):
    """Graphs by key. Each holds its temporaries, so the least recently used go when their costs pass the budget."""

    def __init__(self, budget: float = math.inf) -> None:
        self._budget = budget
        self._graphs: dict[Hashable, CachedGraph[Inputs, Result]] = {}  # the last used is last

    def get(self, key: Hashable) -> CachedGraph[Inputs, Result] | None:
        if graph := self._graphs.pop(key, None):
            self._graphs[key] = graph
        return graph

    def add(
        self, key: Hashable, device: Device, inputs: Inputs, cost: int = 1, others: Sequence[Device] = ()
    ) -> CachedGraph[Inputs, Result]:
        """`others` are any further devices that the work reaches, by `hand_over`."""
        self.drop(key)
        for oldest in list(self._graphs):
            if cost + sum(each.cost for each in list(self._graphs.values())) > self._budget:
                self.drop(oldest)
        graph = self._graphs[key] = CachedGraph((device, *others), inputs, cost)
        return graph

    def drop(self, key: Hashable) -> None:
        self._graphs.pop(key, None)

    def clear(self) -> None:
        self._graphs.clear()
