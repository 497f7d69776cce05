"""What the conformance cases of paged attention and `sample` leave: graphs, bookkeeping, balance and bad input."""

import numpy as np
import pytest

import vkgemm as vg
from tests.ops.test_attention import H100
from tests.support import plans
from vkgemm._conformance import paged, run_cases
from vkgemm._conformance.expect import F16, expect_close
from vkgemm._ops.call import Call
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.attention import schedule
from vkgemm._plan.attention.schedule import ITEM_WORDS, MERGE_WORDS
from vkgemm._plan.layout import contiguous
from vkgemm._plan.plan import Builder, Pointer

D = 32
Q, PAGES, ONE = np.ones((1, 2, 4, D), F16), np.ones((3, 1, 16, D), F16), np.ones((1, 1, 4, D), F16)


@pytest.mark.parametrize("seed", range(2))
def test_one_graph_serves_a_random_life_of_sequences(device, seed):
    rng, cache = np.random.default_rng(seed), vg.PagedKVCache(4, 1, 60, D, pages=7)
    q, new, held = vg.zeros((1, 2, 40, D), F16), vg.zeros((2, 1, 1, 40, D), F16), [np.zeros((2, 1, 1, 0, D))] * 4
    with device.capture() as graph:
        out = cache.attend(q, *new, path="plain")
    refusals = 0
    for _ in range(40):
        one, other = rng.integers(4, size=2)
        if (choice := rng.random()) < 0.3:
            cache.copy(one, other)
            held[other] = held[one]
        elif choice < 0.6:
            cache.truncate(one, length := rng.integers(held[one].shape[3] + 1))
            held[one] = held[one][..., :length, :]
        counts = {each: rng.integers(11) for each in range(4)}
        try:
            cache.extend(counts)
        except vg.CacheFullError:
            refusals += 1
            cache.free(one)
            held[one] = held[one][..., :0, :]
            continue
        q[...], new[...] = rng.standard_normal(q.shape), rng.standard_normal(new.shape)
        graph.replay()
        expected, ends = np.zeros(q.shape), np.cumsum([0, *counts.values()])
        for each in range(4):
            rows = np.s_[..., ends[each] : ends[each + 1], :]
            held[each] = np.concatenate([held[each], new.numpy()[rows]], 3)
            expected[rows] = reference.attention(q.numpy()[rows], *held[each], causal=True)[0]
        expect_close(out.numpy(), expected, F16, tolerances.ATTENTION)
        assert cache.free_pages == 7 - len(set(cache.block_table.numpy().flat) - {-1})
    assert 0 < refusals < 30


def test_a_step_that_is_never_written_shows_nothing_of_a_pages_last_owner(device):
    cache = vg.PagedKVCache(2, 1, 16, D, pages=1)
    cache.extend({0: 4})
    cache.append(ONE, ONE * np.nan)
    cache.free(0)
    cache.extend({1: 4})
    cache.extend({1: 4})
    assert cache.attend(Q, ONE * 0, ONE, causal=False, path="plain") == pytest.approx(0.5)


def test_append_writes_the_chosen_slots_and_drops_those_out_of_range(device):
    cache, expected = vg.PagedKVCache(1, 1, 16, D, pages=2), np.zeros((2, 1, 16, D))
    cache.append(ONE, 2 * ONE, slots=[31, -1, 32, 3])
    expected[1, :, 15] = expected[0, :, 3] = 1
    np.testing.assert_array_equal([cache.k[0].numpy(), cache.v[0].numpy()], [expected, 2 * expected])


@pytest.fixture(params=[0, np.inf], ids=["scheduled", "searched"])
def either_way(request, device, monkeypatch):
    """The planner goes by a call's length, so a CPU would always schedule these tests' batches and a GPU never."""
    monkeypatch.setattr(schedule, "WORTHWHILE_US", request.param)
    monkeypatch.setattr(device, "_programs", {})


def test_offsets_and_lengths_on_the_device_are_clamped(device, either_way):
    q, k = np.random.default_rng(0).standard_normal((2, 3, 2, 16, D)).astype(F16)

    def attend(offsets, lengths):
        counts = {"q_offsets": vg.asarray(offsets), "kv_lengths": vg.asarray(lengths), "block_table": [[0], [1], [2]]}
        return vg.attention(q[:1], k[:, :1], k[:, 1:], **counts, path="plain")

    np.testing.assert_array_equal(attend([-5, 9, 3, 2**31 - 1], [99, 4, -1]), attend([0, 9, 9, 16], [16, 4, 0]))


def test_one_long_sequence_is_cut_to_the_size_of_an_even_share(device):
    """With the H100's plan, though any device can run its first pass."""
    plan, lengths = plans.paged_attention(H100, "F16", 64, 1, 32768, 128), [32768] + [512] * 63
    first = plan._dispatches[0]
    items = run_schedule(device, first, lengths)
    shares = items[:, 7] / items[:, 2]
    assert shares.sum() == pytest.approx(sum(lengths))
    assert shares.max() <= np.mean(lengths) + first.arguments["tileKeys"]


def test_a_short_ragged_call_is_one_dispatch():
    assert len(plans.paged_attention(H100, "F16", 8, 512, 512, 128, is_ragged=True)._dispatches) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("on_matrices", [False, pytest.param(True, marks=pytest.mark.rare)])  # a minute to compile
def test_ragged_batches_are_right_with_and_without_a_schedule(device, either_way, on_matrices):
    names = ("paged-ragged", "paged-ragged-whole", "paged-ragged-every-option", "ragged-batch")
    cases = [case for case in paged.cases() if case.name in names and case.format == "F16"]
    results = run_cases([case for case in cases if (case.route.path == "coopmat") == on_matrices], device)
    assert {each.status for each in results} - {"skipped"} == {"passed"}


def run_schedule(device, dispatch, lengths):
    def planner(caps, *unused):
        builder = Builder("schedule", caps, inputs=1)
        items = builder.output(contiguous("I32", (dispatch.arguments["items"], ITEM_WORDS)))
        merges = builder.scratch("I32", (1 + len(lengths), MERGE_WORDS))
        given = dispatch.arguments | {"lengths": Pointer(0), "schedule": items.write(), "merges": merges.write()}
        builder.dispatch(dispatch.module, dispatch.threads, 1, dispatch.constants, given)
        return builder.plan

    items = Call("schedule", planner, (lengths,), None, None).run()
    return items[items[:, 0] >= 0]


@pytest.mark.parametrize(
    ("k", "options", "error", "message"),
    [
        (PAGES[:, :, :8], {"block_table": [[0]]}, ValueError, "power of two from 16"),
        (PAGES, {"block_table": [0]}, ValueError, r"block_table must be \[1, most pages\]"),
        (PAGES, {"block_table": [[0.5]]}, TypeError, "block_table must be int32"),
        (PAGES, {"block_table": [[0, 1]], "kv_lengths": [33]}, ValueError, r"0\.\.32"),
        (PAGES, {"q_offsets": [0, 1, 4]}, ValueError, "b, hkv, lk, d"),
        (PAGES, {"q_offsets": [0, 3, 2, 4]}, ValueError, "must rise"),
        (PAGES, {"q_offsets": [0, 1, 2, 5]}, ValueError, "at most q's 4 tokens"),
        (PAGES, {"q_offsets": [0]}, ValueError, "ragged batch takes"),
        (PAGES[:1], {"q_offsets": [0, 1, 4]}, ValueError, "need kv_lengths"),
        (PAGES[:1], {"q_offsets": [0, 1, 4], "kv_lengths": [9, 9]}, ValueError, "their sum"),
    ],
)
def test_a_wrong_batch_is_refused(device, k, options, error, message):
    with pytest.raises(error, match=message):
        vg.attention(Q, k, k, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.extend({0: 29}), vg.CacheFullError, "capacity of 32"),
        (lambda c: c.extend({0: 13, 1: 1}), vg.CacheFullError, "needs 2 more pages, and 1 are free"),
        (lambda c: c.extend({2: 1}), ValueError, "a sequence must be at most 1"),
        (lambda c: c.extend([1, 1]), TypeError, "must map"),
        (lambda c: c.truncate(0, 5), ValueError, "at most 4"),
        (lambda c: c.attend(Q, ONE, ONE, layer=1), ValueError, "layer must be at most 0"),
        (lambda c: c.attend(Q[:, :, :3], ONE, ONE), ValueError, "q has 3 tokens"),
        (lambda c: c.append(ONE[:, :, :3], ONE[:, :, :3]), ValueError, "the step has 4 tokens"),
        (lambda c: c.append(Q, Q), ValueError, r"must both be \(1, 1, tokens, 32\)"),
        (lambda c: vg.PagedKVCache(1, 1, 32, D, pages=1, page_size=24), ValueError, "power of two"),
    ],
)
def test_a_wrong_call_leaves_the_cache_as_it_was(device, call, error, message):
    cache = vg.PagedKVCache(2, 1, 32, D, pages=2)
    cache.extend({0: 4})
    with pytest.raises(error, match=message):
        call(cache)
    assert (cache.lengths.numpy().tolist(), cache.free_pages, cache.k[0].numpy().any()) == ([4, 0], 1, False)


def test_a_graph_draws_anew_as_its_step_counts_on(device):
    logits, step, draws = vg.zeros((1, 1000)), vg.zeros(1, np.int32), []
    with device.capture() as graph:
        token = vg.sample(logits, seed=7, step=step)
        step += 1
    for _ in range(4):
        graph.replay()
        draws.append(token.item())
    assert draws == [vg.sample(logits, seed=7, step=each).item() for each in range(4)]
    assert len(set(draws)) == 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must lie"),
        ({"top_p": [0.5, np.nan]}, ValueError, "top_p must lie"),
        ({"top_k": 1.5}, TypeError, "top_k must be an integer"),
        ({"min_p": [0.1]}, ValueError, "each of 2 rows"),
        ({"seed": "1"}, TypeError, "seed"),
        ({"presence_penalty": 1}, ValueError, "need the history"),
        ({"history": [1, 2]}, ValueError, r"history must be \[2, tokens\]"),
        ({"out": np.zeros(2)}, TypeError, "out must be int32"),
    ],
)
def test_a_wrong_option_of_sample_is_refused(device, options, error, message):
    with pytest.raises(error, match=message):
        vg.sample(np.ones((2, 5)), **options)
