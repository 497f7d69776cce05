"""Act-order weights behave as their decoding does, wherever quantized weights may go."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkgemm as vg
from tests.support.checkpoint_files import CHECKPOINTS, decoded
from vkgemm._conformance.expect import row_error
from vkgemm._oracle.tolerances import PRODUCT

NAME = "gptq-4bit-act-order"
DENSE = decoded(NAME)["layer.weight"]  # GPTQModel's
N, K = DENSE.shape


@pytest.fixture(scope="module")
def w():
    return vg.load_safetensors(CHECKPOINTS / NAME)["layer.weight"]


@pytest.fixture(scope="module")
def a(w, device):
    return vg.asarray(w, device=device)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_linear_with_its_options(a):
    x, extra, bias, residual = normal(2, 3, K), normal(K), normal(N), normal(3, N)
    normed = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * extra
    actual = vg.linear(x, a, bias, norm=extra, activation="relu", residual=residual)
    assert row_error(actual, np.maximum(normed @ DENSE.T + bias, 0) + residual) < PRODUCT
    gate = x[::-1]
    assert row_error(vg.linear(x, a, gate=gate), x * gate / (1 + np.exp(-gate)) @ DENSE.T) < PRODUCT
    assert vg.linear(x[:0], a).shape == (0, 3, N)


def test_strided_activations_a_slice_of_rows_and_host_weights(w, a, device):
    x = normal(K, 6)
    assert row_error(vg.linear(vg.asarray(x, device=device).T, a[8:]).numpy(), x.T @ DENSE[8:].T) < PRODUCT
    assert row_error(vg.linear(x.T, w), x.T @ DENSE.T) < PRODUCT


def test_products_across_the_blocks(a):
    dy, bias = normal(6, N), normal(K)
    assert row_error(vg.matmul(dy, a), dy @ DENSE) < PRODUCT
    assert row_error(vg.linear(dy, a.T, bias, activation="relu"), np.maximum(dy @ DENSE + bias, 0)) < PRODUCT


def test_experts_and_batches_that_share_an_order(a):
    x, ids, experts = normal(3, K), np.array([[1], [0], [1]]), DENSE.reshape(2, N // 2, K)
    stacked = a.reshape(experts.shape)
    assert row_error(vg.moe_linear(x, stacked, ids), np.einsum("tk,tjnk->tjn", x, experts[ids])) < PRODUCT
    assert row_error(vg.matmul(x, stacked.T), x @ experts.swapaxes(1, 2)) < PRODUCT


def test_decoding_and_looking_up(a):
    assert_array_equal(vg.dequantize(a).numpy(), DENSE)
    assert_array_equal(a.T.numpy(), DENSE.T)
    assert_array_equal(a.reshape(2, N // 2, K)[:, 3:5].numpy(), DENSE.reshape(2, -1, K)[:, 3:5])
    assert_array_equal(vg.embedding(a, [5, 0, 5]), DENSE[[5, 0, 5]])


def test_views_joins_and_pickles_on_the_host_keep_the_order(w):
    assert_array_equal(vg.dequantize(w[3]), DENSE[3])
    assert_array_equal(vg.dequantize(w[[4, 1]].T), DENSE[[4, 1]].T)
    assert_array_equal(vg.dequantize(vg.concatenate([w[8:], w[:8]])), np.roll(DENSE, -8, axis=0))
    assert_array_equal(vg.dequantize(pickle.loads(pickle.dumps(w.T))), DENSE.T)
    assert pickle.loads(pickle.dumps(w)) == w


def test_what_would_lose_the_order_is_refused(w):
    plain = vg.from_blocks(w._blocks, w.format, w.shape)
    assert plain != w
    assert (plain.__getstate__()["version"], w.__getstate__()["version"]) == (1, 2)
    with pytest.raises(ValueError, match="without their order"):
        _ = w.blocks
    with pytest.raises(ValueError, match="group their columns differently"):
        vg.concatenate([w, plain])
