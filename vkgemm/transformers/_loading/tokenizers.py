"""The tokenizer of a GGUF file, a folder or a hub name."""

import os

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from vkgemm._backend import quote
from vkgemm._checkpoints.gguf_tokenizer import build_tokenizer
from vkgemm.transformers._loading.sources import Source, open_source

REMEDY = "`tokenizer=` can name a Hugging Face one"


def tokenizer_of(name: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    """The tokenizer that `load` gives for this name, with no options."""
    return read_tokenizer(open_source(os.fspath(name)))


def read_tokenizer(source: Source) -> PreTrainedTokenizerBase:
    if source.gguf is not None:
        return build_tokenizer(source.gguf.metadata, REMEDY)
    try:
        tokenizer: PreTrainedTokenizerBase = source.read_with(AutoTokenizer.from_pretrained)
    except ValueError as error:
        raise ValueError(f"{source.name!r} holds no usable tokenizer ({quote(str(error))}); {REMEDY}") from error
    # Where the files are missing, transformers makes a tokenizer with no words, and says nothing.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 1:
        raise ValueError(f"{source.name!r} holds no usable tokenizer (its vocabulary is missing); {REMEDY}")
    return tokenizer
