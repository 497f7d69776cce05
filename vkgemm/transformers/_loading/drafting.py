"""`load`'s `draft`: what it names is checked before any weights load, and loads after the model's."""

import logging
import os
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

import vkgemm as vg
from vkgemm._backend import quote
from vkgemm._checkpoints.gguf_head import OWN_TENSORS, HeadFile
from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers._generation.drafts.drafts import Drafts
from vkgemm.transformers._generation.drafts.lookup import MOST_WORDS
from vkgemm.transformers._generation.drafts.models import Head, SmallModel
from vkgemm.transformers._generation.install import install_forward
from vkgemm.transformers._loading.configs import read_config
from vkgemm.transformers._loading.host_weights import plain_tensor
from vkgemm.transformers._loading.memory_budget import Budget, sizes_in
from vkgemm.transformers._loading.models import check_tensors, empty_model, load_model
from vkgemm.transformers._loading.options import Options
from vkgemm.transformers._loading.sources import Source, open_source
from vkgemm.transformers._loading.tokenizers import read_tokenizer
from vkgemm.transformers._state.cache import adopt, new_cache
from vkgemm.transformers._state.store import DEFAULT_FORMAT

Draft = str | os.PathLike[str] | None

MOST_OTHER_WORDS = 128  # that only one of two vocabularies may have, after those that they share


class Helper(NamedTuple):
    """A head or a smaller model, still unread."""

    source: Source
    config: PreTrainedConfig
    nbytes: int


def helper_for(
    draft: Draft,
    source: Source,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    format: str | None,
    asked: Options,
) -> Helper | None:
    """None if `draft` names no weights."""
    if not isinstance(draft, str | os.PathLike | None) or draft == "":
        raise ValueError(f'load: draft must be "auto", "lookup", "mtp", None or a model\'s name, not {draft!r}')
    if draft not in ("auto", None) and (obstacle := obstacle_to_drafts(config)):
        raise vg.UnsupportedError(f"load: draft={os.fspath(draft or '')!r} cannot apply, since {obstacle}")
    if draft is None or draft == "lookup":
        return None
    if draft not in ("auto", "mtp"):
        small = open_source(os.fspath(draft), asked.hub, trusts_code=asked.trust_remote_code)
        return _small_model(small, tokenizer, format)
    try:
        return _head(source)
    except ValueError as error:
        if draft == "mtp":
            raise vg.UnsupportedError(f'load: draft="mtp" cannot apply: {error}') from None
        logging.getLogger("vkgemm").debug("drafts come from the context: %s", error)
        return None


def obstacle_to_drafts(config: PreTrainedConfig) -> str | None:
    if config.is_encoder_decoder:
        return "the model has an encoder"
    return "its vocabulary is too large" if getattr(config.get_text_config(), "vocab_size", 0) > MOST_WORDS else None


def _head(source: Source) -> Helper:
    if source.gguf is None or (file := HeadFile.of(source.gguf)) is None:
        raise ValueError(f"{source.name!r} is not a GGUF file with a multi-token head")
    source = replace(source, gguf=file)
    config = read_config(source)
    check_tensors(source, config)
    width = config.hidden_size
    if [file.own(each).shape for each in OWN_TENSORS] != [(width,), (width,), (width, 2 * width)]:
        raise ValueError(f"the tensors of its head do not suit a width of {width}")
    return Helper(source, config, sum(each.nbytes for each in (*file.values(), *map(file.own, OWN_TENSORS))))


def _small_model(source: Source, tokenizer: PreTrainedTokenizerBase, format: str | None) -> Helper:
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
    return Helper(source, config, sum(sizes))


def _words_of(tokenizer: PreTrainedTokenizerBase) -> list[str | None]:
    """By id. Added tokens are left out, since sizes of one family differ in those, and a GGUF file pads with more."""
    added = tokenizer.added_tokens_decoder
    words = {id: word for word, id in tokenizer.get_vocab().items() if id not in added and not word.startswith("[PAD")}
    return [words.get(id) for id in range(max(words, default=-1) + 1)]


def load_drafts(helper: Helper | None, model: PreTrainedModel, format: str | None, budget: Budget) -> Drafts:
    """A helper goes to the model's first device, within what `budget` has left there."""
    if helper is None:
        return Drafts(None)
    (source, config, _), device = helper, model.device
    budget = budget._replace(limits={device: budget.limits.get(device)}, keeps_room=False)
    is_head = isinstance(source.gguf, HeadFile)
    loaded = load_model(
        source, config, GenerationConfig(), format, budget, Options(dtype=model.dtype if is_head else None)
    )
    install_forward(loaded, DEFAULT_FORMAT)
    if not isinstance(file := source.gguf, HeadFile):
        words = (cast(torch.nn.Embedding, each.get_input_embeddings()).num_embeddings for each in (model, loaded))
        return Drafts(SmallModel(loaded, min(words)))
    norms = [plain_tensor(file.own(name)).to(device) for name in OWN_TENSORS[:2]]
    projection = QuantizedTensor.over(vg.asarray(file.own("eh_proj"), device=device_at(index_of(device))), model.dtype)
    return Drafts(Head(cast(PreTrainedModel, loaded.base_model), norms[0], norms[1], projection, config.rms_norm_eps))
