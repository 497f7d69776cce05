"""The benchmarks of any operation and of stalls, at sizes for a CPU driver."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import vkgemm as vg
from bench import operations, stalls
from bench.operation_rows import ROWS

STEPS = [f"step {number + 1}" for number in range(stalls.STEPS)]


def test_a_row_is_timed_beside_its_target_and_recorded(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(operations, "BURSTS", 1)
    path = tmp_path / "operations.json"
    assert operations.main(["--only", r"^F32 a \+ b|^transposed", "--no-torch", "--out", str(path)]) == 0
    rows = {row["name"]: row for row in json.loads(path.read_text())["rows"]}
    hosts = [f"host: {name}" for name in operations.HOST_TARGETS_US]
    assert list(rows) == ["transposed copy F32 4096^2", "F32 a + b", *hosts]
    assert all(row["us"] > 0 and row["target_us"] > 0 for row in rows.values())
    assert "of a copy" in capsys.readouterr().out


def test_every_row_is_in_the_recorded_run_and_agreed_with_pytorch():
    recorded = json.loads((Path(operations.__file__).parent / "results/h100-operations.json").read_text())
    rows = [row for row in recorded["rows"] if "difference" in row]
    assert [row["name"] for row in rows] == [row.name for row in ROWS]
    assert not any(map(operations.is_wrong, rows))


@pytest.mark.parametrize(("difference", "is_wrong"), [(1e-3, False), (0.3, True), (np.nan, True)])
def test_a_result_far_from_the_peers_is_wrong(difference, is_wrong):
    line = operations.line_of({"name": "a row", "us": 1, "target_us": 2, "difference": difference})
    assert ("WRONG" in line) == is_wrong


@pytest.mark.rare
def test_stalls_are_timed_cold_and_warm(tmp_path, monkeypatch):
    path, device = tmp_path / "stalls.json", vg.Device
    monkeypatch.setattr(vg, "Device", lambda: device(disable=["coopmat", "float16"]))
    with patch.dict(os.environ):
        assert stalls.main(["--small", "--out", str(path)]) == 0
    found = json.loads(path.read_text())
    assert list(found["cold_s"]) == list(found["warm_s"]) == ["prompt of 20", "prompt of 1", *STEPS]
