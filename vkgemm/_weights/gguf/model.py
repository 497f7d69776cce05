"""`load_gguf`, and the mapping that it returns."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from vkgemm._weights.gguf.file import GGUFFile
from vkgemm._weights.gguf.messages import about, quote
from vkgemm._weights.gguf.shards import open_shards
from vkgemm._weights.quantized import Quantized


class GGUFModel(Mapping[str, Quantized | NDArray[Any]]):
    """A model's tensors by name, in file order, as read-only views of the file. `metadata` holds its key-values."""

    def __init__(self, shards: list[GGUFFile]) -> None:
        self.metadata: dict[str, Any] = shards[0].metadata
        self.path = shards[0].path
        self._homes: dict[str, GGUFFile] = {}
        for shard in shards:
            for name in shard.entries:
                home = self._homes.setdefault(name, shard)
                if home is not shard:
                    cause = f"duplicate tensor {quote(name)}, which is also in {quote(home.path.name)}"
                    raise ValueError(about(shard.path, cause))

    def __getitem__(self, name: str) -> Quantized | NDArray[Any]:
        return self._homes[name].tensor(name)

    def __contains__(self, name: object) -> bool:
        # Mapping's own test reads the tensor, which fails for an unknown format.
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def __repr__(self) -> str:
        return f"<GGUF model {str(self.path)!r}: {len(self)} tensors, {len(self.metadata)} metadata keys>"


def load_gguf(path: str | os.PathLike[str]) -> GGUFModel:
    """Open a GGUF file, or any shard of a split model, as a mapping from names to tensors.

    Only the header is read. Block formats come as `Quantized` and the rest as read-only arrays, all memory-mapped
    and with shapes in NumPy's order. A bad file raises `ValueError` or `OSError`, naming the file and the cause.
    """
    return GGUFModel(open_shards(Path(os.fsdecode(path))))
