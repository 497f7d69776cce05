"""The marks that set a model's reasoning and tool calls apart from its answer. transformers' parser follows them."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from vkgemm.transformers._generation.tool_calls import Syntax

_TAIL = 32  # of a prompt's tokens, which hold any mark that ends it


class Markup(NamedTuple):
    sign: str  # a vocabulary or a chat template that has it uses this markup
    opener: str
    closer: str
    lead_in: str = ""  # between the closer and the answer
    stray: str = ""  # a pattern of the marks that may stand outside reasoning, and are no part of an answer


MARKUPS = (
    Markup("<think>", "<think>\n", "\n</think>\n\n"),
    Markup("[THINK]", "[THINK]", "[/THINK]", stray=r"\[/?THINK\]"),
    Markup("<|channel>", "<|channel>thought\n", "<channel|>", stray=r"<\|channel>\w*\n?|<channel\|>"),
    Markup(
        "<|channel|>",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        lead_in="<|start|>assistant<|channel|>final<|message|>",
        stray=r"<\|start\|>\w*|<\|channel\|>(?!\w+ to=functions\.)[^<]*<\|message\|>|<\|(?:end|message)\|>",
    ),
)


class Piece(NamedTuple):
    text: str
    is_reasoning: bool
    is_call: bool = False  # all that stood between a call's opener and its closer


class Reasoning:
    """`is_wanted` overrules the chat template's own choice of whether the model reasons. `syntax` is for tools."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, is_wanted: bool | None = None, syntax: Syntax | None = None
    ) -> None:
        self._tokenizer, self._is_wanted, self.syntax = tokenizer, is_wanted, syntax
        template = str(tokenizer.chat_template or "")
        added = tokenizer.get_added_vocab() if template else {}
        known = (each for each in MARKUPS if each.sign in added or each.sign in template)
        self.markup = markup = next(known, None)
        switch = re.search(r"enable_thinking|\bthinking(?= is defined)", template)
        if is_wanted and not (markup or switch):
            raise ValueError("reasoning cannot be turned on, since this model has no marks for it that vkgemm knows")
        self.variables = {switch[0]: is_wanted} if switch and is_wanted is not None else {}  # for the template
        self._marks = self._encode(markup.opener + markup.closer + markup.lead_in) if markup else []
        self._marks += self._encode(syntax.marks) if syntax else []
        self.is_hidden = functools.cache(self._is_hidden)

    def _is_hidden(self, token: int) -> bool:
        """Special tokens are no part of a response, but for the marks, which the splitter needs."""
        decode = self._tokenizer.decode
        return token not in self._marks and decode([token], skip_special_tokens=True) != decode([token])

    def opening_after(self, prompt: list[int]) -> list[int]:
        """The tokens that settle the choice, which many templates leave to the model or make for it."""
        if (markup := self.markup) is None or self._is_wanted is None:
            return []
        is_open = self._ends_with(prompt, markup.opener)
        if self._is_wanted:
            return [] if is_open else self._encode(markup.opener)
        if self._ends_with(prompt, markup.closer):
            return []
        return self._encode(markup.opener * (not is_open) + markup.closer + markup.lead_in)

    def ahead_of(self, prompt: list[int]) -> tuple[Markup, bool] | None:
        """The marks of the reasoning that may follow, and whether it has begun. None if none can."""
        if (markup := self.markup) is None or self._ends_with(prompt, markup.closer + markup.lead_in):
            return None
        return markup, self._ends_with(prompt, markup.opener)

    def splitter_after(self, prompt: list[int]) -> "Splitter":
        fields: dict[str, dict[str, str]] = {"content": {}}
        if syntax := self.syntax:
            fields["call"] = {"open_pattern": syntax.opening or rf"\s*{re.escape(syntax.opener)}"}
            fields["call"] |= {"close_pattern": rf"{re.escape(syntax.closer)}\s*"} if syntax.closer else {}
        if (markup := self.markup) is None:
            return Splitter(self._tokenizer, fields, "")
        opener, closer = (rf"\s*{re.escape(each.strip())}\s*" for each in (markup.opener, markup.closer))
        # Reasoning comes first, so an answer may quote its opener.
        fields["reasoning"] = {"open_pattern": rf"\A{opener}", "close_pattern": closer}
        fields["content"] = {"close_pattern": markup.stray} if markup.stray else {}
        return Splitter(self._tokenizer, fields, markup.opener * self._ends_with(prompt, markup.opener))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _ends_with(self, prompt: list[int], mark: str) -> bool:
        return str(self._tokenizer.decode(prompt[-_TAIL:])).rstrip().endswith(mark.strip())


class Splitter:
    """Takes a response's text as it comes, and holds back what may be the start of a mark."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, fields: dict[str, dict[str, str]], prefix: str) -> None:
        self._parser = tokenizer.get_response_parser({"start_anchor_pattern": r"\A", "fields": fields}, prefix=prefix)

    def pieces(self, text: str, is_last: bool) -> Iterator[Piece]:
        for event in self._parser.feed(text) + (self._parser.finalize()[1] if is_last else []):
            if event["field"] == "call" and event["type"] == "region_close":
                yield Piece(event["value"], False, is_call=True)
            elif event["field"] != "call" and event["type"] == "region_chunk":
                yield Piece(event["text"], event["field"] == "reasoning")
