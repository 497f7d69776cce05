"""Wrong arguments to attention, its merge and its cache are named before anything is uploaded or run."""

import numpy as np
import pytest

import vkgemm as vg
from vkgemm._weights.samples import random_weights


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


Q, KV = ones(2, 4, 3, 32), ones(2, 2, 7, 32)


@pytest.fixture
def idle(device, monkeypatch):
    """Call it to make any later use of device memory a failure."""

    def forbid():
        for method in ("allocate", "run_on"):
            monkeypatch.setattr(device._executor, method, lambda *args: pytest.fail("the device was used"))

    return forbid


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be an array"),
        ({"q": Q[0]}, ValueError, r"q \(4, 3, 32\).*missing axis"),
        ({"q": Q.astype(np.int32)}, TypeError, "q .*int32"),
        ({"q": Q[:, :3]}, ValueError, "3 query heads must be a multiple of the 2 KV heads"),
        ({"q": Q[:1]}, ValueError, r"q \(1, 4, 3, 32\), k \(2, 2, 7, 32\)"),
        ({"k": KV[..., :16]}, ValueError, r"\[b, hkv, lk, d\]"),
        ({"v": KV[:, :, :6]}, ValueError, r"v \(2, 2, 6, 32\)"),
        ({"v": KV[..., :0]}, ValueError, "at least 1"),
        ({"k": KV.astype(np.int8)}, TypeError, "k must be one of .*Q8_0.*int8"),
        ({"v": random_weights("Q4_K", (2, 2, 7, 256))}, vg.UnsupportedError, "v must be one of .*not Q4_K"),
        ({"k": random_weights("Q8_0", (2, 2, 32, 32)).T}, ValueError, "quantized along its last axis"),
        ({"mask": ones(3, 6, dtype=bool)}, ValueError, r"mask \(3, 6\) does not broadcast .*\(2, 4, 3, 7\)"),
        ({"mask": ones(3, 7, dtype=int)}, TypeError, "mask must be boolean"),
        ({"causal": "lower_left"}, ValueError, "causal must be .*upper_left"),
        ({"causal": ones(3, 7, dtype=bool)}, ValueError, "causal must be"),
        ({"window": 4}, ValueError, r"window must be \(left, right\)"),
        ({"window": (-1, 0)}, ValueError, "None for no limit"),
        ({"window": (1.5, 0)}, ValueError, "count of keys"),
        ({"window": (True, False)}, ValueError, "count of keys"),
        ({"kv_lengths": [7, 8]}, ValueError, r"kv_lengths must lie in 0\.\.7"),
        ({"kv_lengths": [-1, 7]}, ValueError, r"kv_lengths must lie in 0\.\.7"),
        ({"kv_lengths": [7]}, ValueError, r"kv_lengths must have shape \(2,\)"),
        ({"kv_lengths": [7.0, 7.0]}, TypeError, "kv_lengths must be int32"),
        ({"scale": "auto"}, TypeError, "scale must be a number"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"scale": 10**400}, ValueError, "scale must be finite"),
        ({"softcap": -1}, ValueError, "softcap must be positive"),
        ({"softcap": 1e-60}, ValueError, "softcap must be positive"),
        ({"alibi_slopes": ones(2)}, ValueError, r"alibi_slopes must have shape \(4,\) or \(2, 4\)"),
        ({"sinks": ones(2, 4)}, ValueError, r"sinks must have shape \(4,\)"),
        ({"out": ones(2, 4, 3, 16)}, ValueError, r"\(2, 4, 3, 32\)"),
        ({"out": [0.0]}, TypeError, "out must be an Array"),
        ({"qk_precision": "bfloat16"}, ValueError, "qk_precision must be"),
        ({"path": "flash"}, ValueError, "path must be None or one of"),
        ({"path": "matvec"}, vg.UnsupportedError, "no matvec kernel"),
    ],
)
def test_attention(idle, wrong, error, message):
    idle()
    with pytest.raises(error, match=f"^attention.*{message}"):
        vg.attention(**{"q": Q, "k": KV, "v": KV} | wrong)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"lse_b": None}, TypeError, "lse_b must be an array"),
        ({"out_b": Q[:1]}, ValueError, r"out_b \(1, 4, 3, 32\)"),
        ({"lse_a": Q[..., :1]}, ValueError, r"lse_a \(2, 4, 3, 1\)"),
        ({"out_a": Q.astype(np.int32)}, TypeError, "out_a"),
    ],
)
def test_merge_attention(idle, wrong, error, message):
    idle()
    with pytest.raises(error, match=f"^merge_attention.*{message}"):
        vg.merge_attention(**{"out_a": Q, "lse_a": Q[..., 0], "out_b": Q, "lse_b": Q[..., 0]} | wrong)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"capacity": 0}, ValueError, "must be positive"),
        ({"capacity": 7.5}, TypeError, "7.5"),
        ({"k_format": "q4_k"}, ValueError, "k_format must be one of .*IQ4_NL"),
        ({"v_format": np.float16}, ValueError, "v_format must be one of"),
        ({"v_format": "q8_0", "head_dim": 40}, ValueError, "multiple of 32, not 40"),
        ({"device": 0}, TypeError, "device must be a vkgemm.Device"),
    ],
)
def test_new_cache(idle, wrong, error, message):
    idle()
    with pytest.raises(error, match=f"^KVCache.*{message}"):
        vg.KVCache(**{"batch": 2, "kv_heads": 2, "capacity": 7, "head_dim": 32} | wrong)


@pytest.mark.parametrize(
    ("k", "v", "error", "message"),
    [
        (KV, None, TypeError, "v must be an array"),
        (KV, KV[:, :, :1], ValueError, r"must both be \(2, 2, tokens, 32\)"),
        (KV[:, :, 0], KV[:, :, 0], ValueError, r"k \(2, 2, 32\)"),
        (ones(2, 2, 8, 32), ones(2, 2, 8, 32), ValueError, "8 tokens .* capacity of 7"),
        (vg.quantize(KV, "Q8_0"), KV, TypeError, "Q8_0"),
    ],
)
def test_append(idle, k, v, error, message):
    cache = vg.KVCache(2, 2, 7, 32)
    idle()
    with pytest.raises(error, match=f"^KVCache.append.*{message}"):
        cache.append(k, v)
