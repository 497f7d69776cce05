"""Argument types for argparse. Those with plural names take a comma-separated list, and drop repeats."""

from __future__ import annotations

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Sequence
from contextlib import suppress


def names_from(choices: Sequence[str]) -> Callable[[str], tuple[str, ...]]:
    """Some of `choices`, in any letter case, or "all"."""
    meanings = {**{name.lower(): (name,) for name in choices}, "all": tuple(choices)}

    def parse(text: str) -> tuple[str, ...]:
        names: list[str] = []
        for word in _words(text):
            if word.lower() not in meanings:
                raise ArgumentTypeError(f"{word!r} is unknown; choose from {', '.join(choices)} or all")
            names += meanings[word.lower()]
        return tuple(dict.fromkeys(names))

    return parse


def sizes(text: str) -> tuple[int, ...]:
    return tuple(dict.fromkeys(size(word) for word in _words(text)))


def shapes(text: str) -> tuple[tuple[int, ...], ...]:
    """Sizes joined by x, such as 4096x14336."""
    return tuple(dict.fromkeys(tuple(map(size, re.split("[xX×]", word))) for word in _words(text)))


def number_in(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if least <= (value := kind(text)) <= most:
                return value
        raise ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number from {least} to {most}")

    return parse


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def size(word: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,12}\s*", word) or int(word) == 0:
        raise ArgumentTypeError(f"{word!r} is not a positive whole number of at most 12 digits")
    return int(word)


def add_model_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a GGUF file, a Hugging Face name or folder, OWNER/REPO:Q4_K_M, or an adapter's folder",
    )
    add("--format", help="quantize a dense model's weights, as in Q4_K")
    add("--tokenizer", metavar="NAME", help="a Hugging Face name or folder (default: the model's own)")
    add("--kv-format", default="f16", metavar="FORMAT", help="of the KV cache, as in q8_0 (default: f16)")
    add("--max-memory", metavar="SIZE", help="of each GPU, as in 12GB; what finds no room stays in the host's memory")
    add("--draft", default="auto", metavar="SOURCE", help="of guessed tokens: auto, none, lookup, mtp or a small model")
    add("--activations", choices=["int8"], help="faster prompts on a GPU with no matrices, and less exact")
