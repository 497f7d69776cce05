"""`moe_linear`'s errors, capture and repeatability. Its results are covered by the conformance suite."""

import numpy as np
import pytest

import vkgemm as vg
from vkgemm._oracle import reference
from vkgemm._weights.samples import random_weights

EXPERTS, TOP, N, K = 6, 4, 65, 256
W = random_weights("Q4_0", (EXPERTS, N, K))
few_and_many = pytest.mark.parametrize("tokens", [1, 33])


def operands(tokens, seed=0):
    rng = np.random.default_rng(seed)
    ids = rng.integers(EXPERTS, size=(tokens, TOP), dtype=np.int32)
    return rng.standard_normal((tokens, K), np.float32), ids, rng.random((tokens, TOP), np.float32)


X, IDS, GATES = operands(3)


@pytest.fixture(scope="module")
def w(device):
    return vg.asarray(W, device=device)


def test_the_reference_is_the_definition():
    expected = np.einsum("tj,tjnk,tk->tn", GATES.astype(np.float64), vg.dequantize(W, np.float64)[IDS], X)
    assert reference.row_error(reference.moe_linear(X, W, IDS, GATES), expected) < 1e-12


@pytest.mark.parametrize("ids", [IDS, IDS.astype(np.int64), IDS.tolist()])
def test_host_ids_may_be_int32_int64_or_lists(w, ids):
    y = vg.moe_linear(X, w, ids)
    assert isinstance(y, np.ndarray)
    assert reference.row_error(y, reference.moe_linear(X, W, IDS)) < 2e-3


@pytest.mark.parametrize(
    ("bad", "message"), [(-1, "must lie in 0..5"), (EXPERTS, "must lie in 0..5"), (2**32, "32 bits")]
)
def test_host_ids_out_of_range_raise(w, bad, message):
    ids = IDS.astype(np.int64)
    ids[1, 2] = bad
    with pytest.raises(ValueError, match=message):
        vg.moe_linear(X, w, ids)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"expert_ids": IDS.astype(np.float32)}, TypeError, "int32"),
        ({"expert_ids": None}, TypeError, "expert_ids"),
        ({"expert_ids": IDS[:, 0]}, ValueError, r"\[t, top\]"),
        ({"expert_ids": IDS[:2]}, ValueError, r"\[t, top\]"),
        ({"x": np.zeros((3, TOP + 1, K), np.float32)}, ValueError, r"\[t, top, k\]"),
        ({"x": X[:, :128]}, ValueError, "same k"),
        ({"w": W[0]}, ValueError, r"\[e, n, k\]"),
        ({"w": np.zeros((EXPERTS, K, N), np.float32)}, ValueError, "transposed"),
        ({"weights": GATES[:, :2]}, ValueError, "shape of expert_ids"),
        ({"accumulate": "int8"}, ValueError, "accumulate"),
    ],
)
def test_bad_arguments_are_named(device, w, change, error, message):
    with pytest.raises(error, match=message):
        vg.moe_linear(**{"x": X, "w": w, "expert_ids": IDS} | change)


@few_and_many
def test_a_replay_follows_new_ids(device, w, tokens):
    host_x, _, host_gates = operands(tokens)
    x, ids, gates = (vg.asarray(array, device=device) for array in operands(tokens))
    with device.capture() as graph:
        y = vg.moe_linear(x, w, ids, weights=gates)
    for new_ids in (operands(tokens, 1)[1], np.full((tokens, TOP), 5, np.int32), operands(tokens, 2)[1] - 1):
        ids.copy_from(new_ids)
        graph.replay()
        assert reference.row_error(y.numpy(), reference.moe_linear(host_x, W, new_ids, host_gates)) < 2e-3


@few_and_many
def test_the_same_bits_each_time(w, tokens):
    x, ids, gates = operands(tokens)
    assert len({vg.moe_linear(x, w, ids, weights=gates).tobytes() for _ in range(5)}) == 1


@pytest.mark.parametrize(("tokens", "is_sorted"), [(1, False), (33, True)])
def test_explain_shows_the_routing_pass(w, tokens, is_sorted):
    x, ids, _ = operands(tokens)
    plan = vg.explain(vg.moe_linear, x, w, ids, path="plain")
    assert plan.path == "plain"
    assert ("route_experts" in str(plan)) == is_sorted


def test_experts_may_be_group_weights(device):
    w = random_weights("INT4_ROW", (EXPERTS, N, 160))
    x, ids, _ = operands(33)
    assert reference.row_error(vg.moe_linear(x[:, :160], w, ids), reference.moe_linear(x[:, :160], w, ids)) < 2e-3
