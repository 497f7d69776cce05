import os
import random
import struct

import gguf
import numpy as np
import pytest

from tests.support.gguf_files import ARRAY, Q4_0, STRING, U8, U32, array, entry, key, raw, text, write
from vkgemm import load_gguf, quantize


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def test_big_endian_is_refused_by_name(path):
    with pytest.raises(ValueError, match="big-endian"):
        load_gguf(write(path, endianess=gguf.GGUFEndian.BIG))


def test_paths_that_are_not_files(path):
    with pytest.raises(FileNotFoundError, match=r"model\.gguf"):
        load_gguf(path)
    with pytest.raises(IsADirectoryError, match=r"folder.*'model\.gguf'"):
        load_gguf(write(path).parent)


@pytest.mark.skipif(os.name == "nt", reason="needs named pipes")
def test_a_pipe_is_refused_without_blocking(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="not a regular file"):
        load_gguf(path)


BAD_FILES = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "safetensors": text(b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}') + bytes(4),
    "HTML": b"\n<!DOCTYPE html><html></html>",
    "PyTorch": b"PK\x03\x04" + bytes(30),
    "compressed": b"\x1f\x8b\x08\x00",
    "GGML": b"tjgg\3\0\0\0",
    "unfinished download": bytes(4096),
    "not a GGUF file.*Entry not found": b"Entry not found\x1b[2J",
    "version 1,": raw(version=1),
    "version 4,": raw(version=4),
    f"{2**60} tensors": raw(counts=(2**60, 0)),
    f"{2**60} metadata keys": raw(counts=(0, 2**60)),
    "bytes for its name": raw([struct.pack("<Q", 2**40)]),
    "'k' runs to byte": raw([key(b"k", STRING, struct.pack("<Q", 2**64 - 1))]),
    f"{2**30} items": raw([key(b"k", ARRAY, array(U32, 2**30))]),
    f"{2**31} items": raw([key(b"k", ARRAY, array(STRING, 2**31))]),
    "nests arrays": raw([key(b"k", ARRAY, array(ARRAY, 1) * 5000)]),
    "limit of 65536 nested arrays": raw([key(b"k", ARRAY, array(ARRAY, 70_000) + array(U8, 0) * 70_000)]),
    "past its limit": raw([key(b"k", ARRAY, array(ARRAY, 2**16) + array(ARRAY, 1) + array(U8, 0) * 2**16)]),
    "unknown value type 77": raw([key(b"k", 77, b"")]),
    "duplicate metadata key": raw([key(b"k\x1b[2J\n", U8, b"\1")] * 2),
    "duplicate tensor": raw(entries=[entry("\x9b\u202e".encode() * 5000, (1,))] * 2),
    "not UTF-8": raw(entries=[entry(b"\xff\x07", (1,))]),
    "alignment is 0": raw([key(b"general.alignment", U32, struct.pack("<I", 0))]),
    "alignment is 20, but GGUF requires a multiple of 8": raw([key(b"general.alignment", U32, struct.pack("<I", 20))]),
    "alignment is '": raw([key(b"general.alignment", STRING, text(b"\x1b"))]),
    "split.count is '": raw([key(b"split.count", STRING, text(b"\x1b"))]),
    "9 axes": raw(entries=[entry(b"w", (1,) * 9)]),
    r"shape \(4294967296, ": raw(entries=[entry(b"w", (2**32, 2**32))]),
    r"shape \(0, ": raw(entries=[entry(b"w", (0, 2**63))]),
    "do not fill Q4_0": raw(entries=[entry(b"w", (32, 1), Q4_0)]),
    "not aligned": raw(entries=[entry(b"w", (1,), offset=4)]),
    "tensors need": raw(entries=[entry(b"w", (1,), offset=2**63)]),
    "'a' and 'b' overlap": raw(entries=[entry(b"a", (9,)), entry(b"b", (1,), offset=32)]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(path, cause, peak_memory):
    path.write_bytes(BAD_FILES[cause])
    with pytest.raises(ValueError, match=rf"model\.gguf': .*{cause}") as error:
        load_gguf(path)
    assert str(error.value).isprintable()
    assert len(str(error.value)) < len(str(path)) + 300
    assert peak_memory() < 2**21


@pytest.mark.skipif(os.name == "nt", reason="needs sparse files")
@pytest.mark.parametrize(
    "start",
    [
        raw(counts=(2**24, 0)),
        raw([key(b"k", ARRAY, array(U8, 2**27))]),
        raw([key(b"k", STRING, struct.pack("<Q", 2**29))]),
    ],
    ids=["tensors", "array", "string"],
)
def test_an_absurd_count_is_refused_even_if_the_file_could_hold_it(path, start, peak_memory):
    path.write_bytes(start)
    os.truncate(path, 2**30)
    with pytest.raises(ValueError, match="limit"):
        load_gguf(path)
    assert peak_memory() < 2**21


@pytest.fixture
def small_file(path):
    def configure(writer):
        writer.add_custom_alignment(16)
        writer.add_array("tokens", ["a", "bc"])
        writer.add_array("nested", [[1.0], [2.0]])

    tensors = {"q": quantize(np.ones((2, 32)), "Q4_0"), "f": np.ones((2, 4), np.float32)}
    return write(path, tensors, configure).read_bytes()


def test_a_download_cut_off_at_any_byte_is_refused(path, small_file):
    for length in reversed(range(1, len(small_file))):
        os.truncate(path, length)
        with pytest.raises(ValueError, match="cut off"):
            load_gguf(path)


def test_a_mutated_file_loads_or_is_refused_cleanly(tmp_path, small_file):
    rng = random.Random(0)
    refusals = []
    for trial in range(1500):
        data = bytearray(small_file)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 8, 9, 0x1B, 0x80, 0xFF, rng.randrange(256)])
        path = tmp_path / f"mutant{trial}.gguf"
        path.write_bytes(data)
        try:
            assert all(tensor.nbytes < len(data) for tensor in load_gguf(path).values())
        except ValueError as error:
            refusals.append(str(error))
    assert 500 < len(refusals) < 1400
    assert all(message.startswith("load_gguf: ") and message.isprintable() for message in refusals)
