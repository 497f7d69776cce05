"""Reads an answer's tokens as they come, into reasoning, text and calls of tools."""

import secrets
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from vkgemm.transformers._api.errors import ApiError
from vkgemm.transformers._api.prompts import Ask
from vkgemm.transformers._generation.reasoning import Piece
from vkgemm.transformers._generation.tool_calls import read_calls
from vkgemm.transformers._serving.requests import Output

LOOK_BACK = 8  # of a prompt's tokens, which decide whether a completion starts with a space
BROKEN = "\ufffd"
ID_LENGTH = 9  # letters and digits, as Mistral's templates demand

Finish = Literal["stop", "length", "tool_calls"]
Odds = list[tuple[int, float]]  # of the drawn token, and then of the likeliest


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str


@dataclass
class Delta:
    """What an answer has gained."""

    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    odds: list[Odds] = field(default_factory=list)
    finish: Finish | None = None

    def add(self, other: "Delta") -> None:
        self.reasoning += other.reasoning
        self.text += other.text
        self.calls += other.calls
        self.odds += other.odds
        self.finish = other.finish


class Answer:
    def __init__(self, ask: Ask, tokenizer: PreTrainedTokenizerBase) -> None:
        self.ask, self._backend, self.whole = ask, tokenizer.backend_tokenizer, Delta()
        self.tokens = self.reasoning_tokens = self.cached = 0
        prompt, reasoning = ask.request.tokens, ask.reasoning
        self._start_after([] if reasoning else prompt)
        self._splitter = reasoning and reasoning.splitter_after(prompt)
        self._held = ""  # text that may be the start of a stop string

    def _start_after(self, tokens: list[int]) -> None:
        """A stream would give the text before it again, if that ended in a broken character."""
        skips, ends = not self.ask.reasoning, (tokens[-count:] for count in range(LOOK_BACK, 0, -1))
        whole = (each for each in ends if not self._backend.decode(each, skips).endswith(BROKEN))
        self._stream = DecodeStream(next(whole, []), skip_special_tokens=skips)

    def _text_of(self, token: int) -> str:
        try:
            return self._stream.step(self._backend, token) or ""
        except Exception:  # tokenizers' own class. A wrong byte spoils the bytes before it, which have been sent
            self._start_after([token])
            return BROKEN + (self._stream.step(self._backend, token) or "")

    def read(self, outputs: Iterable[Output]) -> Delta:
        """It may finish before the engine has."""
        delta = Delta()
        for output in outputs:
            if output.token is None:
                raise ApiError(output.error, status=500)
            self.tokens, self.cached = self.tokens + 1, output.cached
            delta.odds += [output.logprobs] if output.logprobs and output.finish != "stop" else []
            reasoned = len(delta.reasoning)
            for piece in self._pieces(output.token, output.finish is not None):
                if not delta.finish:
                    self._take(piece, delta, is_cut=output.finish == "length")
            self.reasoning_tokens += len(delta.reasoning) > reasoned
            if output.finish and not delta.finish:
                delta.text += self._held
                has_calls = self.whole.calls or delta.calls
                delta.finish = "length" if output.finish == "length" else "tool_calls" if has_calls else "stop"
            if delta.finish:
                break
        self.whole.add(delta)
        return delta

    def _pieces(self, token: int, is_last: bool) -> Iterator[Piece]:
        reasoning = self.ask.reasoning
        is_hidden = token in self.ask.request.ends or (reasoning and reasoning.is_hidden(token))
        text = "" if is_hidden else self._text_of(token)
        return self._splitter.pieces(text, is_last) if self._splitter else iter([Piece(text, False)])

    def _take(self, piece: Piece, delta: Delta, is_cut: bool) -> None:
        if piece.is_reasoning:
            delta.reasoning += piece.text
        elif not (piece.is_call and self.ask.reasoning and (syntax := self.ask.reasoning.syntax)):
            self._take_text(piece.text, delta)
        elif calls := read_calls(syntax, piece.text, self.ask.tools):
            # A call whose closer never came may lack arguments, or the end of one.
            calls = [] if is_cut and syntax.argument else calls[: None if self.ask.is_parallel else 1]
            delta.calls += [ToolCall(_new_id(), *each) for each in calls]
            delta.finish = "tool_calls" if calls and not self.ask.is_parallel else None
        elif not is_cut:  # the model wrote something else than a call
            self._take_text(piece.text, delta)

    def _take_text(self, text: str, delta: Delta) -> None:
        text, stops = self._held + text, self.ask.stops
        if found := [at for each in stops if (at := text.find(each)) >= 0]:
            delta.text, delta.finish = delta.text + text[: min(found)], "stop"
            return
        sure = min((_start_of(each, text) for each in stops), default=len(text))
        delta.text, self._held = delta.text + text[:sure], text[sure:]


def _start_of(stop: str, text: str) -> int:
    """Where the longest end of the text begins that is a start of the stop."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
