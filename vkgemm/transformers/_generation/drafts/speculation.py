"""The steps of `generate` that check drafts.

The model chooses a token at each drafted place just as a plain step would, with that place's own seed. A draft is
accepted only if it is that very token, so drafts change neither the answer nor its chances.
"""

import time
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vkgemm.torch._eager.stop_check import Streamer
from vkgemm.transformers._generation.drafts.drafts import Drafts
from vkgemm.transformers._generation.forward import Forward
from vkgemm.transformers._generation.model_steps import ModelSteps
from vkgemm.transformers._generation.prefixes import common_length
from vkgemm.transformers._generation.rows import Rows
from vkgemm.transformers._generation.token_choice import TokenChoice


class Speculation:
    """It stands in the streamer's place, and so hears of each token of the plain steps too."""

    def __init__(
        self, drafts: Drafts, model: PreTrainedModel, forward: Forward, prompt: Tensor, streamer: Streamer | None
    ) -> None:
        self.drafter, self._forward, self._streamer = drafts.drafter_for(model, prompt[0].tolist()), forward, streamer
        self._policy = drafts.policy_on(prompt.device)
        self._last_time: float | None = None  # of a plain step's token

    def put(self, tokens: Tensor) -> None:
        drafter, now = self.drafter, time.perf_counter()
        if (guess := drafter.guess()) is not None:
            is_right = guess == tokens.item()
            self._policy.note_trials(drafter.situation(), is_right, not is_right)
        if self._last_time is not None:
            self._policy.note_time(0, now - self._last_time)
        self._last_time = now
        drafter.extend(tokens.tolist())
        if self._streamer is not None:
            self._streamer.put(tokens)

    def end(self) -> None:
        self.drafter.finish()
        if self._streamer is not None:
            self._streamer.end()

    def is_due(self, steps: ModelSteps, rows: Rows) -> bool:
        """Whether drafts seem worth a wait for the newest token."""
        return 0 < self._count() < rows.room and steps.is_bare

    def _count(self) -> int:
        drafter = self.drafter
        situation = drafter.situation()
        return 0 if situation is None else self._policy.count(situation, drafter.token_cost, not drafter.guesses_freely)

    def run(self, steps: ModelSteps, rows: Rows, choice: TokenChoice) -> bool:
        """Steps for as long as drafts pay, and says whether the answer has ended. The host must have every token."""
        self._last_time = None
        self._policy.note_start()
        while (count := self._count()) and count < rows.room:
            start = time.perf_counter()
            with self._forward.unchanged():  # a streamer or a criterion may have changed it
                if self._forward.runner().obstacle:
                    return False
                has_ended = self._step(count, steps, rows, choice)
            self._policy.note_time(count, time.perf_counter() - start)
            if has_ended:
                return True
        return False

    def _step(self, count: int, steps: ModelSteps, rows: Rows, choice: TokenChoice) -> bool:
        drafter, situation = self.drafter, self.drafter.situation()
        given = torch.cat([rows.newest, drafter.draft(count, rows.newest)], 1)
        chosen = rows.write_ahead(choice.choose_ahead(steps.run_tentatively(given), rows.ids, given))
        both = cast(list[int], torch.cat([chosen, given[0, 1:]]).tolist())
        tokens, drafts = both[: count + 1], both[count + 1 :]
        accepted = common_length(tokens, drafts)
        self._policy.note_trials(situation, accepted, accepted < count)
        kept, has_ended = 0, False
        while kept <= accepted and not has_ended:
            choice.accept(kept)
            has_ended = rows.accept(tokens[kept], choice.scores)
            if self._streamer is not None:
                self._streamer.put(torch.tensor(tokens[kept : kept + 1], device="cpu"))
            kept += 1
        steps.keep(kept, count + 1, self._forward)
        drafter.extend(tokens[:kept])
        if drafter.hidden:
            drafter.hidden[-1] = drafter.hidden[-1][:, :kept]
        return has_ended
