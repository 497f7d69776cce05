"""What guesses a sequence's next tokens."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from torch import Tensor


class Drafter(ABC):
    """It serves one answer. Its guesses decide only the speed, never the answer."""

    guesses_freely = False  # if so, `guess` shows how it would have fared, and no drafts are spent on finding out
    token_cost = 0.0  # of drafting one, in the model's plain steps, until that has been timed
    hidden: list[Tensor] | None = None  # gains the model's last hidden states `[1, tokens, width]`, if it needs them

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens  # the sequence so far

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens

    def situation(self) -> Hashable | None:
        """Drafts in like situations are accepted about as often. None if it has none to offer now."""
        return ()

    def guess(self) -> int | None:
        """Of the next token, on the host."""
        return None

    @abstractmethod
    def draft(self, count: int, like: Tensor) -> Tensor:
        """The next tokens `[1, count]`, on the device of `like`."""

    def finish(self) -> None:  # noqa: B027
        """Comes when it is needed no more, and nothing has failed."""
