"""One GGUF file: mapping it, checking where its tensors lie, and viewing them."""

from __future__ import annotations

import math
import stat
from functools import cache
from itertools import pairwise
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights.gguf.header import TensorEntry, parse_header
from vkgemm._weights.gguf.messages import SNIFF_BYTES, BadFileError, about, describe_folder, describe_foreign, quote
from vkgemm._weights.gguf_types import gguf_types
from vkgemm._weights.quantized import DENSE_DTYPES, Quantized, from_blocks

_DEFAULT_ALIGNMENT = 32
# An empty tensor takes no bytes, so the file's length does not bound its other axes.
_MAX_WEIGHTS = 1 << 48


class GGUFFile:
    """A checked file. Its map lasts until this object is closed or gone, and all of its tensors are gone too."""

    def __init__(self, path: Path, first_shard_alignment: int = _DEFAULT_ALIGNMENT) -> None:
        self.path = path
        data = _map(path)
        self._data: mmap | None = data
        self._length = len(data)
        try:
            self.metadata, self.entries, self._header_end = parse_header(data)
            self._nbytes = {name: _tensor_nbytes(name, entry) for name, entry in self.entries.items()}
            self.alignment = self._find_alignment(first_shard_alignment)
            self._data_start = _round_up(self._header_end, self.alignment)
            self._check_placement()
        except BadFileError as cause:
            # The traceback would keep the map alive, and Windows cannot replace a mapped file.
            data.close()
            raise ValueError(about(path, cause)) from None

    def tensor(self, name: str) -> Quantized | NDArray[Any]:
        shape, type_id, offset = self.entries[name]
        if (data := self._data) is None:
            raise ValueError(about(self.path, f"cannot read {quote(name)}, since the file is closed"))
        if type_id not in _formats():
            cause = f"tensor {quote(name)} has the unknown format {type_id}; a newer gguf package may know it"
            raise ValueError(about(self.path, cause))
        format = _formats()[type_id][0]
        start = self._data_start + offset
        blocks = np.frombuffer(data, np.uint8)[start : start + self._nbytes[name]]
        if format in DENSE_DTYPES:
            return blocks.view(DENSE_DTYPES[format]).reshape(shape)
        return from_blocks(blocks, format, shape)

    def close(self) -> None:
        # The map is only let go, since closing it under a tensor would be refused.
        self._data = None

    def _data_nbytes(self) -> int:
        return max((entry.offset + self._nbytes[name] for name, entry in self.entries.items()), default=0)

    def _find_alignment(self, first_shard_alignment: int) -> int:
        alignment = self.metadata.get("general.alignment")
        if alignment is None:
            # GGUFWriter pads every shard to a custom alignment, but records it only in the first. The length tells.
            padded = sum(_round_up(size, first_shard_alignment) for size in (self._header_end, self._data_nbytes()))
            return first_shard_alignment if padded == self._length else _DEFAULT_ALIGNMENT
        if type(alignment) is not int or alignment <= 0 or (alignment % 8 and alignment.bit_count() != 1):
            raise BadFileError(
                f"general.alignment is {quote(alignment)}, but GGUF requires a multiple of 8; write the file again "
                f"with the usual {_DEFAULT_ALIGNMENT}"
            )
        return alignment

    def _check_placement(self) -> None:
        for name, entry in self.entries.items():
            if entry.offset % self.alignment:
                raise BadFileError(f"the file is damaged: tensor {quote(name)} is not aligned to {self.alignment}")
        needed = self._data_start + self._data_nbytes()
        if self.entries and needed > self._length:
            raise BadFileError(
                f"the file is cut off or damaged: its tensors need {needed} bytes, and it has {self._length}; "
                "download it again"
            )
        # A wrong shape or format shows as an overlap. Two names for the very same bytes are harmless.
        spans = {(self.entries[name].offset, nbytes): name for name, nbytes in self._nbytes.items() if nbytes}
        for span, following in pairwise(sorted(spans)):
            if sum(span) > following[0]:
                names = f"{quote(spans[span])} and {quote(spans[following])}"
                raise BadFileError(f"the file is damaged: tensors {names} overlap")


def _map(path: Path) -> mmap:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(about(path, describe_folder(path)))
    # Checked before opening, since opening a pipe can block for ever.
    if not stat.S_ISREG(mode):
        raise ValueError(about(path, "this is not a regular file, so it cannot be memory-mapped; save it to disk"))
    with path.open("rb") as file:
        start = file.read(SNIFF_BYTES)
        if not start.startswith(b"GGUF"):
            raise ValueError(about(path, describe_foreign(start)))
        try:
            return mmap(file.fileno(), 0, access=ACCESS_READ)
        except OSError as error:
            raise OSError(error.errno, about(path, f"cannot memory-map the file: {error.strerror}")) from None


@cache
def _formats() -> dict[int, tuple[str, int, int]]:
    """By type id: the format's name, and the weights and bytes in one block."""
    return {kind.id: (name, kind.block_weights, kind.block_bytes) for name, kind in gguf_types().items()}


def _tensor_nbytes(name: str, entry: TensorEntry) -> int:
    """The tensor's size, or 0 for an unknown format, so that it does not keep the others from loading."""
    if math.prod(filter(None, entry.shape)) > _MAX_WEIGHTS:
        raise BadFileError(f"the file is damaged: tensor {quote(name)} claims the shape {entry.shape}")
    if entry.type_id not in _formats():
        return 0
    format, block_weights, block_bytes = _formats()[entry.type_id]
    if (entry.shape[-1] if entry.shape else 1) % block_weights:
        raise BadFileError(
            f"the file is damaged: the rows of tensor {quote(name)}, of shape {entry.shape}, "
            f"do not fill {format}'s blocks of {block_weights}"
        )
    return math.prod(entry.shape) // block_weights * block_bytes


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
