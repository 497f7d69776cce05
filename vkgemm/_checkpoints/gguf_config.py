"""A GGUF file's config. Each of the architecture's keys reaches it, or is known to change nothing, or is refused."""

from collections.abc import Iterator
from contextlib import contextmanager

from vkgemm._checkpoints.architectures import ARCHITECTURES, VARIANTS, Architecture
from vkgemm._checkpoints.errors import UnsupportedCheckpointError
from vkgemm._checkpoints.gguf_generation import stop_ids
from vkgemm._checkpoints.gguf_keys import Keys, Settings
from vkgemm._weights.gguf.messages import about, quote
from vkgemm._weights.gguf.model import GGUFModel


def model_settings(file: GGUFModel) -> Settings:
    """The arguments of `AutoConfig.for_model`. Their `rope_parameters` state the file's rope tensors too."""
    with naming_the_file(file):
        return _settings(Keys(file))


@contextmanager
def naming_the_file(file: GGUFModel) -> Iterator[None]:
    """Begin a refusal's message with the file's name."""
    try:
        yield
    except ValueError as error:
        kind = UnsupportedCheckpointError if isinstance(error, UnsupportedCheckpointError) else ValueError
        raise kind(about(file.path, error)) from None


def _settings(keys: Keys) -> Settings:
    file, row = keys.file, architecture_of(keys)
    if "prism.hadamard.version" in file.metadata:
        raise UnsupportedCheckpointError("its weights are rotated ('prism.hadamard'), which is not supported")
    settings: Settings = {"model_type": row.model_type}
    for part in row.parts:
        settings |= part(keys)
    keys.refuse_unread()
    vocabulary, stops = keys.shape("token_embd.weight")[0], stop_ids(file.metadata)
    for field, key in ("bos_token_id", "bos_token_id"), ("pad_token_id", "padding_token_id"):
        id = file.metadata.get(f"tokenizer.ggml.{key}")
        settings[field] = id if isinstance(id, int) and 0 <= id < vocabulary else None
    settings["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
    return settings | {"vocab_size": vocabulary, "tie_word_embeddings": "output.weight" not in file}


def architecture_of(keys: Keys) -> Architecture:
    name = keys.architecture
    if name not in ARCHITECTURES:
        known = ", ".join(sorted(ARCHITECTURES))
        raise UnsupportedCheckpointError(f"the architecture {quote(name)} is not supported; these are: {known}")
    if keys.size("block_count") > len(keys.file):
        raise ValueError(f"its {len(keys.file)} tensors are too few for {keys.size('block_count')} layers")
    return next((row for sign, row in VARIANTS.get(name, {}).items() if keys.shows(sign)), ARCHITECTURES[name])
