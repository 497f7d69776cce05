"""How many tokens to draft: the number that gives most tokens a second, by what has been accepted and timed so far."""

import statistics
from collections import defaultdict, deque
from collections.abc import Hashable
from functools import partial

COUNTS = (3, 7)  # each is one more size of step to record
STEP_COSTS = {3: 1.35, 7: 1.6}  # in plain steps, until they have been timed
LEAST_GAIN = 1.05
MEMORY = 0.97  # what each trial leaves of the weight of earlier ones
TIMES_KEPT, FEWEST_TIMES = 9, 7  # the first runs of a size record and compile it, so a median needs several more
FIRST_PAUSE, LONGEST_PAUSE = 64, 2048  # plain steps before drafts that did not pay are tried again


class Policy:
    """Without `is_timed` it goes by its first estimates, and so makes the same choices at each run."""

    def __init__(self, is_timed: bool) -> None:
        self._is_timed = is_timed
        self._trials: dict[Hashable, tuple[float, float]] = {}  # accepted and tried, in each situation
        self._seconds = defaultdict[int, deque[float]](partial(deque, maxlen=TIMES_KEPT))  # by the count
        self._pause, self._paused = FIRST_PAUSE, 0

    def note_trials(self, situation: Hashable, accepted: int, is_cut: bool) -> None:
        """`is_cut` says that a draft was refused after those."""
        (hits, trials), tried = self._trials.get(situation, (0, 0)), accepted + is_cut
        self._trials[situation] = hits * MEMORY**tried + accepted, trials * MEMORY**tried + tried

    def note_time(self, count: int, seconds: float) -> None:
        """Of a step with so many drafts, their making included."""
        if self._is_timed:
            self._seconds[count].append(seconds)
        self._paused = 0 if count else self._paused + 1

    def count(self, situation: Hashable, token_cost: float, must_try: bool) -> int:
        """0 where drafts do not pay. With `must_try`, only drafting shows how they would fare."""
        if self._is_timed and len(self._seconds[0]) < FEWEST_TIMES:
            return 0
        hits, trials = self._trials.get(situation, (0, 0))
        chance = (hits + (2.1 if must_try else 1)) / (trials + 3)
        gains = {count: _expected(chance, count) / self._cost(count, token_cost) for count in COUNTS}
        best = max(gains, key=gains.__getitem__)
        if gains[best] > LEAST_GAIN:
            self._pause = FIRST_PAUSE
            return best
        return COUNTS[0] if must_try and self._paused >= self._pause else 0

    def note_start(self) -> None:
        """Of drafts after plain steps. If they were only a try, the next pause is longer."""
        if self._paused >= self._pause:
            self._pause = min(2 * self._pause, LONGEST_PAUSE)

    def _cost(self, count: int, token_cost: float) -> float:
        if len(self._seconds[count]) >= FEWEST_TIMES:
            return statistics.median(self._seconds[count]) / statistics.median(self._seconds[0])
        estimate = STEP_COSTS[count] + count * token_cost
        return estimate if count == COUNTS[0] else max(estimate, self._cost(COUNTS[0], token_cost))


def _expected(chance: float, count: int) -> float:
    """The tokens that a step gives: the drafts up to the first that is refused, and one of the model's own."""
    return sum(chance**accepted for accepted in range(count + 1))
