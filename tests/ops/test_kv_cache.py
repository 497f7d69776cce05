"""The cache in a decode loop, and when it is full. What it stores is among the conformance cases."""

import numpy as np
import pytest

import vkgemm as vg
from tests.ops.test_bad_input import forbid_work
from vkgemm._oracle import reference

FULL = "capacity of 6 tokens"


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float16)


@pytest.mark.parametrize(("k_format", "v_format"), [("f16", "f16"), ("q8_0", "q4_0")])
def test_one_graph_serves_a_decode_loop(device, k_format, v_format):
    cache = vg.KVCache(2, 2, 80, 32, k_format=k_format, v_format=v_format)
    q, k, v = (vg.zeros((2, heads, 1, 32), np.float16) for heads in (4, 2, 2))
    with device.capture() as graph:
        cache.append(k, v)
        out = vg.attention(q, cache.k, cache.v, kv_lengths=cache.lengths, causal=True)
    assert cache.lengths.numpy().tolist() == [0, 0]

    for prompt in (50, 3):
        cache.reset()
        cache.append(*normal(prompt, 2, 2, 2, prompt, 32))
        cache.lengths[1] = 1
        for step in range(1, 31):
            for index, array in enumerate((q, k, v)):
                array.copy_from(normal((prompt, step, index), *array.shape))
            graph.replay()
            lengths, keys, values = [prompt + step, 1 + step], cache.k.numpy(), cache.v.numpy()
            assert cache.lengths.numpy().tolist() == lengths
            for slots, new in ((keys, k), (values, v)):
                newest = slots[[0, 1], :, [length - 1 for length in lengths]]
                assert reference.row_error(newest, new.numpy()[:, :, 0]) < (0.2 if v_format == "q4_0" else 1e-9)
            expected, _ = reference.attention(q.numpy(), keys, values, kv_lengths=lengths)
            assert reference.row_error(out.numpy(), expected) < 5e-3


@pytest.mark.parametrize("format", ["f16", "q8_0"])
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("wait", ["synchronize", "readback"])
def test_overflow_writes_nothing_raises_once_and_the_device_goes_on(device, format, captured, wait):
    cache = vg.KVCache(2, 2, 6, 32, k_format=format, v_format=format)
    cache.append(*normal(0, 2, 2, 2, 5, 32))
    cache.lengths[1] = 2
    expected = [cache.k.numpy(), cache.v.numpy()]
    # Q8_0 holds these exactly.
    new = vg.asarray(np.full((2, 2, 2, 32), 127, np.float16))
    if captured:
        with device.capture() as graph:
            cache.append(new, new)
    append = graph.replay if captured else lambda: cache.append(new, new)

    append()
    with pytest.raises(vg.VkgemmError, match=FULL):
        device.synchronize() if wait == "synchronize" else new.numpy()

    # A write past the first sequence's end would land in its next head, or in the second sequence.
    assert cache.lengths.numpy().tolist() == [5, 4]
    for slots, wanted in zip((cache.k, cache.v), expected, strict=True):
        wanted[1, :, 2:4] = 127
        np.testing.assert_array_equal(slots.numpy(), wanted)
    cache.reset()
    for _ in range(3):
        append()
    assert cache.lengths.numpy().tolist() == [6, 6]


@pytest.mark.parametrize("length", [-1, 7, 2**31 - 1])
def test_a_length_out_of_range_is_never_written_at(device, length):
    cache = vg.KVCache(1, 2, 6, 32)
    cache.lengths[0] = length
    cache.append(*normal(0, 2, 1, 2, 1, 32))
    with pytest.raises(ValueError, match=FULL):
        device.synchronize()
    assert not cache.k.numpy().any()


def test_no_tokens_fit_a_full_cache(device):
    cache = vg.KVCache(1, 2, 6, 32)
    for tokens in (6, 0):
        cache.append(*normal(0, 2, 1, 2, tokens, 32))
    assert cache.lengths.numpy().tolist() == [6]


def test_the_error_names_the_sequence_that_was_full(device):
    cache = vg.KVCache(3, 1, 6, 32)
    cache.lengths[2] = 6
    cache.append(*normal(0, 2, 3, 1, 1, 32))
    with pytest.raises(vg.CacheFullError, match="sequence 2 would"):
        device.synchronize()


def test_a_view_of_the_cache_is_appended_as_if_it_were_copied_first(device):
    cache = vg.KVCache(1, 2, 64, 32)
    cache.append(*normal(0, 2, 1, 2, 20, 32))
    k, v = cache.k.numpy(), cache.v.numpy()
    cache.append(cache.k[:, :, 10:30], cache.v[:, :, 10:30])
    np.testing.assert_array_equal(cache.k[:, :, 20:40], k[:, :, 10:30])
    np.testing.assert_array_equal(cache.v[:, :, 20:40], v[:, :, 10:30])
    cache.reset()
    cache.append(cache.v[:, :, :20], cache.k[:, :, :20])
    np.testing.assert_array_equal(cache.k[:, :, :20], v[:, :, :20])
    np.testing.assert_array_equal(cache.v[:, :, :20], k[:, :, :20])


def test_writing_a_quantized_cache_points_to_append(device):
    with pytest.raises(TypeError, match="KVCache with its append"):
        vg.KVCache(1, 1, 4, 32, k_format="q8_0").k[0] = 0


@pytest.mark.parametrize(
    ("error", "message", "shapes", "options"),
    [
        (ValueError, "q has 2 tokens", [(1, 4, 2, 8), (1, 2, 1, 8), (1, 2, 1, 8)], {}),
        (ValueError, "heads", [(1, 3, 1, 8), (1, 2, 1, 8), (1, 2, 1, 8)], {}),
        (ValueError, "KVCache", [(1, 4, 1, 8), (1, 2, 1, 16), (1, 2, 1, 8)], {}),
        (ValueError, "scale", [(1, 4, 1, 8), (1, 2, 1, 8), (1, 2, 1, 8)], {"scale": np.nan}),
        (ValueError, "rope_base", [(1, 4, 1, 8), (1, 2, 1, 8), (1, 2, 1, 8)], {"rope_style": "neox"}),
        (ValueError, "style", [(1, 4, 1, 8), (1, 2, 1, 8), (1, 2, 1, 8)], {"rope_base": 10, "rope_style": "odd"}),
        (ValueError, "qk_precision", [(1, 4, 1, 8), (1, 2, 1, 8), (1, 2, 1, 8)], {"qk_precision": 16}),
        (TypeError, "causl", [(1, 4, 1, 8), (1, 2, 1, 8), (1, 2, 1, 8)], {"causl": True}),
    ],
)
def test_a_mistake_in_attend_leaves_the_cache_as_it_was(device, monkeypatch, error, message, shapes, options):
    cache, operands = vg.KVCache(1, 2, 4, 8, device=device), [vg.zeros(shape, device=device) for shape in shapes]
    with monkeypatch.context() as patch:
        forbid_work(patch)
        with pytest.raises(error, match=message):
            cache.attend(*operands, **options)
    assert cache.lengths.numpy().tolist() == [0]


def test_a_step_stays_one_dispatch_when_q_may_be_rounded(device):
    cache, token = vg.KVCache(1, 1, 1, 8, device=device), vg.ones((1, 1, 1, 8), device=device)
    with device.profile() as profile:
        cache.attend(token, token, token, qk_precision="float16")
    assert "attention_step" in str(profile)


def test_attending_to_a_full_cache_raises_as_appending_does(device):
    cache, token = vg.KVCache(1, 1, 1, 8, device=device), vg.ones((1, 1, 1, 8), device=device)
    assert cache.attend(token, token, token).numpy().tolist() == token.numpy().tolist()
    cache.attend(token, token, token + 1)
    with pytest.raises(vg.CacheFullError):
        device.synchronize()
    assert (cache.lengths.numpy().tolist(), cache.v.numpy().max()) == ([1], 1)


@pytest.mark.parametrize(
    ("made", "options", "message"),
    [
        ({"ring": True}, {}, "a ring of 8 keys needs a window"),
        ({"ring": True}, {"window": (8, 0)}, "a ring of 8 keys needs a window"),
        ({"latent_dim": 8}, {}, "give no v"),
        ({}, {"cos": np.ones(16)}, "cos and sin go together"),
        ({}, {"cos": np.ones(16), "sin": np.ones(16), "rope_base": 10}, "not both"),
        ({}, {"q_norm": np.ones(16), "k_norm": np.ones(8)}, "k_norm must have shape|weight"),
    ],
)
@pytest.mark.parametrize("is_on_device", [False, True])
def test_a_mistake_about_a_ring_a_latent_or_a_heads_steps_adds_no_token(device, made, options, message, is_on_device):
    cache, head = vg.KVCache(1, 1, 8, 16, device=device, **made), vg.ones((1, 1, 1, 16), device=device)
    arrays = {
        name: vg.asarray(each, device=device) for name, each in options.items() if np.shape(each) in ((8,), (16,))
    }
    with pytest.raises(ValueError, match=message):
        cache.attend(head, head, head, **options | (arrays if is_on_device else {}))
    assert cache.lengths.numpy().tolist() == [0]


def test_a_latent_cache_holds_each_token_once_and_refuses_blocks(device):
    cache = vg.KVCache(1, 1, 8, 64, latent_dim=32, device=device)
    cache.append(np.arange(64.0)[None, None, None])
    assert cache.v.numpy()[0, 0, 0].tolist() == list(range(32))
    with pytest.raises(ValueError, match="with latent_dim, both formats"):
        vg.KVCache(1, 1, 8, 64, latent_dim=32, k_format="q8_0", v_format="q8_0", device=device)
