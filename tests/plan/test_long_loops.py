"""Old lavapipe ends an invocation's loops after 65,535 turns. Work is right up to our limit, and refused past it.

Mesa 22.3 has the fault and 25.0 has not, so run this file on an old one after changing a kernel's loops.
"""

import numpy as np
import pytest

import vkgemm as vg
from tests.support import plans
from tests.support.records import RECORDS
from vkgemm._oracle import reference
from vkgemm._plan.loops import MOST_TURNS
from vkgemm._plan.rowwise.elementwise import plan_rms_norm
from vkgemm._weights.samples import random_weights

TOO_LONG = {
    "pack": lambda caps: list(plans.weight_passes(caps, "Q4_0", 1, 1 << 25)),
    "rms_norm": lambda caps: plan_rms_norm(caps, *[plans.floats(1 << 24)] * 2, None, None, False, (None, 0.0)),
    "narrow_rows": lambda caps: plans.linear(caps, "F16", 8, 8, 1 << 24, path="coopmat"),
    "scale_exponents": lambda caps: plans.scaled_mm(caps, "E4M3", 8, 256, 1 << 23, blocked=True, path="coopmat"),
    "integer_row_sums": lambda caps: plans.scaled_mm(caps, "INT2_ROW", 1, 1, 1 << 27),
    "integer_finish": lambda caps: plans.scaled_mm(caps, "I8", 1, 1, 1 << 30),
    "weigh_experts": lambda caps: plans.moe_linear(caps, "F16", 1, 20_000, 70_000, 8, 8),
    "route_experts": lambda caps: plans.moe_linear(caps, "F16", 1 << 22, 2, 1, 8, 8),
    "attention_plain": lambda caps: plans.attention(caps, "F16", 1, 1, 1 << 20, 8),
    "attention_merge": lambda caps: plans.attention(caps, "F16", 1, (1 << 29) - 1, 2048, 8, heads=1, kv_heads=1),
    "kv_append": lambda caps: plans.append(caps, "Q8_0", 1, 1, 1, 1 << 20),
}


def ternary(shape, dtype=np.float32, seed=0):
    """Their sums are exact however long, so no missing term hides in a tolerance."""
    return np.random.default_rng(seed).integers(-1, 2, shape, np.int8).astype(dtype)


@pytest.mark.parametrize("kernel", TOO_LONG)
def test_a_loop_that_lavapipe_would_cut_is_refused_there_only(kernel):
    with pytest.raises(vg.UnsupportedError, match="silently end"):
        TOO_LONG[kernel](RECORDS["lavapipe"])
    assert TOO_LONG[kernel](RECORDS["radv-rdna3"])


def test_the_most_experts_for_one_token(device):
    x, w = np.ones((1, 8), np.float32), np.eye(1, 8, dtype=np.float32)[None]
    ids, weights = np.zeros((1, MOST_TURNS), np.int32), np.ones((1, MOST_TURNS), np.float32)
    assert vg.moe_linear(x, w, ids, weights=weights)[0, 0] == MOST_TURNS


def test_the_longest_norm(device):
    x = ternary((1, 256 * MOST_TURNS), np.float16)
    expected = x[0, -4096:] / np.sqrt(np.count_nonzero(x) / x.size)
    np.testing.assert_allclose(vg.rms_norm(x, np.ones_like(x[0]), 0.0)[0, -4096:], expected, rtol=1e-3)


def test_the_longest_quantized_row(device):
    blocks = random_weights("Q4_0", (1, 512 * 64)).blocks
    w = vg.from_blocks(np.tile(blocks, MOST_TURNS // 64), "Q4_0", (1, 512 * MOST_TURNS))
    tail = vg.embedding(vg.asarray(w, device=device), vg.asarray(np.zeros(1, np.int32)))[:, -512 * 64 :]
    np.testing.assert_array_equal(tail.numpy(), vg.dequantize(vg.from_blocks(blocks, "Q4_0", (1, 512 * 64))))


def test_the_most_tokens_for_one_expert(device):
    tokens = 240_000  # in matvec's tiles of four, near the limit
    x, w = ternary((tokens, 8)), ternary((2, 4, 8), seed=1)
    y = vg.moe_linear(x, w, np.ones((tokens, 1), np.int32), path="matvec")
    np.testing.assert_array_equal(y[:, 0], x @ w[1].T)


@pytest.mark.parametrize("path", ["plain", "matvec"])
def test_long_products_are_split(device, path):
    k = 1_100_000  # over 65,535 tiles of 16
    x, w = ternary((1, k)), ternary((2, k), seed=1)
    np.testing.assert_array_equal(vg.linear(x, w.astype(np.float16), path=path), x @ w.T)
    np.testing.assert_array_equal(vg.scaled_mm(x.astype(np.int8), w.astype(np.int8), 1, 1, path=path), x @ w.T)


@pytest.mark.parametrize(("keys", "d"), [(150_000, 8), (200, 3_700)])
def test_long_attention_is_split(device, keys, d):
    q, k = (ternary((1, 1, rows, d), np.float16, seed=rows) for rows in (1, keys))
    v = np.linspace(0, 1, keys * 8).reshape(1, 1, keys, 8).astype(np.float16)  # the last keys matter most
    assert reference.row_error(vg.attention(q, k, v), reference.attention(q, k, v)[0]) < 2e-3
