"""Drafts from the context: what followed the last time that its newest tokens came."""

import sys
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from torch import Tensor

from vkgemm.transformers._generation.drafts.drafter import Drafter

MATCH_LENGTHS = (2, 4, 8)
MOST_SEARCHED = 1 << 17  # of the last tokens, so that a step's time does not grow with the context
MOST_WORDS = sys.maxunicode + 1


class _Match(NamedTuple):
    length: int
    end: int  # where the tokens that followed it begin


class Lookup(Drafter):
    guesses_freely = True

    def __init__(self, tokens: list[int]) -> None:
        super().__init__(tokens)
        self._text = ""  # a character for each token, which Python searches quickly
        self._match: _Match | None = None
        self._search(tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        super().extend(tokens)
        self._search(tokens)

    def _search(self, new: Sequence[int]) -> None:
        self._text += "".join(map(chr, new[-MOST_SEARCHED:]))
        if len(self._text) > 2 * MOST_SEARCHED:
            self._text = self._text[-MOST_SEARCHED:]
        self._match, end = None, len(self._text) - 1
        for length in MATCH_LENGTHS:
            if length > end or (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                break
            self._match = _Match(length, end := start + length)

    def situation(self) -> int | None:
        return self._match.length if self._match else None

    def guess(self) -> int | None:
        return ord(self._text[self._match.end]) if self._match else None

    def draft(self, count: int, like: Tensor) -> Tensor:
        """A match that runs into the present is a pattern that repeats."""
        assert self._match
        following = self._text[self._match.end : self._match.end + count]
        return like.new_tensor([list(map(ord, islice(cycle(following), count)))])
