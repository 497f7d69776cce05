"""The GPU time of each dispatch, as a list, a table and a trace."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vkgemm._core.errors import VkgemmError
from vkgemm._engine.executor import EVERY_THREAD
from vkgemm._engine.scope import Scope

if TYPE_CHECKING:
    from vkgemm._engine.device import Device
    from vkgemm._runtime.timeline import Timeline


class Event(NamedTuple):
    """One dispatch. `start_us` counts from the start of the profile's first."""

    operation: str
    kernel: str
    start_us: float
    duration_us: float
    workgroups: int


class Profile(Scope):
    """The dispatches that run inside `with device.profile()`, from any thread. Leaving the block waits for them."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._entered = False
        self._events: list[Event] | None = None

    def __enter__(self) -> "Profile":
        from vkgemm._runtime.timeline import Timeline

        with self._device._lock:
            executor = self._device._ready()
            if executor.capture():
                raise VkgemmError("profile: nothing runs during capture; put the profile around replay()")
            if executor.timelines:
                raise VkgemmError("profile: this device has an open profile already, and profiles do not nest")
            if self._entered:
                raise VkgemmError("profile: this one has been used; call device.profile() again")
            self._open(executor.timelines, EVERY_THREAD, Timeline(executor.context))
            self._entered = True
        return self

    def _close(self, entry: "Timeline", failed: bool) -> None:
        try:
            with self._device._lock:
                self._device._ready()
                spans = entry.spans()
                entry.close()  # not after an interrupted wait, when commands that name its timestamps may still run
        except VkgemmError:
            if not failed:
                raise
        else:
            self._events = [Event(op, kernel, start, length, groups) for (op, kernel, groups), start, length in spans]

    @property
    def events(self) -> list[Event]:
        """Every dispatch, in the order in which they ran."""
        if self._events is None:
            raise VkgemmError("profile: the times are known only after `with device.profile()` has ended")
        return self._events

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the events as a Chrome trace, which Perfetto and chrome://tracing open."""
        spans = [
            {
                "name": event.operation,
                "cat": event.kernel,
                "ph": "X",
                "ts": event.start_us,
                "dur": event.duration_us,
                "pid": 0,
                "tid": 0,
                "args": {"kernel": event.kernel, "workgroups": event.workgroups},
            }
            for event in self.events
        ]
        title = {"name": "process_name", "ph": "M", "pid": 0, "args": {"name": self._device.caps.name}}
        Path(path).write_text(json.dumps({"traceEvents": [title, *spans], "displayTimeUnit": "ns"}), encoding="utf-8")

    def __str__(self) -> str:
        if self._events is None:
            return repr(self)
        groups: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        for event in self._events:
            groups[event.operation, event.kernel].append(event.duration_us)
        everything = [event.duration_us for event in self._events]
        whole = sum(everything) or 1.0
        rows = [("operation", "kernel", "dispatches", "total us", "mean us", "share")]
        for names, times in [*sorted(groups.items(), key=lambda item: -sum(item[1])), (("all", ""), everything)]:
            total, count = sum(times), len(times)
            rows.append(
                (*names, f"{count:,}", f"{total:,.1f}", f"{total / max(count, 1):,.1f}", f"{total / whole:.1%}")
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        line = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<>>>>", widths, strict=True))
        return "\n".join(line.format(*row) for row in rows)

    def __repr__(self) -> str:
        state = "not finished" if self._events is None else f"{len(self._events)} dispatches"
        return f"Profile({self._device.caps.name!r}, {state})"
