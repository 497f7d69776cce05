"""Choosing and configuring a device, and what `explain` then says."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import vkgemm as vg
from tests.support.views import assert_same, small_integers
from tests.support.wine import not_under_wine
from vkgemm._engine import discovery
from vkgemm._plan.paths import PATHS

X, W = small_integers((40, 64)), small_integers((72, 64), np.float16, seed=1)
MACHINE = [
    ("llvmpipe (LLVM 19.1.7)", "cpu", None),
    ("Intel UHD 770", "integrated", None),
    ("GeForce GT 710", "discrete", "it lacks bufferDeviceAddress"),
    ("GeForce RTX 4090", "discrete", None),
]


@pytest.fixture
def choose(monkeypatch):
    found = [SimpleNamespace(name=name, kind=kind, problem=problem) for name, kind, problem in MACHINE]
    monkeypatch.setattr(discovery, "_physical_devices", lambda instance: found)
    monkeypatch.delenv("VKGEMM_DEVICE", raising=False)
    return lambda selector: found.index(discovery.choose(None, selector))


def run_python(code, **environment):
    root, variables = Path(vg.__file__).parent.parent, os.environ | environment
    result = subprocess.run([sys.executable, "-c", code], cwd=root, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(("selector", "index"), [(None, 3), (0, 0), ("1", 1), ("geforce", 3), ("4090", 3), ("770", 1)])
def test_a_selector_is_an_index_or_part_of_a_name(choose, selector, index):
    assert choose(selector) == index


@pytest.mark.parametrize("selector", [4, "4", "19", -1, "radeon"])
def test_an_index_past_the_end_is_not_taken_for_part_of_a_name(choose, selector):
    with pytest.raises(vg.NoDeviceError, match=r"no device matches.*3: GeForce RTX 4090"):
        choose(selector)


def test_an_unusable_device_is_refused_with_its_reason(choose):
    with pytest.raises(vg.NoDeviceError, match="GT 710 cannot be used: it lacks bufferDeviceAddress"):
        choose(2)


def test_the_environment_chooses_unless_the_caller_does(choose, monkeypatch):
    monkeypatch.setenv("VKGEMM_DEVICE", " intel ")
    assert (choose(None), choose(0)) == (1, 0)
    monkeypatch.setenv("VKGEMM_DEVICE", "radeon")
    with pytest.raises(vg.NoDeviceError, match="VKGEMM_DEVICE='radeon'"):
        choose(None)


def test_listed_devices_open_by_index(device):
    info = next(info for info in vg.devices() if info.name == device.caps.name)
    with vg.Device(info.index) as opened:
        assert (opened.caps.name, opened.caps.kind, info.problem) == (info.name, info.kind, None)


@pytest.mark.parametrize(
    ("feature", "lost"),
    [
        ("coopmat2", ["coopmat2"]),
        ("coopmat", ["coopmat2", "coopmat"]),
        ("float16", ["coopmat2", "coopmat"]),
        ("subgroup_ops", ["coopmat2", "coopmat", "matvec"]),
    ],
)
def test_a_disabled_feature_takes_its_paths_away(feature, lost):
    with vg.Device(disable=[feature]) as device:
        w = vg.asarray(W, device=device)
        assert vg.explain(vg.linear, X, w).path not in lost
        for path in lost:
            with pytest.raises(vg.UnsupportedError, match=f"the {path} path.*({feature} is disabled|the device)"):
                vg.linear(X, w, path=path)
        assert_same(vg.linear(X, w), X @ W.T)


def test_limits_only_lower_and_products_stay_right(device):
    limits = {"max_workgroup_count": np.int64(4), "max_shared_memory": 16384, "max_memory": 1 << 60}
    with vg.Device(limits=limits) as limited:
        caps = limited.caps
        assert (caps.max_workgroup_count, caps.max_shared_memory, caps.max_memory) == (4, 16384, device.caps.max_memory)
        assert_same(vg.linear(X, vg.asarray(W.T.copy(), device=limited).T, path="plain"), X @ W.T)


def test_every_offered_subgroup_size_works(device):
    for size in device.caps.subgroup_sizes or [device.caps.subgroup_size]:
        with vg.Device(subgroup_size=size) as pinned:
            assert pinned.caps.subgroup_size == size
            assert_same(vg.linear(X[0], vg.asarray(W, device=pinned)), X[0] @ W.T)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"selector": 1.0}, TypeError, "Device: selector"),
        ({"disable": "tensor_cores"}, ValueError, "Device: cannot disable 'tensor_cores'"),
        ({"disable": True}, TypeError, "Device: disable"),
        ({"limits": {"memory": 1}}, ValueError, "Device: unknown limit"),
        ({"limits": {"max_memory": 0}}, ValueError, "Device: .*positive integer"),
        ({"limits": {"max_memory": True}}, ValueError, "Device: .*positive integer"),
        ({"limits": 1 << 30}, TypeError, "Device: limits"),
        ({"subgroup_size": 3}, vg.UnsupportedError, "offers subgroups of"),
    ],
)
def test_wrong_options_are_named(options, kind, message):
    with pytest.raises(kind, match=message):
        vg.Device(**options)


def test_explain_accounts_for_every_path_and_runs_nothing():
    with vg.Device() as device:
        w = vg.empty((4096, 4096), np.float16, device=device)
        before = device.memory(), len(device._executor.context.pipelines)
        plan = vg.explain(vg.matmul, np.ones((64, 4096)), w.T)
        assert (device.memory(), len(device._executor.context.pipelines)) == before
        assert str(plan).startswith(f"matmul on {device.caps.name}: {plan.path}")
        assert [path for path in PATHS if f"\n  not {path}: " not in str(plan)] == [plan.path]
        assert "not matvec: plain was asked for" in str(vg.explain(vg.linear, w, w, path="plain"))


def test_importing_loads_no_driver():
    code = "import sys, vkgemm; vkgemm.quantize([0.0] * 32, 'Q4_0'); print({'vulkan', 'cffi'} & set(sys.modules))"
    assert run_python(code) == "set()\n"


@not_under_wine
def test_with_no_driver_the_error_says_what_to_install(tmp_path):
    code = """
import vkgemm as vg
from tests.support.wine import not_under_wine
from vkgemm._core.driver_advice import install_advice
try:
    vg.linear([1.0], [[1.0]])
except vg.NoDeviceError as error:
    print(vg.devices(), install_advice() in str(error))
"""
    missing = str(tmp_path / "missing.json")
    assert run_python(code, VK_DRIVER_FILES=missing, VK_ICD_FILENAMES=missing) == "[] True\n"
