"""`tune`, its file and its command. The kernels really run; their times are scripted, so that no test races."""

import dataclasses
import errno
import json
import os
import subprocess
import sys
import threading
import time
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import gguf_files
import numpy as np
import pytest

import vkgemm as vg
from vkgemm._cache import lock, store
from vkgemm._cli import main
from vkgemm._ops.call import describe
from vkgemm._oracle import reference
from vkgemm._plan import selection
from vkgemm._tuning import compiler, layers, rig, stand_ins
from vkgemm._tuning.check import Reference, contract_tolerance
from vkgemm._weights.samples import random_weights

VERSION_1 = Path(__file__).parent / "data" / "tuning-v1.json"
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
    compile = compiler._compile

    def compile_ranked(call, candidate):
        program = compile(call, candidate)
        program.rank = "plain" if candidate.path == "plain" else call.plan()._choice.ranked.index(candidate)
        script.faults.get(program.rank, lambda program: None)(program)
        return program

    def wall_us(self, program):
        scripted = script.times[program.rank]
        return scripted() if callable(scripted) else scripted

    def time_us(self, program, about_us):
        script.timed.append(program.rank)
        return wall_us(self, program)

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
        assert not tune(budget_s=0.2)._choice.tuned
        assert not finished
    finally:
        released.set()
    assert_linear_works(device)


def test_no_measurement_starts_that_would_overrun_the_budget(script):
    script.times[0] = 20e6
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
    assert [len({inputs[slot]._address for inputs in roomy._rotation}) for slot in (0, 1)] == [1, 3]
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


def test_version_1_is_read_and_other_profiles_are_kept_whole(device, file, monkeypatch):
    (profile,) = json.loads(VERSION_1.read_text())["profiles"]
    file.parent.mkdir()
    file.write_bytes(VERSION_1.read_bytes())
    fields = {key: profile[key] for key in ("driver", "subgroup_size", "max_shared_memory")}
    caps = dataclasses.replace(device.caps, name=profile["device"], disabled=(), **fields)
    monkeypatch.setattr(store, "shader_hash", lambda: profile["shaders"])
    assert store.load(caps) == {key: entry["candidate"] for key, entry in profile["choices"].items()}
    for other in (dataclasses.replace(caps, name="another"), dataclasses.replace(caps, driver="another"), caps):
        if other is caps:
            monkeypatch.setattr(store, "shader_hash", lambda: "another")
        assert (store.load(other), store.save(other, "a problem", ENTRY)) == ({}, [])
    profiles = json.loads(file.read_text())["profiles"]
    assert (profiles[0], len(profiles)) == (profile, 4)


@pytest.mark.parametrize(
    "content",
    [b'{"format_version": 1, "prof', b"\xff\x00\xfe", b"[]", b"[" * 100_000, b'{"format_version": 1, "profiles": [3]}'],
    ids=["cut off", "binary", "a list", "deep", "bad profile"],
)
def test_a_corrupt_file_is_set_aside(device, script, file, content):
    file.parent.mkdir()
    file.write_bytes(content)
    assert store.load(device.caps) == {}
    with pytest.warns(RuntimeWarning, match="corrupt, and has been moved"):
        tune()
    assert [path.read_bytes() for path in file.parent.glob("*.corrupt-*")] == [content]
    assert store.load(device.caps) == device._tuned != {}


def test_an_empty_file_is_filled(device, script, file):
    file.parent.mkdir()
    file.touch()
    assert store.load(device.caps) == {}
    tune()
    assert store.load(device.caps) == device._tuned != {}


def test_edited_entries_do_no_harm(device):
    store.save(device.caps, vg.explain(vg.linear, X, W)._choice.key, ENTRY)
    store.save(device.caps, "a problem", [1])
    device._tuned = store.load(device.caps)
    assert (len(device._tuned), vg.explain(vg.linear, X, W)._choice.tuned) == (1, False)
    assert_linear_works(device)


def test_a_newer_file_is_left_alone(device, script, file):
    file.parent.mkdir()
    file.write_text('{"format_version": 2}')
    assert store.load(device.caps) == {}
    with pytest.warns(RuntimeWarning, match="a newer vkgemm wrote it"):
        assert tune()._choice.tuned
    assert file.read_text() == '{"format_version": 2}'


def test_a_read_only_cache_leaves_the_result_in_memory(device, script, file, monkeypatch):
    def read_only(*_):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    store.save(device.caps, "a problem", ENTRY)
    before = file.read_bytes()
    monkeypatch.setattr(os, "replace", read_only)
    with pytest.warns(RuntimeWarning, match="Read-only.*VKGEMM_CACHE_DIR"):
        assert tune()._choice.tuned
    assert (file.read_bytes(), list(file.parent.glob("*.tmp"))) == (before, [])
    assert_linear_works(device)


def test_a_cache_folder_that_cannot_be_made(device, file):
    file.parent.touch()
    assert store.load(device.caps) == {}
    assert "cannot save" in store.save(device.caps, "a problem", ENTRY)[0]


def test_a_held_lock_is_not_waited_for_without_end(device, file, monkeypatch):
    monkeypatch.setattr(lock, "WAIT_S", 0.05)
    file.parent.mkdir()
    with lock.locked(file.with_name("tuning.json.lock")):
        assert "another process holds" in store.save(device.caps, "a problem", ENTRY)[0]
    assert store.save(device.caps, "a problem", ENTRY) == []


def test_two_processes_lose_nothing(device):
    writer = """if True:
        import json, sys
        from vkgemm._core.caps import Caps
        from vkgemm._cache import lock
        from vkgemm._cache import store
        lock.WAIT_S = 60
        print(flush=True)
        caps = Caps.from_json(json.loads(input()))
        for i in range(20):
            assert not store.save(caps, f"{sys.argv[1]} {i}", {"candidate": "a kernel"})
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(vg.__file__).parents[1]}
    with (
        subprocess.Popen([sys.executable, "-c", writer, "first"], **pipes) as first,
        subprocess.Popen([sys.executable, "-c", writer, "second"], **pipes) as second,
    ):
        for process in (first, second):
            process.stdout.readline()
        for process in (first, second):
            print(json.dumps(device.caps.to_json()), file=process.stdin, flush=True)
    assert (first.returncode, second.returncode, len(store.load(device.caps))) == (0, 0, 40)


@pytest.fixture
def cli(device, capsys, monkeypatch):
    """Run the command on the session's device, which keeps its pipelines."""
    monkeypatch.setattr(vg.Device, "__exit__", lambda *_: None)
    monkeypatch.setattr(vg, "Device", lambda selector: device)
    return lambda *argv: (main(["tune", *map(str, argv)]), *capsys.readouterr())


@pytest.fixture
def model(tmp_path):
    tensors = {
        "token_embd.weight": random_weights("Q8_0", (64, 512)),
        "[/red]\x1b[2J": W,
        "output.weight": W,
        "norm": X[0],
        "experts": random_weights("Q4_0", (2, 8, 32)),
        "binary": vg.from_blocks(np.zeros((8, 36), np.uint8), "Q1_0", (8, 256)),
    }
    return gguf_files.write(tmp_path / "model.gguf", tensors)


def test_the_command_tunes_each_distinct_layer(cli, script, model, device):
    script.times[1] = 500.0
    status, out, err = cli(model, "-m", "2", "--json")
    report = json.loads(out)
    assert (status, err) == (0, "")
    assert report["left_out"] == {"only matrices are tuned": ["experts"], "no kernel reads Q1_0": ["binary"]}
    assert [(row["shape"], row["status"], row["default_us"], row["time_us"]) for row in report["rows"]] == [
        ("32x512", "tuned", 1000, 500)
    ]
    assert rank(vg.explain(vg.linear, X, W)) == 1


def test_tensor_names_stay_text(cli, script, model):
    status, out, _ = cli(model, "-m", "2")
    assert (status, r"([/red]\x1b[2J)" in out, "\x1b" in out) == (0, True, False)


def test_the_budget_is_for_all_cases(cli, monkeypatch):
    monkeypatch.setattr(time, "monotonic", iter(range(10**6)).__next__)
    status, out, _ = cli("--budget", "0.5", "-m", "1,2", "--json")
    assert (status, {row["reason"] for row in json.loads(out)["rows"]}) == (0, {"out of time"})
    assert [(layer.format, *layer.weights.shape) for layer in layers.common_layers(False)] == list(layers.COMMON_LAYERS)


def test_exit_statuses(cli, script, model, device, tmp_path):
    for argv in (("--budget", "0"), ("--budget", "soon"), (tmp_path / "missing.gguf",), (VERSION_1,)):
        status, out, err = cli(*argv)
        assert (status, out, err.count("\n")) == (2, "", 1)
    script.faults = dict.fromkeys(range(3), refuse)
    assert cli(model, "-m", "2")[0] == 1
    script.faults, script.times[2] = {}, interrupt
    assert (cli(model, "-m", "2")[0], len(store.load(device.caps))) == (130, 1)
