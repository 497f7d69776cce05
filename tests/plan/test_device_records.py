"""The records in tests/devices, and what the planner gives each."""

import dataclasses
import json
from itertools import product

import pytest

import vkgemm as vg
from tests.support import plans
from tests.support.records import FILES, RECORDS
from vkgemm import _cli
from vkgemm._core.caps import Caps, preferred_subgroup_size
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.paths import PATHS, byte_products_obstacle, path_rejection
from vkgemm._runtime.probe import PhysicalDevice

PLAIN = ("plain matvec", "matvec matmul_plain integer_plain attention_plain")
PACKED = ("packed plain matvec", "matvec matmul_packed integer_plain attention_plain")
MATRICES, DIRECT = "coopmat packed plain matvec", "matmul_direct integer_coopmat attention_direct"
# The subgroup size, the usable paths, and the kernels for: one row of Q4_K, 512 rows, int8, and attention.
PINNED = {
    "nvidia-turing": (32, f"coopmat2 {MATRICES}", f"matmul_direct {DIRECT}"),
    "nvidia-hopper": (32, f"coopmat2 {MATRICES}", f"matmul_direct {DIRECT}"),
    "radv-gcn4": (64, *PLAIN),
    "radv-gcn5": (64, *PACKED),
    "radv-rdna2": (32, *PACKED),
    "radv-rdna3": (32, MATRICES, f"matvec {DIRECT}"),
    "radv-rdna4": (32, MATRICES, f"matvec {DIRECT}"),
    "amd-gcn4": (64, *PLAIN),
    "amd-rdna2": (32, *PACKED),
    "amd-rdna3": (32, MATRICES, f"matvec {DIRECT}"),
    "amd-rdna4": (32, MATRICES, f"matvec {DIRECT}"),
    "anv-xe-lp": (16, PACKED[0], PLAIN[1]),
    "anv-meteor-lake": (16, PACKED[0], PLAIN[1]),
    "anv-alchemist": (8, MATRICES, PLAIN[1]),
    "anv-xe2": (16, MATRICES, "matvec matmul_coopmat integer_coopmat attention_direct"),
    "anv-lunar-lake": (16, MATRICES, "matvec matmul_coopmat integer_coopmat attention_direct"),
    "intel-xe-lp": (16, PACKED[0], PLAIN[1]),
    "moltenvk-m1": (32, *PACKED),
    "lavapipe": (8, MATRICES, PLAIN[1]),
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
    size = preferred_subgroup_size(caps.subgroup_size, caps.subgroup_sizes, caps.vendor, bool(caps.matrix_shapes))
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


@pytest.mark.parametrize(
    ("version", "is_refused"), [("1.2.11", True), ("1.3.0", True), ("1.4.0", False), ("1.10.2", False)]
)
def test_an_old_moltenvk_is_refused_when_the_device_opens(monkeypatch, version, is_refused):
    real = PhysicalDevice.caps
    claims = {"driver_id": "moltenvk", "driver": f"MoltenVK {version}"}
    monkeypatch.setattr(PhysicalDevice, "caps", lambda physical: dataclasses.replace(real(physical), **claims))
    assert bool(vg.devices()[0].problem) == is_refused
    if is_refused:
        with pytest.raises(vg.NoDeviceError, match=f"MoltenVK {version} cannot compile .* 1.4.0"):
            vg.Device()


@pytest.mark.parametrize("name", [name for name, caps in RECORDS.items() if caps.vendor == "Intel"])
def test_intel_gets_the_lanes_that_leave_a_tile_its_registers(name):
    caps = RECORDS[name]
    for format, m in product(("Q4_K", "F16", "F32"), (16, 512, 4096)):
        plan = plans.linear(caps, format, m, 4096, 4096)
        tiling = plan._choice.candidate.tiling
        (lanes,) = (each.lanes for each in plan._dispatches if each.module.startswith(tiling.kernel))
        registers = tiling.registers(Problem(m, 4096, 4096, "F32", format), caps)
        assert lanes in (8, 16)
        assert registers * lanes <= 128 * min(caps.subgroup_sizes), tiling


@pytest.mark.parametrize("name", RECORDS)
def test_int8_activations_are_allowed_just_where_a_prompt_would_take_them(name):
    kernel = plans.linear(RECORDS[name], "Q4_K", 512, 4096, 4096, accumulate="int32")._choice.candidate.kernel
    assert (kernel == "matmul_bytes") == (byte_products_obstacle(RECORDS[name]) is None)
