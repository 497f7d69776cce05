"""Drafts for a sequence that runs by itself. Beside others, the steps are full enough without."""

import time
from collections.abc import Hashable
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vkgemm.transformers._generation.drafts.drafter import Drafter
from vkgemm.transformers._generation.drafts.drafts import Drafts
from vkgemm.transformers._generation.drafts.models import MOST_BEHIND
from vkgemm.transformers._generation.drafts.policy import COUNTS
from vkgemm.transformers._serving.sampling import depends_on_answer
from vkgemm.transformers._serving.sequence import Sequence


class Guesses:
    def __init__(self, drafts: Drafts, model: PreTrainedModel) -> None:
        self._drafts, self._model = drafts, model
        self._like = torch.empty(0, dtype=torch.int64, device=model.device)
        self._policy = drafts.policy_on(model.device)
        self._sequence: Sequence | None = None
        self._drafter: Drafter | None = None
        self._situation: Hashable | None = None  # of the drafter, before the step in hand
        self._last_time = 0.0

    def follow(self, sequence: Sequence | None, drafted: int = 0) -> None:
        """After each step, with the sequence if it runs alone, and the number of drafts that the step had."""
        now, drafter = time.perf_counter(), self._drafter
        sequence = None if sequence is None or depends_on_answer(sequence) else sequence
        if sequence is not self._sequence:
            if drafter:
                drafter.finish()
            self._sequence = sequence
            self._drafter = self._drafts.drafter_for(self._model, sequence.tokens.copy()) if sequence else None
        elif sequence and drafter and (new := sequence.tokens[len(drafter.tokens) :]):
            if drafted or (guess := drafter.guess()) is not None:
                accepted = len(new) - 1 if drafted else int(guess == new[0])
                self._policy.note_trials(self._situation, accepted, accepted < max(drafted, 1))
            self._policy.note_time(drafted, now - self._last_time)
            drafter.extend(new)
        self._situation, self._last_time = self._drafter and self._drafter.situation(), now

    def note_hidden(self, sequence: Sequence, hidden: Tensor, count: int) -> None:
        """A step has computed the sequence's last so many tokens. A head drafts from their hidden states."""
        if sequence is not self._sequence:
            self.follow(sequence)
        states = self._drafter.hidden if self._drafter else None
        if states is not None and len(sequence.tokens) - sequence.computed < MOST_BEHIND:
            states.append(hidden[:, :count].clone())

    def count_for(self, sequence: Sequence, most: int) -> int:
        """0 where drafts would not pay."""
        drafter = self._drafter
        if not (drafter and sequence is self._sequence and sequence.answered) or self._situation is None:
            return 0
        count = self._policy.count(self._situation, drafter.token_cost, not drafter.guesses_freely)
        most = min(count, most, sequence.request.max_tokens - sequence.answered - 1)
        return max((each for each in COUNTS if each <= most), default=0)

    @torch.no_grad()
    def draft(self, count: int) -> list[int]:
        """No tokens if the pages have left a drafting model's own cache no room. The answer goes on without."""
        self._policy.note_start()
        try:
            return cast(list[int], cast(Drafter, self._drafter).draft(count, self._like)[0].tolist())
        except torch.OutOfMemoryError:
            self._drafter = None
            return []
