"""A safetensors checkpoint's multi-token head, which transformers' models leave unread, as a model of one layer."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vkgemm._checkpoints.gguf_head import OWN_TENSORS
from vkgemm._checkpoints.gguf_steps import Stored
from vkgemm._weights.safetensors.model import Outline, SafetensorsModel


class Layout(NamedTuple):
    """In each name, {} stands for the number of the model's own layers."""

    layer: str
    own: tuple[str, str, str]  # in the order of `OWN_TENSORS`
    last_norm: str
    norm_offset: float  # which its norms add to their weights


_QWEN = Layout("mtp.layers.0.", ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"), "mtp.norm", 1)
_NEXT = "model.layers.{}."
_DEEPSEEK = Layout(_NEXT, (f"{_NEXT}enorm", f"{_NEXT}hnorm", f"{_NEXT}eh_proj"), f"{_NEXT}shared_head.norm", 0)
LAYOUTS = dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _QWEN)
LAYOUTS |= dict.fromkeys(("glm4_moe", "glm4_moe_lite", "deepseek_v3"), _DEEPSEEK)

_NOT_OF_THE_LAYER = (*OWN_TENSORS, "shared_head", "embed_tokens")
_EMBEDDING = "model.embed_tokens.weight"


class HeadTensors(SafetensorsModel):
    """Its embedding is a stand-in of one row: the head shares the model's, and its output layer too."""

    def __init__(self, file: SafetensorsModel, layout: Layout, layers: int, width: int) -> None:
        self._file, self._offset, self._embedding = file, layout.norm_offset, np.zeros((1, width), np.float32)
        self._own = {name: f"{each.format(layers)}.weight" for name, each in zip(OWN_TENSORS, layout.own, strict=True)}
        prefix = layout.layer.format(layers)
        parts = (name.removeprefix(prefix) for name in file if name.startswith(prefix))
        self._names = {
            f"model.layers.0.{each}": prefix + each for each in parts if not each.startswith(_NOT_OF_THE_LAYER)
        }
        self._names |= {"model.norm.weight": f"{layout.last_norm.format(layers)}.weight"}

    @classmethod
    def of(cls, file: SafetensorsModel, model_type: str, layers: int, width: int) -> "HeadTensors | None":
        if model_type not in LAYOUTS:
            return None
        head = cls(file, LAYOUTS[model_type], layers, width)
        return head if all(name in file for name in (*head._own.values(), *head._names.values())) else None

    def own(self, name: str) -> Stored:
        """One of `OWN_TENSORS`, as a GGUF file has it."""
        stored = self._file[self._own[name]]
        return (
            stored.astype(np.float32) + self._offset if isinstance(stored, np.ndarray) and stored.ndim == 1 else stored
        )

    def outline(self, name: str) -> Outline:
        if name == _EMBEDDING:
            return Outline(self._embedding.shape, self._embedding.nbytes, is_quantized=False)
        return self._file.outline(self._names[name])

    def __getitem__(self, name: str) -> Stored:
        return self._embedding if name == _EMBEDDING else self._file[self._names[name]]

    def __contains__(self, name: object) -> bool:
        return name == _EMBEDDING or name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter((_EMBEDDING, *self._names))

    def __len__(self) -> int:
        return 1 + len(self._names)

    def __repr__(self) -> str:
        return f"<the multi-token head of {self._file!r}>"
