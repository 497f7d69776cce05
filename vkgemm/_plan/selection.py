"""Chooses among an operation's kernels: enumerate, filter, score. A tuned choice overrides the score."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from vkgemm._core.caps import Caps
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.paths import PATHS, path_rejection, path_reluctance


class Problem(Protocol):
    """A call, reduced to what the choice of kernel depends on."""

    def __hash__(self) -> int: ...

    @property
    def tuning_key(self) -> str:
        """Its name in users' tuning files, which must never change. So a new field is named only where it is set."""


class Candidate(Protocol):
    """One way to run a problem. Its `repr` holds every parameter, and names it in the tuning file."""

    @property
    def path(self) -> str: ...

    @property
    def kernel(self) -> str: ...


class Family(NamedTuple):
    """What an operation tells the selection. Each function takes a problem and the capabilities first."""

    rejection: Callable[[Any, Caps, str], str | None]  # why a path cannot run this problem
    candidates: Callable[[Any, Caps, str], list[Any]]  # those on a path that fit the device
    estimate_us: Callable[[Any, Caps, Any], float]


class Choice(NamedTuple):
    candidate: Any
    key: str  # names the problem in the tuning file
    ranked: tuple[Any, ...]  # every candidate that could run, best estimate first
    verdicts: dict[str, str]  # why each other path lost
    tuned: bool = False


Restriction = tuple[tuple[str, Any], ...]
restriction: ContextVar[Restriction] = ContextVar("restriction", default=())
# Asks for a plan whose pipelines serve other sizes too, to stand in while the best one compiles.
ANY_SIZE: Restriction = (("for_any_size", True),)
SLOW_TO_COMPILE = {"matmul_direct", "matmul_coopmat2", "matmul_workgroup"}
SLOW_TO_COMPILE |= {"attention_direct", "attention_coopmat", "attention_coopmat2"}
tuning: ContextVar[Mapping[str, str] | None] = ContextVar("tuning", default=None)  # key -> a candidate's repr


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def restricted(**fields: Any) -> AbstractContextManager[None]:
    """A context in which plans use only candidates with these fields, or this very `candidate`."""
    return setting(restriction, tuple(fields.items()))


def select(operation: str, family: Family, problem: Problem, caps: Caps, path: str | None) -> Choice:
    fields = restriction.get()
    choice = _select(family, problem, caps, path, () if fields == ANY_SIZE else fields)
    if isinstance(choice, str):
        forced = f"the {path} path" if path else "any path"
        raise UnsupportedError(f"{operation} cannot take {forced} on {caps.name}: {choice}")
    if fields == ANY_SIZE:
        quick = (candidate for candidate in choice.ranked if candidate.kernel not in SLOW_TO_COMPILE)
        return choice._replace(candidate=next(quick, choice.candidate))
    # The file can only name a candidate that is valid here, so a stale or edited one does no harm.
    name = (tuning.get() or {}).get(choice.key)
    winner = name and next((candidate for candidate in choice.ranked if repr(candidate) == name), None)
    if not winner:
        return choice
    verdicts = choice.verdicts | {candidate.path: "slower when tuned" for candidate in choice.ranked}
    del verdicts[winner.path]
    return choice._replace(candidate=winner, verdicts=verdicts, tuned=True)


def least_estimate_us(family: Family, problem: Problem, caps: Caps, path: str | None) -> float:
    """That of the best candidate, for a planner with two ways to pose its problem. Infinite if there is none."""
    fields = dict(restriction.get())
    forced = fields.pop("candidate", None)
    choice = _select(family, problem, caps, path, tuple(fields.items()))
    if isinstance(choice, str) or forced not in (None, *choice.ranked):
        return math.inf
    return family.estimate_us(problem, caps, choice.candidate)


@lru_cache(maxsize=4096)
def _select(family: Family, problem: Problem, caps: Caps, forced: str | None, fields: Restriction) -> Choice | str:
    key = f"{problem.tuning_key} on {forced or 'any path'}"
    if fields and fields[0][0] == "candidate":
        return Choice(fields[0][1], key, (), {})
    times: dict[Any, float] = {}
    verdicts = {}
    for path in PATHS:
        reluctance = None if forced or "kernel" in dict(fields) else path_reluctance(path, caps)
        if forced not in (None, path):
            verdicts[path] = f"{forced} was asked for"
        elif reason := path_rejection(path, caps) or family.rejection(problem, caps, path) or reluctance:
            verdicts[path] = reason
        else:
            verdicts[path] = "none of its tiles fits the device's limits" + f" with {dict(fields)}" * bool(fields)
            for candidate in family.candidates(problem, caps, path):
                if not all(getattr(candidate, name) == value for name, value in fields):
                    continue
                if candidate.kernel in caps.failed_kernels:
                    verdicts[path] = f"{candidate.kernel} failed its first-use check on this driver"
                else:
                    times[candidate] = family.estimate_us(problem, caps, candidate)
    if not times:
        return verdicts[forced or "plain"]
    ranked = tuple(sorted(times, key=times.__getitem__))
    for candidate in reversed(ranked):
        verdicts[candidate.path] = f"estimated to take {times[candidate] / times[ranked[0]]:.2f} times as long"
    del verdicts[ranked[0].path]
    return Choice(ranked[0], key, ranked, verdicts)
