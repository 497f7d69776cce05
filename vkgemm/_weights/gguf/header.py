"""The parser for a GGUF header. It checks each count against the bytes that remain before it allocates anything."""

from __future__ import annotations

import struct
from mmap import mmap
from typing import Any, NamedTuple

from vkgemm._weights.gguf.messages import BadFileError, quote

# In a file of many gigabytes a damaged count can still fit, so the file's length is not bound enough.
# These leave room for the tokens, scores, types and merges of a vocabulary of a million.
_MAX_HEADER_BYTES = 256 << 20
_MAX_ARRAY_ITEMS = 1 << 23
_MAX_ENTRIES = 1 << 18
_MAX_NESTED_ARRAYS = 1 << 16  # in the whole header. Each costs a hundred times what a number does
_MAX_NAME_BYTES = 65535
_MAX_NESTING = 16
_MAX_AXES = 8

_STRING, _ARRAY = 8, 9
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_SMALLEST_ARRAY_BYTES = 12
_SMALLEST_METADATA_BYTES = 13
_SMALLEST_TENSOR_BYTES = 24


class TensorEntry(NamedTuple):
    shape: tuple[int, ...]  # in NumPy's order
    type_id: int
    offset: int  # from the start of the tensor data


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]
    end: int


def parse_header(data: mmap) -> Header:
    """Parse a file that starts with GGUF's magic number."""
    cursor = _Cursor(data, position=4)
    _check_version(cursor.number("I"))
    tensor_count, metadata_count = cursor.numbers("Q", 2)
    cursor.check_count(tensor_count, "tensors", _SMALLEST_TENSOR_BYTES, _MAX_ENTRIES)
    cursor.check_count(metadata_count, "metadata keys", _SMALLEST_METADATA_BYTES, _MAX_ENTRIES)

    metadata: dict[str, Any] = {}
    for _ in range(metadata_count):
        key = cursor.name("metadata key", taken=metadata)
        metadata[key] = cursor.values(cursor.number("I"), count=1, depth=0)[0]

    tensors: dict[str, TensorEntry] = {}
    for _ in range(tensor_count):
        name = cursor.name("tensor", taken=tensors)
        axes = cursor.number("I")
        cursor.check_count(axes, "axes", 8, _MAX_AXES)
        shape = cursor.numbers("Q", axes)[::-1]
        tensors[name] = TensorEntry(shape, type_id=cursor.number("I"), offset=cursor.number("Q"))
    return Header(metadata, tensors, cursor.position)


def _check_version(version: int) -> None:
    if version in (2, 3):
        return
    # The version is the only mark of byte order that the format has.
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise BadFileError("the file is big-endian; get a little-endian copy, or convert it with gguf-convert-endian")
    raise BadFileError(f"the file has GGUF version {version}, and only versions 2 and 3 can be read")


class _Cursor:
    def __init__(self, data: mmap, position: int) -> None:
        self.position = position
        self._data = data
        self._end = min(len(data), _MAX_HEADER_BYTES)
        self._array_items_left = _MAX_ARRAY_ITEMS
        self._nested_arrays_left = _MAX_NESTED_ARRAYS
        self._subject = "the header"

    def check_count(self, count: int, things: str, smallest_bytes: int, limit: int) -> None:
        claim = f"{self._subject} claims {count} {things}"
        if count * smallest_bytes > len(self._data) - self.position:
            raise BadFileError(f"the file is cut off or damaged: {claim}, too many for {len(self._data)} bytes")
        if count > limit:
            raise BadFileError(f"the file is damaged: {claim}, over the limit of {limit}")

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start = self._advance(count * struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{count}{code}", self._data, start)

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def name(self, kind: str, taken: dict[str, Any]) -> str:
        """Read the name of the next entry, which later errors then speak of."""
        self._subject = f"{kind} number {len(taken) + 1}"
        length = self.number("Q")
        self.check_count(length, "bytes for its name", 1, _MAX_NAME_BYTES)
        start = self._advance(length)
        encoded = self._data[start : start + length]
        try:
            name = encoded.decode()
        except UnicodeDecodeError:
            raise BadFileError(f"the file is damaged: the {kind} name {quote(encoded)} is not UTF-8") from None
        self._subject = f"{kind} {quote(name)}"
        if name in taken:
            raise BadFileError(f"the file is damaged: duplicate {self._subject}")
        return name

    def values(self, type_id: int, count: int, depth: int) -> list[Any]:
        if type_id == _STRING:
            return self._strings(count)
        if type_id == _ARRAY:
            return [self._array(depth + 1) for _ in range(count)]
        if type_id not in _NUMBER_CODES:
            raise BadFileError(f"the file is damaged: {self._subject} has the unknown value type {type_id}")
        return list(self.numbers(_NUMBER_CODES[type_id], count))

    def _array(self, depth: int) -> list[Any]:
        if depth > _MAX_NESTING:
            raise BadFileError(f"the file is damaged: {self._subject} nests arrays more than {_MAX_NESTING} deep")
        type_id, count = self.number("I"), self.number("Q")
        smallest_bytes = {_STRING: _LENGTH.size, _ARRAY: _SMALLEST_ARRAY_BYTES}.get(type_id, 1)
        self.check_count(count, "items", smallest_bytes, self._array_items_left)
        self._array_items_left -= count
        if type_id == _ARRAY:
            self._nested_arrays_left -= count
        if self._nested_arrays_left < 0:
            raise BadFileError(f"{self._subject} takes the header past its limit of {_MAX_NESTED_ARRAYS} nested arrays")
        return self.values(type_id, count, depth)

    def _strings(self, count: int) -> list[str]:
        # A vocabulary makes this the one hot loop, hence the locals and the inlined bounds checks.
        data, end, position, read_length = self._data, self._end, self.position, _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = position + 8
            if start > end:
                raise self._overrun(start)
            position = start + read_length(data, position)[0]
            if position > end:
                raise self._overrun(position)
            # Byte-level tokens need not be UTF-8. This keeps their bytes recoverable.
            strings.append(data[start:position].decode("utf-8", "surrogateescape"))
        self.position = position
        return strings

    def _advance(self, nbytes: int) -> int:
        start = self.position
        self.position += nbytes
        if self.position > self._end:
            raise self._overrun(self.position)
        return start

    def _overrun(self, position: int) -> BadFileError:
        reach = f"{self._subject} runs to byte {position}"
        if position > len(self._data):
            return BadFileError(f"the file is cut off or damaged: {reach}, and the file has {len(self._data)}")
        return BadFileError(f"the file is damaged: {reach}, and the limit for a header is {_MAX_HEADER_BYTES}")
