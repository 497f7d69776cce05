import pickle
import pickletools
import subprocess
import sys
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_array_equal

from tests.support.paths import DATA
from vkgemm import Quantized, dequantize, from_blocks, quantize
from vkgemm._weights.quantized import permuted_columns, share_order

with np.load(DATA / "blocks.npz") as archive:
    SOURCE = archive["source"]
    GGML_BLOCKS = {name.removesuffix(".blocks"): archive[name] for name in archive if name.endswith(".blocks")}
    NEWER_THAN_GGUF = {
        name: (archive[f"{name}.random"], archive[f"{name}.random_decoded"]) for name in ("Q1_0", "Q2_0")
    }
GGML_BLOCKS["F32"] = SOURCE.view(np.uint8)
ENCODABLE = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0"]


@pytest.fixture(scope="module")
def experts():
    return from_blocks(GGML_BLOCKS["Q4_0"], "Q4_0", (3, 4, 1024))


@pytest.mark.parametrize("format", ENCODABLE)
def test_quantize_gives_the_bytes_that_ggml_gives(format):
    w = quantize(SOURCE, format.lower())
    assert (w.format, w.shape, w.ndim, w.nbytes) == (format, (8, 1536), 2, GGML_BLOCKS[format].nbytes)
    assert_array_equal(w.blocks, GGML_BLOCKS[format], strict=True)


@pytest.mark.parametrize("format", sorted(GGML_BLOCKS.keys() - NEWER_THAN_GGUF.keys()))
def test_dequantize_recovers_real_weights(format):
    decoded = dequantize(from_blocks(GGML_BLOCKS[format].tobytes(), format, SOURCE.shape))
    assert_array_equal(decoded, gguf.dequantize(GGML_BLOCKS[format], gguf.GGMLQuantizationType[format]), strict=True)
    assert np.corrcoef(decoded.ravel(), SOURCE.ravel())[0, 1] > 0.5


@pytest.mark.parametrize("format", NEWER_THAN_GGUF)
def test_the_newest_formats_decode_as_in_ggml(format):
    blocks, expected = NEWER_THAN_GGUF[format]
    assert_array_equal(dequantize(from_blocks(blocks, format, expected.shape)), expected, strict=True)


@pytest.mark.parametrize("shape", [(32,), (2**18 + 32,), (4100, 32), (2, 2**17 + 32), (3, 700, 96), (2, 2, 1400, 96)])
def test_chunks_cover_every_shape(shape):
    values = np.random.default_rng(0).standard_normal(shape[::-1], np.float32).T
    expected = gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType.Q8_0)
    w = quantize(values, "Q8_0")
    assert_array_equal(w.blocks, expected)
    assert_array_equal(dequantize(w), gguf.dequantize(expected, gguf.GGMLQuantizationType.Q8_0))


def test_working_memory_is_bounded():
    values = np.broadcast_to(np.float64(1), (2, 2048, 2048))
    tracemalloc.start()
    try:
        w = quantize(values, "Q4_0")
        assert tracemalloc.get_traced_memory()[1] < w.nbytes + 2**23
        decoded = dequantize(w, np.float16)
        assert tracemalloc.get_traced_memory()[1] < w.nbytes + decoded.nbytes + 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("format", ["Q4_0", "F16"])
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 0), (2, 0, 32), (0,)])
def test_empty_shapes(shape, format):
    for w in quantize(np.zeros(shape), format), from_blocks(b"", format, shape):
        assert (w.shape, w.nbytes) == (shape, 0)
        assert dequantize(pickle.loads(pickle.dumps(w))).shape == shape


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_dtypes(dtype):
    values = np.arange(-8, 8).repeat(2).astype(dtype)
    assert_array_equal(dequantize(quantize(values, "Q4_0"), dtype), values, strict=True)
    assert_array_equal(dequantize(values), values.astype(np.float32), strict=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ENCODABLE)
def test_tiny_weights_stay_tiny_and_are_not_overwritten(format):
    values = np.full((1, 256), 1e-39, np.float32)
    w = quantize(values, format)
    assert np.abs(dequantize(w)).max() < 2e-39
    assert values.all()
    assert format != "MXFP4" or not w.blocks.any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ENCODABLE)
def test_values_that_cannot_be_encoded(format):
    too_large = 1e39 if format in ("F32", "BF16", "MXFP4") else 1e7
    for value, cause in (np.nan, "NaN"), (-np.inf, "infinity"), (too_large, f"overflows {format}"):
        values = np.ones((2, 256))
        values[1, 7] = value
        with pytest.raises(ValueError, match=cause):
            quantize(values, format)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: quantize(SOURCE, "iq2_s"), ValueError, "IQ2_S has no encoder.*Q4_0.*Q8_0.*Q4_K.*IQ4_XS"),
        (lambda: quantize(SOURCE, "int4"), ValueError, "unknown format 'int4'.*Q4_0"),
        (lambda: quantize(SOURCE, 2), TypeError, "format must be a name"),
        (lambda: quantize(SOURCE[:, :40], "Q4_0"), ValueError, "k = 40.*block of 32"),
        (lambda: quantize(1.0, "F16"), ValueError, "shape must be"),
        (lambda: quantize(SOURCE * 1j, "Q4_0"), TypeError, "real numbers"),
        (lambda: dequantize(SOURCE, np.int8), TypeError, "not int8"),
        (lambda: dequantize(from_blocks(bytes(292), "Q8_K", (1, 256))), ValueError, "no decoder for Q8_K"),
        (lambda: from_blocks(bytes(17), "Q4_0", (1, 32)), ValueError, "takes 18 bytes, but data has 17"),
        (lambda: from_blocks(bytes(18), "Q4_0", (2, 16)), ValueError, "k = 16"),
        (lambda: from_blocks(bytes(18), "Q4_0", (-1, -32)), ValueError, "negative"),
        (lambda: from_blocks(bytes(18), "Q4_0", (1, 32.0)), TypeError, "integers"),
        (lambda: from_blocks("0" * 18, "Q4_0", (1, 32)), TypeError, "not str"),
        (lambda: from_blocks(np.ones(2, ">f4"), "F32", (1, 2)), ValueError, "little-endian"),
        (lambda: from_blocks(np.zeros((32, 36), np.uint8), "Q4_0", (64, 32)), ValueError, "reverse the shape"),
        (lambda: np.asarray(quantize(SOURCE, "Q4_0")), TypeError, "dequantize"),
    ],
)
def test_errors_name_the_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_from_blocks_takes_any_buffer():
    blocks = GGML_BLOCKS["Q4_K"]
    strided = memoryview(blocks.repeat(2))[::2]
    for data in bytearray(blocks), memoryview(blocks), strided, blocks.view(np.uint16), np.asfortranarray(blocks):
        w = from_blocks(data, "q4_k", np.array([8, 1536], np.uint64))
        assert repr(w) == "Quantized(Q4_K, shape=(8, 1536), nbytes=6912)"
        assert_array_equal(w.blocks, blocks, strict=True)


def test_a_memory_map_is_shared_and_cannot_be_written_through(tmp_path):
    mapped = np.memmap(tmp_path / "blocks", np.uint8, "w+", shape=(4, 18))
    w = from_blocks(mapped, "Q4_0", (4, 32))
    assert np.shares_memory(w[1:].blocks, mapped)
    assert mapped.flags.writeable
    assert not w.blocks.flags.writeable
    with pytest.raises(AttributeError):
        w.shape = (2, 64)


def test_transpose_is_lazy(experts):
    assert experts.T.shape == (3, 1024, 4)
    assert experts.T.blocks is experts.blocks
    assert experts.T._transposed
    assert not experts.T.T._transposed
    assert "transposed" in repr(experts.T)
    assert_array_equal(dequantize(experts.T), dequantize(experts).swapaxes(1, 2))


@pytest.mark.parametrize(
    "key", [1, np.int64(-1), s_[::-2], s_[1, 2], s_[:, 1:3], s_[..., 1, :], s_[0, ...], s_[2:2], [2, 0, 2], ()], ids=str
)
def test_indexing_matches_numpy(experts, key):
    assert_array_equal(dequantize(experts[key]), dequantize(experts)[key], strict=True)


@pytest.mark.parametrize("key", [1, s_[1:], s_[..., 1:3], s_[..., 2], s_[0, :, 1], [1, 0]], ids=str)
def test_indexing_a_transpose_matches_numpy(experts, key):
    assert_array_equal(dequantize(experts.T[key]), dequantize(experts.T)[key], strict=True)


def test_bad_indices(experts):
    for w, key in (experts, s_[..., :18]), (experts, s_[0, 0, 0]), (experts.T, s_[0, 1:]), (experts[0].T, [0]):
        with pytest.raises(IndexError, match="packed in blocks"):
            w[key]
    with pytest.raises(IndexError, match="out of bounds"):
        experts[len(experts)]
    with pytest.raises(IndexError, match="too many"):
        experts[0, 0, :, :]
    with pytest.raises(TypeError, match="integers and slices"):
        experts[None]


def test_pickle_holds_only_the_view_and_names_only_the_public_class(experts):
    w = experts[::2, 1:].T
    data = pickle.dumps(w, protocol=3)
    assert [name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"] == ["vkgemm Quantized"]
    assert len(data) < w.nbytes + 300
    assert_array_equal(dequantize(pickle.loads(data)), dequantize(w), strict=True)


def test_a_version_1_pickle_still_loads():
    w = pickle.loads((DATA / "quantized-v1.pickle").read_bytes())
    assert (type(w), w.format, w.shape) == (Quantized, "Q4_K", (256, 2))
    assert_array_equal(w.blocks, GGML_BLOCKS["Q4_K"][:2, :144])


def test_a_newer_pickle_asks_for_an_upgrade(experts, monkeypatch):
    monkeypatch.setattr(Quantized, "__getstate__", lambda _: {"version": 3})
    with pytest.raises(ValueError, match=r"version 3.*upgrade vkgemm"):
        pickle.loads(pickle.dumps(experts))


def test_importing_vkgemm_does_not_import_gguf():
    script = "import sys, vkgemm; print('gguf' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize(("format", "run"), [("Q8_0", 32), ("Q8_0", 16), ("Q4_K", 256), ("Q6_K", 128), ("F16", 1)])
def test_permuted_columns_lose_nothing_and_need_an_order_only_where_blocks_break(format, run):
    w = quantize(np.random.default_rng(run).standard_normal((3, 768)), format)
    columns = np.roll(np.arange(768).reshape(-1, run), 1, axis=0).ravel()
    moved = permuted_columns(w, columns)
    assert np.array_equal(dequantize(moved), dequantize(w)[:, columns])
    assert (moved.format, share_order(moved, w)) == (format, run not in (16, 128))
