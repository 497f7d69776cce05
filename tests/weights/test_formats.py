"""Each format on the device holds the weights that the `gguf` package decodes, in little more room."""

import gguf
import numpy as np
import pytest

import vkgemm as vg
from tests.support.paths import DATA
from vkgemm._weights.formats import FORMATS, GGUF_FORMATS
from vkgemm._weights.samples import random_weights

BLOCKS = np.load(DATA / "blocks.npz")


def assert_decodes_like_gguf(w, device):
    is_newer = w.format in ("Q1_0", "Q2_0")  # test_quantized.py holds our own decoder of these to ggml's
    expected = vg.dequantize(w) if is_newer else gguf.dequantize(w.blocks, gguf.GGMLQuantizationType[w.format])
    np.testing.assert_array_equal(vg.dequantize(vg.asarray(w, device=device)).numpy(), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_real_and_random_blocks_decode_like_gguf(name, device):
    assert_decodes_like_gguf(vg.from_blocks(BLOCKS[f"{name}.blocks"], name, BLOCKS["source"].shape), device)
    # Enough pieces to meet every entry of the largest codebook.
    assert_decodes_like_gguf(random_weights(name, (203, 1536)), device)


def test_every_nvfp4_scale_decodes_like_gguf(device):
    blocks = np.random.default_rng(0).integers(0, 256, (64, 36), np.uint8)
    blocks[:, :4] = np.arange(256).reshape(64, 4)
    assert_decodes_like_gguf(vg.from_blocks(blocks, "NVFP4", (64, 64)), device)


@pytest.mark.parametrize("row", FORMATS.values(), ids=FORMATS)
def test_the_device_layout_is_at_most_a_tenth_larger(row):
    assert row.device_bytes(8, 256) <= 1.1 * 8 * row.row_bytes(256)
