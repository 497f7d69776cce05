"""`vkgemm report`, on fewer cases than it takes for a user."""

import json

import pytest

import vkgemm as vg
from tests.cli.test_cli import cli  # noqa: F401
from tests.support.driver_faults import drop_dispatches
from vkgemm._bench import read_results
from vkgemm._cli import report
from vkgemm._conformance import all_cases


@pytest.fixture
def run(cli, monkeypatch, tmp_path):  # noqa: F811
    cases = [case for case in all_cases() if case.operation == "add"]
    monkeypatch.setattr(report, "all_cases", lambda: cases)
    monkeypatch.setattr(report, "GPU_SWEEPS", report.GPU_SWEEPS[:1])
    monkeypatch.chdir(tmp_path)
    return lambda: (*cli("report")[:2], json.loads((tmp_path / "vkgemm-report.json").read_text()))


def test_it_gives_a_verdict_each_path_and_each_share_of_the_ceiling(run, tmp_path):
    status, out, written = run()
    assert (status, written["format_version"], written["is_sound"]) == (0, 1, True)
    assert f"Verdict: sound: all {report.CASES_FOR_EACH_ROUTE} cases passed" in out
    (tmp_path / "bench.json").write_text(json.dumps(written["bench"]))
    rows = read_results(tmp_path / "bench.json").rows
    for row, line in zip(rows, (line for line in out.splitlines() if line.startswith("linear")), strict=True):
        assert line.split()[4:7] == [row.path, f"{row.time_us:.1f}", f"{row.floor_us / row.time_us:.0%}"]
    assert len(rows) > 1


def test_a_wrong_kernel_is_named(run, device, monkeypatch):
    vg.swiglu(*[vg.zeros(8, device=device)] * 2)  # so that it passes its first-use check
    drop_dispatches(monkeypatch, "elementwise")
    monkeypatch.setattr(report, "TOTAL_S", 0)
    status, out, written = run()
    assert (status, written["is_sound"], written["bench"]["rows"]) == (1, False, [])
    assert "FAILED add/" in out
    assert "Verdict: FAULTY" in out


def test_the_file_is_written_when_the_device_is_lost(run, monkeypatch):
    def lose(device):
        raise vg.DeviceLostError("it hung")

    monkeypatch.setattr(report, "prepare_ceilings", lose)
    status, _, written = run()
    assert (status, written["verdict"]) == (1, "FAULTY: it was stopped by DeviceLostError: it hung")
    assert written["check"]["passed"]


def test_a_file_that_cannot_be_written_is_refused_before_any_work(cli, tmp_path):  # noqa: F811
    status, out, err = cli("report", "--out", str(tmp_path / "missing" / "report.json"))
    assert (status, out) == (2, "")
    assert "cannot write" in err


def test_the_first_cases_reach_every_operation_and_route(device):
    routes = [(case.operation, case.route.name) for case in report.sampled_cases(device)]
    assert set(routes[: len(set(routes))]) == set(routes)
    assert {operation for operation, _ in routes} == {case.operation for case in all_cases()} - {"limits"}
