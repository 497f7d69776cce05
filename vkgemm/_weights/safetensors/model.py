"""`load_safetensors`, and the mapping that it returns."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from vkgemm._weights.quantized import Quantized
from vkgemm._weights.safetensors.folder import find_tensors


class SafetensorsModel(Mapping[str, Quantized | NDArray[Any]]):
    """A model's tensors by name. Each look-up reads one from disk; `shapes` and `nbytes` read none."""

    def __init__(self, path: Path) -> None:
        self._path, self._tensors = path, find_tensors(path)
        self.shapes: Mapping[str, tuple[int, ...]] = {name: each.shape for name, each in self._tensors.items()}
        self.nbytes: int = sum(each.nbytes for each in self._tensors.values())

    def __getitem__(self, name: str) -> Quantized | NDArray[Any]:
        return self._tensors[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors  # Mapping's own test would read the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<safetensors model {str(self._path)!r}: {len(self)} tensors, {self.nbytes:,} bytes>"


def load_safetensors(path: str | os.PathLike[str]) -> SafetensorsModel:
    """Open a safetensors file, or a model's folder, as a mapping from names to tensors.

    A quantized layer appears as one `Quantized`, `NAME.weight`, of shape `[n, k]`. A bad file, or a layer that cannot
    be decoded exactly, raises `ValueError` or `OSError`, naming the file and the cause.
    """
    return SafetensorsModel(Path(os.fsdecode(path)).absolute())
