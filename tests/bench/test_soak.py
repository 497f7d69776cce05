import itertools
import json
from functools import partial

import numpy as np
import pytest

import vkgemm as vg
from bench import soak
from bench.soak_cases import BUILDERS, Case

needs_rss = pytest.mark.skipif(soak.resident_bytes() is None, reason="the RSS is read from /proc")


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(calls):
        status = soak.main(["--calls", str(calls), "--out", str(tmp_path / "soak.json")])
        return status, json.loads((tmp_path / "soak.json").read_text())

    # lavapipe's matrix kernels are slow to compile, and the validation layer keeps records that grow.
    monkeypatch.delenv("VKGEMM_VALIDATION", raising=False)
    monkeypatch.setattr(vg, "Device", partial(vg.Device, disable=["coopmat", "subgroup_ops"]))
    return run


@pytest.mark.rare
def test_a_short_run_passes_and_checks_each_case(run, monkeypatch):
    # One case of each builder, since nearly all the time goes on compiling.
    first_names = {getattr(builder, "func", builder): name for name, builder in reversed(BUILDERS.items())}
    builders = {name: BUILDERS[name] for name in (*first_names.values(), "replay")}
    monkeypatch.setattr(soak, "BUILDERS", builders)
    status, results = run(300)
    assert (status, results["failures"], results["format_version"]) == (0, [], 1)
    assert results["calls"] >= 300
    assert set(results["checked"]) == set(builders)


def keeps_device_memory(on):
    kept = []
    return Case(lambda: kept.append(on.put([1.0])) or kept[0])


def keeps_host_memory(on, floats=1 << 17):
    kept = []
    return Case(lambda: kept.append(np.ones(floats)) or kept[0])


def drifts(on):
    counter = itertools.count(1)
    return Case(lambda: on.put([next(counter)]))


def assert_fails(run, monkeypatch, builder, failure):
    monkeypatch.setattr(soak, "BUILDERS", {"faulty": builder})
    monkeypatch.setattr(soak, "SAMPLES", 2)
    status, results = run(200)
    assert status == 1
    assert any(failure in each for each in results["failures"])


@pytest.mark.parametrize(
    ("builder", "failure"),
    [
        (keeps_device_memory, "device_in_use grew"),
        (drifts, "other bits"),
        (lambda on: Case(lambda: on.put([0.0])), "all zeros"),
        pytest.param(keeps_host_memory, "host_rss grew", marks=needs_rss),
    ],
)
def test_a_fault_fails_the_run(run, monkeypatch, builder, failure):
    assert_fails(run, monkeypatch, builder, failure)


@needs_rss
def test_a_leak_cannot_hide_in_freed_memory(run, monkeypatch):
    blocks = [np.ones(1 << 13) for _ in range(2048)]
    del blocks[::2]  # holes between live blocks, which the heap cannot shrink past
    assert_fails(run, monkeypatch, lambda on: keeps_host_memory(on, 1 << 13), "host_rss grew")
