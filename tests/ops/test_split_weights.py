"""Weights past the limit for one buffer, which is lowered here to 64 KiB."""

import dataclasses

import numpy as np
import pytest

import vkgemm as vg
from vkgemm._oracle import reference, tolerances
from vkgemm._weights.samples import random_weights

RNG = np.random.default_rng(0)
each_format = pytest.mark.parametrize("format", ["Q4_0", "F16"])


@pytest.fixture(scope="module")
def small():
    with vg.Device() as device:
        device._caps = dataclasses.replace(device.caps, max_allocation_size=64 << 10, max_sparse_size=0)
        device._poison = True
        yield device
    assert not device._validation_messages


def split(host, device):
    array = vg.asarray(host, device=device)
    assert len(array.parts) > 2
    assert (array.shape, array.nbytes, isinstance(array, vg.Array)) == (host.shape, host.nbytes, True)
    return array


@each_format
def test_linear(small, format):
    w, x = random_weights(format, (1001, 256)), RNG.standard_normal((2, 3, 256), np.float32)
    bias, residual, weights = RNG.random(1001, np.float32), RNG.random((3, 1001), np.float32), split(w, small)
    y = vg.linear(x, weights, bias, residual=residual, activation="silu")
    assert reference.row_error(y, reference.linear(x, w, bias, "silu", residual)) < tolerances.PRODUCT
    given, out = vg.asarray(x[0], device=small), vg.asarray(residual, device=small)
    with small.capture() as graph:
        vg.linear(given, weights, residual=out, out=out)
    graph.replay()
    graph.replay()
    assert reference.row_error(out, 2 * reference.linear(x[0], w) + residual) < tolerances.PRODUCT


@each_format
def test_embedding_and_indexing(small, format):
    w, ids = random_weights(format, (1001, 256)), np.array([[0, 1000, 333], [334, -1, 1001]])
    table, decoded = split(w, small), vg.dequantize(w)
    rows = vg.embedding(table, vg.asarray(ids, device=small))
    np.testing.assert_array_equal(rows, decoded[ids % 1001] * ((ids >= 0) & (ids < 1001))[..., None])
    np.testing.assert_array_equal(table, decoded)
    np.testing.assert_array_equal(table[-1], decoded[-1])
    np.testing.assert_array_equal(table[990:], decoded[990:])
    with pytest.raises(ValueError, match=r"0\.\.1000"):
        vg.embedding(table, ids)


@each_format
@pytest.mark.parametrize("is_weighted", [False, True])
def test_experts(small, format, is_weighted):
    w, x = random_weights(format, (31, 32, 256)), RNG.standard_normal((5, 256), np.float32)
    ids, weights = RNG.integers(31, size=(5, 3)), RNG.random((5, 3), np.float32) if is_weighted else None
    y = vg.moe_linear(x, split(w, small), ids, weights=weights)
    assert reference.row_error(y, reference.moe_linear(x, w, ids, weights)) < tolerances.PRODUCT


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.T,
        lambda w: w[::2],
        lambda w: w.astype(np.float32),
        lambda w: w.reshape(-1),
        lambda w: w.copy_from(0),
        lambda w: vg.add(w, 1),
        lambda w: vg.linear(w, w),
        lambda w: vg.matmul(np.ones(1001), w),
    ],
)
def test_any_other_use_names_the_cause(small, use):
    with pytest.raises(vg.UnsupportedError, match="one buffer can hold, so it is kept in parts"):
        use(split(random_weights("F16", (1001, 256)), small))
