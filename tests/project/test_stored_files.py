"""What a user stored with an earlier release still opens. tests/data/README.md says where each file came from."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import vkgemm as vg
from tests.support.paths import DATA
from tests.support.records import RECORDS
from vkgemm._cache import store
from vkgemm._plan.paths import path_rejection
from vkgemm._weights.samples import random_weights

HOPPER = RECORDS["nvidia-hopper"]
OBJECTS = DATA / "objects-c1d8aec.pickle"


@pytest.fixture(scope="module")
def objects():
    return pickle.loads(OBJECTS.read_bytes())


def test_a_pickle_loads_in_a_process_that_has_not_imported_vkgemm():
    old_class = b"cvkgemm._gguf.model\nGGUFModel\n."
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).__name__)"
    assert subprocess.run([sys.executable, "-c", code], input=old_class, capture_output=True).stdout.split() == [
        b"GGUFModel"
    ]


def test_pickled_functions_and_classes_are_the_public_ones(objects):
    assert len(objects["names"]) == 40
    assert objects["names"] == {name: getattr(vg, name) for name in objects["names"]}


def test_pickled_values_are_whole(objects):
    np.testing.assert_allclose(vg.dequantize(objects["weights"]), np.arange(64).reshape(2, 32).T, atol=0.25)
    assert (objects["caps"].name, objects["caps"].lane_orders) == (HOPPER.name, HOPPER.lane_orders)
    assert (objects["info"].kind, objects["memory"].limit > 0, objects["events"][0].operation) == ("cpu", True, "add")
    assert all(isinstance(error, vg.VkgemmError) and error.args == ("why",) for error in objects["errors"])
    assert list(map(str, objects["plans"])) == objects["explanations"]


def test_a_tuning_file_of_a_release_with_other_shaders_still_decides(tmp_path, monkeypatch, device):
    document = json.loads((DATA / "tuning-c1d8aec.json").read_text())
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
