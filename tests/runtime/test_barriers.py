"""A CPU driver runs dispatches one by one and forgives a missing barrier, so these tests look at the commands."""

from contextlib import nullcontext

import numpy as np
import pytest

import vkgemm as vg
from vkgemm._runtime import recorder


@pytest.fixture
def commands(monkeypatch):
    """Gains "D" for each dispatch, "|" for each barrier between shaders and "#" for each that orders transfers too."""
    log, dispatch, barrier = [], recorder._dispatch, recorder._barrier

    def logged_barrier(commands, earlier, *rest):
        log.append("#" if earlier & recorder.TRANSFER else "|")
        barrier(commands, earlier, *rest)

    monkeypatch.setattr(recorder, "_dispatch", lambda *arguments: (log.append("D"), dispatch(*arguments)))
    monkeypatch.setattr(recorder, "_barrier", logged_barrier)
    return log


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize(
    ("copies", "expected"),
    [
        pytest.param("a>b c>d", "DD", id="independent"),
        pytest.param("a>b a>c a>d", "DDD", id="read after read"),
        pytest.param("a>b b>c", "D|D", id="read after write"),
        pytest.param("a>b c>a", "D|D", id="write after read"),
        pytest.param("a>b c>b", "D|D", id="write after write"),
        pytest.param("a>b c>d b>e", "DD|D", id="at a distance"),
        pytest.param("a>b c>d b>e d>a", "DD|DD", id="one barrier serves both"),
    ],
)
def test_barriers_stand_only_between_dependent_dispatches(device, commands, copies, expected, captured):
    arrays = {name: vg.zeros(8, device=device) for name in "abcde"}
    commands.clear()
    with device.capture() if captured else nullcontext():
        for source, _, target in copies.split():
            arrays[target][...] = arrays[source][...]
    assert "".join(commands) == (f"|{expected}|" if captured else expected)


def test_a_hazard_is_remembered_across_submissions(device, commands):
    a, b = vg.zeros(8, device=device), vg.zeros(8, device=device)
    commands.clear()
    b.copy_from(a)
    device._executor.context.stream.flush()
    a.copy_from(b)
    assert "".join(commands) == "D|D"


def test_a_block_that_is_handed_out_again_waits_for_its_last_reader(commands):
    with vg.Device() as device:
        a, b, c = (vg.zeros(1000, device=device) for _ in range(3))
        commands.clear()
        b.copy_from(a)
        del a
        c.astype(np.float32)
    assert "".join(commands) == "D|D"


def test_transfers_are_ordered_against_dispatches_on_both_sides(device, commands):
    a, b = vg.zeros(8, device=device), vg.zeros(8, device=device)
    commands.clear()
    b.copy_from(a)
    a.copy_from(np.ones(8))
    b.copy_from(a).numpy()
    assert "".join(commands) == "D##D##"


@pytest.mark.parametrize("operand", ["x", "w", "bias", "residual", "out"])
def test_every_operand_of_a_product_is_tracked(device, commands, operand):
    shapes = {"x": (8, 8), "w": (8, 8), "bias": (8,), "residual": (8, 8), "out": (8, 8)}
    operands = {name: vg.zeros(shape, device=device) for name, shape in shapes.items()}
    other = vg.zeros(8, device=device)
    vg.linear(**operands, path="plain").numpy()  # the first use runs a check of its own
    commands.clear()
    operands[operand].copy_from(other)
    vg.linear(**operands, path="plain")
    operands[operand].copy_from(other)
    assert "".join(commands) == "D|D|D"
