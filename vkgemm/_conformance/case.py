"""What a case is, whatever its operation, and what comes of running it."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from vkgemm import Device

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Route:
    """A way to run an operation: a forced path, one kernel of that path, or the planner's own choice."""

    path: str | None = None
    kernel: str | None = None
    obstacle: Callable[[Device], str | None] = lambda device: None  # why a device cannot take this route

    @property
    def name(self) -> str:
        return ":".join(filter(None, (self.path or "auto", self.kernel)))


AUTO = Route()


@dataclass(frozen=True)
class Case:
    """`run` returns the worst relative error that it measured, or raises."""

    operation: str
    format: str
    name: str
    run: Callable[[Device], float]
    route: Route = AUTO
    excuse: str | None = None  # why the route need not take this problem; without one, UnsupportedError is a failure
    large: bool = False  # so much arithmetic or memory that a CPU driver skips it
    rare: bool = False  # few cases share its pipelines, so the quick tests on a CPU driver leave it out

    @property
    def id(self) -> str:
        return f"{self.operation}/{self.format}/{self.name}/{self.route.name}"


@dataclass(frozen=True)
class Result:
    case: Case
    status: Status
    reason: str = ""
    error: float = 0.0
    seconds: float = 0.0


def generator(name: str) -> np.random.Generator:
    """Seeded by name, so that a case's data does not depend on which others run."""
    return np.random.default_rng(zlib.crc32(name.encode()))
