"""`load_gguf`, and the mapping that it returns."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from vkgemm._weights.gguf.file import GGUFFile
from vkgemm._weights.gguf.messages import about, quote
from vkgemm._weights.gguf.shards import open_shards
from vkgemm._weights.quantized import Quantized


class GGUFModel(Mapping[str, Quantized | NDArray[Any]]):
    """A model's tensors by name, in file order, as read-only views of the file. `metadata` holds its key-values."""

    def __init__(self, path: Path) -> None:
        # An error's traceback would keep the shards mapped, and Windows cannot replace a mapped file.
        with ExitStack() as opened:
            shards = open_shards(path, opened)
            self._homes = _homes_of(shards)
            self._opened = opened.pop_all()
        self.metadata: dict[str, Any] = shards[0].metadata
        self.path = shards[0].path

    def close(self) -> None:
        """Let go of the file. Tensors that were looked up stay valid, and keep it mapped until they are gone."""
        self._opened.close()

    def __enter__(self) -> GGUFModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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


def _homes_of(shards: list[GGUFFile]) -> dict[str, GGUFFile]:
    homes: dict[str, GGUFFile] = {}
    for shard in shards:
        for name in shard.entries:
            home = homes.setdefault(name, shard)
            if home is not shard:
                cause = f"duplicate tensor {quote(name)}, which is also in {quote(home.path.name)}"
                raise ValueError(about(shard.path, cause))
    return homes


def load_gguf(path: str | os.PathLike[str]) -> GGUFModel:
    """Open a GGUF file, or any shard of a split model, as a mapping from names to tensors.

    Only the header is read. Block formats come as `Quantized` and the rest as read-only arrays, all memory-mapped
    and with shapes in NumPy's order. A bad file raises `ValueError` or `OSError`, naming the file and the cause.
    """
    return GGUFModel(Path(os.fsdecode(path)))
