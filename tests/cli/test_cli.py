"""The `vkgemm` command and the benchmark runner behind it."""

import dataclasses
import json
import os
import subprocess
import sys
from datetime import datetime
from types import SimpleNamespace

import pytest

import vkgemm as vg
from tests.support.wine import not_under_wine
from vkgemm._bench import WORKLOADS, Sweep, pacing, read_results, run_benchmark, runner
from vkgemm._cli import info, main
from vkgemm._core.version import __version__
from vkgemm._oracle import reference
from vkgemm._plan.paths import PATHS, path_rejection

SMALL = ("--formats", "q4_k", "--shapes", "40x256", "-m", "3")
HOSTILE = "[/red] [bold]GPU\x1b[2J\x9b\n:smile:"
SHOWN = r"[/red] [bold]GPU\x1b[2J\x9b\n:smile:"


@pytest.fixture
def cli(device, capsys, monkeypatch):
    """Run the command on the session's device, which keeps its pipelines and its validation layer."""
    open_device = vg.Device
    monkeypatch.setattr(vg, "Device", lambda selector=None, **_: device if selector is None else open_device(selector))
    close = open_device.close
    monkeypatch.setattr(open_device, "close", lambda self: None if self is device else close(self))
    # Rotation and warm-up are for honest figures, and only slow these tests down on a GPU.
    monkeypatch.setattr(runner, "_MOST_COPIES", 2)
    for name in ("WAKING_WARMUP_S", "COLD_WARMUP_S", "WARMUP_S", "HEAVY_WARMUP_S"):
        monkeypatch.setattr(pacing, name, 0.0)

    def run(*argv):
        status = main(argv)
        return (status, *capsys.readouterr())

    return run


def test_version_and_help(cli):
    assert cli("--version") == (0, f"vkgemm {__version__}\n", "")
    for command in ("info", "bench", "check", "chat"):
        status, out, _ = cli(command, "--help")
        assert status == 0
        assert "--json" in out
        assert "--device SELECTOR" in out


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ((), "choose a command"),
        (("nonsense",), "invalid choice"),
        (("info", "--js"), "unrecognized"),
        (("info", "\x1b[2J"), r"\x1b[2J"),
        (("bench", "conv"), "linear"),
        (("bench", "--formats", "q4_k,q9"), "'q9' is unknown; choose from Q4_0"),
        (("bench", "--paths", "fast"), "coopmat2"),
        (("bench", "-m", "0"), "positive whole number"),
        (("bench", "-m", "1,,2"), "positive whole number"),
        (("bench", "--shapes", "64x-32"), "positive whole number"),
        (("bench", "--json", "--shapes", "64"), "linear takes NxK"),
        (("bench", "attention", "--shapes", "64x64"), "attention takes HQxHKVxLKxD"),
        (("chat", "model", " "), "the prompt is empty"),
        (("chat", "model", "\udcff"), "not valid text"),
        (("chat", "model", "hi", "--temperature", "nan"), "number from 0 to 100"),
        (("chat", "model", "hi", "--top-k", "1.5"), "whole number"),
    ],
)
def test_bad_arguments_give_one_line(cli, argv, expected):
    status, out, err = cli(*argv)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert expected in err


def test_only_chat_needs_torch():
    code = """
import sys
from vkgemm._cli import main
assert main(["--help"]) == main(["chat", "--help"]) == main(["info"]) == 0
assert not {"torch", "transformers"} & set(sys.modules)
sys.modules["torch"] = None
sys.exit(main(["chat", "model", "hi"]))
"""
    result = subprocess.run([sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert 'Python 3.11 or later, and pip install ".[torch]" in' in result.stderr


def test_unknown_device_gives_one_line(cli):
    status, out, err = cli("bench", "--json", "--device", "no such device")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "no such device" in err


def test_interrupt_is_quiet(cli, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "measure", interrupt)
    status, out, err = cli("bench", "--json", *SMALL)
    assert (status, json.loads(out)["rows"], err) == (130, [], "")


def test_windows_name_for_a_closed_pipe_is_quiet_too():
    code = """
import errno, sys
from vkgemm._cli import main
def write(text):
    raise OSError(errno.EINVAL, "Invalid argument")
sys.stdout.write = write
sys.exit(main(["info"]))
"""
    result = subprocess.run([sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (141, "")


def test_closed_pipe_is_quiet():
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-W", "ignore", "-m", "vkgemm", "info", "--json"]
    with os.fdopen(write_end, "wb") as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, timeout=60)
    assert result.returncode == 141
    assert "Error" not in result.stderr


@not_under_wine
def test_no_driver_gives_one_line(tmp_path):
    missing = str(tmp_path / "missing.json")
    environment = {**os.environ, "VK_DRIVER_FILES": missing, "VK_ICD_FILENAMES": missing}
    command = [sys.executable, "-m", "vkgemm", "bench"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines()[-1].startswith("vkgemm: error: ")
    assert "Traceback" not in result.stderr


def test_info_gives_each_path_or_its_reason(cli, device):
    status, out, _ = cli("info", "--json")
    (selected,) = (report for report in json.loads(out)["devices"] if report["selected"])
    assert (status, selected["name"]) == (0, device.caps.name)
    assert selected["paths"] == {path: path_rejection(path, device.caps) for path in PATHS}
    text = cli("info")[1]
    assert f"{device.caps.name} (selected)" in text
    assert all((reason or "usable") in text for reason in selected["paths"].values())


def test_info_explains_unusable_devices_and_escapes_their_names(cli, monkeypatch):
    def refuse(selector, **_):
        raise vg.NoDeviceError("nothing is usable")

    unusable = dataclasses.replace(vg.devices()[0], name=HOSTILE, problem="Vulkan 1.0 is too old")
    monkeypatch.setattr(vg, "devices", lambda: [unusable])
    monkeypatch.setattr(vg, "Device", refuse)
    status, out, err = cli("info")
    assert (status, err) == (1, "vkgemm: error: nothing is usable\n")
    assert SHOWN in out
    assert "Vulkan 1.0 is too old" in out
    assert json.loads(cli("info", "--json")[1])["devices"][0]["name"] == HOSTILE


def test_info_tells_identical_cards_apart(device):
    twins = [vg.DeviceInfo(index, device.caps.name, device.caps.kind, device.caps.driver, None) for index in (0, 1)]
    assert [info._find(device, twins, selector).index for selector in ("0", "1", device.caps.name)] == [0, 1, 0]


def test_info_outlives_a_device_that_fails_to_open(cli):
    listed = dataclasses.replace(vg.devices()[0], index=99, problem=None)
    report = info._report(listed, None)
    assert "99" in report["problem"]
    assert report["caps"] is None


@pytest.mark.parametrize("operation", ["linear", "matmul"])
def test_bench_json_reads_back(cli, device, tmp_path, operation):
    status, out, err = cli("bench", operation, "--json", "--formats", "q4_K,F16,f16", "--shapes", "40x256", "-m", "1,9")
    assert (status, err) == (0, "")
    path = tmp_path / "results.json"
    path.write_text(out)
    results = read_results(path)
    assert results.to_json() == json.loads(out)
    assert results.device["name"] == device.caps.name
    assert datetime.fromisoformat(results.date).tzinfo is not None
    assert [(row.format, row.m) for row in results.rows] == [("Q4_K", 1), ("Q4_K", 9), ("F16", 1), ("F16", 9)]
    for row in results.rows:
        assert (row.engine, row.op, row.shape, row.status) == ("vkgemm", operation, "40x256", "ok")
        assert row.path in PATHS
        assert row.error < 2e-3


@pytest.mark.parametrize(("operation", "pairs"), [("attention", 3 * 40), ("causal_attention", 38 + 39 + 40)])
def test_bench_attention_counts_the_keys_that_are_seen(cli, monkeypatch, operation, pairs):
    argv = (
        "bench",
        operation,
        "--json",
        "--formats",
        "q8_0,q4_k",
        "--shapes",
        "4x2x40x32,4x2x40x8,3x2x40x32",
        "-m",
        "3",
    )
    status, out, _ = cli(*argv)
    ran, *skipped = json.loads(out)["rows"]
    assert (status, ran["op"], ran["status"]) == (0, operation, "ok")
    assert (ran["flops"], ran["weight_bytes"]) == (4 * 4 * pairs * 32, 2 * 2 * 40 * 34)
    for row, reason in zip(skipped, ("one of", "block of 32", "one of", "of 2 KV heads", "one of"), strict=True):
        assert reason in row["reason"]
    monkeypatch.setattr(runner, "measure", lambda *_, **__: 1.0)  # the timed calls write nothing
    assert cli(*argv)[0] == 1


def test_bench_scaled_mm_counts_the_scales_and_checks_the_result(cli, monkeypatch):
    argv = ("bench", "scaled_mm", "--json", "--formats", "i8,e4m3,int2_row,q4_k", "--shapes", "136x288", "-m", "3")
    status, out, _ = cli(*argv)
    *ran, skipped = json.loads(out)["rows"]
    sizes = 136 * (288 + 4), 136 * 288 + 4 * 2 * 3, 136 * (72 + 8 + 4)
    assert (status, [(row["status"], row["weight_bytes"]) for row in ran]) == (0, [("ok", size) for size in sizes])
    assert "one of I8, E4M3, E5M2, INT2_ROW" in skipped["reason"]
    monkeypatch.setattr(runner, "measure", lambda *_, **__: 1.0)  # the timed calls write nothing
    assert [row["status"] for row in json.loads(cli(*argv)[1])["rows"]] == ["wrong"] * 3 + ["skipped"]


@pytest.mark.parametrize(("operation", "shape"), [("linear", "40x96"), ("moe_linear", "4x2x16x96")])
def test_bench_takes_group_formats_but_not_those_of_scaled_mm(cli, operation, shape):
    argv = ("--formats", "int2_row,int4_g128,i8,e5m2", "--shapes", shape, "-m", "1")
    status, out, _ = cli("bench", operation, "--json", *argv)
    ran, *skipped = json.loads(out)["rows"]
    assert (status, ran["status"]) == (0, "ok")
    for row, reason in zip(skipped, ("block of 128", "only scaled_mm", "only scaled_mm"), strict=True):
        assert reason in row["reason"]


def test_bench_rates_follow_from_the_time(cli, monkeypatch):
    measure = runner.measure
    monkeypatch.setattr(runner, "measure", lambda *args, **kwargs: (measure(*args, **kwargs), 2.0)[1])
    (row,) = json.loads(cli("bench", "--json", *SMALL)[1])["rows"]
    assert row["tflops"] == pytest.approx(2 * 3 * 40 * 256 / 2e-6 / 1e12, rel=1e-4)
    assert row["gb_per_s"] == pytest.approx((40 * 144 + 4 * 3 * (40 + 256)) / 2e-6 / 1e9, rel=1e-4)


def test_bench_skips_what_cannot_run(cli, device):
    status, out, _ = cli("bench", "--formats", "q4_k", "--shapes", "8x96,999999999x1048576", "-m", "1")
    assert status == 0
    assert "skipped: k = 96 is not a multiple of Q4_K's block of 256" in out
    assert "skipped: needs" in out
    with type(device)(disable=("coopmat2", "coopmat")) as bare:
        skipped, ran = run_benchmark(bare, WORKLOADS["linear"], Sweep(("F16",), ((8, 32),), (2,)), ("coopmat", "plain"))
        assert (skipped.status, skipped.time_us) == ("skipped", None)
        assert path_rejection("coopmat", bare.caps) in skipped.reason
        assert (ran.status, ran.path) == ("ok", "plain")


def test_bench_fails_when_the_timed_calls_write_nothing(cli, monkeypatch):
    # The call that compiled the pipeline has left the right answer in the output.
    monkeypatch.setattr(runner, "measure", lambda *_, **__: 1.0)
    status, out, err = cli("bench", "--json", *SMALL)
    (row,) = json.loads(out)["rows"]
    assert (status, row["status"], row["error"]) == (1, "wrong", None)
    assert "1 of 1 results differ" in err


def test_bench_fails_on_a_slightly_wrong_result(cli, monkeypatch):
    linear = reference.linear
    monkeypatch.setattr(reference, "linear", lambda x, w: linear(x, w) * 1.01)
    status, out, _ = cli("bench", *SMALL)
    assert status == 1
    assert "WRONG" in out


def test_progress_bar_stays_out_of_stdout(cli, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    status, out, err = cli("bench", *SMALL)
    assert status == 0
    assert "1/1" in err
    assert "Q4_K" in out
    assert "\x1b" not in out


def test_gpu_runs_upload_each_copy_once_and_rotate_through_them(cli, device, monkeypatch):
    uploads, used = [], set()
    linear = WORKLOADS["linear"]

    def prepare(_, shape, largest_m):
        subject = linear.prepare(device, shape, largest_m)("Q4_K")
        return lambda _: dataclasses.replace(subject, upload=lambda: uploads.append(subject.upload()) or uploads[-1])

    def measure(_, call, *, min_repeats, warmup_s):
        for i in range(min_repeats):
            call(i)
        return 1.0

    real_linear = vg.linear
    monkeypatch.setattr(vg, "linear", lambda x, w, **common: used.add(id(w)) or real_linear(x, w, **common))
    monkeypatch.setattr(vg, "explain", lambda *_, **__: SimpleNamespace(path="plain", kernel=""))
    monkeypatch.setattr(runner, "measure", measure)
    gpu = SimpleNamespace(caps=SimpleNamespace(kind="discrete", max_memory=1 << 30))
    workload = dataclasses.replace(linear, prepare=prepare)
    rows = list(run_benchmark(gpu, workload, Sweep(("Q4_K",), ((40, 256),), (1, 3))))
    assert [(row.status, row.copies) for row in rows] == [("ok", 2)] * 2
    assert len(uploads) == 2
    assert used == set(map(id, uploads))


@pytest.mark.parametrize(
    ("weight_bytes", "memory", "copies"),
    [(33 << 20, 80 << 30, 9), (33 << 20, 512 << 20, 3), (1 << 30, 2 << 30, 1), (18, 80 << 30, 1024)],
)
def test_rotation_stays_within_memory(weight_bytes, memory, copies):
    assert runner.copies_to_rotate(weight_bytes, memory) == copies


def test_a_sweep_larger_than_memory_runs_in_parts(cli, device):
    sweep = Sweep(("F16",), tuple((2048 + 8 * step, 4096) for step in range(9)), (1,))
    with type(device)(limits={"max_memory": 128 << 20}) as small:
        assert [row.reason for row in run_benchmark(small, WORKLOADS["linear"], sweep)] == [None] * 9
