"""A GGUF file's keys, with a note of those that have been read, so that none is dropped in silence."""

import math

from vkgemm._checkpoints.errors import UnsupportedCheckpointError
from vkgemm._weights.gguf.messages import quote
from vkgemm._weights.gguf.model import GGUFModel

Settings = dict[str, object]  # under the names of transformers' config

_IDLE = {
    # The tensors' shapes say the same.
    *("feed_forward_length", "expert_feed_forward_length", "expert_shared_feed_forward_length", "vocab_size"),
    *("attention.head_count_kv", "attention.value_length", "attention.value_length_swa", "use_parallel_residual"),
    # These describe training, or the converter.
    *("context_length", "rope.scaling.finetuned", "rope.scaling.original_context_length", "tensor_data_layout"),
    # Each architecture has one kind of norm, and reads that one's.
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    # The converter writes two settings here: one that replaces YaRN's gain, and one that transformers ignores.
    # Nothing tells them apart, and llama.cpp ignores both.
    "rope.scaling.yarn_attn_factor",
}
# These change nothing when they are 1 or true, and all others when they are 0 or false.
_IDLE_AT_ONE = ("_scale", "group_count", "group_used_count", "attention.causal", "yarn_ext_factor")


class Keys:
    """The keys of a file's architecture, by what follows its name: "block_count" for "llama.block_count"."""

    def __init__(self, file: GGUFModel) -> None:
        if "general.architecture" not in file.metadata:
            raise ValueError("it lacks 'general.architecture'")
        self.file, self.architecture = file, str(file.metadata["general.architecture"])
        prefix = f"{self.architecture}."
        self._values = {key.removeprefix(prefix): each for key, each in file.metadata.items() if key.startswith(prefix)}
        self._read: set[str] = set()

    @property
    def layers(self) -> int:
        """The model's. The file's last blocks may be others, which predict tokens further ahead."""
        if (layers := self.size("block_count") - self.size("nextn_predict_layers", 0)) < 1:
            raise ValueError("it has only layers that predict ahead, and so is no model by itself")
        return layers

    def get(self, key: str, default: object = None) -> object:
        """The key's value. With no default, the file must have it."""
        self._read.add(key)
        if (value := self._values.get(key, default)) is None:
            raise ValueError(f"it lacks {self._name(key)}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        """A positive integer, which the file may repeat for each layer. A default of 0 allows 0."""
        value = self.get(key, default)
        if isinstance(value, list) and value:
            if any(each != value[0] for each in value):
                raise UnsupportedCheckpointError(f"{self._name(key)} differs from layer to layer")
            value = value[0]
        if not isinstance(value, int) or value < (0 if default == 0 else 1):
            raise ValueError(f"{self._name(key)} must be a positive integer, not {quote(value)}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive, finite number. A default of 0 allows 0."""
        value = self.get(key, default)
        if not isinstance(value, int | float) or not (0 < value < math.inf or value == default == 0):
            raise ValueError(f"{self._name(key)} must be a positive number, not {quote(value)}")
        return float(value)

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """An integer or a flag for each layer, where the file may give one for all."""
        value, layers = self.get(key, default), self.size("block_count")
        values: list[object] = value if isinstance(value, list) else [value] * layers
        counts = [each for each in values if isinstance(each, int) and each >= 0]
        if not len(counts) == len(values) == layers:
            raise ValueError(f"{self._name(key)} must give an integer for each of {layers} layers, not {quote(value)}")
        return counts[: self.layers]

    def has_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)

    def in_a_layer(self, tensor: str) -> str | None:
        """The full name of a tensor such as "attn_q.bias" in the first layer that has one, fused or not."""
        forms = tensor, tensor.replace("attn_q.", "attn_qkv.")
        names = (f"blk.{layer}.{form}" for layer in range(self.layers) for form in forms)
        return next((name for name in names if name in self.file), None)

    def shows(self, sign: str) -> bool:
        """Whether a key of this name is set, or a layer has such a tensor."""
        return bool(self.get(sign, 0) or self.in_a_layer(sign))

    def width(self, tensor: str) -> int:
        """The last axis of a tensor such as "ffn_down.weight", in the first layer that has one."""
        return self.shape(self.in_a_layer(tensor) or f"blk.0.{tensor}")[-1]

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.file:
            raise ValueError(f"it lacks the tensor {tensor!r}")
        return self.file[tensor].shape

    def expect(self, key: str, only: object) -> None:
        """Refuse any value of the key but `only`."""
        if (value := self.get(key, only)) != only:
            raise UnsupportedCheckpointError(f"vkgemm cannot apply {self._name(key)} = {quote(value)}")

    def refuse_unread(self) -> None:
        """Refuse the keys that nothing has read, unless they change nothing."""
        for key in sorted(self._values.keys() - self._read - _IDLE):
            self.expect(key, key.endswith(_IDLE_AT_ONE))

    def _name(self, key: str) -> str:
        return quote(f"{self.architecture}.{key}")
