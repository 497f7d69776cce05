import gc
import os
import struct
import time

import gguf
import ml_dtypes
import numpy as np
import pytest

from tests.support.gguf_files import (
    ARRAY,
    Q4_0,
    STRING,
    U32,
    WEIGHTS,
    array,
    entry,
    key,
    raw,
    text,
    write,
    write_shards,
)
from tests.support.paths import DATA
from vkgemm import dequantize, load_gguf, quantize

EXCERPT = DATA / "smollm2-excerpt.gguf"


def assert_holds(model, tensors=WEIGHTS):
    assert list(model) == list(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(model[name], tensor, strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def test_real_weights_match_the_reference_reader():
    model = load_gguf(str(EXCERPT))
    expected = gguf.GGUFReader(EXCERPT).tensors
    assert list(model) == [tensor.name for tensor in expected]
    for tensor in expected:
        w = model[tensor.name]
        assert getattr(w, "format", "F32") == tensor.tensor_type.name
        assert {type(size) for size in w.shape} == {int}
        np.testing.assert_array_equal(dequantize(w), gguf.dequantize(tensor.data, tensor.tensor_type), strict=True)
    assert model["blk.10.ffn_down.weight"].shape == (576, 1536)
    assert model.get("output.weight") is None
    assert "9 tensors" in repr(model)


def test_dense_tensors_are_read_only_arrays_that_outlive_the_model(path):
    tensors = {code: np.arange(24).astype(code).reshape(2, 3, 4) for code in ["f2", "f4", "f8", "i1", "i2", "i4", "i8"]}
    tensors |= {"empty": np.zeros((0, 4), np.float32), "scalar": np.array(3, np.float32)}
    loaded = dict(load_gguf(write(path, tensors | {"bf16": quantize(WEIGHTS["w0"], "bf16")})))
    gc.collect()
    assert_holds(loaded, tensors | {"bf16": WEIGHTS["w0"].astype(ml_dtypes.bfloat16)})
    assert not any(tensor.flags.writeable for tensor in loaded.values())


def test_experts_with_rows_of_18_bytes(path):
    w = quantize(np.random.default_rng(0).normal(size=(2, 3, 32)), "Q4_0")
    loaded = load_gguf(write(path, {"experts": w}))["experts"]
    assert loaded.shape == (2, 3, 32)
    np.testing.assert_array_equal(dequantize(loaded[1, 1:]), dequantize(w)[1, 1:])


def test_metadata_is_plain_python(path):
    def configure(writer):
        writer.add_uint64("big", 2**63)
        writer.add_int8("small", -3)
        writer.add_float32("half", 0.5)
        writer.add_bool("flag", True)
        writer.add_array("words", ["é", "", "b"])
        writer.add_array("nested", [[1, 2], [3]])

    expected = {"general.architecture": "llama", "big": 2**63, "small": -3, "half": 0.5, "flag": True}
    expected |= {"words": ["é", "", "b"], "nested": [[1, 2], [3]]}
    assert repr(load_gguf(write(path, {}, configure)).metadata) == repr(expected)


def test_strings_that_are_not_utf8_keep_their_bytes(path):
    path.write_bytes(raw([key(b"tokens", ARRAY, array(STRING, 1) + text(b"a\xff"))], version=2))
    assert load_gguf(path).metadata["tokens"][0].encode("utf-8", "surrogateescape") == b"a\xff"


@pytest.mark.parametrize("alignment", [1, 8, 64, 4096])
def test_custom_alignment(path, alignment):
    def configure(writer):
        writer.add_custom_alignment(alignment)

    assert_holds(load_gguf(write(path, configure=configure)))
    assert_holds(load_gguf(write_shards(path.parent, configure=configure)[0]))


def test_an_alignment_that_is_no_power_of_two(path):
    """The format allows any multiple of 8, though GGUFWriter does not."""
    entries = [entry(b"a", (2,)), entry(b"b", (2,), offset=24)]
    header = raw([key(b"general.alignment", U32, struct.pack("<I", 24))], entries, data=b"").rstrip(b"\0") + bytes(7)
    path.write_bytes(header + bytes(-len(header) % 24) + np.arange(8, dtype="<f4").tobytes())
    assert {name: tensor.tolist() for name, tensor in load_gguf(path).items()} == {"a": [0, 1], "b": [6, 7]}


def test_a_large_vocabulary_opens_quickly(path):
    tokens = b"".join(text(b"token%d" % i) for i in range(150_000))
    path.write_bytes(raw([key(b"tokens", ARRAY, array(STRING, 150_000) + tokens)]))
    start = time.process_time()
    model = load_gguf(path)
    assert time.process_time() - start < 1
    assert model.metadata["tokens"][-1] == "token149999"


@pytest.mark.skipif(os.name == "nt", reason="needs sparse files")
def test_memory_does_not_grow_with_the_tensors(path, peak_memory):
    nbytes = 2**19 * 2**9 * 18
    path.write_bytes(raw(entries=[entry(b"huge", (2**19, 2**14), Q4_0), entry(b"last", (2,), offset=nbytes)], data=b""))
    with path.open("r+b") as file:
        file.seek(nbytes, os.SEEK_END)
        file.write(struct.pack("<2f", 1, 2))
    model = load_gguf(path)
    assert model["huge"].nbytes == nbytes > 2**32
    assert not dequantize(model["huge"][-1]).any()
    assert model["last"].tolist() == [1, 2]
    assert peak_memory() < 2**21


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_opens_the_whole_model(tmp_path, small_first_shard):
    shards = write_shards(tmp_path, small_first_shard=small_first_shard)
    assert len(shards) == 3 + small_first_shard
    for shard in shards:
        model = load_gguf(shard)
        assert_holds(model)
        assert model.metadata["general.architecture"] == "llama"


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
def test_shards_may_be_links_into_a_cache(tmp_path):
    shards = write_shards(tmp_path)
    for i, shard in enumerate(shards):
        shard.symlink_to(shard.rename(tmp_path / f"blob{i}"))
    assert_holds(load_gguf(shards[1]))


def test_merged_shards_are_one_file(path):
    assert_holds(load_gguf(write(path, configure=lambda writer: writer.add_uint16("split.count", 0))))


def test_a_missing_shard_is_named(tmp_path):
    shards = write_shards(tmp_path)
    shards[2].unlink()
    with pytest.raises(FileNotFoundError, match=r"missing: 'm-00003-of-00003\.gguf'"):
        load_gguf(shards[0])


def test_a_renamed_shard_is_refused(path):
    with pytest.raises(ValueError, match=r"must end in -00002-of-00003\.gguf"):
        load_gguf(write_shards(path.parent)[1].rename(path))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda shards: shards[2].read_bytes(), "shard 3 of 3, not 2 of 3"),
        (lambda shards: shards[1].read_bytes()[:-40], "cut off"),
        (lambda shards: shards[1].read_bytes().replace(b"w1", b"w0"), "duplicate tensor 'w0'"),
        (lambda shards: shards[1].read_bytes().replace(b"t\5\0\0\0\3", b"t\5\0\0\0\7"), "3 tensors, not 7"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, damage, cause):
    shards = write_shards(tmp_path)
    shards[1].write_bytes(damage(shards))
    with pytest.raises(ValueError, match=f"m-00002-of-00003.*{cause}"):
        load_gguf(shards[0])


def test_an_unknown_format_spares_the_other_tensors(path):
    path.write_bytes(raw(entries=[entry(b"new", (32,), 999), entry(b"old", (2,), offset=32)]))
    model = load_gguf(path)
    assert "new" in model
    assert model["old"].tolist() == [0, 0]
    with pytest.raises(ValueError, match="'new' has the unknown format 999"):
        model["new"]
