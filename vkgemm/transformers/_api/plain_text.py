"""Keeps what a user or a tool wrote as text, even where it spells one of the model's control tokens."""

import secrets
from itertools import pairwise

from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerBase


class PlainText:
    """A seam goes into each such spelling. It passes through the chat template, and no token reaches across it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self.seam = tokenizer, secrets.token_hex(8)
        added = tokenizer.added_tokens_decoder.values()
        self._controls = [each.content for each in added if each.special and len(each.content) > 1]
        self._finder = Tokenizer(WordLevel({"": 0}, unk_token=""))
        self._finder.add_special_tokens(self._controls)

    def with_seams(self, text: str, seam: str) -> str:
        found = self._finder.encode(text)
        cuts = [start + 1 for token, (start, _) in zip(found.ids, found.offsets, strict=True) if token]
        return seam.join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))

    def encode(self, text: str) -> list[int]:
        first, *rest = text.split(self.seam)
        # Some tokenizers put a space before a text, so each further part is made to follow a token.
        parts = [first, *(self._controls[0] + each for each in rest)]
        encoded = self._tokenizer(parts, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for place, each in enumerate(encoded) for token in each[bool(place) :]]
