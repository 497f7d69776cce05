import gc
import itertools
import threading

import ml_dtypes
import numpy as np
import pytest

import vkgemm as vg
from tests.support.views import assert_same, small_integers
from vkgemm._plan.paths import path_rejection
from vkgemm._runtime import stream

X, W = small_integers((3, 16)), small_integers((16, 16), np.float16, seed=1)


@pytest.fixture
def fresh():
    """A device with an empty pool, and with the validation layer if the run has it."""
    with vg.Device() as device:
        device._poison = True
        yield device
    assert not device._validation_messages


def two_layers(x, w):
    return vg.linear(vg.linear(x, w, path="plain"), w, path="plain")


def test_nothing_runs_until_replay_and_each_replay_sees_new_contents(device):
    x, w, total = vg.asarray(X, device=device), vg.asarray(W, device=device), vg.zeros(X.shape, device=device)
    with device.capture() as graph:
        vg.linear(two_layers(x, w), w, residual=total, out=total, path="plain")
    assert not total.numpy().any()
    for scale in (1, 2, 4):
        x.copy_from(X * scale)
        graph.replay()
    assert_same(total, 7 * X @ W.T @ W.T @ W.T)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("writer", ["host", "device", "view", "another graph", "the same graph"])
def test_cached_row_exponents_follow_the_weights(device, dtype, writer):
    if reason := path_rejection("coopmat", device.caps):
        pytest.skip(reason)
    x, w = vg.asarray(X, np.float16, device=device), vg.asarray(W, dtype, device=device)
    source = w.astype(dtype)

    def product():
        return vg.linear(x, w, out_dtype=np.float32, path="coopmat")

    with device.capture() as graph:
        before = product()
        if writer == "the same graph":
            w.copy_from(source)
        after = product()
    if writer == "another graph":
        with device.capture() as writing:
            w.copy_from(source)
    # With the exponents of the scale before, each of these overflows float16 or vanishes in it.
    for last, scale in itertools.pairwise([1.0, 1.0, 2.0**40, 2.0**-40, 1.0]):
        values = W.astype(np.float32) * np.float32(scale)
        source.copy_from(values)
        if writer == "view":
            w[:5], w[5:] = values[:5], source[5:]
        elif writer == "another graph":
            writing.replay()
        elif writer != "the same graph":
            w.copy_from(values if writer == "host" else source)
        graph.replay()
        assert_same(before, X @ W.T * np.float32(last if writer == "the same graph" else scale))
        assert_same(after, X @ values.T)
        assert_same(product(), X @ values.T)


def test_temporaries_and_dead_inputs_are_not_handed_to_others(fresh):
    with_dead_inputs = [vg.asarray(X, device=fresh), vg.asarray(W, device=fresh)]
    with fresh.capture() as graph:
        y = two_layers(*with_dead_inputs)
        vg.linear(*with_dead_inputs, path="plain")
    with_dead_inputs.clear()
    others = [vg.asarray(np.full(like.shape, 9, like.dtype), device=fresh) for like in [X, W] * 8]
    graph.replay()
    assert_same(y, X @ W.T @ W.T)
    assert all((other.numpy() == 9).all() for other in others)


def test_an_input_made_during_capture_keeps_what_is_put_in_it(fresh):
    x, w = vg.asarray(X, device=fresh), vg.asarray(W, device=fresh)
    with fresh.capture() as graph:
        two_layers(x, w)
        late = vg.empty(X.shape, device=fresh)
        y = vg.linear(late, w, path="plain")
    late.copy_from(-X)
    graph.replay()
    assert_same(y, -X @ W.T)


def test_zeros_made_during_capture_are_cleared_by_each_replay(device):
    x, w = vg.asarray(X, device=device), vg.asarray(W, device=device)
    with device.capture() as graph:
        total = vg.zeros(X.shape, device=device)
        vg.linear(x, w, residual=total, out=total, path="plain")
    graph.replay()
    graph.replay()
    assert_same(total, X @ W.T)


def test_a_long_graph_reuses_its_temporaries(fresh):
    x = vg.asarray(X, device=fresh)
    before = fresh.memory().in_use
    with fresh.capture() as graph:
        y = x
        for _ in range(100):
            y = y.astype(np.float32)
    assert fresh.memory().in_use <= 3 * before
    graph.replay()
    assert_same(y, X)


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_graphs_and_arrays_die_in_any_order_and_return_their_memory(fresh, in_a_cycle):
    for order in itertools.permutations(["graph", "x", "w", "y"]):
        alive = {"x": vg.asarray(X, device=fresh), "w": vg.asarray(W, device=fresh), "graph": fresh.capture()}
        with alive["graph"]:
            alive["y"] = two_layers(alive["x"], alive["w"])
        for name in order:
            if "graph" in alive:
                alive["graph"].replay()
            if name == "y":
                assert_same(alive["y"], X @ W.T @ W.T)
            if in_a_cycle:
                cycle = [alive[name]]
                cycle.append(cycle)
                del cycle
            del alive[name]
    gc.collect()
    assert fresh.memory().in_use == 0


def test_a_result_does_not_keep_its_dead_graphs_temporaries(fresh):
    x = vg.zeros(1, device=fresh)
    one_block = fresh.memory().in_use
    with fresh.capture() as graph:
        y = vg.zeros(1 << 20, device=fresh)[:1].astype(np.float32)
    graph.replay()
    del graph
    assert fresh.memory().in_use == 2 * one_block
    assert_same(y, x)


def test_a_graph_of_many_submissions_may_hold_empty_calls(device, monkeypatch):
    monkeypatch.setattr(stream, "GRAPH_BATCH_US", 1.0)
    monkeypatch.setattr(device, "_poison", False)  # or else even an empty call records a command
    x, w = vg.asarray(X, device=device), vg.asarray(W, device=device)
    with device.capture() as graph:
        y = two_layers(x, w)
        assert vg.linear(x[:0], w).shape == (0, 16)
    graph.replay()
    assert_same(y, X @ W.T @ W.T)


UNCAPTURABLE = {
    "numpy": lambda x, w: x.numpy(),
    "numpy of a view": lambda x, w: np.asarray(x.T),
    "asarray": lambda x, w: vg.asarray(X, device=x.device),
    "copy_from": lambda x, w: x.copy_from(2 * X),
    "assignment": lambda x, w: x.__setitem__(0, 1.0),
    "host x": lambda x, w: vg.linear(X, w, path="plain"),
    "host w": lambda x, w: vg.linear(x, W, path="plain"),
    "host out": lambda x, w: vg.linear(x, w, out=X.copy(), path="plain"),
    "synchronize": lambda x, w: x.device.synchronize(),
    "replay": lambda x, w: x.device.capture().replay(),
    "nesting": lambda x, w: x.device.capture().__enter__(),
}


@pytest.mark.parametrize("action", UNCAPTURABLE.values(), ids=UNCAPTURABLE)
def test_what_a_graph_cannot_hold_is_refused_and_the_capture_goes_on(device, action):
    x, w = vg.asarray(X, device=device), vg.asarray(W, device=device)
    with device.capture() as graph:
        with pytest.raises(vg.VkgemmError, match=r"during capture|do not nest"):
            action(x, w)
        y = two_layers(x, w)
    graph.replay()
    assert_same(y, X @ W.T @ W.T)


def test_a_capture_that_ends_in_an_error_leaves_the_device_usable(fresh):
    x, w, graph = vg.asarray(X, device=fresh), vg.asarray(W, device=fresh), fresh.capture()
    with pytest.raises(vg.VkgemmError, match="during capture"), graph:
        x.copy_from(two_layers(x, w)).numpy()
    with pytest.raises(vg.VkgemmError, match="ended in an error"):
        graph.replay()
    gc.collect()
    for _ in range(4):  # until the abandoned command buffer has been used again
        assert_same(two_layers(x, w), X @ W.T @ W.T)


def test_other_threads_work_eagerly_during_a_capture(device):
    x, w, results = vg.asarray(X, device=device), vg.asarray(W, device=device), []
    with device.capture() as graph:
        y = two_layers(x, w)
        thread = threading.Thread(target=lambda: results.append(two_layers(-X, w)))
        thread.start()
        thread.join()
    graph.replay()
    assert_same(y, X @ W.T @ W.T)
    assert_same(results[0], -X @ W.T @ W.T)


def test_a_graph_outlives_its_device_as_a_clear_error(fresh):
    with fresh.capture() as graph:
        y = vg.zeros(3, device=fresh)
    graph.replay()
    fresh.close()
    for use in (graph.replay, y.numpy):
        with pytest.raises(vg.VkgemmError, match="closed"):
            use()
