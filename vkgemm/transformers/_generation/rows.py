"""The tokens of a call of `generate`, and the criteria that end its rows."""

import sys
from typing import cast

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

import vkgemm as vg
from vkgemm._backend import defer, next_power_of_two
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.torch._dispatch.dispatch_cache import run_cached

LEAST_ROOM = 256  # tokens in a row


class Rows:
    """Each row's tokens so far, and whether it goes on."""

    def __init__(self, prompt: Tensor, criteria: StoppingCriteriaList, pad: int | None) -> None:
        self._buffer, self.length = prompt, prompt.shape[1]  # the first token moves them to a buffer with room
        self.newest, self.unfinished = prompt[:, -1:], prompt.new_ones((len(prompt), 1), dtype=torch.bool)
        self._pad = pad if any(hasattr(each, "eos_token_id") for each in criteria) else None
        self._ends: list[int] = []
        self._limit: MaxLengthCriteria | None = None  # which the stop check applies
        self._max_length = criteria.max_length or sys.maxsize
        self._others = StoppingCriteriaList()
        for each in criteria:
            if type(each) is EosTokenCriteria:
                self._ends += each.eos_token_id.flatten().tolist()
            elif type(each) is MaxLengthCriteria and each.max_length == criteria.max_length:
                self._limit = each
            else:
                self._others.append(each)
        self._end_ids = prompt.new_tensor(self._ends or [-1])

    @property
    def has_others(self) -> bool:
        """Whether a criterion runs as code of its own."""
        return bool(self._others)

    @property
    def room(self) -> int:
        """How many more tokens the rows may have."""
        return self._max_length - self.length

    def ids(self) -> Tensor:
        return self._buffer[:, : self.length].contiguous()

    def append(self, tokens: Tensor, scores: list[Tensor] | None) -> None:
        """Adds tokens `[batch]`, or padding in the rows that have ended."""
        self._make_room(1)
        column = self._buffer[:, self.length]
        self.newest = run_cached(_append, tokens, column, self.unfinished, self._pad, self._end_ids)
        self._advance(scores)

    def write_ahead(self, tokens: Tensor) -> Tensor:
        """Puts one row's next tokens in their places, where they do not count yet. Gives them as they lie there."""
        self._make_room(len(tokens))
        return self._buffer[0, self.length : self.length + len(tokens)].copy_(tokens)

    def accept(self, token: int, scores: list[Tensor] | None) -> bool:
        """Counts the first of those, which the host has read. Says whether it ends the row."""
        self.newest = self._buffer[:, self.length : self.length + 1]
        self._advance(scores)
        return token in self._ends or not self.room or (self.has_others and not self.unfinished.item())

    def _make_room(self, count: int) -> None:
        if self.length + count > self._buffer.shape[1]:
            room = max(next_power_of_two(self.length + count), LEAST_ROOM)
            held, self._buffer = self._buffer, self._buffer.new_empty(len(self._buffer), room)
            self._buffer[:, : self.length] = held[:, : self.length]

    def _advance(self, scores: list[Tensor] | None) -> None:
        self.length += 1
        if self._limit and self.length - 1 == self._limit.max_position_embeddings:
            self._limit(cast(torch.LongTensor, self.ids()), None)  # for its warning
        if self._others:
            is_done = self._others(self.ids(), None if scores is None else tuple(scores))
            self.unfinished[:, 0].masked_fill_(is_done, False)


def _append(tokens: Tensor, column: Tensor, unfinished: Tensor, pad: int | None, ends: Tensor) -> Tensor:
    """Writes the column, marks the rows that end with it, and gives its tokens as `[batch, 1]`."""
    goes_on, chosen = as_array(unfinished), defer(as_array(tokens)[:, None]).astype(vg.int64)
    newest = (chosen if pad is None else vg.where(defer(goes_on), chosen, pad)).evaluate()
    as_array(column)[...] = newest[:, 0]
    is_end = defer(newest) == defer(as_array(ends))
    if len(ends) > 1:
        is_end = defer(is_end.evaluate().any(1, keepdims=True))
    (defer(goes_on) & ~is_end).call(goes_on).run()
    return as_tensor(newest)
