"""`from_groups` on the host. The conformance suite covers its weights on the device."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vkgemm as vg
from vkgemm._weights.formats import GROUP_FORMATS
from vkgemm._weights.samples import random_weights

CODES = np.random.default_rng(0).integers(16, size=(5, 128), dtype=np.uint8)
SCALES = np.full((5, 2), 0.5, np.float32)


@given(
    bits=st.sampled_from([2, 4, 8]),
    group_size=st.sampled_from([32, 64, 128, 96, 160]),
    groups=st.integers(1, 3),
    rows=st.lists(st.integers(0, 3), min_size=1, max_size=3),
    dtype=st.sampled_from([np.float16, np.float32, ml_dtypes.bfloat16]),
    order=st.sampled_from("CF"),
    seed=st.integers(0, 100),
)
def test_packing_loses_nothing(bits, group_size, groups, rows, dtype, order, seed):
    groups = groups if group_size in (32, 64, 128) else 1
    rng = np.random.default_rng(seed)
    codes = np.asarray(rng.integers(2**bits, size=(*rows, groups * group_size)), order=order)
    scales, zeros = (rng.normal(0, size, (*rows, groups)).astype(dtype) for size in (0.01, 2**bits))
    w = vg.from_groups(codes, scales, zeros, bits=bits, group_size=group_size)
    wide_scales, wide_zeros = (each.astype(np.float64).repeat(group_size, axis=-1) for each in (scales, zeros))
    expected = (codes - wide_zeros) * wide_scales
    for same in (w, pickle.loads(pickle.dumps(w)), vg.from_blocks(w.blocks, w.format.lower(), w.shape)):
        np.testing.assert_array_equal(vg.dequantize(same, np.float64), expected, strict=True)
    np.testing.assert_array_equal(vg.dequantize(w[..., 1:, :].T, np.float64), expected[..., 1:, :].swapaxes(-1, -2))


@pytest.mark.parametrize(("bits", "first_byte"), [(2, 0b11_10_01_00), (4, 0x10), (8, 0)])
def test_a_block_is_scale_zero_and_codes_from_the_lowest_bits(bits, first_byte):
    w = vg.from_groups([np.arange(64) % 4], [[0.5, 2]], [[1, 3]], bits=bits, group_size=32)
    blocks = w.blocks.reshape(2, 4 + 4 * bits)
    assert blocks[:, :4].copy().view("<f2").tolist() == [[0.5, 1], [2, 3]]
    assert blocks[:, 4].tolist() == [first_byte] * 2


@pytest.mark.parametrize(
    ("scales", "zeros", "group_size", "format"),
    [
        (0.5, None, 64, "INT4_G64"),
        (2.0**-24, 7.25, 32, "INT4_G32"),
        (0.1, None, 64, "INT4_G64_F32"),
        (1e6, None, 64, "INT4_G64_F32"),
        (0.5, 7.3, 64, "INT4_G64_F32"),
        (0.5, None, 128, "INT4_ROW"),
        (0.1, None, -1, "INT4_ROW"),
    ],
)
def test_the_format_is_the_smallest_that_is_exact(scales, zeros, group_size, format):
    w = vg.from_groups(CODES, scales, zeros, bits=4, group_size=group_size)
    expected = (CODES - float(np.float32(8 if zeros is None else zeros))) * float(np.float32(scales))
    assert w.format == format
    np.testing.assert_array_equal(vg.dequantize(w, np.float64), expected)


@pytest.mark.parametrize(("group_size", "groups"), [(32, 0), (-1, 1)])
def test_k_may_be_zero(group_size, groups):
    w = vg.from_groups(CODES[:, :0], np.ones((5, groups)), bits=4, group_size=group_size)
    assert (w.nbytes, vg.dequantize(w).shape) == (0, (5, 0))


def test_a_row_may_be_longer_than_a_working_chunk():
    codes = np.random.default_rng(0).integers(4, size=(2, 2**17 + 32))
    np.testing.assert_array_equal(vg.dequantize(vg.from_groups(codes, 1, bits=2, group_size=-1)), codes - 2)


def test_working_memory_is_bounded(peak_memory):
    codes, scales = np.broadcast_to(np.int64(3), (2048, 4096)), np.broadcast_to(0.1, (2048, 128))
    w = vg.from_groups(codes, scales, bits=2, group_size=32)
    assert peak_memory() < w.nbytes + 2e6
    assert vg.dequantize(w, np.float16).nbytes + w.nbytes + 6e6 > peak_memory()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 3}, ValueError, "2, 4 or 8"),
        ({"bits": 4.0}, TypeError, "bits must be an integer"),
        ({"bits": 2}, ValueError, "0 to 3, not 0 to 15"),
        ({"group_size": 16}, ValueError, "32, 64, 128"),
        ({"group_size": 0}, ValueError, "32, 64, 128"),
        ({"group_size": None}, TypeError, "group_size must be an integer"),
        ({"codes": CODES.astype(np.int8) - 8}, ValueError, "add 8"),
        ({"codes": CODES.astype(np.float32)}, TypeError, "must be integers"),
        ({"codes": CODES[0]}, ValueError, r"\[\.\.\., n, k\]"),
        ({"codes": CODES.T}, ValueError, "transpose"),
        ({"codes": CODES[:, :96]}, ValueError, "multiple of 64"),
        ({"codes": CODES[:, :48], "group_size": -1}, ValueError, "multiple of 32"),
        ({"scales": SCALES.T}, ValueError, "scales looks transposed"),
        ({"zeros": SCALES.T}, ValueError, "zeros looks transposed"),
        ({"scales": SCALES[:, :1]}, ValueError, r"shape \(5, 2\), not \(5, 1\)"),
        ({"scales": SCALES * np.nan}, ValueError, "scales holds NaN"),
        ({"scales": 1e300}, ValueError, "too large for float32"),
        ({"zeros": np.inf}, ValueError, "zeros holds NaN, infinity"),
        ({"scales": None}, TypeError, "scales must hold real numbers"),
        ({"zeros": 1j}, TypeError, "zeros must hold real numbers"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=f"from_groups: .*{message}"):
        vg.from_groups(**{"codes": CODES, "scales": SCALES, "bits": 4, "group_size": 64} | change)


@pytest.mark.parametrize("format", GROUP_FORMATS)
def test_quantize_points_to_from_groups(format):
    with pytest.raises(ValueError, match=r"no encoder.*from_groups"):
        vg.quantize(np.ones((2, 128)), format)


def test_from_blocks_checks_whole_rows():
    blocks = random_weights("INT4_ROW", (3, 96)).blocks
    with pytest.raises(ValueError, match="takes 120 bytes"):
        vg.from_blocks(blocks, "INT4_ROW", (3, 64))
    with pytest.raises(ValueError, match="not a multiple"):
        vg.from_blocks(blocks, "INT4_ROW", (3, 100))


@pytest.mark.parametrize(
    ("size", "mend"), [(16, "that close together"), (256, "groups of 128"), (96, "groups of 32"), (100, "whole number")]
)
def test_a_group_size_that_no_kernel_has_gets_advice_that_works(size, mend):
    with pytest.raises(ValueError, match=mend):
        vg.from_groups(np.zeros((2, 768), np.uint8), 1.0, bits=4, group_size=size)
