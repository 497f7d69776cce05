"""Decides among candidates, one at a time. The leader is always checked and confirmed, so stopping early is safe."""

import statistics
import time
from dataclasses import dataclass

from vkgemm._engine.launch import Request
from vkgemm._engine.timing import SAMPLES
from vkgemm._plan.selection import Candidate
from vkgemm._tuning.check import Reference
from vkgemm._tuning.rig import Rig

HOPELESS = 3.0  # times the leader's
SUBMISSION_US = 300.0  # what the host's clock may add to one run
NOISE = 0.03
REMATCHES = 3


class OutOfTimeError(Exception):
    """The next measurement would end after the deadline."""


@dataclass
class Entrant:
    candidate: Candidate
    request: Request
    time_us: float


class Contest:
    """The default enters first, so that it stays unless a rival is clearly faster."""

    def __init__(self, rig: Rig, reference: Reference, default: Candidate, deadline: float) -> None:
        self._rig, self._reference, self._default, self._deadline = rig, reference, default, deadline
        self.leader: Entrant | None = None
        self.default_us: float | None = None
        self.wrong: list[Candidate] = []

    def enter(self, candidate: Candidate, request: Request) -> None:
        leader = self.leader
        # The default has failed. Until another path agrees with the plain one, the fault may be in the reference.
        if leader is None and candidate != self._default and candidate.path == "plain":
            return
        limit_us = HOPELESS * leader.time_us + SUBMISSION_US if leader else 0.0
        about_us = self._rig.wall_us(request)
        if about_us > limit_us:  # some drivers finish compiling on the first run
            self._require_time(0)
            about_us = min(about_us, self._rig.wall_us(request))
        if leader and about_us > limit_us:
            return
        entrant = Entrant(candidate, request, about_us)
        entrant.time_us = self._time(entrant)
        if leader and entrant.time_us >= (1 - NOISE) * leader.time_us:
            return
        # Reading results back costs more than timing, so only those that could count are checked.
        if not self._reference.matches(self._rig.results(request)):
            self.wrong.append(candidate)
            return
        if candidate == self._default:
            self.default_us = entrant.time_us
        if leader is None or self._wins_rematch(entrant, leader):
            self.leader = entrant

    def _wins_rematch(self, rival: Entrant, leader: Entrant) -> bool:
        """In turns, because the clock and the machine's load have changed since the leader was timed."""
        rounds = [(self._time(leader), self._time(rival)) for _ in range(REMATCHES)]
        leader_times, rival_times = [pair[0] for pair in rounds], [pair[1] for pair in rounds]
        leader.time_us, rival.time_us = statistics.median(leader_times), statistics.median(rival_times)
        if leader.candidate == self._default:
            self.default_us = leader.time_us
        return max(rival_times) < min(leader_times) and rival.time_us < (1 - NOISE) * leader.time_us

    def _time(self, entrant: Entrant) -> float:
        self._require_time((SAMPLES + 1) * entrant.time_us)
        return self._rig.time_us(entrant.request, entrant.time_us)

    def _require_time(self, microseconds: float) -> None:
        if time.monotonic() + microseconds / 1e6 > self._deadline:
            raise OutOfTimeError
