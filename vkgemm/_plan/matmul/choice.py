"""Chooses a kernel, a tile and a split of k: enumerate, filter, score."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from vkgemm._caps import Caps
from vkgemm._errors import UnsupportedError
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.matmul.cost import estimate_us
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.tilings import TILINGS
from vkgemm._plan.paths import PATHS, path_rejection
from vkgemm._plan.plan import ceil_div, next_power_of_two, round_up
from vkgemm._quirks import longest_sum

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
SHORTEST_SPLIT = 256
MOST_PARTIAL_BYTES = 256 << 20

Restriction = tuple[tuple[str, Any], ...]
restriction: ContextVar[Restriction] = ContextVar("restriction", default=())


class Choice(NamedTuple):
    candidate: Candidate
    verdicts: dict[str, str]


@contextmanager
def restricted(**fields: Any) -> Iterator[None]:
    """Plan only with candidates that have these fields, or with this very `candidate`. For checks and tuning."""
    token = restriction.set(tuple(fields.items()))
    try:
        yield
    finally:
        restriction.reset(token)


def bucket(m: int) -> int:
    """Batch sizes that share a choice, and so their pipelines: about four steps to each doubling."""
    return next_power_of_two(m) if m <= 16 else round_up(m, max(8, next_power_of_two(m) // 8))


def select(operation: str, problem: Problem, caps: Caps, path: str | None) -> Choice:
    choice = _select(problem._replace(m=bucket(problem.m)), caps, path, restriction.get())
    if isinstance(choice, str):
        forced = f"the {path} path" if path else "any path"
        raise UnsupportedError(f"{operation} cannot take {forced} on {caps.name}: {choice}")
    return choice


def candidates(problem: Problem, caps: Caps, path: str) -> list[Candidate]:
    """Those that can run, for a path that `rejection` lets through."""
    fewest_splits = ceil_div(problem.k, longest_sum(caps))
    splits = [count for count in SPLITS if fewest_splits < count <= problem.k // SHORTEST_SPLIT]
    partial_bytes = 4 * problem.batches * problem.m * problem.n
    splits = [count for count in splits if count * partial_bytes <= min(MOST_PARTIAL_BYTES, caps.max_allocation_size)]
    every = (
        Candidate(tiling, count)
        for kind in TILINGS
        if kind.path == path
        for tiling in kind.options(problem, caps)
        for count in (fewest_splits, *splits)
    )
    return [candidate for candidate in every if candidate.fits(problem, caps)]


def rejection(problem: Problem, caps: Caps, path: str) -> str | None:
    if reason := path_rejection(path, caps):
        return reason
    if path.startswith("coopmat") and problem.x_type == problem.w_type == "F32" and not problem.half_sums:
        return "float32 × float32 keeps float32 accuracy, which float16 matrices cannot; cast an operand to float16"
    if path != "plain" and problem.w_transposed:
        return "only the plain path sums across the rows of quantized weights"
    return None


@lru_cache(maxsize=4096)
def _select(problem: Problem, caps: Caps, forced: str | None, fields: Restriction) -> Choice | str:
    if fields and fields[0][0] == "candidate":
        return Choice(fields[0][1], {})
    best: dict[str, tuple[float, Candidate]] = {}
    verdicts = {}
    for path in PATHS:
        reason = f"{forced} was asked for" if forced not in (None, path) else rejection(problem, caps, path)
        allowed = [] if reason else candidates(problem, caps, path)
        allowed = [
            candidate for candidate in allowed if all(getattr(candidate, name) == value for name, value in fields)
        ]
        if allowed:
            best[path] = min(((estimate_us(each, problem, caps), each) for each in allowed), key=lambda pair: pair[0])
        else:
            verdicts[path] = reason or "none of its tiles fits the device's limits" + f" with {dict(fields)}" * bool(
                fields
            )
    if not best:
        return verdicts[forced or "plain"]
    fastest, winner = min(best.values(), key=lambda pair: pair[0])
    for path, (time, _) in best.items():
        if path != winner.tiling.path:
            verdicts[path] = f"estimated to take {time / fastest:.2f} times as long"
    return Choice(winner, verdicts)
