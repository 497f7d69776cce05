"""What a user stored with an earlier release still opens. tests/data/README.md says where each file came from."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from records import RECORDS

import vkgemm as vg

DATA = Path(__file__).parent / "data"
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
    assert len(objects["names"]) == 39
    assert objects["names"] == {name: getattr(vg, name) for name in objects["names"]}


def test_pickled_values_are_whole(objects):
    np.testing.assert_allclose(vg.dequantize(objects["weights"]), np.arange(64).reshape(2, 32).T, atol=0.25)
    assert (objects["caps"].name, objects["caps"].lane_orders) == (HOPPER.name, HOPPER.lane_orders)
    assert (objects["info"].kind, objects["memory"].limit > 0, objects["events"][0].operation) == ("cpu", True, "add")
    assert all(isinstance(error, vg.VkgemmError) and error.args == ("why",) for error in objects["errors"])
    assert list(map(str, objects["plans"])) == objects["explanations"]
