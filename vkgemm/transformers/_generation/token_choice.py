"""The choice of each row's next token, as a list of transformers' logits processors would make it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, RepetitionPenaltyLogitsProcessor

import vkgemm as vg
from vkgemm._backend import defer
from vkgemm.torch._compat import assert_later
from vkgemm.torch._device.faults import flag_any
from vkgemm.torch._device.random import next_stream
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.torch._dispatch.dispatch_cache import run_cached

SEEDED_STEPS = 64  # whose seeds are made at once
NO_CHANCE = "no token can be drawn: the scores hold NaN, or are all -inf"


class FiniteLogits(LogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        cause = "the model's logits are NaN or infinite: its weights are damaged, or its values overflow"
        assert_later(scores.max().isfinite(), cause)  # raised before the token is read, with no wait of its own
        return scores


# What `vg.sample` can do, in its order, by the name that both it and the processor have for the number.
_WARPERS: dict[str, Callable[..., Callable[..., object]]] = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
# These neither keep nor write the scores that they are given, and make no two equal, but for -inf.
_TAME = {
    *_WARPERS.values(),
    FiniteLogits,
    RepetitionPenaltyLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
}


class _Warper(NamedTuple):
    name: str
    number: float


class _Chosen(NamedTuple):
    tokens: Tensor
    logits: Tensor
    scores: Tensor
    seen: dict["_Penalty", Tensor | None]  # each penalty's mask after this step


class TokenChoice:
    """The last of the processors ride in the draw, where they can. Each step's logits and scores go to any lists."""

    def __init__(
        self, processors: LogitsProcessorList, samples: bool, logits: list[Tensor] | None, scores: list[Tensor] | None
    ) -> None:
        self._samples, self._logits, self.scores = samples, logits, scores
        self.has_others = not _TAME.issuperset(map(type, processors))
        self._stages = list(map(_stage_for, processors))
        self._in_draw: dict[str, float] | None = None  # until the logits' dtype is known
        self._seeds: _Seeds | None = None
        self._step = 0
        self._ahead: list[_Chosen] = []

    def choose(self, logits: Tensor, ids: Callable[[], Tensor], newest: Tensor) -> Tensor:
        """Tokens `[batch]` from logits `[batch, words]`. `ids` gives the tokens so far, and `newest` their last."""
        chosen = self._choose(logits, ids, newest, self._step, is_tentative=False)
        self._note(chosen)
        return chosen.tokens

    def choose_ahead(self, logits: Tensor, ids: Callable[[], Tensor], given: Tensor) -> Tensor:
        """One row's next choices `[tokens]`, if its newest token and the later ones are `given`, `[1, tokens]`.

        `accept` must follow for the first place, and may for each next one.
        """

        def ids_up_to(place: int) -> Tensor:
            return torch.cat([ids(), given[:, 1 : place + 1]], 1)

        if all(isinstance(each, _Warper | FiniteLogits) for each in self._stages):  # the places can pass for rows
            self._ahead = [self._choose(logits, ids, given, self._step, is_tentative=True)]
            return self._ahead[0].tokens
        steps = (
            (logits[place : place + 1], partial(ids_up_to, place), given[:, place : place + 1], self._step + place)
            for place in range(len(logits))
        )
        self._ahead = [self._choose(*each, is_tentative=True) for each in steps]
        return torch.cat([each.tokens for each in self._ahead])

    def accept(self, place: int) -> None:
        if len(self._ahead) > 1:
            self._note(self._ahead[place])
        else:
            self._note(self._ahead[0], slice(place, place + 1))

    def _note(self, chosen: _Chosen, rows: slice | None = None) -> None:
        self._step += 1
        for kept, each in ((self._logits, chosen.logits), (self.scores, chosen.scores)):
            if kept is not None:
                kept.append(each[rows] if rows else each)
        for penalty, seen in chosen.seen.items():
            penalty.seen = seen

    def _choose(
        self, logits: Tensor, ids: Callable[[], Tensor], newest: Tensor, step: int, is_tentative: bool
    ) -> _Chosen:
        if self._in_draw is None:
            self._in_draw = self._take_warpers(may_tie=self.has_others or logits.dtype != torch.float32)
        is_seen = self.has_others or self._logits is not None or self.scores is not None
        logits = scores = logits.to(newest.device, torch.float32, copy=is_seen)
        seen: dict[_Penalty, Tensor | None] = {}
        for stage in self._stages:
            if isinstance(stage, _Warper):
                scores = run_cached(_warp, scores, *stage)
            elif isinstance(stage, _Penalty):
                scores, seen[stage] = stage.apply(scores.to(newest.device), ids, newest, is_tentative), stage.seen
            elif isinstance(stage, FiniteLogits):
                stage(newest, cast(torch.FloatTensor, scores))
            else:
                scores = stage(ids(), scores)
        final = scores.to(newest.device, torch.float32)
        if not self._samples:
            return _Chosen(run_cached(_best, final), logits, scores, seen)
        self._seeds = self._seeds or _Seeds(newest)
        seeds = self._seeds.at(step, len(final) // len(newest))
        return _Chosen(run_cached(_draw, final, seeds, **self._in_draw), logits, scores, seen)

    def _take_warpers(self, may_tie: bool) -> dict[str, float]:
        """Moves the stages that the draw can do into its options.

        Where equal scores lie at top-p's cut, the draw keeps them all, and transformers only as many as it needs.
        """
        options: dict[str, float] = {}
        for name in reversed(_WARPERS) if self._samples and self.scores is None else ():
            last = self._stages[-1] if self._stages else None
            if isinstance(last, _Warper) and last.name == name and not (name == "top_p" and may_tie):
                options[name] = last.number
                self._stages.pop()
        return options


class _Penalty:
    """A repetition penalty that keeps a mask of the tokens seen, so that a step's work does not grow with them."""

    def __init__(self, penalty: float) -> None:
        self._penalty = penalty
        self.seen: Tensor | None = None
        self._words: Tensor | None = None

    def apply(self, scores: Tensor, ids: Callable[[], Tensor], newest: Tensor, keeps_last: bool) -> Tensor:
        """With `keeps_last`, the mask so far is left as it is, and a copy takes its place."""
        if self.seen is None:
            rows, words = scores.shape
            seen = scores.new_zeros((rows, words + 1), dtype=torch.bool)  # the last is for ids that have no logit
            seen.scatter_(1, ids().clamp(max=words), True)
            self.seen, self._words = seen[:, :words].contiguous(), torch.arange(words, device=scores.device)
        self.seen = self.seen.clone() if keeps_last else self.seen
        return run_cached(_penalize, scores, self.seen, self._words, newest, self._penalty)


def _stage_for(processor: LogitsProcessor) -> _Warper | _Penalty | Callable[..., Tensor]:
    if type(processor) is FiniteLogits:  # which is spared a copy of the ids
        return processor
    if type(processor) is RepetitionPenaltyLogitsProcessor and processor.prompt_ignore_length is None:
        return _Penalty(processor.penalty)
    for name, kind in _WARPERS.items():
        # One that a user made may have another filter value, or keep more tokens.
        if type(processor) is kind and vars(processor) == vars(_WARPERS[name](number := getattr(processor, name))):
            return _Warper(name, min(number, 2**31 - 1) if name == "top_k" else number)
    return LogitsProcessorList([processor])


def _penalize(scores: Tensor, seen: Tensor, words: Tensor, newest: Tensor, penalty: float) -> Tensor:
    x, mask = defer(as_array(scores)), as_array(seen)
    is_seen = defer(mask) | (defer(as_array(words)) == defer(as_array(newest)))
    lowered = vg.where(is_seen, vg.where(x < 0, x * penalty, x / penalty), x).evaluate()
    is_seen.call(mask).run()  # last, so that the draw need not wait for it
    return as_tensor(lowered)


def _warp(scores: Tensor, name: str, number: float) -> Tensor:
    return cast(Tensor, _WARPERS[name](number)(None, scores))


def _best(scores: Tensor) -> Tensor:
    return as_tensor(vg.argmax(as_array(scores)))


def _draw(scores: Tensor, seeds: Tensor, **options: float) -> Tensor:
    tokens = vg.sample(as_array(scores), seed=as_array(seeds), **options)
    flag_any(tokens.min() if len(tokens) > 1 else tokens, lambda each: each < 0, (RuntimeError, NO_CHANCE))
    return as_tensor(tokens)


class _Seeds:
    """Each step's seeds `[batch]`. They take one draw of the device's random state, which `torch.manual_seed` sets."""

    def __init__(self, rows: Tensor) -> None:
        self._stream, self._batch = next_stream(as_array(rows).device, None), len(rows)
        self._blocks: list[Tensor] = []

    def at(self, step: int, count: int) -> Tensor:
        """Those of so many steps, one after another."""
        (block, first), last_block = divmod(step, SEEDED_STEPS), (step + count - 1) // SEEDED_STEPS
        while len(self._blocks) <= last_block:
            self._blocks.append(as_tensor(self._stream.integers(-(2**31), 2**31, (SEEDED_STEPS * self._batch,))))
        seeds = self._blocks[block] if block == last_block else torch.cat(self._blocks[block : last_block + 1])
        return seeds[first * self._batch : (first + count) * self._batch]
