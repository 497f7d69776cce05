"""What the conformance cases of `adamw_step` leave out: host arrays, graphs, and the example."""

import runpy
import sys

import ml_dtypes
import numpy as np
import pytest

import vkgemm as vg
from tests.support.paths import ROOT
from tests.support.views import assert_same
from vkgemm._oracle import small as reference
from vkgemm._oracle.reference import row_error

OPTIONS = {"lr": 0.05, "betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.1}
START, *GRADIENTS = np.random.default_rng(0).standard_normal((11, 1001)).astype(np.float32)


def trained(device, dtype=np.float32):
    state = [vg.asarray(START, dtype, device=device), *(vg.zeros(START.shape, device=device) for _ in "mv")]
    for step, grads in enumerate(GRADIENTS, 1):
        assert vg.adamw_step(state[0], vg.asarray(grads, device=device), *state[1:], step=step, **OPTIONS) is None
    return state


def test_ten_steps_match_the_formula(device):
    state = START, np.zeros_like(START), np.zeros_like(START)
    for step, grads in enumerate(GRADIENTS, 1):
        state = reference.adamw_step(state[0], grads, *state[1:], step=step, **OPTIONS)
    for actual, expected in zip(trained(device), state, strict=True):
        assert row_error(actual.numpy(), expected) < 1e-6


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_host_arrays_are_updated_in_place_even_through_views(device, dtype):
    whole, moments = np.repeat(START, 2).astype(dtype), np.zeros((2, len(START)), np.float32)
    for step, grads in enumerate(GRADIENTS, 1):
        vg.adamw_step(whole[::2], grads, *moments, step=step, **OPTIONS)
    for actual, expected in zip((whole[::2], *moments), trained(device, dtype), strict=True):
        assert_same(actual, expected)
    assert_same(whole[1::2], START.astype(dtype))


def test_a_graph_counts_its_own_steps(device):
    params, step = vg.asarray(START, device=device), vg.zeros(1, np.int32, device=device)
    grads, m, v = (vg.zeros(START.shape, device=device) for _ in range(3))
    with device.capture() as graph:
        vg.add(step, 1, out=step)
        vg.adamw_step(params, grads, m, v, step=step, **OPTIONS)
    for values in GRADIENTS:
        grads.copy_from(values)
        graph.replay()
    assert row_error(params.numpy(), trained(device)[0].numpy()) < 1e-6


def test_a_schedule_compiles_nothing_new(device):
    params, grads, m, v = (vg.zeros(100, device=device) for _ in range(4))
    counts = set()
    for step in range(1, 5):
        vg.adamw_step(params, grads, m, v, step=step, lr=0.1 / step, weight_decay=0.01 * step, seed=step)
        counts.add(len(device._executor.context.pipelines))
    assert len(counts) == 1


def test_the_lora_examples_loss_falls(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["lora.py", "--steps", "10"])
    runpy.run_path(str(ROOT / "examples/lora.py"), run_name="__main__")
    first, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 4
