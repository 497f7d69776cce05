"""`load`'s `draft`: what it names is checked before any weights load, and loads after the model's."""

import logging
import os
from typing import NamedTuple, cast

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

import vkgemm as vg
from vkgemm._backend import quote
from vkgemm.transformers._generation.drafts.drafts import Drafts
from vkgemm.transformers._generation.drafts.lookup import MOST_WORDS
from vkgemm.transformers._generation.drafts.models import SmallModel
from vkgemm.transformers._generation.install import install_forward
from vkgemm.transformers._loading.configs import read_config
from vkgemm.transformers._loading.heads import StoredHead, head_in
from vkgemm.transformers._loading.memory_budget import Budget, sizes_in
from vkgemm.transformers._loading.models import Weights, empty_model, load_model, open_weights
from vkgemm.transformers._loading.options import Options
from vkgemm.transformers._loading.sources import Source, open_source
from vkgemm.transformers._loading.tokenizers import read_tokenizer
from vkgemm.transformers._state.cache import adopt, new_cache
from vkgemm.transformers._state.store import DEFAULT_FORMAT

Draft = str | os.PathLike[str] | None

MOST_OTHER_WORDS = 128  # that only one of two vocabularies may have, after those that they share


class StoredModel(NamedTuple):
    """A smaller model, still unread."""

    source: Source
    config: PreTrainedConfig
    nbytes: int

    def load(self, model: PreTrainedModel, format: str | None, budget: Budget) -> SmallModel:
        source, config, _ = self
        weights = open_weights(source, config, format, budget, Options())
        loaded = load_model(source, weights, config, GenerationConfig(), format, budget, Options())
        install_forward(loaded, DEFAULT_FORMAT)
        words = (cast(torch.nn.Embedding, each.get_input_embeddings()).num_embeddings for each in (model, loaded))
        return SmallModel(loaded, min(words))


def small_model_for(
    draft: Draft, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, format: str | None, asked: Options
) -> StoredModel | None:
    """None if `draft` names no model. It needs no weights, so its refusals come before a download."""
    if not isinstance(draft, str | os.PathLike | None) or draft == "":
        raise ValueError(f'load: draft must be "auto", "lookup", "mtp", None or a model\'s name, not {draft!r}')
    if draft not in ("auto", None) and (obstacle := obstacle_to_drafts(config)):
        raise vg.UnsupportedError(f"load: draft={os.fspath(draft or '')!r} cannot apply, since {obstacle}")
    if draft is None or draft in ("auto", "lookup", "mtp"):
        return None
    return _small_model(
        open_source(os.fspath(draft), asked.hub, trusts_code=asked.trust_remote_code), tokenizer, format
    )


def head_for(
    draft: Draft, source: Source, weights: Weights, config: PreTrainedConfig, format: str | None
) -> StoredHead | None:
    try:
        return head_in(source, weights.tensors, config, format) if draft in ("auto", "mtp") else None
    except ValueError as error:
        if draft == "mtp":
            raise vg.UnsupportedError(f'load: draft="mtp" cannot apply: {error}') from None
        logging.getLogger("vkgemm").debug("drafts come from the context: %s", error)
        return None


def obstacle_to_drafts(config: PreTrainedConfig) -> str | None:
    if config.is_encoder_decoder:
        return "the model has an encoder"
    return "its vocabulary is too large" if getattr(config.get_text_config(), "vocab_size", 0) > MOST_WORDS else None


def _small_model(source: Source, tokenizer: PreTrainedTokenizerBase, format: str | None) -> StoredModel:
    config = read_config(source)
    ours, theirs = (_words_of(each) for each in (tokenizer, read_tokenizer(source)))
    refusal = f"load: the draft model {source.name!r} has another vocabulary"
    if abs(len(ours) - len(theirs)) > MOST_OTHER_WORDS:
        raise ValueError(f"{refusal}: {len(theirs):,} tokens, where the model has {len(ours):,}")
    for id, (word, other) in enumerate(zip(ours, theirs, strict=False)):
        if word != other:
            raise ValueError(f"{refusal}: its token {id} is {quote(other)}, where the model has {quote(word)}")
    empty = empty_model(config, None, source.trusts_code)
    if config.is_encoder_decoder or not adopt(new_cache(empty)):
        raise vg.UnsupportedError(f"load: the draft model {source.name!r} has a cache that cannot drop its drafts")
    sizes = (
        sizes_in(empty, format or "F16").values() if source.gguf is None else (e.nbytes for e in source.gguf.values())
    )
    return StoredModel(source, config, sum(sizes))


def _words_of(tokenizer: PreTrainedTokenizerBase) -> list[str | None]:
    """By id. Added tokens are left out, since sizes of one family differ in those, and a GGUF file pads with more."""
    added = tokenizer.added_tokens_decoder
    words = {id: word for word, id in tokenizer.get_vocab().items() if id not in added and not word.startswith("[PAD")}
    return [words.get(id) for id in range(max(words, default=-1) + 1)]


def load_drafts(
    helper: StoredHead | StoredModel | None, model: PreTrainedModel, format: str | None, budget: Budget
) -> Drafts:
    """A helper goes to the model's first device, within what `budget` has left there."""
    budget = budget._replace(limits={model.device: budget.limits.get(model.device)}, keeps_room=False)
    return Drafts(None if helper is None else helper.load(model, format, budget))
