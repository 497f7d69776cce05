"""The cases of `vkgemm check`, one test each, and proof that the suite notices what it claims to."""

import json
import math
import os

import numpy as np
import pytest

import vkgemm as vg
from tests.support.quick_cases import is_quick, is_thorough
from vkgemm import _cli
from vkgemm._conformance import Case, all_cases, run_cases
from vkgemm._conformance.expect import F32, Mismatch, expect_close
from vkgemm._conformance.layouts import LAYOUTS, Output
from vkgemm._conformance.products import ROUTES
from vkgemm._conformance.runner import obstacle_to
from vkgemm._engine.services import pipeline_count
from vkgemm._oracle.reference import row_error
from vkgemm._plan.paths import PATHS, path_rejection
from vkgemm._weights.formats import CHECKPOINT_FORMATS, DENSE_FORMATS, FORMATS, TYPICAL_FORMATS
from vkgemm._weights.samples import BLOCK_FORMATS, random_weights

# Cases of one format share pipelines. Side by side they go to one worker, so two do not compile the same one at once.
CASES = sorted(all_cases(), key=lambda case: case.format)
REQUIRED_PATHS = os.environ.get("VKGEMM_REQUIRE_PATHS", "").replace(",", " ").split()
MOST_PIPELINES = 300  # lavapipe holds megabytes for each until its device closes, and the cases make thousands


@pytest.fixture(scope="module")
def opened():
    devices = []
    yield devices
    for each in devices:
        each.close()


@pytest.fixture
def device(opened):
    if opened and pipeline_count(opened[0]) > MOST_PIPELINES:
        opened.pop().close()
    if not opened:
        opened.append(vg.Device())
        opened[0]._poison = True
    return opened[0]


def cases_for(device):
    """Of those that the device cannot run, one is kept for each reason, and its skip gives that reason."""
    is_cpu, reasons = device.caps.kind == "cpu", set()
    for case in CASES:
        if reason := obstacle_to(case, device):
            if reason not in reasons:
                reasons.add(reason)
                yield pytest.param(case, id=case.id)
        elif is_cpu and not is_quick(case):
            yield pytest.param(case, id=case.id, marks=pytest.mark.thorough if is_thorough(case) else pytest.mark.rare)
        else:
            yield pytest.param(case, id=case.id)


def pytest_generate_tests(metafunc):
    if metafunc.function is test_case:
        with vg.Device() as device:
            metafunc.parametrize("case", list(cases_for(device)))


def test_case(device, case):
    (result,) = run_cases([case], device)
    if result.status == "skipped":
        pytest.skip(f"{case.route.name}: {result.reason}")
    if result.status == "failed":
        pytest.fail(result.reason, pytrace=False)


def test_required_paths_can_run(device):
    for path in {"plain", *REQUIRED_PATHS}:
        assert path in PATHS
        assert path_rejection(path, device.caps) is None, path


def test_cases_have_distinct_names_and_cover_every_format_on_every_path():
    assert len({case.id for case in CASES}) == len(CASES)
    for operation in ("linear", "matmul"):
        covered = {(case.format, case.route.path) for case in CASES if case.operation == operation}
        assert covered >= {(format, path) for format in (*FORMATS, *DENSE_FORMATS) for path in PATHS}


def test_the_cases_of_ci_take_every_format_through_every_path_of_linear():
    taken = {
        (case.format, case.route.path)
        for case in CASES
        if case.operation == "linear" and is_thorough(case) and not case.large
    }
    # Of the checkpoints' formats, one stands for each shader. test_safetensors.py decodes the others on the device.
    formats = {*FORMATS, *DENSE_FORMATS} - ({*CHECKPOINT_FORMATS} - {*TYPICAL_FORMATS})
    assert taken == {(format, route.path) for format in formats for route in ROUTES}


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([[300, 400], [0.3, 0.45]], [[300, 400], [0.3, 0.4]], 0.1),
        ([[np.nan, np.inf], [0, 0]], [[np.nan, np.inf], [0, 0]], 0),
        ([1, np.nan], [1, 2], math.inf),
        ([1, 2], [1, np.nan], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([1e-40, 0], [0, 0], math.inf),
        ([[1, 2]], [1, 2], math.inf),
    ],
)
def test_row_error(actual, expected, error):
    assert row_error(actual, expected) == pytest.approx(error)


@pytest.mark.parametrize("format", [*DENSE_FORMATS, *BLOCK_FORMATS])
def test_random_weights_are_of_a_model_s_size_and_differ_by_row(format):
    w = vg.dequantize(random_weights(format, (600, 4096)))
    assert 0.01 < w.std() < 0.04
    assert len({row.tobytes() for row in w}) == len(w)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_an_unwritten_output_and_a_stray_write_are_noticed(device, layout):
    out = Output(device, (3, 5), F32, layout)
    with pytest.raises(Mismatch, match="got nan"):
        expect_close(out.read(), np.ones((3, 5)), F32, 2e-3)
    out._outer.copy_from(np.ones(out._outer.shape, F32))
    with pytest.raises(Mismatch, match="margin"):
        out.read()


def refuse(device):
    raise vg.UnsupportedError("not today")


def test_a_refusal_is_a_skip_only_with_an_excuse(device):
    cases = [Case("linear", "F16", "refused", refuse, excuse=excuse) for excuse in (None, "known")]
    assert [result.status for result in run_cases(cases, device, jobs=2)] == ["failed", "skipped"]


def test_check_reports_as_json(capsys):
    assert _cli.main(["check", "--json", "--operations", "dequantize", "--formats", "q8_0"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format_version"], report["passed"], report["failures"]) == (1, 1, [])
    assert [(group["operation"], group["path"]) for group in report["groups"]] == [("dequantize", "auto")]


@pytest.mark.parametrize(
    ("excuse", "line"),
    [(None, "FAILED linear/F16/refused/auto: UnsupportedError: not today"), ("known", "skipped 1 on auto: known")],
)
def test_check_fails_if_a_case_fails_or_none_runs(capsys, monkeypatch, excuse, line):
    monkeypatch.setattr(_cli.check, "all_cases", lambda: [Case("linear", "F16", "refused", refuse, excuse=excuse)])
    assert _cli.main(["check"]) == 1
    assert line in capsys.readouterr().out


def test_an_interrupted_check_reports_what_had_finished(capsys, monkeypatch):
    def interrupt(device):
        raise KeyboardInterrupt

    cases = [Case("linear", "F16", str(i), run) for i, run in enumerate((lambda device: 0.0, interrupt, refuse))]
    monkeypatch.setattr(_cli.check, "all_cases", lambda: cases)
    assert _cli.main(["check", "--json", "--jobs", "1"]) == 130
    report = json.loads(capsys.readouterr().out)
    assert (report["passed"], report["failed"], report["not_run"]) == (1, 0, 2)
