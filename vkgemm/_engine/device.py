"""An open GPU: its lifetime, its lock, and its cache of programs."""

import dataclasses
import inspect
import os
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from vkgemm._cache import store, verdicts
from vkgemm._core.caps import Caps, configured
from vkgemm._core.errors import DeviceLostError, VkgemmError
from vkgemm._engine.discovery import AFTER_FORK, choose, open_instance
from vkgemm._engine.executor import Executor
from vkgemm._engine.graph import Graph
from vkgemm._engine.lanes import find_lane_orders
from vkgemm._engine.profile import Profile
from vkgemm._engine.program import Program
from vkgemm._plan.plan import Plan

if TYPE_CHECKING:
    from vkgemm._runtime.context import Context

MOST_PROGRAMS = 4096


class MemoryUse(NamedTuple):
    """Bytes of device memory: held by arrays and graphs, taken from the driver, and available in all."""

    in_use: int
    reserved: int
    limit: int


class Device:
    """One GPU, safe to share between threads. `selector` is an index into `devices()`, or part of a name."""

    def __init__(
        self,
        selector: int | str | None = None,
        *,
        disable: Iterable[str] = (),
        subgroup_size: int | None = None,
        limits: Mapping[str, int] | None = None,
        validation: bool = False,
    ) -> None:
        if isinstance(selector, bool) or not isinstance(selector, int | str | None):
            raise TypeError(f"Device: selector must be an index or part of a name, not {selector!r}")
        instance = open_instance(validation or os.environ.get("VKGEMM_VALIDATION") == "1")
        try:
            from vkgemm._runtime.context import Context

            physical = choose(instance, selector)
            self._caps = configured(physical.caps(), disable, subgroup_size, limits)
            context = Context(physical, self._caps)
        except BaseException:
            instance.close()
            raise
        self._lock = threading.RLock()
        self._executor = Executor(context)
        self._programs: dict[Hashable, Program] = {}
        self._tuned = store.load(self._caps)
        self._verdicts = verdicts.load(self._caps)
        self._unusable: str | None = None
        self._validation_messages = instance.messages
        self._poison = False  # fill scratch and new results with NaN, to expose unwritten elements
        self._finalizer = weakref.finalize(self, _release, context, self._lock)
        _open_devices.add(self)
        lane_orders, failed = find_lane_orders(self._executor, self._caps), verdicts.failures(self._verdicts)
        self._caps = dataclasses.replace(self._caps, lane_orders=lane_orders, failed_kernels=failed)

    @property
    def caps(self) -> Caps:
        """The device's features and limits."""
        return self._caps

    def memory(self) -> MemoryUse:
        with self._session() as executor:
            pool = executor.context.pool
            return MemoryUse(pool.in_use, pool.reserved, self._caps.max_memory)

    def synchronize(self) -> None:
        """Wait for all work so far."""
        with self._session("synchronize") as executor:
            executor.synchronize()

    def capture(self) -> Graph:
        """A context manager that records this thread's calls, for `replay()`."""
        return Graph(self)

    def profile(self) -> Profile:
        """A context manager that times each dispatch on the GPU, those of replayed graphs too."""
        return Profile(self)

    def close(self) -> None:
        """Free everything on the device. Its arrays and graphs can no longer be used."""
        with self._lock:
            self._unusable = self._unusable or "this Device is closed"
            self._finalizer()

    def __enter__(self) -> "Device":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Device({self._caps.name!r}{', closed' if self._unusable else ''})"

    def _check_usable(self) -> None:
        if self._unusable:
            raise VkgemmError(self._unusable)
        if self._executor.context.stream.lost:
            raise DeviceLostError(f"{self._caps.name} was lost; open a new Device")

    def _require_no_capture(self, action: str) -> None:
        if self._executor.capture():
            raise VkgemmError(
                f"{action} is not possible during capture, where nothing runs yet: put inputs on the device with "
                "asarray before it, and read results after replay()"
            )

    @contextmanager
    def _session(self, uncapturable: str | None = None) -> Iterator[Executor]:
        """Exclusive use of the device. `uncapturable` names an action that a graph cannot hold."""
        with self._lock:
            self._check_usable()
            if uncapturable:
                self._require_no_capture(uncapturable)
            yield self._executor

    def _program(self, key: Hashable, make_plan: Callable[[], Plan]) -> Program:
        """Compiles without the lock, so that other threads go on working."""
        program = self._programs.get(key)
        if program is None:
            self._check_usable()
            program = Program(make_plan(), self._executor.context.pipelines)
            if len(self._programs) >= MOST_PROGRAMS:
                self._programs.clear()
            self._programs[key] = program
        return program


_open_devices: weakref.WeakSet[Device] = weakref.WeakSet()
_default: Device | None = None
_default_lock = threading.Lock()
_warned_of_cpu = False


def default_device() -> Device:
    """The device that `VKGEMM_DEVICE` names, or else the best one. It is opened on first use."""
    global _default, _warned_of_cpu
    with _default_lock:
        if _default is None or _default._unusable or _default._executor.context.stream.lost:
            _default = Device()
            if _default.caps.kind == "cpu" and not os.environ.get("VKGEMM_DEVICE") and not _warned_of_cpu:
                _warned_of_cpu = True
                warnings.warn(
                    f"vkgemm found no GPU, and runs slowly on {_default.caps.name}", RuntimeWarning, callers_depth()
                )
        return _default


def callers_depth() -> int:
    """The stack level, for a warning from our caller, of the first line outside this package."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return sum(1 for _ in takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith("vkgemm."), frames))


def _release(context: "Context", lock: threading.RLock) -> None:
    with lock:
        context.close()


def _forget_parents_devices() -> None:
    # A driver's threads and mappings do not survive fork(), so the child must not even clean up.
    global _default_lock
    _default_lock = threading.Lock()
    for device in _open_devices:
        device._lock = threading.RLock()
        device._unusable = AFTER_FORK
        device._finalizer.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_devices)
