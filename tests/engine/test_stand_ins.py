"""A call does not wait for its best kernel while another is ready. A gate in the compiler stands for a slow driver."""

import itertools
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vkgemm as vg
from tests.support.driver_faults import drop_dispatches
from tests.support.quick_cases import is_quick
from vkgemm._conformance import all_cases, run_cases
from vkgemm._conformance.case import AUTO
from vkgemm._engine import stand_ins
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.selection import ANY_SIZE, restriction, setting
from vkgemm._runtime.pipelines import Pipelines
from vkgemm._weights.samples import random_weights

W, X = random_weights("Q4_0", (48, 128)), np.random.default_rng(0).standard_normal((40, 128), np.float32)


class Gate:
    """Holds up `matvec`, which is the best kernel for one row. `matmul_plain` stands in for it."""

    def __init__(self, monkeypatch):
        self.opened, self.compiled, self.fault = threading.Event(), [], None
        compile_now = Pipelines._compile

        def compile_when_open(pipelines, name, *arguments):
            if name.startswith("matvec"):
                assert self.opened.wait(60)
                if self.fault:
                    raise self.fault
            self.compiled.append(name)
            return compile_now(pipelines, name, *arguments)

        monkeypatch.setattr(Pipelines, "_compile", compile_when_open)

    def open(self, device):
        self.opened.set()
        while device.compiling:
            time.sleep(0.01)


@pytest.fixture
def gate(monkeypatch, tmp_path):
    monkeypatch.setenv("VKGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(stand_ins, "MOST_LOSS_US", math.inf)
    return Gate(monkeypatch)


@pytest.fixture
def impatient(gate):
    with vg.Device(disable=["coopmat", "float16"]) as device:
        device._repeatable = False  # which it is not by itself, on a CPU driver
        assert vg.explain(vg.linear, vg.asarray(X[:1], device=device), W).path == "matvec"
        yield device
        gate.open(device)


def check_product(device, rows=1):
    y = vg.linear(vg.asarray(X[:rows], device=device), vg.asarray(W, device=device))
    assert reference.row_error(y.numpy(), reference.linear(X[:rows], W)) < tolerances.PRODUCT


def kernels_run(device, monkeypatch):
    """Not by a profile, which waits for the best kernels."""
    found, stream = [], device._executor.context.stream
    with monkeypatch.context() as patch:
        dispatch = stream.dispatch
        patch.setattr(stream, "dispatch", lambda *each: (found.append(each[-1][1]), dispatch(*each)))
        check_product(device)
    return {name.partition(".")[0] for name in found} & {"matvec", "matmul_plain"}


def test_calls_are_right_while_the_best_kernel_compiles_and_then_take_it(impatient, gate, monkeypatch):
    check_product(impatient)
    assert impatient.compiling
    assert kernels_run(impatient, monkeypatch) == {"matmul_plain"}
    gate.open(impatient)
    assert kernels_run(impatient, monkeypatch) == {"matvec"}


def test_one_stand_in_serves_other_sizes(impatient, gate):
    check_product(impatient)
    before = gate.compiled.count("matmul_plain.q4_0")
    check_product(impatient, rows=2)
    assert gate.compiled.count("matmul_plain.q4_0") == before == 1


def test_a_graph_waits_for_the_best_kernel(impatient, gate):
    x, w = vg.asarray(X[:1], device=impatient), vg.asarray(W, device=impatient)
    vg.linear(x, w)
    threading.Timer(0.2, gate.opened.set).start()
    with impatient.capture() as graph:
        vg.linear(x, w)
    with impatient.profile() as profile:
        graph.replay()
    assert "matvec" in str(profile)


def test_a_best_kernel_that_does_not_compile_is_dropped_with_one_warning(impatient, gate, monkeypatch):
    gate.fault = vg.VkgemmError("could not compile")
    check_product(impatient)
    with pytest.warns(RuntimeWarning, match="matvec failed") as caught:
        gate.open(impatient)
    assert kernels_run(impatient, monkeypatch) == {"matmul_plain"}
    assert len(caught) == 1


@pytest.mark.parametrize("wrong", ["matvec", "matmul_plain"])
@pytest.mark.parametrize("is_slow", [True, False], ids=["slow-compiler", "quick-compiler"])
def test_no_call_gets_a_wrong_kernels_result(impatient, gate, monkeypatch, recwarn, wrong, is_slow):
    """The best kernel or its stand-in writes nothing. Each call has its own weights, so no old result can pass."""
    drop_dispatches(monkeypatch, wrong)
    x, seeds = vg.asarray(X[:1], device=impatient), itertools.count()

    def check(columns):
        w = random_weights("Q4_0", (columns, 128), next(seeds))
        y = vg.linear(x, vg.asarray(w, device=impatient))
        assert reference.row_error(y.numpy(), reference.linear(X[:1], w)) < tolerances.PRODUCT

    threading.Timer(2 * is_slow, gate.opened.set).start()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, [48, 48, 24, 96] * 3))
    gate.open(impatient)
    list(map(check, [48, 24, 96, 200]))
    gate.open(impatient)
    deadline = time.monotonic() + 60
    while not recwarn and time.monotonic() < deadline:  # no call waits for the check of a stand-in that it did not need
        time.sleep(0.01)
    assert [f"{wrong} gave a wrong result" in str(each.message) for each in recwarn] == [True]
    assert impatient.caps.failed_kernels == (wrong,)
    assert wrong not in kernels_run(impatient, monkeypatch)


def test_a_wrong_best_kernel_never_takes_over_from_its_stand_in(impatient, gate, monkeypatch):
    drop_dispatches(monkeypatch, "matvec")
    check_product(impatient)
    assert impatient.compiling
    with pytest.warns(RuntimeWarning, match="matvec gave a wrong result"):
        gate.open(impatient)
    assert kernels_run(impatient, monkeypatch) == {"matmul_plain"}


def test_closing_waits_for_the_compiler(impatient, gate):
    check_product(impatient)
    threading.Timer(0.2, gate.opened.set).start()
    impatient.close()
    with pytest.raises(vg.VkgemmError, match="closed"):
        check_product(impatient)


def test_a_repeatable_device_uses_no_stand_in(gate, monkeypatch):
    gate.opened.set()
    with vg.Device(disable=["coopmat", "float16"], repeatable=True) as device:
        assert device.repeatable
        assert kernels_run(device, monkeypatch) >= {"matvec"}
        assert "matmul_plain.q4_0" not in gate.compiled


AUTOMATIC = [case for case in all_cases() if case.route == AUTO and is_quick(case) and not case.large]
FAMILIES = ("linear", "matmul", "moe_linear", "scaled_mm", "attention", "KVCache", "rms_norm")


@pytest.mark.parametrize("operation", FAMILIES)
def test_the_plans_that_stand_in_keep_the_contract(device, operation, pytestconfig):
    cases = [case for case in AUTOMATIC if case.operation == operation]
    with setting(restriction, ANY_SIZE):
        results = run_cases(cases[:: 1 if pytestconfig.getoption("rare_cases") else 24], device)
    assert results
    assert [(result.case.id, result.reason) for result in results if result.status == "failed"] == []


def test_work_that_was_compiled_ahead_compiles_nothing_more_and_is_right():
    with vg.Device() as earlier:  # a kernel's check on first use has pipelines of its own, until its verdict is stored
        (vg.exp(vg.asarray(X, device=earlier)).sum(1) * 3).numpy()
    with vg.Device() as device:
        x, pipelines = vg.asarray(X, device=device), device._executor.context.pipelines

        def work():
            return vg.exp(x).sum(1) * 3

        stand_ins.compile_ahead(device, work)
        compiled = len(pipelines)
        np.testing.assert_allclose(work().numpy(), np.exp(X, dtype=float).sum(1) * 3, rtol=1e-5)
        assert len(pipelines) == compiled > 0
