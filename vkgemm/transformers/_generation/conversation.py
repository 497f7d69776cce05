"""A conversation with a transformers model, which keeps its cache from turn to turn. Importing this imports torch."""

from __future__ import annotations

import bisect
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

import torch
import transformers
from torch import Tensor
from transformers import BatchFeature, DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from vkgemm.transformers._compat.generation import has_usual_updates
from vkgemm.transformers._generation.prefixes import common_length
from vkgemm.transformers._generation.prompts import Messages, Picture, Prompt, PromptError, picture_prompt, text_prompt
from vkgemm.transformers._generation.reasoning import Piece, Reasoning, Splitter
from vkgemm.transformers._generation.stopping import end_tokens
from vkgemm.transformers._generation.token_choice import FiniteLogits
from vkgemm.transformers._state.cache import adopt, croppable_to, may_forget, new_cache

# A checkpoint's generation config can ask for what a conversation cannot use, or for NaN to be hidden.
_FIXED = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "cache_implementation": None}
_FIXED |= {"return_dict_in_generate": False, "remove_invalid_values": False}
_ANSWER_SHARE = 8  # old turns go when less than this part of the context is left for an answer


class Answer(NamedTuple):
    text: str
    reasoning: str
    stop: str  # "end", "max_tokens", "context" or "interrupt"
    prompt_tokens: int
    cached_tokens: int  # those of the prompt that were not computed again
    answer_tokens: int
    prompt_seconds: float
    answer_seconds: float


class Conversation:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None,
        context: int | None,
        max_tokens: int | None,
        picture: Picture | None = None,
        reasons: bool | None = None,
        **sampling: object,
    ) -> None:
        self._model, self._tokenizer, self._picture, self._sampling = model, tokenizer, picture, sampling
        self._context, self._max_tokens = context or 2**31, max_tokens or 2**31
        self._opening = [{"role": "system", "content": system}] if system else []
        self._ends = end_tokens(model.generation_config, tokenizer)
        self._reasoning = Reasoning(tokenizer, reasons)
        self.restart()

    def restart(self) -> None:
        self._messages = list(self._opening)
        self._cache: DynamicCache = new_cache(self._model)
        self._cached: list[int] = []

    def answer(
        self, prompt: str, show: Callable[[Piece], None], on_drop: Callable[[int], None] | None = None
    ) -> Answer:
        """`show` gets the text as it comes. Ctrl-C ends the answer, which stays in the conversation.

        `on_drop` gets the number of old turns that went, to make room for this one.
        """
        messages, encoded, dropped = self._fitted([*self._messages, {"role": "user", "content": prompt}])
        ids = encoded.ids
        room = self._context - len(ids)
        if room < 1:
            raise PromptError(f"a prompt of {len(ids):,} tokens leaves no room in the context of {self._context:,}")
        if dropped and on_drop:
            on_drop(dropped)
        streamer = _Streamer(self._tokenizer, self._is_hidden, self._reasoning.splitter_after(ids), show)
        reused, start = self._rewind_to(encoded), time.perf_counter()
        self._cached = []  # a pass that is cut short leaves the layers with different lengths
        with _Interruption().listening() as interruption:
            try:
                held = self._save_before_answer(messages, encoded, reused, interruption)
                self._generate(encoded, held, min(room, self._max_tokens), streamer, interruption)
                self._cached = (ids + streamer.ids)[: int(self._cache.get_seq_length())]
            except KeyboardInterrupt:
                interruption.is_asked = True
        streamer.finish()
        tokens, end = streamer.ids, time.perf_counter()
        has_ended = bool(tokens) and tokens[-1] in self._ends
        text, reasoning = streamer.text(is_reasoning=False), streamer.text(is_reasoning=True)
        if self._tokenizer.chat_template:
            said = {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})
            self._messages = [*messages, said]
        limit = "max_tokens" if len(tokens) == self._max_tokens else "context"
        stop = "interrupt" if interruption.is_asked else "end" if has_ended else limit
        first = streamer.first_time or end
        return Answer(text, reasoning, stop, len(ids), reused, len(tokens), first - start, end - first)

    def _is_hidden(self, token: int) -> bool:
        return token in self._ends or self._reasoning.is_hidden(token)

    def _fitted(self, messages: Messages) -> tuple[Messages, Prompt, int]:
        """What stays must be computed anew, so the oldest turns go until half the context is free."""
        encoded, first = self._encode(messages), len(self._opening)
        if self._context - len(encoded.ids) >= min(self._max_tokens, self._context // _ANSWER_SHARE):
            return messages, encoded, 0

        def without(turns: int) -> Messages:
            return messages[:first] + messages[first + 2 * turns :]

        def fits(turns: int) -> bool:
            return len(self._encode(without(turns)).ids) <= self._context // 2

        dropped = bisect.bisect_left(range((len(messages) - first) // 2), True, key=fits)
        return without(dropped), self._encode(without(dropped)) if dropped else encoded, dropped

    def _encode(self, messages: Messages, opens_answer: bool = True) -> Prompt:
        if self._picture:
            prompt = picture_prompt(self._picture, messages, opens_answer, **self._reasoning.variables)
        else:
            prompt = text_prompt(self._tokenizer, messages, opens_answer, **self._reasoning.variables)
        return prompt.with_ids(prompt.ids + self._reasoning.opening_after(prompt.ids)) if opens_answer else prompt

    def _rewind_to(self, prompt: Prompt) -> int:
        """A template may write earlier turns anew. The last token is always computed, since its logits are needed."""
        common = common_length(self._cached, prompt.ids[:-1])
        kept = croppable_to(self._cache, common) if common else 0
        # An image is computed whole. A model that carries more of it than its cache holds needs it at every turn.
        if kept < prompt.image_end or (prompt.image_inputs and not has_usual_updates(self._model)):
            kept = 0
        if not kept:
            self._cache = new_cache(self._model)
        elif kept < len(self._cached):
            self._cache.crop(kept - len(self._cached))
        return kept

    def _save_before_answer(self, messages: Messages, prompt: Prompt, held: int, interruption: _Interruption) -> int:
        """A template may write this answer anew at the next turn, as Qwen's do to drop its reasoning.

        A recurrent state or a window cannot go far back, so it keeps a copy from where the two will still agree.
        Gives the number of tokens that the cache then holds.
        """
        needs_copy = self._tokenizer.chat_template and may_forget(self._cache)
        if not (needs_copy and (layers := adopt(self._cache).values())):
            return held
        end = common_length(self._encode(messages, opens_answer=False).ids, prompt.ids[:-1])
        if end > held and end >= prompt.image_end:  # `generate` knows the positions that follow an image
            self._generate(prompt.with_ids(prompt.ids[:end]), held, 1, None, interruption)
            held = end
        for each in layers:
            each.save(for_long=True)
        return held

    def _generate(
        self, prompt: Prompt, held: int, count: int, streamer: _Streamer | None, interruption: _Interruption
    ) -> None:
        """The cache holds the first `held` tokens."""
        ids, device = prompt.ids, self._model.device
        inputs = torch.tensor([ids], device=device)
        cast(Callable[..., object], self._model.generate)(
            inputs,
            attention_mask=torch.ones_like(inputs),
            cache=self._cache,
            max_new_tokens=None,
            max_length=len(ids) + count,
            eos_token_id=self._ends or None,
            pad_token_id=self._ends[0] if self._ends else None,
            streamer=streamer,
            logits_processor=[FiniteLogits()],
            stopping_criteria=[interruption],
            **BatchFeature({} if held else prompt.image_inputs).to(device),
            **_FIXED | self._sampling,
        )


class _Streamer(transformers.TextStreamer):
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        is_hidden: Callable[[int], bool],
        splitter: Splitter,
        show: Callable[[Piece], None],
    ) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self._is_hidden, self._splitter, self._show = is_hidden, splitter, show
        self._pieces: list[Piece] = []
        self.ids: list[int] = []
        self.first_time: float | None = None

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.ids += (ids := value.flatten().tolist())
            self.first_time = self.first_time or time.perf_counter()
            value = torch.tensor([each for each in ids if not self._is_hidden(each)])
        if value.numel():
            cast(Callable[[Tensor], None], super().put)(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._split(text, is_last=False)

    def finish(self) -> None:
        """Gives what is held back, whether or not `generate` came to its end."""
        cast(Callable[[], None], self.end)()
        self._split("", is_last=True)

    def text(self, is_reasoning: bool) -> str:
        return "".join(each.text for each in self._pieces if each.is_reasoning == is_reasoning)

    def _split(self, text: str, is_last: bool) -> None:
        for piece in self._splitter.pieces(text, is_last):
            self._pieces.append(piece)
            self._show(piece)


class _Interruption(transformers.StoppingCriteria):
    """Ctrl-C stops after the token in hand, which keeps the cache whole. A second one stops at once."""

    is_asked = False

    def __call__(self, input_ids: Tensor, scores: Tensor, **_: object) -> torch.BoolTensor:
        return cast(torch.BoolTensor, input_ids.new_full((1,), self.is_asked, dtype=torch.bool))

    @contextmanager
    def listening(self) -> Iterator[_Interruption]:
        previous = signal.signal(signal.SIGINT, self._on_signal)
        try:
            yield self
        finally:
            signal.signal(signal.SIGINT, previous)

    def _on_signal(self, *_: object) -> None:
        if self.is_asked:
            raise KeyboardInterrupt
        self.is_asked = True
