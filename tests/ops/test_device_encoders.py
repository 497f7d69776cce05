"""`quantize_array`, judged by the `gguf` package's decoder and by ggml's own encodings."""

import gc
import weakref

import gguf
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vkgemm as vg
from tests.support.paths import DATA
from vkgemm._engine.services import most_in_use
from vkgemm._ops import quantize as module
from vkgemm._ops.quantize import quantize_array
from vkgemm._weights.encoders import DEVICE_ENCODERS, ENCODERS

with np.load(DATA / "blocks.npz") as archive:
    GGML = dict(archive)
SOURCE = GGML["source"]
SEARCHED, PLAIN = list(ENCODERS), [format for format in DEVICE_ENCODERS if format not in ENCODERS]


def decode(blocks, format):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[format])


def by_gguf(values, format):
    return decode(gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[format]), format)


def errors(decoded, values):
    """Of each row."""
    return np.linalg.norm(decoded.astype(np.float64) - values, axis=-1)


def awkward_rows(limit):
    normal = np.random.default_rng(0).standard_normal(SOURCE.shape[1])
    unit = normal / np.abs(normal).max()
    rows = [
        0 * unit,
        np.abs(unit),
        unit * (unit > 0.5),
        unit + 300,
        unit * limit,
        unit * 1e-6,
        unit * 1e-25,
        0 * unit - 3,
    ]
    return np.array(rows, np.float32)


@pytest.mark.parametrize("format", SEARCHED)
def test_searched_formats_are_as_good_as_ggmls_and_the_hosts(device, format):
    w = vg.asarray(SOURCE, device=device)
    blocks = module._blocks(w, format).numpy().reshape(len(SOURCE), -1)
    decoded = quantize_array(w, format).numpy()
    assert_allclose(decoded, decode(blocks, format), rtol=1e-6, atol=1e-7)
    ggmls = decode(GGML[f"{format}.blocks"], format)
    assert np.linalg.norm(decoded - SOURCE) <= np.linalg.norm(ggmls - SOURCE)

    values = awkward_rows(ENCODERS[format].limit)
    blocks = module._blocks(vg.asarray(values, device=device), format).numpy().reshape(len(values), -1)
    hosts = decode(vg.quantize(values, format).blocks, format)
    assert (errors(decode(blocks, format), values) <= 1.01 * errors(hosts, values)).all()


@pytest.mark.parametrize("format", PLAIN)
def test_plain_formats_have_ggufs_bytes(device, format):
    # In bfloat16, many groups have two peaks of opposite signs.
    for values in SOURCE.astype(ml_dtypes.bfloat16).astype(np.float32), awkward_rows(65504):
        blocks = module._blocks(vg.asarray(values, device=device), format).numpy()
        expected = gguf.quantize(values + np.float32(0), gguf.GGMLQuantizationType[format])
        assert_array_equal(blocks.reshape(expected.shape), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_chunks_and_views_keep_their_places(device, monkeypatch, dtype):
    monkeypatch.setattr(module, "CHUNK_WEIGHTS", 512)
    values = np.random.default_rng(0).standard_normal((3, 13, 64)).astype(dtype)
    w = vg.asarray(values, device=device)
    for view in (lambda x: x), (lambda x: x[1, 2]), (lambda x: x[::2, 1:, 1:33]), (lambda x: x.reshape(64, 39).T):
        q = quantize_array(view(w), "q8_0")
        assert (q.format, q.shape, q.device) == ("Q8_0", view(values).shape, device)
        assert_array_equal(q.numpy(), by_gguf(view(values), "Q8_0"))
    assert quantize_array(w[:, :0], "Q8_0").shape == (3, 0, 64)


@pytest.mark.parametrize(("format", "factor"), [("MXFP4", 1), ("TQ2_0", 1), ("F16", 1), ("Q8_0", 2.0**18)])
def test_the_host_encodes_the_rest(device, monkeypatch, format, factor):
    monkeypatch.setattr(module, "_HOST_PIECE_WEIGHTS", 5000)
    values = SOURCE.reshape(2, 4, -1) * np.float32(factor)
    q = quantize_array(vg.asarray(values, device=device), format)
    assert q.format == format
    assert_array_equal(q.numpy(), by_gguf(values, format))


@pytest.mark.parametrize(
    ("format", "k", "value"),
    [
        *[(format, 256, value) for format in ("Q4_K", "Q8_0", "MXFP4") for value in (np.nan, -np.inf)],
        *[("Q4_K", 256, 5e6), ("Q4_0", 256, -6e5), ("F16", 256, 7e4)],
        *[("Q4_K", 288, 0), ("IQ2_XS", 256, 0), ("INT4_G32", 256, 0), ("Q9", 256, 0)],
    ],
)
def test_refusals_are_those_of_the_host(device, format, k, value):
    values = np.ones((3, k), np.float32)
    values[2, 77] = value
    with pytest.raises(ValueError, match="quantize: ") as expected:
        vg.quantize(values, format)
    with pytest.raises(ValueError, match="quantize: ") as found:
        quantize_array(vg.asarray(values, device=device), format)
    assert str(found.value) == str(expected.value)


def test_quantized_weights_are_refused(device):
    with pytest.raises(TypeError, match="quantized already"):
        quantize_array(vg.asarray(vg.quantize(SOURCE, "Q8_0"), device=device), "Q4_0")


def test_scratch_is_that_of_one_chunk(device, monkeypatch):
    monkeypatch.setattr(module, "CHUNK_WEIGHTS", SOURCE.size)
    w = vg.asarray(np.tile(SOURCE, (20, 1)), device=device)
    device.synchronize()
    before = most_in_use(device, from_now=True)
    q = quantize_array(w, "Q4_K")
    assert most_in_use(device) - before < 1.1 * q.nbytes + 40 * SOURCE.size


def test_weights_over_one_buffer_and_the_devices_end():
    device = vg.Device(limits={"max_allocation_size": 1 << 20})
    for values in np.tile(SOURCE, (30, 1)), SOURCE[:1, :32]:
        assert_array_equal(quantize_array(vg.asarray(values, device=device), "Q8_0").numpy(), by_gguf(values, "Q8_0"))
    alive = weakref.ref(device)
    del device
    gc.collect()
    assert alive() is None
