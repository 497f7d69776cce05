import json
import threading
from itertools import pairwise

import numpy as np
import pytest

import vkgemm as vg
from tests.support.views import assert_same, small_integers
from vkgemm._engine.timing import measure
from vkgemm._runtime import stream, timeline

X, W = small_integers((3, 16)), small_integers((16, 16), np.float16, seed=1)


@pytest.fixture
def layer(device):
    """A call that makes one dispatch for `linear` and one for a copy."""
    x, w = vg.asarray(X, device=device), vg.asarray(W, device=device)
    return lambda: vg.linear(x, w, path="plain").astype(np.float32)


def labels(profile):
    return [(event.operation, event.kernel, event.workgroups) for event in profile.events]


def assert_in_order(events):
    assert events[0].start_us == 0
    assert all(event.duration_us >= 0 for event in events)
    assert all(a.start_us + a.duration_us <= b.start_us + 1e-3 for a, b in pairwise(events))


def test_only_the_dispatches_inside_the_block_are_listed(device, layer):
    layer()
    with device.profile() as profile:
        y = layer()
    layer()
    assert isinstance(profile, vg.Profile)
    product, copy = profile.events
    assert (product.operation, product.workgroups) == ("linear", 1)
    assert product.kernel.startswith("matmul_plain")
    assert copy.kernel.startswith("copy")
    assert_in_order(profile.events)
    assert_same(y, X @ W.T)


def test_time_goes_to_the_dispatch_that_took_it(device):
    w = vg.zeros((1024, 1024), np.float16, device=device)
    rows = 128 if device.caps.kind == "cpu" else 8192
    small, large = vg.zeros(4, device=device), vg.zeros((rows, 1024), device=device)
    ratios = []
    for _ in range(3):  # a CPU driver compiles in the first, and shares its cores
        with device.profile() as profile:
            small.astype(np.float32)
            vg.linear(large, w, path="plain")
            small.astype(np.float32)
        first, *product, last = (event.duration_us for event in profile.events)
        ratios.append(max(first, last) / sum(product))
    assert min(ratios) < 0.3


@pytest.mark.parametrize("batch_us", [1.0, 1e9])
def test_a_graph_captured_earlier_gives_the_events_and_results_of_eager_calls(device, monkeypatch, batch_us):
    monkeypatch.setattr(stream, "GRAPH_BATCH_US", batch_us)
    x, w, total = vg.asarray(X, device=device), vg.asarray(W, device=device), vg.zeros(X.shape, device=device)

    def step():
        cleared = vg.zeros(X.shape, device=device)
        vg.linear(x, w, residual=cleared, out=cleared, path="plain")
        vg.linear(cleared, w, residual=total, out=total, path="plain")

    with device.capture() as graph:
        step()
    with device.profile() as eager:
        step()
    with device.profile() as replayed:
        graph.replay()
        graph.replay()
    graph.replay()
    assert labels(replayed) == 2 * labels(eager)
    assert_in_order(replayed.events)
    assert_same(total, 4 * X @ W.T @ W.T)


def test_a_capture_inside_a_profile_adds_nothing_until_it_is_replayed(device, layer):
    with device.profile() as profile, device.capture() as graph:
        y = layer()
    assert profile.events == []
    assert str(profile).splitlines()[-1].split()[:2] == ["all", "0"]
    graph.replay()
    assert_same(y, X @ W.T)


@pytest.mark.parametrize("stamps", [2, 5])
def test_dispatches_may_outnumber_a_pool_of_timestamps(device, layer, monkeypatch, stamps):
    monkeypatch.setattr(timeline, "POOL_STAMPS", stamps)
    with device.profile() as profile:
        for i in range(10):
            y = layer()
            if i % 3 == 0:
                assert_same(y, X @ W.T)
    assert labels(profile) == 10 * labels(profile)[:2]
    assert_in_order(profile.events)


def test_the_table_and_the_trace_agree_with_the_events(device, layer, tmp_path):
    with device.profile() as profile:
        layer()
        layer()
    header, *rows, whole = (line.split() for line in str(profile).splitlines())
    assert header[:3] == ["operation", "kernel", "dispatches"]
    totals = [float(row[3].replace(",", "")) for row in rows]
    assert totals == sorted(totals, reverse=True)
    assert [row[2] for row in rows] == ["2", "2"]
    assert whole[:3] == ["all", "4", f"{sum(event.duration_us for event in profile.events):,.1f}"]
    profile.save_trace(tmp_path / "trace.json")
    spans = [span for span in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if span["ph"] == "X"]
    assert [(s["name"], s["cat"], s["ts"], s["dur"], s["args"]["workgroups"]) for s in spans] == profile.events


def test_other_threads_are_timed_too(device, layer):
    with device.profile() as profile:
        thread = threading.Thread(target=layer)
        thread.start()
        thread.join()
    assert len(profile.events) == 2


def test_the_tuners_own_timing_is_left_alone(device, layer):
    with device.profile() as profile:
        assert measure(device, lambda i: layer(), warmup_s=0) > 0
    assert profile.events == []


def test_misuse_is_a_clear_error(device, layer, tmp_path):
    with device.profile() as profile:
        layer()
        assert "not finished" in str(profile)
        for early in (lambda: profile.events, lambda: profile.save_trace(tmp_path / "trace.json")):
            with pytest.raises(vg.VkgemmError, match="only after"):
                early()
        with pytest.raises(vg.VkgemmError, match="do not nest"):
            device.profile().__enter__()
    with pytest.raises(vg.VkgemmError, match="has been used"):
        profile.__enter__()
    with device.capture(), pytest.raises(vg.VkgemmError, match="around replay"):
        device.profile().__enter__()
    assert len(profile.events) == 2


def test_an_error_in_the_block_keeps_the_events_so_far(device, layer):
    def fail():
        layer()
        raise KeyError

    with pytest.raises(KeyError), device.profile() as profile:
        fail()
    assert len(profile.events) == 2
    assert_same(layer(), X @ W.T)


def test_closing_the_device_inside_a_profile_frees_its_timestamps():
    device = vg.Device()
    profile = device.profile().__enter__()
    vg.zeros(4, device=device).astype(np.float32)
    device.close()
    with pytest.raises(vg.VkgemmError, match="closed"):
        profile.__exit__(None, None, None)
    assert not device._validation_messages
