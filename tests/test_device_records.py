"""The records in tests/devices, and what the planner gives each."""

import json

import plans
import pytest
from records import FILES, RECORDS

from vkgemm import _cli
from vkgemm._core.caps import Caps, preferred_subgroup_size
from vkgemm._plan.paths import PATHS, path_rejection

SCALAR = ("plain matvec", "matvec matmul_plain integer_plain attention_plain")
PORTABLE = ("coopmat plain matvec", "matvec matmul_coopmat integer_coopmat attention_coopmat")
DIRECT = ("coopmat2 coopmat plain matvec", "matmul_direct matmul_direct integer_coopmat attention_direct")
# The subgroup size, the usable paths, and the kernels for: one row of Q4_K, 512 rows, int8, and attention.
PINNED = {
    "nvidia-turing": (32, *DIRECT),
    "nvidia-hopper": (32, *DIRECT),
    "radv-gcn4": (64, *SCALAR),
    "radv-gcn5": (64, *SCALAR),
    "radv-rdna2": (32, *SCALAR),
    "radv-rdna3": (32, *PORTABLE),
    "radv-rdna4": (32, *PORTABLE),
    "amd-gcn4": (64, *SCALAR),
    "amd-rdna2": (32, *SCALAR),
    "amd-rdna3": (32, *PORTABLE),
    "amd-rdna4": (32, *PORTABLE),
    "anv-xe-lp": (32, *SCALAR),
    "anv-alchemist": (32, PORTABLE[0], SCALAR[1]),
    "anv-xe2": (32, *PORTABLE),
    "intel-xe-lp": (32, *SCALAR),
    "moltenvk-m1": (32, *SCALAR),
    "lavapipe": (8, PORTABLE[0], SCALAR[1]),
}


def check_form(record):
    assert record["origin"] in ("queried", "written")
    assert record["source"]
    return Caps.from_json(record["caps"])


@pytest.mark.parametrize("name", RECORDS)
def test_each_record_gets_its_subgroup_size_paths_and_kernels(name):
    caps = check_form(FILES[name])
    chosen = (
        plans.linear(caps, "Q4_K", 1, 4096, 4096),
        plans.linear(caps, "Q4_K", 512, 4096, 4096),
        plans.scaled_mm(caps, "I8", 512, 4096, 4096),
        plans.attention(caps, "F16", 2048, 2048, 128),
    )
    size = preferred_subgroup_size(caps.subgroup_size, caps.subgroup_sizes)
    paths = " ".join(path for path in PATHS if not path_rejection(path, caps))
    assert size == caps.subgroup_size
    assert (size, paths, " ".join(plan._choice.candidate.kernel for plan in chosen)) == PINNED[name]


@pytest.mark.parametrize(("name", "reason"), [("amd-rdna2", "no matrix units"), ("anv-alchemist", "before Xe2")])
def test_matrices_that_are_advertised_but_avoided_come_with_the_reason(name, reason):
    assert RECORDS[name].matrix_shapes
    assert reason in plans.linear(RECORDS[name], "Q4_K", 512, 4096, 4096)._choice.verdicts["coopmat"]


def test_matrices_that_are_only_slow_can_still_be_forced():
    assert plans.linear(RECORDS["anv-alchemist"], "Q4_K", 512, 4096, 4096, path="coopmat").path == "coopmat"


def test_info_writes_a_record(device, capsys):
    assert _cli.main(["info", "--json"]) == 0
    (record,) = (each for each in json.loads(capsys.readouterr().out)["devices"] if each["selected"])
    assert (record["origin"], check_form(record)) == ("queried", device.caps)
