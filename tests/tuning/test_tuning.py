"""`tune`."""

import json
import sys
import threading
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest

import vkgemm as vg
from tests.support.tuning_script import (
    W,
    X,
    assert_linear_works,
    file,
    interrupt,
    rank,
    refuse,
    script,
    three,
    tune,
    write_nothing,
)
from vkgemm._cache import store
from vkgemm._ops.call import describe
from vkgemm._tuning import rig, stand_ins
from vkgemm._tuning.check import Reference, contract_tolerance
from vkgemm._weights.samples import random_weights

__all__ = ["file", "script", "three"]  # fixtures


def test_the_winner_is_used_now_and_by_later_devices(device, script):
    vg.linear(X, W)
    script.times[2] = 500.0
    plan = tune()
    assert (rank(plan), "tuned" in plan.kernel, device._programs) == (2, True, {})
    assert_linear_works(device)
    with vg.Device() as later, vg.Device(disable=["coopmat2"]) as narrowed:
        assert rank(vg.explain(vg.linear, vg.asarray(X, device=later), W)) == 2
        assert narrowed._tuned == {}


def test_nothing_is_tuned_unasked(device, file):
    assert_linear_works(device)
    assert device._tuned == {}
    assert {path.name for path in file.parent.glob("*")} <= {"checks"}  # a kernel's first use leaves its verdict


@pytest.mark.parametrize("times", [(990.0,), (500.0, 500.0, 500.0, 1100.0)], ids=["slightly faster", "unsteady"])
def test_the_default_stays_within_noise(script, times):
    script.times[1] = cycle(times).__next__
    assert rank(tune()) == 0


def test_a_hopeless_candidate_is_not_timed(script):
    script.times[1] = 4000.0
    tune()
    assert script.timed == [0, 2]


@pytest.mark.parametrize("fill", [0.0, np.nan])
def test_a_fast_wrong_candidate_loses_whatever_the_inputs(script, fill):
    def read_wrong_weights(program):
        for step in program.steps:
            step._pointers = [(slot, offset + 16 * (slot == 1)) for slot, offset in step._pointers]

    script.times |= {1: 10.0, 2: 20.0}
    script.faults = {1: write_nothing, 2: read_wrong_weights}
    with pytest.warns(RuntimeWarning, match=r"disagree with the plain path were left out \(2,"):
        assert rank(tune(np.full_like(X, fill), W[:31], bias=np.ones(31, np.float32))) == 0


def test_a_wrong_default_is_replaced(script):
    script.faults[0] = write_nothing
    with pytest.warns(RuntimeWarning, match="disagree"):
        assert rank(tune()) == 1


@pytest.mark.parametrize(
    ("ranks", "fault", "reason"),
    [
        ((0, 1, 2), refuse, "the driver refused"),
        ((0, 1, 2), write_nothing, "no candidate was confirmed"),
        (("plain",), refuse, "cannot run"),
        (("plain", 0, 1, 2), write_nothing, "NaN or only zeros"),
    ],
)
def test_every_candidate_fails(device, file, script, ranks, fault, reason):
    script.faults = dict.fromkeys(ranks, fault)
    with pytest.warns(RuntimeWarning) as caught:
        plan = tune()
    assert reason in str(caught[-1].message)
    assert (plan._choice.tuned, file.exists()) == (False, False)
    assert_linear_works(device)


def test_the_budget_ends_a_wait_for_the_compiler(device, script):
    released, finished = threading.Event(), []
    script.faults["plain"] = lambda program: finished.append(released.wait(20))
    try:
        with pytest.warns(RuntimeWarning, match="nothing was saved.*raise budget_s"):
            assert not tune(budget_s=0.2)._choice.tuned
        assert not finished
    finally:
        released.set()
    assert_linear_works(device)


def test_no_measurement_starts_that_would_overrun_the_budget(script):
    script.times[0] = 20e6
    with pytest.warns(RuntimeWarning, match="nothing was saved"):
        assert (tune()._choice.tuned, script.timed) == (False, [])


def test_a_short_run_does_not_forget_an_earlier_winner(device, script):
    script.times[2] = 500.0
    tune()
    script.times[2] = interrupt
    with pytest.raises(KeyboardInterrupt):
        tune()
    assert rank(vg.explain(vg.linear, X, W)) == 2
    assert store.load(device.caps) == device._tuned


def test_ctrl_c_keeps_what_is_finished(device, script):
    script.times |= {1: 500.0, 2: interrupt}
    with pytest.raises(KeyboardInterrupt):
        tune()
    assert rank(vg.explain(vg.linear, X, W)) == 1
    assert store.load(device.caps) == device._tuned
    assert_linear_works(device)


def test_ctrl_c_in_a_measurement_leaves_the_device_usable(device, three, monkeypatch):
    run = rig.Rig._run
    monkeypatch.setattr(rig.Rig, "_run", lambda *a, **k: interrupt() if device._executor.capture() else run(*a, **k))
    with pytest.raises(KeyboardInterrupt):
        tune()
    assert_linear_works(device)


@pytest.mark.parametrize("on_device", [False, True])
def test_real_timing_writes_to_no_argument(device, three, file, on_device):
    hosts = X, np.ones((2, 32), np.float32)
    x, out = (vg.asarray(host) if on_device else host.copy() for host in hosts)
    assert tune(x, residual=out, out=out)._choice.tuned
    np.testing.assert_array_equal(x, hosts[0])
    np.testing.assert_array_equal(out, hosts[1])
    (entry,) = json.loads(file.read_text())["profiles"][0]["choices"].values()
    assert entry["time_us"] > 0


def test_views_and_matmul(script):
    x, out = vg.zeros((4, 515))[::-2, 1:513], vg.zeros((2, 64), np.float16)[:, 1::2]
    script.times[1] = 500.0
    assert rank(vg.tune(vg.matmul, x, vg.asarray(random_weights("Q4_0", (48, 512)))[3:35].T, out=out, budget_s=60)) == 1


def test_the_largest_operand_is_rotated_where_memory_allows(device, monkeypatch):
    call = describe("tune", vg.linear, (X, W), {})
    monkeypatch.setattr(rig, "ROTATED_BYTES", 3 * W.nbytes)
    roomy, cramped = (rig.Rig(call, call.plan()._outputs) for _ in range(2))
    roomy.add_copies()
    assert [len({inputs[slot]._buffer for inputs in roomy._rotation}) for slot in (0, 1)] == [1, 3]
    np.testing.assert_array_equal(roomy._rotation[2][1], roomy._rotation[0][1])
    monkeypatch.setattr(device, "memory", lambda: SimpleNamespace(limit=2 * W.nbytes, in_use=W.nbytes))
    cramped.add_copies()
    assert len(cramped._rotation) == 1


def test_without_room_for_stand_ins_the_callers_arrays_serve(script, monkeypatch):
    def no_room(*_):
        raise vg.OutOfMemoryError

    monkeypatch.setattr(stand_ins, "random_like", no_room)
    assert tune()._choice.tuned
    with pytest.warns(RuntimeWarning, match="only zeros"):
        tune(np.zeros_like(X))


def test_every_row_of_every_result_is_held_to_the_contract():
    out, lse = np.ones((3, 8), np.float32), np.array([[1.0, -np.inf]], np.float32)
    reference = Reference([out, lse], 2e-3)
    assert reference.is_telling
    assert reference.matches([out * 1.001, lse])
    assert not reference.matches([out * np.float32([[1], [1], [1.003]]), lse])
    assert not reference.matches([out, np.float32([[1.0, 0.0]])])
    assert not reference.matches([out, np.float32([[np.nan, -np.inf]])])
    calls = [describe("tune", vg.linear, (X, w), {}) for w in (W, X)]
    assert [contract_tolerance("linear", call, {}) for call in calls] == [2e-3, 2e-5]


def test_bad_arguments(device):
    for budget_s, error in ((-1, ValueError), (np.nan, ValueError), ("10", TypeError)):
        with pytest.raises(error, match="budget_s"):
            tune(budget_s=budget_s)
    with pytest.raises(TypeError, match="must be an operation"):
        vg.tune(np.matmul, X, X)
    with pytest.raises(vg.VkgemmError, match="during capture"), device.capture():
        tune()


def test_an_empty_result_has_nothing_to_tune(file):
    assert (tune(X[:0])._choice, file.exists()) == (None, False)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_on_a_terminal_only(script, capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    tune()
    out, err = capsys.readouterr()
    assert (out, "tuning linear" in err) == ("", is_terminal)
