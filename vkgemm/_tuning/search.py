"""Tunes one call: compiles its candidates in order, enters each in the contest, and records the winner."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from vkgemm._cache import store
from vkgemm._core.errors import DeviceLostError, VkgemmError
from vkgemm._engine.launch import Request
from vkgemm._engine.services import adopt_tuned_choice, require_no_capture
from vkgemm._ops.call import describe
from vkgemm._ops.in_place import InPlaceCall
from vkgemm._plan.plan import Plan
from vkgemm._plan.selection import Candidate, Choice
from vkgemm._tuning.check import Reference, contract_tolerance
from vkgemm._tuning.compiler import compile_ahead
from vkgemm._tuning.contest import Contest, OutOfTimeError
from vkgemm._tuning.rig import Rig


@dataclass
class Outcome:
    plan: Plan
    candidates: int = 0
    tried: int = 0
    time_us: float | None = None  # None if nothing was recorded
    default_us: float | None = None
    failure: str | None = None  # why nothing was recorded, unless that was for want of time
    warnings: list[str] = field(default_factory=list)


class Search:
    def __init__(self, op: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._op, self._args, self._keywords = op, args, keywords
        self._call = describe("tune", op, args, keywords)
        self._device = self._call.device
        require_no_capture(self._device, "tuning")
        plan = self._call.plan()
        can_repeat = not isinstance(self._call, InPlaceCall)  # each run of such a call would change its state
        self.outcome = Outcome(plan, len(plan._choice.ranked) if plan._choice and can_repeat else 0)

    def run(self, deadline: float, advance: Callable[[], None] = lambda: None) -> Outcome:
        """`deadline` is by `time.monotonic`. `advance` is called after each candidate."""
        choice = self.outcome.plan._choice
        if choice is None or not self.outcome.candidates:
            return self.outcome
        self._device.synchronize()  # so that an interrupt cannot catch the caller's work half submitted
        # An earlier winner comes straight after the default, so that a short run does not forget it.
        leading = dict.fromkeys((choice.ranked[0], choice.candidate))
        order = list(leading | dict.fromkeys(choice.ranked))
        plain_call = describe("tune", self._op, self._args, self._keywords | {"path": "plain"})
        plain_choice = plain_call.plan()._choice
        assert plain_choice
        jobs = [(plain_call, plain_choice.ranked[0]), *((self._call, candidate) for candidate in order)]
        contest = None
        try:
            with closing(compile_ahead(jobs, deadline)) as requests, suppress(OutOfTimeError):
                if contest := self._prepare(requests, order[0], deadline):
                    for candidate, request in zip(order, requests, strict=False):
                        self._enter(contest, candidate, request)
                        advance()
        finally:
            if contest and self.outcome.tried >= len(leading):
                self._record(contest, choice)
        return self.outcome

    def _prepare(self, requests: Iterator[Future[Request]], default: Candidate, deadline: float) -> Contest | None:
        plan, plain = self.outcome.plan, next(requests, None)
        if plain is None:
            return None
        try:
            rig = Rig(self._call, plan._outputs)
            tolerance = contract_tolerance(plan._operation, self._call, self._keywords)
            reference = Reference(rig.results(plain.result()), tolerance)
        except DeviceLostError:
            raise
        except (VkgemmError, MemoryError) as error:
            self.outcome.failure = f"the plain path, which checks the others, cannot run: {error}"
            return None
        if not reference.is_telling:
            self.outcome.failure = "the plain path gives NaN or only zeros here, which cannot check the others"
            return None
        if self._device.caps.kind != "cpu":  # there, arithmetic is the limit wherever the weights lie
            rig.add_copies()
        return Contest(rig, reference, default, deadline)

    def _enter(self, contest: Contest, candidate: Candidate, request: Future[Request]) -> None:
        try:
            contest.enter(candidate, request.result())
        except DeviceLostError:
            raise
        except VkgemmError as error:
            self.outcome.failure = f"no candidate was confirmed, and {candidate} failed: {error}"
        self.outcome.tried += 1

    def _record(self, contest: Contest, choice: Choice) -> None:
        outcome, device, winner = self.outcome, self._device, contest.leader
        if contest.wrong:
            outcome.warnings.append(
                f"candidates that disagree with the plain path were left out ({len(contest.wrong)}, the first being "
                f"{contest.wrong[0]!r}); run `vkgemm check`"
            )
        if winner is None:
            outcome.failure = outcome.failure or "no candidate was confirmed to give the right result"
            return
        outcome.failure, outcome.time_us = None, round(winner.time_us, 2)
        outcome.default_us = contest.default_us and round(contest.default_us, 2)
        name = repr(winner.candidate)
        adopt_tuned_choice(device, choice.key, name)
        entry = {"candidate": name, "time_us": outcome.time_us, "default_us": outcome.default_us}
        outcome.warnings += store.save(device.caps, choice.key, entry)
        outcome.plan = self._call.plan()
