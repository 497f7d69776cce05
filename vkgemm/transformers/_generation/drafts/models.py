"""Drafts from a smaller model, or from a model's own multi-token head."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

import vkgemm as vg
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.torch._fused.norms import rms_norm
from vkgemm.transformers._generation.drafts.drafter import Drafter
from vkgemm.transformers._generation.prefixes import common_length
from vkgemm.transformers._state.cache import adopt, croppable_to, new_cache

MOST_BEHIND = 2048  # tokens whose hidden states wait for the head. It never sees earlier ones


class _Stepping(Drafter):
    """It reads the tokens that it lacks, drafts a step at a time, and then takes its drafts back."""

    def __init__(self, tokens: list[int], cache: DynamicCache) -> None:
        super().__init__(tokens)
        self._cache = cache

    @abstractmethod
    def _catch_up(self, like: Tensor) -> Tensor:
        """The logits `[1, 1, words]` of the next token."""

    @abstractmethod
    def _step(self, token: Tensor) -> Tensor:
        """The same after one more token `[1, 1]`."""

    def draft(self, count: int, like: Tensor) -> Tensor:
        drafts = [run_cached(_likeliest, self._catch_up(like))]
        for each in adopt(self._cache).values() if count > 1 else ():
            each.save()
        while len(drafts) < count:
            drafts.append(run_cached(_likeliest, self._step(drafts[-1])))
        if count > 1:
            self._cache.crop(1 - count)
        return torch.cat(drafts, 1).to(like.device)


def _likeliest(logits: Tensor) -> Tensor:
    return as_tensor(vg.argmax(as_array(logits)).astype(vg.int64))


@dataclass
class SmallModel:
    model: PreTrainedModel
    words: int  # those that both models have
    # The last call's cache, with its tokens. A conversation's next turn starts with most of them.
    kept: list[tuple[DynamicCache, list[int]]] = field(default_factory=list, repr=False)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"kept": []}


class FromSmallModel(_Stepping):
    token_cost = 0.2

    def __init__(self, tokens: list[int], small: SmallModel) -> None:
        cache, held = small.kept.pop() if small.kept else (new_cache(small.model), [])
        common = common_length(held, tokens)
        self._small, self._held = small, croppable_to(cache, common) if common else 0
        if 0 < self._held < len(held):
            cache.crop(self._held - len(held))
        super().__init__(tokens, cache if self._held else new_cache(small.model))

    def situation(self) -> tuple[()] | None:
        """None near the end of its own positions, if it has fewer than the model."""
        most = getattr(self._small.model.config.get_text_config(), "max_position_embeddings", None)
        return () if most is None or len(self.tokens) + 16 < most else None

    def _catch_up(self, like: Tensor) -> Tensor:
        lacking, self._held = self.tokens[self._held :], len(self.tokens)
        last = self._small.words - 1
        return self._step(like.new_tensor([[min(each, last) for each in lacking]], device=self._small.model.device))

    def _step(self, token: Tensor) -> Tensor:
        logits: Tensor = self._small.model(token, cache=self._cache, use_cache=True, logits_to_keep=1).logits
        return logits[:, -1:, : self._small.words]

    def finish(self) -> None:
        self._small.kept[:] = [(self._cache, self.tokens[: self._held])]


class Head(NamedTuple):
    """From a token's embedding and the hidden state before it, one more layer gives the state that follows."""

    layer: PreTrainedModel  # a base model of one layer, with the head's last norm
    embedding_norm: Tensor
    hidden_norm: Tensor
    projection: Tensor  # `[width, 2 * width]`, of the two side by side
    eps: float


class FromHead(_Stepping):
    token_cost = 0.12

    def __init__(self, tokens: list[int], model: PreTrainedModel, head: Head) -> None:
        super().__init__(tokens, new_cache(head.layer))
        self._head, self._state = head, torch.empty(0)
        self._embed, self._read_out = model.get_input_embeddings(), cast(torch.nn.Module, model.get_output_embeddings())
        self.hidden: list[Tensor] = []  # of the tokens that the head has not read, up to the last but one

    def extend(self, tokens: Sequence[int]) -> None:
        super().extend(tokens)
        if len(self.hidden) > 2 * MOST_BEHIND:
            self.hidden[:] = [self._waiting()]

    def situation(self) -> tuple[()] | None:
        return () if self.hidden else None

    def _waiting(self) -> Tensor:
        hidden = self.hidden[0] if len(self.hidden) == 1 else torch.cat(self.hidden, 1)
        if hidden.shape[1] > MOST_BEHIND:  # what it has read no longer leads up to these
            self._cache = new_cache(self._head.layer)
        return hidden[:, -MOST_BEHIND:]

    def _catch_up(self, like: Tensor) -> Tensor:
        self._state = self._waiting()
        self.hidden.clear()
        return self._step(like.new_tensor([self.tokens[-self._state.shape[1] :]]))

    def _step(self, token: Tensor) -> Tensor:
        layer, embedding_norm, hidden_norm, projection, eps = self._head
        embedded, hidden = (each.to(projection.device) for each in (self._embed(token), self._state))
        both = run_cached(_normed_side_by_side, embedded, embedding_norm, hidden, hidden_norm, eps)
        output = layer(inputs_embeds=torch.nn.functional.linear(both, projection), cache=self._cache, use_cache=True)
        self._state = output.last_hidden_state[:, -1:]
        return cast(Tensor, self._read_out(self._state))


def _normed_side_by_side(one: Tensor, weight: Tensor, other: Tensor, other_weight: Tensor, eps: float) -> Tensor:
    return torch.cat([rms_norm(one, weight, eps, one.dtype), rms_norm(other, other_weight, eps, one.dtype)], -1)
