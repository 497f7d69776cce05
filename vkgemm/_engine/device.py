"""An open GPU: its lifetime, its lock, and its cache of programs."""

import dataclasses
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from vkgemm._cache import store, verdicts
from vkgemm._core.caps import Caps, configured
from vkgemm._core.errors import DeviceLostError, VkgemmError
from vkgemm._core.warn import warn
from vkgemm._engine.discovery import AFTER_FORK, choose, open_instance
from vkgemm._engine.executor import Executor
from vkgemm._engine.first_use import checked_plan
from vkgemm._engine.graph import Graph
from vkgemm._engine.lanes import find_lane_order
from vkgemm._engine.launch import Request
from vkgemm._engine.profile import Profile
from vkgemm._engine.program import Program
from vkgemm._engine.stand_ins import StandIns
from vkgemm._engine.trace import forbid_repeats
from vkgemm._plan.plan import Plan

if TYPE_CHECKING:
    from vkgemm._runtime.context import Context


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
        repeatable: bool = False,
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
        # By request, and some by operation and layouts too. Replace it to empty it, so that routines can tell.
        self._programs: dict[tuple[object, ...], Program] = {}
        self._stand_ins = StandIns()
        # A CPU driver has no spare cores to compile on.
        self._repeatable = repeatable or os.environ.get("VKGEMM_REPEATABLE") == "1" or self._caps.kind == "cpu"
        self._tuned = store.load(self._caps)
        self._verdicts = verdicts.load(self._caps)
        self._unusable: str | None = None
        self._validation_messages = instance.messages
        self._poison = False  # fill scratch and new results with NaN, to expose unwritten elements
        self._finalizer = weakref.finalize(self, _release, context, self._lock)
        _open_devices.add(self)
        lane_orders, failed = find_lane_order(self), verdicts.failures(self._verdicts)
        self._caps = dataclasses.replace(self._caps, lane_orders=lane_orders, failed_kernels=failed)

    @property
    def caps(self) -> Caps:
        """The device's features and limits."""
        return self._caps

    @property
    def repeatable(self) -> bool:
        """Whether each call waits for its best kernel, so that equal calls give equal bits from the first."""
        return bool(self._repeatable)

    @property
    def compiling(self) -> bool:
        """Whether some call's best kernel is still compiling, while another stands in for it."""
        return self._stand_ins.are_in_use

    def memory(self) -> MemoryUse:
        with self._lock:
            pool = self._ready().context.pool
            return MemoryUse(pool.in_use, pool.reserved, self._caps.max_memory)

    def synchronize(self) -> None:
        """Wait for all work so far."""
        with self._lock:
            self._ready("synchronize").synchronize()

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

    @property
    def _is_usable(self) -> bool:
        return not (self._unusable or self._executor.context.stream.lost)

    def _ready(self, uncapturable: str | None = None) -> Executor:
        """The executor, if the device can take work. `uncapturable` names an action that a graph cannot hold."""
        if self._unusable:
            raise VkgemmError(self._unusable)
        if self._executor.context.stream.lost:
            raise DeviceLostError(f"{self._caps.name} was lost; open a new Device")
        if not uncapturable:
            return self._executor
        forbid_repeats()
        if self._executor.capture():
            raise VkgemmError(
                f"{uncapturable} is not possible during capture, where nothing runs yet: put inputs on the device "
                "with asarray before it, and read results after replay()"
            )
        return self._executor

    def _checked_plan(self, request: Request) -> Plan:
        """For `launch`, which cannot import a check that itself launches."""
        return checked_plan(self, request)


_open_devices: weakref.WeakSet[Device] = weakref.WeakSet()
_default: Device | None = None
_default_lock = threading.Lock()
_warned_of_cpu = False


def default_device() -> Device:
    """The device that `VKGEMM_DEVICE` names, or else the best one. It is opened on first use."""
    global _default, _warned_of_cpu
    with _default_lock:
        if _default is None or not _default._is_usable:
            _default = Device()
            if _default.caps.kind == "cpu" and not os.environ.get("VKGEMM_DEVICE") and not _warned_of_cpu:
                _warned_of_cpu = True
                warn(f"vkgemm found no GPU, and runs slowly on {_default.caps.name}")
        return _default


def opened_default() -> Device | None:
    return None if _default is None or _default._unusable else _default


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
