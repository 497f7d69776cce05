"""`load_safetensors`, and the mapping that it returns."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from vkgemm._weights.gguf.messages import BadFileError, quote
from vkgemm._weights.quantized import Quantized
from vkgemm._weights.safetensors import makers
from vkgemm._weights.safetensors.file import Stored, about
from vkgemm._weights.safetensors.folder import find_tensors
from vkgemm._weights.safetensors.layer import FLOATS, Layer, Parts


class Outline(NamedTuple):
    shape: tuple[int, ...]
    nbytes: int
    is_quantized: bool


class SafetensorsModel(Mapping[str, Quantized | NDArray[Any]]):
    """A model's tensors by name. Each look-up reads one from disk; `shapes` and `nbytes` read none."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_closed, tensors = path, False, find_tensors(path)
        try:
            with self._naming("the model"):
                self._entries = self._entries_of(tensors, path if path.is_dir() else path.parent)
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise ValueError(about(path, f"its quantization config is malformed ({quote(error)})")) from error
        self.shapes: Mapping[str, tuple[int, ...]] = {name: entry.shape for name, entry in self._entries.items()}
        self.nbytes: int = sum(entry.nbytes for entry in self._entries.values())

    def outline(self, name: str) -> Outline:
        """What a look-up would give, with nothing read."""
        entry = self._entries[name]
        return Outline(entry.shape, entry.nbytes, isinstance(entry, Layer))

    def close(self) -> None:
        """End the look-ups, as for a GGUF file. No file is open between them, so none is left to release."""
        self._is_closed = True

    def __enter__(self) -> "SafetensorsModel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Quantized | NDArray[Any]:
        entry = self._entries[name]
        if self._is_closed:
            raise ValueError(about(self._path, f"cannot read {quote(name)}, since the file is closed"))
        with self._naming(quote(name)):
            return entry.read()

    def __contains__(self, name: object) -> bool:
        return name in self._entries  # Mapping's own test would read the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<safetensors model {str(self._path)!r}: {len(self)} tensors, {self.nbytes:,} bytes>"

    def _entries_of(self, tensors: dict[str, Stored], folder: Path) -> dict[str, Stored | Layer]:
        config = makers.read_config(folder)
        # A file of plain floats, such as an adapter, may lie beside any model.
        if config and (self._path == folder or any(tensor.type not in FLOATS for tensor in tensors.values())):
            makers.check_config(config)
        layers, rest = dict[str, Layer](), dict(tensors)
        for name, stem, reader in makers.find_layers(tensors, config):
            with self._naming(quote(name)):
                layers[name] = reader(parts := Parts(tensors, stem))
                for part in parts.taken:
                    rest.pop(part, None)
                if name in rest:
                    raise BadFileError("it is stored both quantized and dense")
        modules = {name.removesuffix(".weight") for name in layers}
        if layers or config:
            rest = {name: each for name, each in rest.items() if not makers.is_activation_scale(each, modules, config)}
        for tensor in rest.values():
            makers.check_left_over(tensor, modules, config)
        entries: dict[str, Stored | Layer] = {**rest, **layers}
        return dict(sorted(entries.items()))

    @contextmanager
    def _naming(self, subject: str) -> Iterator[None]:
        try:
            yield
        except BadFileError as cause:
            raise ValueError(about(self._path, f"cannot decode {subject}: {cause}")) from None


def load_safetensors(path: str | os.PathLike[str]) -> SafetensorsModel:
    """Open a safetensors file, or a model's folder, as a mapping from names to tensors.

    A quantized layer appears as one `Quantized`, `NAME.weight`, of shape `[n, k]`. A bad file, or a layer that cannot
    be decoded exactly, raises `ValueError` or `OSError`, naming the file and the cause.
    """
    return SafetensorsModel(Path(os.fsdecode(path)).absolute())
