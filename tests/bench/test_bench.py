"""The ceilings, the plot, and the programs in bench/."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import vkgemm as vg
from bench import compare, report, scores, targets
from bench.engines import ENGINES, agreement, torch_int4
from bench.jobs import CEILINGS, Job, Setup, jobs_of, waves
from bench.run import Record, run_wave
from bench.suites import GGML_LACKS, SUITES
from bench.worker import JobError, Worker
from tests.support.paths import ROOT
from vkgemm._bench import WORKLOADS, Results, Row, Sweep, ceilings, pacing, read_results, runner
from vkgemm._bench.results import Agreement, Ceilings
from vkgemm._bench.workload import rotation
from vkgemm._oracle import reference
from vkgemm._plan.paths import path_rejection
from vkgemm._weights.formats import DENSE_FORMATS, GGUF_FORMATS
from vkgemm._weights.samples import random_weights

HOSTILE = "<b>$\\frac$ | [x](y) _a_\x1b[2J\n"
TINY = Sweep(("Q4_K",), ((40, 256),), (3,))


def row(m=1, time_us=10.0, engine="vkgemm", suite="ladder", path="auto", **fields):
    fields = {"status": "ok", **fields}
    return Row(engine, "linear", "Q4_K", "4096x14336", m, path, time_us=time_us, suite=suite, **fields)


def results(*rows, **fields):
    return Results("0.1.0", "0", "today", {"name": HOSTILE, "driver": "d"}, list(rows), **fields)


def saved(path, run):
    path.write_text(json.dumps(run.to_json()))
    return str(path)


def test_the_read_kernel_reads_its_bytes_and_no_others(device):
    count = 4096
    for place, expected in ((count - 1, False), (count, True), (2 * count - 1, True), (2 * count, False)):
        words, found = np.zeros(3 * count, np.int32), vg.zeros(1, np.int32, device=device)
        words[place] = ceilings.WANTED_WORD
        ceilings.reader(vg.asarray(words, device=device), found, 4 * count, loads=2)(4 * count)
        assert bool(found) == expected


def test_the_float_kernel_does_the_operations_that_are_counted(device):
    totals = []
    for turns in (0, 5):
        work = ceilings.float_arithmetic(device, turns)
        work.run()
        totals.append(work.sums.numpy().sum(dtype=np.float64))
    assert 2 * (totals[1] - totals[0]) == work.flops


def test_the_matrix_kernel_does_the_operations_that_are_counted(device):
    if reason := path_rejection("coopmat", device.caps):
        pytest.skip(reason)
    work = ceilings.matrix_arithmetic(device, 5)
    work.run()
    assert 2 * work.sums.numpy().sum(dtype=np.float64) == work.flops


@pytest.mark.parametrize(
    ("format", "weight_bytes", "flops", "floor_us"),
    [("Q4_K", 10, 0, 2), ("Q4_K", 200, 0, 3), ("Q4_K", 600, 0, 8), ("Q4_K", 200, 10**8, 10), ("F32", 200, 10**8, 100)],
)
def test_the_floor_is_the_longer_of_reading_and_arithmetic(format, weight_bytes, flops, floor_us):
    case = replace(row(flops=flops, weight_bytes=weight_bytes), format=format)
    assert Ceilings([100, 300], [2.0, 4.0], 1.0, 10.0).with_floor(case).floor_us == floor_us


@pytest.mark.parametrize(("format", "floor_us"), [("E4M3", 10), ("I8", 5), ("INT2_ROW", 5)])
def test_integer_products_have_half_the_floor(format, floor_us):
    case = replace(row(flops=10**8, weight_bytes=1), op="scaled_mm", format=format)
    assert Ceilings([1], [1.0], 1.0, 10.0).with_floor(case).floor_us == floor_us


def test_warm_up_is_long_after_a_pause_and_for_heavy_calls(monkeypatch):
    now, pacer = [0.0], pacing.Pacer(is_gpu=True)
    monkeypatch.setattr(pacing.time, "perf_counter", lambda: now[0])

    def warm_up(time_us, pause=0.0):
        now[0] += pause
        spent = []
        assert pacer.time_us(lambda seconds: spent.append(seconds) or time_us) == time_us
        return sum(spent)

    assert [warm_up(10), warm_up(10), warm_up(300)] == pytest.approx([1, 0.05, 0.15])
    assert [warm_up(10, pause=0.5), warm_up(10, pause=2)] == pytest.approx([0.3, 1])


@pytest.mark.parametrize(
    ("op", "sweep", "kernel"),
    [
        ("linear", TINY, "matmul_coopmat"),
        pytest.param(
            "attention", Sweep(("F16",), ((2, 1, 40, 16),), (3,)), "attention_coopmat", marks=pytest.mark.rare
        ),
    ],
)
def test_the_portable_path_runs_the_orderless_kernel(device, monkeypatch, op, sweep, kernel):
    if reason := path_rejection("coopmat", device.caps):
        pytest.skip(reason)
    monkeypatch.setattr(runner, "_MOST_COPIES", 2)
    (measured,) = runner.prepare_benchmark(device, WORKLOADS[op], [sweep], (runner.NO_LANE_ORDER,))
    assert (measured.status, measured.kernel.partition(",")[0]) == ("ok", kernel)


def every_job():
    peers = ("ggml", "cublas", "torch")
    return [job for name, parts in SUITES.items() for part in parts for job in jobs_of(name, part, peers)]


def test_a_whole_run_has_the_cases_of_every_target():
    rows = [replace(case, status="ok", time_us=1.0, weight_bytes=1) for job in every_job() for case in job.rows()]
    run = results(*rows, ceilings=Ceilings([1], [1.0], 1.0))
    for target in targets.TARGETS:
        assert isinstance(target, targets.Host) or scores.score(target, run).verdict in ("met", "missed")


def test_a_format_that_ggml_lacks_leaves_no_gap_in_a_target():
    lacking = replace(row(1, None, "ggml"), format="TQ1_0", status="skipped", reason=GGML_LACKS)
    rows = row(1, 5), row(1, 10, "ggml"), replace(row(1, 5), format="TQ1_0")
    target = targets.SpeedUp("least", ("ladder",), 1.0)
    assert scores.score(target, results(*rows, lacking)).verdict == "met"
    assert scores.score(target, results(*rows, replace(lacking, reason="it crashed"))).verdict == "incomplete"


def test_experts_are_timed_on_many_routings_and_only_the_chosen_count_as_read(device):
    (measured,) = runner.run_benchmark(device, WORKLOADS["moe_linear"], Sweep(("Q4_K",), ((8, 2, 16, 256),), (1,)))
    assert (measured.status, measured.weight_bytes) == ("ok", 2 * 16 * 144)
    assert rotation("abc", range(4)) == list(zip("abcabc", (1, 0, 3, 2, 1, 0), strict=True))


def test_a_disagreement_fails_the_run_and_is_reported(device, tmp_path):
    question = agreement.Question("tiny", queries=3, keys=9, d=8, dv=8, causal=True)
    answer, _ = reference.attention(*question.operands()[0], causal="upper_left")
    record = Record(device, [], tmp_path / "results.json")
    for path, factor, failed in (("matvec", 1, False), ("plain", 1, False), ("plain", 1.01, True)):
        record.add(Job("attention", "torch", "agreement"), agreement.compared(device, question, path, answer * factor))
        assert record.vkgemm_failed == failed
    record.save()
    text = report.markdown(read_results(tmp_path / "results.json"))
    assert "1 agree, 1 differ and 1 were skipped" in text
    assert "| skipped | WRONG: " in text


def test_attention_is_reported_beside_its_peers():
    cases = (("vkgemm", "auto", 530.04), ("ggml", "auto", 1060), ("torch", "flash2", 500), ("torch", "cudnn", 300))
    rows = (row(4096, time_us, engine, "attention", path) for engine, path, time_us in cases)
    causal = (replace(case, op="causal_attention", format="F16", shape="32x8x4096x128") for case in rows)
    text = report.markdown(results(*causal))
    assert "| F16 32x8x4096x128 causal | 4096 | auto | 530 | 1060 | 2.00 | 500 | 300 |" in text
    assert "| at most 530 | 530.04 |  | missed |" in text


@pytest.mark.parametrize("format", ["INT4_G32", "INT4_G128", "INT4_G64_F32"])
def test_pytorch_gets_the_same_int4_weights(format):
    weights = random_weights(format, (8, 256))
    pairs, groups = torch_int4.in_torch_layout(weights)
    codes = np.stack([pairs >> 4, pairs & 15], axis=-1).reshape(8, len(groups), -1)
    scales, offsets = groups.T[..., None]
    np.testing.assert_allclose(((codes - 8.0) * scales + offsets).reshape(8, 256), vg.dequantize(weights), atol=1e-7)


def test_groups_and_scaled_products_are_reported_beside_their_yardsticks():
    ours, theirs = (replace(row(1, us, by, "groups"), format="INT4_G32") for by, us in (("vkgemm", 16), ("torch", 20)))
    scaled = replace(row(1, 28, suite="scaled", weight_bytes=200), op="scaled_mm", format="I8")
    text = report.markdown(results(ours, theirs, scaled, ceilings=Ceilings([100, 300], [10.0, 30.0], 1.0)))
    assert "| PyTorch int4, µs | 20.0 |" in text
    assert "| speed-up over PyTorch | 1.25 |" in text
    assert "| INT4_G32 at m = 1, µs | at most 20.7 | 16.0 |  | met |" in text
    assert "| time over the read ceiling | 1.40 |" in text
    assert "I8 at m = 1, time over the read ceiling | at most 1.3 | 1.40 |  | missed |" in text
    assert "speed-up over" not in report.markdown(results(ours, replace(theirs, status="wrong")))
    assert scores.score(targets.OverRead("I8", 1.3, "scaled_mm"), results(scaled)).verdict == "not measured"


def test_float32_is_scored_apart_and_the_stored_run_opens():
    run = read_results(ROOT / "bench" / "results" / "h100.json")
    rows = [
        replace(case, time_us=1e9) if (case.engine, case.format) == ("vkgemm", "F32") else case for case in run.rows
    ]
    worst = [scores.score(target, replace(run, rows=rows)) for target in targets.TARGETS]
    (line,) = (entry for entry in worst if entry.where.startswith("F32"))
    assert "F32 × F32" in line.description


def test_suites_cover_every_format_and_no_case_twice():
    jobs = every_job()
    rows = [case for job in jobs for case in job.rows()]
    assert len({case.case for case in rows}) == len(rows)
    assert len({job.name for job in jobs}) == len(jobs)
    assert {case.format for case in rows if case.engine == "ggml"} == {*GGUF_FORMATS, *DENSE_FORMATS}
    assert {(job.engine, job.op) for job in (CEILINGS, *jobs)} == set(ENGINES)
    assert list(waves([CEILINGS, *jobs], 1 << 40, len(jobs) + 1)) == [[CEILINGS, *jobs]]
    for memory, most_jobs in ((3 << 30, 48), (78 << 30, 4)):
        parts = list(waves(jobs, memory, most_jobs))
        assert [job for part in parts for job in part] == jobs
        assert max(map(len, parts)) <= 4


@pytest.mark.rare
def test_run_writes_a_file_that_reports(tmp_path, capsys):
    out = tmp_path / "results.json"
    command = [sys.executable, "-m", "bench.run", "--small", "--suites", "steps,host", "--out", out]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    run = read_results(out)
    assert [(case.suite, case.m, case.status) for case in run.rows] == [("steps", 3, "ok"), ("steps", 5, "ok")]
    assert all(case.floor_us > 0 for case in run.rows)
    hosts = [target for target in targets.TARGETS if isinstance(target, targets.Host)]
    assert all(scores.score(target, run).figure > 0 for target in hosts)
    assert report.main([str(out)]) == 0
    assert "floor, µs" in capsys.readouterr().out
    assert ">floor<" in (tmp_path / "results.svg").read_text()


def test_a_missing_peer_is_reported_and_the_run_goes_on(device, tmp_path):
    jobs = [Job("tiny", engine, "linear", (TINY,)) for engine in ("ggml", "vkgemm")]
    record = Record(device, jobs, tmp_path / "results.json")
    run_wave(jobs, Setup(device.caps, None, str(tmp_path)), record, tmp_path, limit_s=200)
    theirs, ours = read_results(tmp_path / "results.json").rows
    assert (theirs.status, ours.status, record.vkgemm_failed) == ("skipped", "ok", False)
    assert "ggml-base" in theirs.reason


def test_a_worker_that_is_late_or_dies_says_so(device, tmp_path):
    worker = Worker(CEILINGS, Setup(device.caps, None, None), tmp_path / "log")
    try:
        with pytest.raises(JobError, match="time limit"):
            worker.wait_until_ready(time.monotonic())
    finally:
        worker.kill()
        worker.wait_until_gone()
    with pytest.raises(JobError, match="ended with status"):
        list(worker.take_turn(time.monotonic() + 10))


def test_speed_ups_are_scored_against_the_matching_ggml_rows():
    run = results(row(1, 10), row(2, 10), row(1, 10, "ggml"), row(2, 90, "ggml"))
    mean = targets.SpeedUp("geometric mean", ("ladder",), 2.0)
    assert (scores.score(mean, run).figure, scores.score(mean, run).verdict) == (pytest.approx(3), "met")
    least = scores.score(targets.SpeedUp("least", ("ladder",), 1.1), run)
    assert (least.figure, least.where, least.verdict) == (1, "Q4_K 4096x14336, m = 1", "missed")
    assert scores.score(mean, results(*run.rows, row(4, 1, status="wrong"), row(4, 9, "ggml"))).verdict == "incomplete"
    assert scores.score(mean, results(row())).verdict == "not measured"
    paths = results(
        row(1, 5, suite="paths", path="no-lane-order"), row(1, 20, "ggml", "paths", "coopmat"), row(1, 1, "ggml")
    )
    assert scores.score(targets.SpeedUp("least", ("paths",), 2.0, path="no-lane-order"), paths).figure == 4


def test_times_falls_and_host_figures_are_scored():
    steps = (row(m, time_us, suite="steps") for m, time_us in ((3, 92), (5, 85), (6, 200)))
    run = results(row(2, 100), *steps, host={"call_us m=1": 20, "call_us m=16": 31, "upload_gb_per_s F16": 3})
    fall = scores.score(targets.Fall("Q4_K", 10), run)
    assert (fall.figure, fall.where, fall.verdict) == (pytest.approx(15), "m = 2 to 5", "missed")
    assert [scores.score(targets.Time("Q4_K", 2, most), run).verdict for most in (100, 99)] == ["met", "missed"]
    hosts = [target for target in targets.TARGETS if isinstance(target, targets.Host)]
    assert [scores.score(target, run).verdict for target in hosts] == ["missed", "not measured", "met"]


def test_text_from_a_file_stays_text(tmp_path, capsys):
    run = results(replace(row(), format=HOSTILE), row(2, status="skipped", reason=HOSTILE), notes={HOSTILE: HOSTILE})
    assert report.main([saved(tmp_path / "results.json", run)]) == 0
    out = capsys.readouterr().out
    assert out.count(r"\<b\>\$\\frac\$ \| \[x\](y) \_a\_\\x1b\[2J\\n") == 5
    assert "\x1b" not in out
    assert "<b>$\\frac$" in "".join(ElementTree.parse(tmp_path / "results.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("new", "status", "expected"),
    [
        (row(time_us=10.9), 0, "0 of 1 cases regressed"),
        (row(time_us=12.0), 1, "REGRESSION  linear Q4_K 4096x14336 m=1 auto: 10.0 -> 12.0 us (+20%)"),
        (row(time_us=5.0), 0, "improved"),
        (row(time_us=5.0, status="wrong"), 1, "ok -> wrong"),
        (row(time_us=None, status="skipped", reason="\x1b[2J"), 1, r"ok -> skipped (\x1b[2J)"),
        (row(m=2), 2, "no vkgemm case in common"),
    ],
)
def test_compare(tmp_path, capsys, new, status, expected):
    old_file = saved(tmp_path / "old.json", results(row(), row(engine="ggml")))
    new_file = saved(tmp_path / "new.json", results(new, row(time_us=99.0, engine="ggml")))
    assert compare.main([old_file, new_file]) == status
    assert expected in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"host": {"call_us": "fast"}}, "must be a number"),
        ({"host": {"call_us": 10**400}}, "must be finite"),
        ({"ceilings": Ceilings([1, 2], [1.0], 1.0)}, "equally long"),
        ({"ceilings": Ceilings([1], [None], 1.0)}, "must be a number"),
        ({"agreement": [Agreement("case", "plain", "ok", "loose")]}, "must be a number"),
    ],
)
def test_a_bad_file_gives_one_line(tmp_path, capsys, fields, expected):
    path = saved(tmp_path / "results.json", results(row(), **fields))
    assert (report.main([path]), compare.main([path, path]), report.main([str(tmp_path / "absent")])) == (2, 2, 2)
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), err.count(expected)) == ("", 3, 2)


def vkgemm_command(*argv, before=""):
    program = f"import sys; {before}\nfrom vkgemm._cli import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", program, *argv], capture_output=True, text=True, timeout=200)


def test_bench_plot_draws_each_format_with_its_floor(tmp_path):
    plot = tmp_path / "plot.svg"
    finished = vkgemm_command(
        "bench", "--json", "--formats", "q4_k,f16", "--shapes", "40x256", "-m", "1", "--plot", plot
    )
    assert finished.returncode == 0, finished.stderr
    assert all(case["floor_us"] > 0 for case in json.loads(finished.stdout)["rows"])
    assert {"Q4_K, linear 40x256", "F16, linear 40x256", "floor"} <= set(ElementTree.parse(plot).getroot().itertext())


@pytest.mark.parametrize(
    ("name", "expected"),
    [("plot.svg", "pip install matplotlib"), ("plot.txt", "must end in"), ("absent/plot.png", "cannot write")],
)
def test_bench_plot_is_refused_before_the_device_opens(tmp_path, name, expected):
    argv = ("bench", "--device", "no such device", "--plot", tmp_path / name)
    finished = vkgemm_command(*argv, before="sys.modules['matplotlib'] = None")
    assert (finished.returncode, finished.stdout) == (2, "")
    assert expected in finished.stderr
