"""A GGUF file's multi-token head: the first block after the model's own, as a model of one layer."""

from collections.abc import Iterator

import numpy as np

from vkgemm._checkpoints.gguf_keys import Keys
from vkgemm._checkpoints.gguf_steps import Stored
from vkgemm._checkpoints.rope import TABLES
from vkgemm._weights.gguf.model import GGUFModel

OWN_TENSORS = ("enorm", "hnorm", "eh_proj")  # before the layer
# The head has full attention, and experts if the model's last layer has.
_ONE_LAYER = {"block_count": 1, "nextn_predict_layers": 0, "full_attention_interval": 1, "leading_dense_block_count": 0}


class HeadFile(GGUFModel):
    """Its embedding is a stand-in of one row: the head shares the model's, and its output layer too."""

    def __init__(self, file: GGUFModel) -> None:
        keys = Keys(file)
        self._file, self._block, self.path = file, f"blk.{keys.layers}.", file.path
        self._embedding = np.zeros((1, keys.size("embedding_length")), np.float32)
        self.metadata = {"general.architecture": keys.architecture}
        for key, value in file.metadata.items():
            if key.startswith(f"{keys.architecture}."):
                is_by_layer = isinstance(value, list) and len(value) == keys.size("block_count") and "rope" not in key
                self.metadata[key] = _ONE_LAYER.get(
                    key.partition(".")[2], value[keys.layers :][:1] if is_by_layer else value
                )
        if f"{keys.architecture}.ssm.state_size" in file.metadata:
            self.metadata[f"{keys.architecture}.attention.recurrent_layers"] = [False]
        own = (name for name in file if name.startswith(self._block) and ".nextn." not in name)
        self._names = {name.replace(self._block, "blk.0."): name for name in own}
        self._names |= {name: name for name in TABLES if name in file}
        last_norm = f"{self._block}nextn.shared_head_norm.weight"
        self._names["output_norm.weight"] = last_norm if last_norm in file else "output_norm.weight"
        self._names["token_embd.weight"] = ""

    @classmethod
    def of(cls, file: GGUFModel) -> "HeadFile | None":
        block = f"blk.{Keys(file).layers}.nextn."
        has_head = all(f"{block}{each}.weight" in file for each in OWN_TENSORS) and f"{block}eh_proj.scale" not in file
        return cls(file) if has_head else None

    def own(self, name: str) -> Stored:
        """One of `OWN_TENSORS`."""
        return self._file[f"{self._block}nextn.{name}.weight"]

    def __getitem__(self, name: str) -> Stored:
        return self._file[source] if (source := self._names[name]) else self._embedding

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
