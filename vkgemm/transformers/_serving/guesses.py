"""Drafts from the context, for a sequence that runs by itself. Beside others, the steps are full enough without."""

import time

from vkgemm.transformers._generation.drafts.lookup import Lookup
from vkgemm.transformers._generation.drafts.policy import Policy
from vkgemm.transformers._serving.sampling import depends_on_answer
from vkgemm.transformers._serving.sequence import Sequence


class Guesses:
    def __init__(self, is_timed: bool) -> None:
        self._policy = Policy(is_timed)
        self._sequence: Sequence | None = None
        self._lookup, self._last_time = Lookup([]), 0.0

    def follow(self, sequence: Sequence | None, drafted: int = 0) -> None:
        """After each step, with the sequence if it ran alone, and the number of drafts that the step had."""
        now, lookup = time.perf_counter(), self._lookup
        if sequence is None or not sequence.answered or depends_on_answer(sequence):
            self._sequence = None
        elif sequence is not self._sequence:
            self._sequence, self._lookup = sequence, Lookup(sequence.tokens.copy())
        elif new := sequence.tokens[len(lookup.tokens) :]:
            if (guess := lookup.guess()) is not None:
                accepted = len(new) - 1 if drafted else int(guess == new[0])
                self._policy.note_trials(lookup.situation(), accepted, accepted < max(drafted, 1))
            self._policy.note_time(drafted, now - self._last_time)
            lookup.extend(new)
        self._last_time = now

    def drafts_for(self, sequence: Sequence) -> list[int]:
        """No tokens where they would not pay."""
        if sequence is not self._sequence or (situation := self._lookup.situation()) is None:
            return []
        count = self._policy.count(situation, 0, must_try=False)
        return self._lookup.following(count) if count < sequence.request.max_tokens - sequence.answered else []
