"""The tokenizer of a GGUF file, a folder or a hub name."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from vkgemm._weights.gguf.messages import quote
from vkgemm._weights.gguf.model import load_gguf
from vkgemm._weights.gguf.vocabulary import build_tokenizer

REMEDY = "`tokenizer=` can name a Hugging Face one"


def tokenizer_of(source: str | Path, **hub_options: Any) -> Any:
    if Path(source).suffix.lower() == ".gguf" or Path(source).is_file():
        return build_tokenizer(load_gguf(source).metadata, REMEDY)
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, **{"trust_remote_code": False, **hub_options})
    except ValueError as error:
        raise ValueError(f"{str(source)!r} holds no usable tokenizer ({quote(str(error))}); {REMEDY}") from error
    # Where the files are missing, transformers makes a tokenizer with no words, and says nothing.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 1:
        raise ValueError(f"{str(source)!r} holds no usable tokenizer (its vocabulary is missing); {REMEDY}")
    return tokenizer


def end_tokens(generation: Any, tokenizer: Any) -> list[int]:
    """A checkpoint may name them in its generation config, in its tokenizer, or in both."""
    ends = generation.eos_token_id
    return sorted({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None})
