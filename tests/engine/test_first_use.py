"""A driver that gives a wrong result, injected by dropping a kernel's dispatches."""

import dataclasses
import json
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vkgemm as vg
from tests.support.driver_faults import drop_dispatches
from tests.support.views import assert_same, small_integers
from vkgemm import _cli
from vkgemm._cache import verdicts
from vkgemm._engine import first_use
from vkgemm._plan.paths import path_rejection
from vkgemm._runtime.pipelines import Pipelines

X, W = small_integers((1, 256)), small_integers((72, 256), np.float16, seed=1)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VKGEMM_CACHE_DIR", str(tmp_path))


def without_matrices():
    """So that a few rows take matvec on any device, and wait for it."""
    return vg.Device(disable=["coopmat"], repeatable=True)


@pytest.fixture
def fresh(empty_cache):
    with without_matrices() as device:
        yield device


def checks_made(monkeypatch):
    made, fault_of = [], first_use._fault_of
    monkeypatch.setattr(first_use, "_fault_of", lambda device, kernel: made.append(kernel) or fault_of(device, kernel))
    return made


def test_a_wrong_kernel_warns_once_and_the_next_path_runs(fresh, monkeypatch):
    w = vg.asarray(W, device=fresh)
    assert vg.explain(vg.linear, X, w).path == "matvec"
    drop_dispatches(monkeypatch, "matvec")
    with pytest.warns(RuntimeWarning, match="matvec gave a wrong result") as caught, ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda rows: vg.linear(X, w[:rows]), (72, 72, 64, 56)))
    assert len(caught) == 1
    for result in results:
        assert_same(result, X @ W[: result.shape[1]].T)
    assert "not matvec: matvec failed its first-use check" in str(vg.explain(vg.linear, X, w))
    with pytest.raises(vg.UnsupportedError, match="first-use check"):
        vg.linear(X, w, path="matvec")


def test_a_failure_is_remembered_for_that_driver_alone(fresh, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        drop_dispatches(patch, "matvec")
        with pytest.warns(RuntimeWarning, match="delete"):
            vg.linear(X, vg.asarray(W, device=fresh))
    made = checks_made(monkeypatch)
    with without_matrices() as later, warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(vg.linear(X, vg.asarray(W, device=later)), X @ W.T)
        assert (later.caps.failed_kernels, made) == (("matvec",), [])
        assert verdicts.load(type(later.caps)(**vars(later.caps) | {"driver": "a newer one"})) == {}
    assert _cli.main(["info"]) == 0
    assert "matvec" in next(line for line in capsys.readouterr().out.splitlines() if "first-use" in line)


def test_a_kernel_that_does_not_compile_is_dropped_too(fresh, monkeypatch):
    compile = Pipelines._compile

    def refuse(pipelines, name, *rest):
        if name.startswith("matvec"):
            raise vg.VkgemmError("could not compile the kernel")
        return compile(pipelines, name, *rest)

    monkeypatch.setattr(Pipelines, "_compile", refuse)
    with pytest.warns(RuntimeWarning, match="could not compile"):
        assert_same(vg.linear(X, vg.asarray(W, device=fresh)), X @ W.T)


def test_a_right_kernel_is_checked_once_even_during_capture_and_profile(fresh, monkeypatch):
    made, (x, w) = checks_made(monkeypatch), (vg.asarray(each, device=fresh) for each in (X, W))
    with fresh.profile() as profile:
        with fresh.capture() as graph:
            y = vg.linear(x, w)
        graph.replay()
    assert_same(y, X @ W.T)
    assert len(profile.events) == 1
    with without_matrices() as later:
        vg.linear(X, vg.asarray(W, device=later))
    assert made == ["matvec"]
    assert json.loads(verdicts.file_path(fresh.caps).read_text())["kernels"] == {"matvec": True}


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 1, "kernels": 3}', '{"format_version": 2}', "\0{"])
def test_a_damaged_file_only_means_another_check(fresh, content):
    path = verdicts.file_path(fresh.caps)
    path.parent.mkdir()
    path.write_text(content)
    assert verdicts.load(fresh.caps) == {}
    verdicts.save(fresh.caps, "matvec", True)
    assert verdicts.load(fresh.caps) == {"matvec": True}


def test_a_first_call_works_after_the_main_thread_has_returned():
    code = """
import threading, vkgemm as vg
def work():
    threading.main_thread().join()
    print(vg.linear([1.0] * 8, [[2.0] * 8]))
threading.Thread(target=work).start()
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[16.]\n"


def test_a_subgroup_size_that_was_not_granted_is_found_out():
    """The planner counts on half the lanes that the pipelines really get, so half of each tile has no subgroup."""
    with vg.Device() as device:
        if path_rejection("coopmat", device.caps):
            pytest.skip("needs the coopmat path")
        claims = {"subgroup_size": device.caps.subgroup_size // 2, "driver_id": "other", "lane_orders": None}
        device._caps, w = dataclasses.replace(device.caps, **claims), vg.asarray(W, device=device)
        with pytest.warns(RuntimeWarning, match=r"matmul_\w+ gave"), pytest.raises(vg.UnsupportedError):
            vg.linear(X, w, path="coopmat")
        assert set(device.caps.failed_kernels) == {"matmul_coopmat", "matmul_strided"}
        assert re.search(r"not coopmat: matmul_\w+ failed", str(vg.explain(vg.linear, X, w)))
