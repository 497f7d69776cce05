"""The tokenizer of a GGUF file, a folder or a hub name."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from vkgemm._weights.gguf.model import load_gguf
from vkgemm._weights.gguf.vocabulary import build_tokenizer

REMEDY = "`tokenizer=` can name a Hugging Face one"


def tokenizer_of(source: str | Path, **hub_options: Any) -> Any:
    if Path(source).suffix.lower() == ".gguf" or Path(source).is_file():
        return build_tokenizer(load_gguf(source).metadata, REMEDY)
    tokenizer = AutoTokenizer.from_pretrained(source, **hub_options)
    # Where the files are missing, transformers makes a tokenizer with no words, and says nothing.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 1:
        raise ValueError(f"{str(source)!r} holds no tokenizer; {REMEDY}")
    return tokenizer
