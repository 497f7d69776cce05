"""Grammars that hold an answer to JSON or to calls of tools, after any reasoning. llguidance follows them."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from vkgemm.transformers._generation.reasoning import Markup
from vkgemm.transformers._generation.tool_calls import Schema, Syntax, Tools, is_bare, properties_of

MASK_THREADS = 4
_TEXT = r"/(.|\n)*/"
# With no bound on white space, a model that is unsure can write it for ever. This allows for indentation.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r"( |\n[ \t]{0,32})"}}


class Vocabulary:
    """It takes a second to make llguidance's, so that waits for the first grammar."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, ends: Sequence[int]) -> None:
        self._tokenizer, self._ends = tokenizer, list(ends)

    @cached_property
    def guided(self) -> LLTokenizer:
        return from_tokenizer(cast(PreTrainedTokenizerFast, self._tokenizer), eos_token=self._ends or None)

    @cached_property
    def special(self) -> dict[str, int]:
        """The tokens that no text matches, so that a grammar must name them."""
        added = self._tokenizer.get_added_vocab()
        return {text: token for text, token in added.items() if self.guided.is_special_token(token)}

    def matcher_for(self, grammar: str) -> LLMatcher:
        return LLMatcher(self.guided, grammar, log_level=0)

    def masks_of(self, matchers: Sequence[object]) -> NDArray[np.uint8]:
        masks = allocate_token_bitmask(len(matchers), self.guided.vocab_size)
        places = [(cast(LLMatcher, each), row) for row, each in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, places, masks)
        return masks.view(np.uint8)

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(MASK_THREADS)


class Wanted(NamedTuple):
    """An answer is text, or calls. Without `may_answer` it must be calls."""

    schema: Schema | None  # of the text
    may_answer: bool
    tools: Tools
    is_parallel: bool


def grammar_for(
    vocabulary: Vocabulary, wanted: Wanted, reasoning: tuple[Markup, bool] | None, syntax: Syntax | None
) -> str:
    """It raises `ValueError` for what llguidance cannot follow."""
    rules, markup = _Rules(vocabulary.special), reasoning and reasoning[0]
    lead_in, ways = rules.mark(markup.lead_in) if markup else "", []
    calls = rules.calls(syntax, wanted.tools, wanted.is_parallel) if syntax and wanted.tools else ""
    if syntax and calls:
        ways.append(f"{rules.mark(syntax.lead_in) if markup else ''} {calls}")
    if wanted.schema is not None and wanted.may_answer:
        ways.append(f"{lead_in} {rules.json(wanted.schema)}")
    elif syntax and wanted.may_answer:
        ways.append(f"{lead_in} {rules.text_or_calls(syntax, calls)}")
    start = f"({' | '.join(ways)})"
    if markup and reasoning:
        thought = rules.until(markup.closer.strip()) + rules.mark(markup.closer[len(markup.closer.rstrip()) :])
        opened = f"({rules.mark(markup.opener)} {thought})" + "?" * (not markup.lead_in)
        start = f"{thought if reasoning[1] else opened} {start}"
    grammar = "\n".join([f"start: {start}", *rules.lines])
    if error := LLMatcher.validate_grammar(grammar, vocabulary.guided):
        raise ValueError(" ".join(error.split("\n   ")[0].split())[:500])
    return grammar


class _Rules:
    """Each method gives an expression in Lark, and may add the rules that it names."""

    def __init__(self, special: dict[str, int]) -> None:
        self._special, self.lines = special, list[str]()

    def _named(self, body: str, options: str = "") -> str:
        self.lines.append(f"{(name := f'rule_{len(self.lines)}')}{options}: {body}")
        return name

    def _split(self, mark: str) -> list[str]:
        """Text, and then a special token and text in turn."""
        found = sorted((each for each in self._special if each in mark), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, found))})", mark) if found else [mark]

    def mark(self, mark: str) -> str:
        parts = enumerate(self._split(mark))
        return "".join(
            f" <[{self._special[each]}]> " if at % 2 else f" {json.dumps(each, ensure_ascii=False)} "
            for at, each in parts
            if each
        )

    def until(self, mark: str) -> str:
        """Any text, and then the mark."""
        first, *rest = self._split(mark)
        text = self._named(f"{_TEXT} {json.dumps(first, ensure_ascii=False)}", "[lazy]") if first else _TEXT
        return f" {text} {self.mark(''.join(rest))}"

    def json(self, schema: Schema) -> str:
        return self._named(f"%json {json.dumps({**schema, **_JSON_OPTIONS})}")

    def text_or_calls(self, syntax: Syntax, calls: str) -> str:
        if not syntax.opener:
            return r"/[^{\s](.|\n)*/"
        if syntax.opener not in self._special:
            raise ValueError(f"calls among text cannot be held to a grammar, since {syntax.opener} is no token")
        return _TEXT if syntax.lead_in else f"{_TEXT} ({calls})?"

    def calls(self, syntax: Syntax, tools: Tools, is_parallel: bool) -> str:
        before, after = syntax.call.split("ARGUMENTS")
        each = (
            f"{self.mark(before.replace('NAME', name))} {self._arguments(syntax, schema)} {self.mark(after)}"
            for name, schema in tools.items()
        )
        call = self._named(" | ".join(each))
        more = f"({self.mark(syntax.between)} {call})*" if is_parallel and syntax.between is not None else ""
        return f"{self.mark(syntax.opener)} {call} {more} {self.mark(syntax.closer)}"

    def _arguments(self, syntax: Syntax, parameters: Schema) -> str:
        if not syntax.argument:
            return self.json({"type": "object", **parameters})
        listed = parameters.get("required")
        required = listed if isinstance(listed, list) else []
        shared = {name: parameters[name] for name in ("$defs", "definitions") if name in parameters}
        # From the last argument back: what may follow an earlier one, and what may come first.
        following, first = "", ""
        for key, schema in reversed(properties_of(parameters).items()):
            argument = self._named(self._argument(syntax, key, schema, shared))
            with_comma = f"({self.mark(syntax.comma)} {argument})" + "?" * (key not in required)
            here = f"{argument} {following}"
            first = self._named(here if key in required else f"{here} | {first}" if first else f"({here})?")
            following = self._named(f"{with_comma} {following}")
        return first

    def _argument(self, syntax: Syntax, key: str, schema: Schema, shared: Schema) -> str:
        before, after = syntax.argument.split("VALUE")
        before, quote = before.replace("KEY", key), syntax.quote
        if not is_bare(schema):
            return f"{self.mark(before)} {self.json({**schema, **shared})} {self.mark(after)}"
        if isinstance(listed := schema.get("enum"), list):
            return " | ".join(self.mark(f"{before}{quote}{each}{quote}{after}") for each in listed)
        return f"{self.mark(before + quote)} {self.until(quote + after)}"
