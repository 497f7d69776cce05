import tracemalloc

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.paths import DATA
from vkgemm import quantize
from vkgemm._weights.encoders import ENCODERS

with np.load(DATA / "blocks.npz") as archive:
    GGML = dict(archive)
SOURCE = GGML["source"]
# The widest gap between levels, as a fraction of the peak, when a grid just covers -peak to peak.
STEPS = {
    "Q2_K": 2 / 3,
    "Q3_K": 1 / 3,
    "Q4_K": 2 / 15,
    "Q5_K": 2 / 31,
    "Q6_K": 1 / 31,
    "IQ4_NL": 24 / 113,
    "IQ4_XS": 24 / 113,
}
SMALLEST_HALF = 2.0**-24

pytestmark = pytest.mark.filterwarnings("error")
every_format = pytest.mark.parametrize("format", ENCODERS)


def decode(blocks, format):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[format]).astype(np.float64)


def round_trip(values, format):
    return decode(quantize(values, format).blocks, format)


def rms(values, axis=None):
    return np.sqrt(np.mean(np.square(values), axis))


def relative_error(values, format):
    return rms(round_trip(values, format) - values) / rms(values)


@every_format
def test_error_is_within_five_percent_of_ggmls(format):
    assert rms(round_trip(SOURCE, format) - SOURCE) <= 1.05 * rms(decode(GGML[f"{format}.blocks"], format) - SOURCE)


@every_format
def test_the_same_values_give_the_same_bytes(format):
    values = SOURCE.copy()
    expected = quantize(values, format).blocks
    assert_array_equal(values, SOURCE)
    for same in values, np.asfortranarray(values), values.astype(np.float64), values.repeat(2, axis=1)[:, ::2]:
        assert_array_equal(quantize(same, format).blocks, expected)


@every_format
def test_blocks_keep_their_places_across_chunks(format):
    values = np.broadcast_to(SOURCE, (13, *SOURCE.shape))
    assert_allclose(rms(round_trip(values, format) - values, (1, 2)), rms(round_trip(SOURCE, format) - SOURCE), 1e-3)


@every_format
def test_zeros_stay_zero(format):
    values = SOURCE.copy()
    values[0] = values[1, 32:64] = values[2, 256:512] = 0
    values[3] = -0.0
    assert not round_trip(values, format)[values == 0].any()
    assert quantize(np.zeros((0, 256)), format).shape == (0, 256)


@every_format
def test_constant_blocks_have_the_precision_of_float16(format):
    limit = ENCODERS[format].limit
    constants = np.geomspace(0.5, limit, 100).clip(max=limit)
    values = np.concatenate([constants, -constants])[:, None].repeat(256, axis=1)
    assert_allclose(round_trip(values, format), values, rtol=2.0**-10)


@every_format
@pytest.mark.parametrize("seed", range(3))
def test_every_block_is_within_half_a_step(format, seed):
    rng = np.random.default_rng(seed)
    shape = (64, 256)
    normal = rng.standard_normal(shape)
    values = np.concatenate(
        [
            normal,
            np.abs(normal),
            -np.abs(normal),
            np.sign(normal),
            rng.uniform(-1, 1, shape),
            rng.standard_cauchy(shape),
            normal * (rng.random(shape) < 0.05),
            normal + rng.normal(0, 30, (64, 1)),
            normal + rng.normal(0, 30, (64, 8)).repeat(32, axis=1),
            normal * 10 ** rng.uniform(-6, 0, (64, 16)).repeat(16, axis=1),
        ]
    )
    limit = ENCODERS[format].limit
    values /= np.abs(values).max(axis=1, keepdims=True)
    for peaks in limit * 10 ** rng.uniform(-16, 0, len(values)), limit * rng.uniform(0.7, 1, len(values)), limit:
        weights = values * np.reshape(peaks, (-1, 1))
        # No scale is finer than float16's smallest, and IQ4's levels are up to 24 apart.
        bounds = np.maximum(STEPS[format] * peaks, 24 * SMALLEST_HALF) / 2
        assert (rms(round_trip(weights, format) - weights, 1) <= bounds).all()


@pytest.mark.parametrize("format", ["Q2_K", "Q4_K", "Q5_K"])
@pytest.mark.parametrize("centre", [3, -3, 1000, -1000])
def test_offsets_serve_blocks_of_one_sign(format, centre):
    values = centre + np.random.default_rng(0).uniform(-1, 1, (16, 256))
    # A grid need cover only the weights' own range and one step of the offset.
    offset_step = abs(centre) / (15 if format == "Q2_K" else 63)
    assert rms(round_trip(values, format) - values) < (2 + offset_step) * STEPS[format] / 4


@every_format
@pytest.mark.parametrize("factor", [2.0**-8, 2.0**19])
def test_error_does_not_depend_on_magnitude(format, factor):
    assert relative_error(SOURCE * factor, format) < 1.05 * relative_error(SOURCE, format)


@every_format
@pytest.mark.parametrize("size", [1e-6, 1e-8, 1e-12, 1e-25, 1e-37, 1e-39, 1e-45])
def test_tiny_weights_are_no_worse_than_zeros(format, size):
    for values in SOURCE.astype(np.float64) * size, np.full((1, 256), size), np.full((1, 256), -size):
        assert relative_error(values, format) <= 1


@every_format
def test_what_cannot_be_encoded(format):
    beyond = ENCODERS[format].limit * 1.001
    causes = (np.nan, "NaN"), (np.inf, "infinity"), *((size, f"overflows {format}") for size in (beyond, -beyond, 1e39))
    for value, cause in causes:
        values = np.ones((2, 256))
        values[1, 7] = value
        with pytest.raises(ValueError, match=cause):
            quantize(values, format)
    with pytest.raises(ValueError, match=f"k = 272.*{format}'s block"):
        quantize(SOURCE[:, :272], format)


@every_format
def test_working_memory_is_bounded(format):
    values = np.broadcast_to(SOURCE[0], (1400, 1536))
    tracemalloc.start()
    try:
        w = quantize(values, format)
        assert tracemalloc.get_traced_memory()[1] < w.nbytes + 2**23
    finally:
        tracemalloc.stop()
