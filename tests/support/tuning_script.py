"""Fixtures for the tests of tuning. The kernels really run; their times are scripted, so that no test races."""

from types import SimpleNamespace

import numpy as np
import pytest

import vkgemm as vg
from tests.support.paths import DATA
from vkgemm._engine.launch import prepare
from vkgemm._oracle import reference
from vkgemm._plan import selection
from vkgemm._tuning import compiler, rig
from vkgemm._weights.samples import random_weights

VERSION_1 = DATA / "tuning-v1.json"
X = np.random.default_rng(0).standard_normal((2, 512), np.float32)
W = random_weights("Q4_0", (32, 512))
ENTRY = {"candidate": "a kernel"}


@pytest.fixture(autouse=True)
def file(device, tmp_path, monkeypatch):
    """An empty cache, and a device that forgets this test's choices."""
    monkeypatch.setenv("VKGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(device, "_tuned", {})
    monkeypatch.setattr(device, "_programs", {})
    return tmp_path / "cache" / "tuning.json"


@pytest.fixture
def three(monkeypatch):
    """Leave each problem three candidates, none of them plain unless that is asked for."""
    select = selection._select

    def select_three(family, problem, caps, forced, fields):
        choice = select(family, problem, caps, forced, fields)
        if forced or not choice.ranked:
            return choice
        ranked = tuple(candidate for candidate in choice.ranked if candidate.path != "plain")[:3]
        return choice._replace(candidate=ranked[0], ranked=ranked)

    monkeypatch.setattr(selection, "_select", select_three)


@pytest.fixture
def script(three, monkeypatch):
    """By rank, or "plain" for the reference: `times` in microseconds, and `faults` that are applied to programs."""
    script = SimpleNamespace(times={0: 1000.0, 1: 1000.0, 2: 1000.0}, faults={}, timed=[])
    compile, ranks = compiler._compile, {}

    def compile_ranked(call, candidate):
        request = compile(call, candidate)
        ranks[request] = "plain" if candidate.path == "plain" else call.plan()._choice.ranked.index(candidate)
        script.faults.get(ranks[request], lambda program: None)(prepare(call.device, request))
        return request

    def wall_us(self, request):
        scripted = script.times[ranks[request]]
        return scripted() if callable(scripted) else scripted

    def time_us(self, request, about_us):
        script.timed.append(ranks[request])
        return wall_us(self, request)

    monkeypatch.setattr(compiler, "_compile", compile_ranked)
    monkeypatch.setattr(rig.Rig, "wall_us", wall_us)
    monkeypatch.setattr(rig.Rig, "time_us", time_us)
    return script


def write_nothing(program):
    program.steps = []


def refuse(program):
    raise vg.VkgemmError("the driver refused")


def interrupt(*_):
    raise KeyboardInterrupt


def tune(x=X, w=W, budget_s=60, **keywords):
    return vg.tune(vg.linear, x, w, budget_s=budget_s, **keywords)


def rank(plan):
    return plan._choice.ranked.index(plan._choice.candidate)


def assert_linear_works(device):
    assert reference.row_error(vg.linear(vg.asarray(X, device=device), W), reference.linear(X, W)) < 2e-3
