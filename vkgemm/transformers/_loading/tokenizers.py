"""The tokenizer of a GGUF file, a folder or a hub name."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import jinja2
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from vkgemm._backend import quote
from vkgemm._checkpoints.gguf_tokenizer import build_tokenizer
from vkgemm.transformers._loading.sources import Source, open_source

REMEDY = "`tokenizer=` can name a Hugging Face one"
_AS_PARTS = (
    "{%- set as_parts = namespace(messages=[]) -%}{%- for each in messages -%}"
    "{%- set content = [{'type': 'text', 'text': each.content}] if each.content is string else each.content -%}"
    "{%- set as_parts.messages = as_parts.messages + [dict(each, content=content)] -%}"
    "{%- endfor -%}{%- set messages = as_parts.messages -%}"
)

Templates = str | dict[str, str] | None


def tokenizer_of(name: str | os.PathLike[str], adapter: str | None = None) -> PreTrainedTokenizerBase:
    """The tokenizer that `load` gives for these two, with no options."""
    source = open_source(os.fspath(name))
    return read_tokenizer(replace(source, adapter=adapter or source.adapter))


def read_tokenizer(source: Source) -> PreTrainedTokenizerBase:
    if source.adapter and Path(source.adapter, "tokenizer_config.json").is_file():  # it may have a new template
        source = Source(source.adapter, None, source.hub, None, "", source.trusts_code)
    if source.gguf is not None:
        return build_tokenizer(source.gguf.metadata, REMEDY)
    try:
        tokenizer: PreTrainedTokenizerBase = source.read_with(AutoTokenizer.from_pretrained)
    except ValueError as error:
        raise ValueError(f"{source.name!r} holds no usable tokenizer ({quote(str(error))}); {REMEDY}") from error
    # Where the files are missing, transformers makes a tokenizer with no words, and says nothing.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 1:
        raise ValueError(f"{source.name!r} holds no usable tokenizer (its vocabulary is missing); {REMEDY}")
    tokenizer.chat_template = taking_strings(tokenizer, tokenizer.chat_template)
    return tokenizer


def taking_strings(tokenizer: PreTrainedTokenizerBase, template: Templates) -> Templates:
    """Some templates for images take only a list of parts as a message's content, and drop a string in silence."""
    if isinstance(template, str) and "image" in template:
        message = {"role": "user", "content": "Is this text kept"}
        with suppress(jinja2.TemplateError, TypeError):  # one that complains can be left to do so
            if message["content"] not in tokenizer.apply_chat_template(
                [message], chat_template=template, tokenize=False
            ):
                return _AS_PARTS + template
    return template
