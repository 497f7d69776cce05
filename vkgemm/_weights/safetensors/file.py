"""One safetensors file: checking it, and reading its tensors."""

import json
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from vkgemm._weights.gguf.messages import SNIFF_BYTES, BadFileError, quote

_DTYPES: dict[str, Any] = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{"F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8", "BOOL": "?", "BF16": ml_dtypes.bfloat16},
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}
_LENGTH_BYTES = 8


def about(path: Path, cause: object) -> str:
    return f"load_safetensors: {str(path)!r}: {cause}"


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. It is read, not mapped, so that a model's pages do not pile up in the process."""

    path: Path
    version: tuple[int, int]  # of the file
    name: str
    type: str
    shape: tuple[int, ...]
    start: int
    nbytes: int

    def read(self) -> NDArray[Any]:
        if self.type not in _DTYPES:
            raise BadFileError(f"NumPy has no type like its {self.type}")
        return np.ndarray(self.shape, _DTYPES[self.type], self._read_bytes(0, self.nbytes))

    def row_reader(self, rows: int) -> Callable[[slice], NDArray[np.uint8]]:
        """Takes its bytes as so many rows, and gives what reads a run of them."""
        size = self.nbytes // rows

        def read_rows(band: slice) -> NDArray[np.uint8]:
            first, end, _ = band.indices(rows)
            return self._read_bytes(first * size, (end - first) * size).reshape(-1, size)

        return read_rows

    def _read_bytes(self, first: int, count: int) -> NDArray[np.uint8]:
        data = np.empty(count, np.uint8)
        with self.path.open("rb") as file:
            if _version_of(file) != self.version:
                raise BadFileError(f"{quote(self.path.name)} has changed since it was opened; load it again")
            file.seek(self.start + first)
            if file.readinto(data.data) != count:
                raise BadFileError(f"{quote(self.path.name)} is cut off")
        return data


def _version_of(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def list_tensors(path: Path) -> dict[str, Stored]:
    """The `safetensors` package checks the file. It gives NumPy no float8 and no offsets, so the reading is ours."""
    import safetensors

    # Checked before opening, since opening a pipe can block for ever.
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError(about(path, "this is not a regular file; save it to disk"))
    with path.open("rb") as file:
        start = file.read(SNIFF_BYTES)
        try:
            with safetensors.safe_open(path, "np"):
                file.seek(_LENGTH_BYTES)
        except safetensors.SafetensorError as error:
            raise ValueError(about(path, _describe_bad_file(start, error))) from None
        header = json.loads(file.read(int.from_bytes(start[:_LENGTH_BYTES], "little")))
        data_at, version = file.tell(), _version_of(file)
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        tensors[name] = Stored(path, version, name, entry["dtype"], tuple(entry["shape"]), data_at + first, end - first)
    return tensors


def _describe_bad_file(start: bytes, error: Exception) -> str:
    text = start.lstrip().lower()
    if not any(start):
        return "the file is empty or starts with zeros, as an unfinished download does; download it again"
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model; fetch the model with `git lfs pull`"
    if start.startswith(b"GGUF"):
        return "this is a GGUF file; open it with load_gguf"
    if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a")):
        return "this is a zip archive or a PyTorch checkpoint; save it as safetensors"
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<?xml")):
        return "this is an HTML or XML page; download the file itself (on Hugging Face: /resolve/, not /blob/)"
    if start[_LENGTH_BYTES : _LENGTH_BYTES + 1] in (b"{", b""):
        return f"the file is cut off or damaged ({quote(str(error))}); download it again"
    return f"this is not a safetensors file: it starts with {quote(start[:48])}"
