"""A request while the engine works on it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from vkgemm.transformers._serving.requests import Request


class Matcher(Protocol):
    """What the engine needs of llguidance's."""

    def consume_token(self, token: int, /) -> bool: ...

    def is_error(self) -> bool: ...

    def get_error(self) -> str: ...


class Grammars(Protocol):
    def matcher_for(self, grammar: str, /) -> Matcher: ...

    def masks_of(self, matchers: list[Matcher], /) -> NDArray[np.uint8]:
        """A row for each, with a bit for each token that may come next."""


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, and the answer so far
    matcher: Matcher | None = None
    counts: Counter[int] = field(default_factory=Counter)  # of the answer's tokens
    cached: int = 0
    is_done: bool = False
    computed: int = 0  # tokens that have been in a step
    drawn_row: int | None = None  # that has its next token, which the host has not read
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its whole pages
    published: int = 0  # of those, for others to share
    row: int = 0  # of its recurrent states
    stops: frozenset[int] = frozenset()  # the lengths at which those are saved

    @property
    def answered(self) -> int:
        return len(self.tokens) - len(self.request.tokens)

    @property
    def unread(self) -> int:
        """The tokens that it has for its next steps. The last of an answer needs none."""
        has_next = self.drawn_row is not None and self.answered + 1 < self.request.max_tokens
        return len(self.tokens) - self.computed + has_next
