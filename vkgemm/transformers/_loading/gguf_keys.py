"""A GGUF file's metadata, which notes what has been read, so that no key is dropped in silence."""

from collections.abc import Iterator, Mapping
from typing import Any

from vkgemm._weights.gguf.messages import quote

# The tensors' shapes say the same, or the key only describes training.
_IDLE = {
    *("context_length", "feed_forward_length", "vocab_size", "attention.head_count", "attention.head_count_kv"),
    *("attention.value_length", "attention.value_length_swa", "attention.recurrent_layers", "use_parallel_residual"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length", "tensor_data_layout"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
}
# These change nothing when they are 1 or true, and all others when they are 0 or false.
_IDLE_AT_ONE = ("_scale", "group_count", "group_used_count", "attention.causal", "yarn_ext_factor")


class Keys(Mapping[str, Any]):
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.architecture = str(metadata["general.architecture"])
        self._metadata = {"tokenizer.ggml.tokens": [], **metadata}
        self._unread = {key: value for key, value in metadata.items() if key.startswith(f"{self.architecture}.")}

    def __getitem__(self, key: str) -> Any:
        self._unread.pop(key, None)
        return self._metadata[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._metadata)

    def __len__(self) -> int:
        return len(self._metadata)

    def own(self, key: str, default: Any = None) -> Any:
        """The value of one of the architecture's keys."""
        return self.get(f"{self.architecture}.{key}", default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self[f"{self.architecture}.{key}"] if default is None else self.own(key, default)
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{self.architecture}.{key} must be one positive integer, not {quote(value)}")
        return value

    def refuse_unread(self, model_type: str) -> None:
        for key, value in self._unread.items():
            if key.partition(".")[2] not in _IDLE and value != key.endswith(_IDLE_AT_ONE):
                raise ValueError(f"transformers' {model_type} model cannot apply {quote(key)} = {quote(value)}")
