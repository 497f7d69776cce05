"""What a user stored with an earlier release still opens. tests/data/README.md says where each file came from."""

import json
import pickle
import pickletools
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vkgemm as vg
from tests.support.checkpoint_files import decoded
from tests.support.paths import DATA, ROOT
from tests.support.tuned_calls import tuned_calls
from vkgemm._bench import read_results
from vkgemm._cache import store, verdicts
from vkgemm._core.caps import Caps
from vkgemm._plan.attention import backward
from vkgemm._plan.attention import problem as attention
from vkgemm._plan.matmul import problem as matmul
from vkgemm._plan.paths import path_rejection
from vkgemm._weights.samples import random_weights

STORED = DATA / "stored"


def stored(name):
    return json.loads((STORED / f"{name}.json").read_bytes())


LAVAPIPE = Caps.from_json(stored("info-ca23d69")["devices"][0]["caps"])


@pytest.mark.parametrize("commit", ["e78c39e", "ca23d69"])
def test_pickled_weights_of_both_versions_are_whole(commit):
    weights = pickle.loads((STORED / f"quantized-{commit}.pickle").read_bytes())
    with np.load(DATA / "blocks.npz") as archive:
        assert weights["plain"] == vg.from_blocks(archive["Q4_K.blocks"][:2, :144], "Q4_K", (2, 256)).T
    assert_array_equal(vg.dequantize(weights["act-order"]), decoded("gptq-3bit-act-order")["layer.weight"][:4])


def test_a_new_pickle_names_only_the_public_class():
    weights = pickle.loads((STORED / "quantized-ca23d69.pickle").read_bytes())
    steps = pickletools.genops(pickle.dumps(weights, protocol=3))
    assert [name for step, name, _ in steps if step.name == "GLOBAL"] == ["vkgemm Quantized"]


def test_a_pickle_loads_in_a_process_that_has_not_imported_vkgemm():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['act-order'].shape)"
    data = (STORED / "quantized-e78c39e.pickle").read_bytes()
    assert subprocess.check_output([sys.executable, "-c", code], input=data, cwd=ROOT).strip() == b"(4, 96)"


RECORDS_IN_FILES = {
    "info-c1d8aec": lambda file: file["devices"][0]["caps"],
    "info-ca23d69": lambda file: file["devices"][0]["caps"],
    "bench-ca23d69": lambda file: file["device"],
    "check-ca23d69": lambda file: file["device"],
    "report-ca23d69": lambda file: file["check"]["device"],
}


@pytest.mark.parametrize("name", RECORDS_IN_FILES)
def test_a_reports_device_loses_nothing_but_the_limit_that_bound_no_kernel(name):
    record = RECORDS_IN_FILES[name](stored(name))
    read = json.loads(json.dumps(Caps.from_json(record).to_json()))
    assert [key for key in record if key not in read or read[key] != record[key]] == ["max_storage_buffer_range"]


def test_benchmark_results_are_whole(tmp_path):
    for document in (stored("bench-ca23d69"), stored("report-ca23d69")["bench"]):
        (tmp_path / "results.json").write_text(json.dumps(document))
        assert document["rows"]
        assert read_results(tmp_path / "results.json").to_json() == document


def test_verdicts_are_found_for_the_shaders_that_they_judged(tmp_path, monkeypatch):
    document = stored("verdicts-ca23d69")
    (tmp_path / "checks").mkdir()
    (tmp_path / "checks/ae1bf76fe8b718cd.json").write_text(json.dumps(document))
    monkeypatch.setenv("VKGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "shader_hash", lambda: document["shaders"])
    assert verdicts.load(LAVAPIPE) == document["kernels"] != {}


def test_each_kind_of_call_has_the_key_that_a_release_wrote_and_finds_its_choice(tmp_path, monkeypatch, device):
    (profile,) = stored("tuning-ca23d69")["profiles"]
    (tmp_path / "tuning.json").write_bytes((STORED / "tuning-ca23d69.json").read_bytes())
    monkeypatch.setenv("VKGEMM_CACHE_DIR", str(tmp_path))
    calls = tuned_calls(device)
    monkeypatch.setattr(device, "_caps", LAVAPIPE)  # the one that wrote the file; `explain` runs nothing
    monkeypatch.setattr(device, "_tuned", store.load(LAVAPIPE))
    choices = [vg.explain(operation, *operands, **options)._choice for operation, operands, options in calls]
    assert [choice.key for choice in choices] == list(profile["choices"])
    assert [choice.key for choice in choices if not choice.tuned] == []


@pytest.mark.parametrize(
    "problem",
    [
        matmul.Problem(1, 2, 3, "F32", "Q4_0"),
        attention.Problem(1, 2, 3, 8, 16, "F16", "Q8_0"),
        backward.Problem("F16", 8, 16),
    ],
    ids=["matmul", "attention", "backward"],
)
def test_every_field_of_a_problem_reaches_its_tuning_key(problem):
    changed = {bool: lambda value: not value, int: lambda value: value + 1, str: str.lower}
    fields = {name: value for name, value in problem._asdict().items() if name not in ("is_paged", "prologue")}
    others = [problem._replace(**{name: changed[type(value)](value)}) for name, value in fields.items()]
    assert len({each.tuning_key for each in (problem, *others)}) == 1 + len(fields)


def test_a_paged_call_keeps_the_key_under_which_releases_stored_its_choice():
    key = "Problem(heads=1, rows=2, keys=3, d=8, dv=16, k_type='F16', v_type='Q8_0')"
    assert attention.Problem(1, 2, 3, 8, 16, "F16", "Q8_0", is_paged=True).tuning_key == key


def test_a_product_with_a_norm_keeps_the_key_under_which_releases_stored_its_choice():
    key = (
        "Problem(m=1, n=2, k=3, x_type='F32', w_type='Q4_0', batches=1, half_sums=False, w_transposed=False,"
        " gathered=False)"
    )
    assert matmul.Problem(1, 2, 3, "F32", "Q4_0", prologue=1).tuning_key == key


def test_a_tuning_file_of_a_release_with_other_shaders_still_decides(tmp_path, monkeypatch, device):
    document = stored("tuning-c1d8aec")
    if path_rejection("matvec", device.caps):
        pytest.skip("the stored choice is on the matvec path")
    # The file is lavapipe's, whose name and version vary from machine to machine.
    document["profiles"][0] |= {key: value for key, value in store.identity(device.caps).items() if key != "shaders"}
    (tmp_path / "tuning.json").write_text(json.dumps(document))
    monkeypatch.setenv("VKGEMM_CACHE_DIR", str(tmp_path))
    with vg.Device() as later:
        w = vg.asarray(random_weights("Q4_0", (32, 512)), device=later)
        assert vg.explain(vg.linear, np.ones((2, 512)), w).kernel == "matvec, 2x32 tiles, tuned"
        (key,) = later._tuned
        store.save(later.caps, key, {"candidate": "a newer choice"})
        assert store.load(later.caps) == {key: "a newer choice"}
