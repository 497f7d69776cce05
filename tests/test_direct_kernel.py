"""The direct matmul kernel's indexing, on emulated lanes. `vkgemm check` runs the real thing on NVIDIA GPUs."""

import ml_dtypes
import numpy as np
import pytest
from emulation import emulated_device

import vkgemm as vg
from vkgemm._engine import lanes
from vkgemm._oracle import reference
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.matmul.matrix_tilings import Direct
from vkgemm._plan.selection import restricted
from vkgemm._weights.samples import random_weights

ONE_TILE = {"tile_m": 8, "tile_n": 16, "part_m": 8, "part_n": 16, "x_ahead": 1}


@pytest.mark.parametrize(
    ("format", "m", "n", "k", "tiling", "splits"),
    [
        ("Q4_K", 2, 40, 1024, Direct(**ONE_TILE, slices=2, own_rows=2), 2),
        ("Q4_0", 19, 35, 480, Direct(**ONE_TILE | {"tile_m": 16, "tile_n": 32}, slices=2), 1),
        ("Q8_0", 13, 16, 96, Direct(**ONE_TILE | {"tile_m": 16, "part_m": 16, "x_ahead": 4}, slices=1), 1),
        ("IQ4_XS", 61, 16, 256, Direct(**ONE_TILE | {"tile_m": 64, "part_m": 64}, slices=1), 1),
        ("BF16", 3, 33, 200, Direct(**ONE_TILE | {"tile_n": 32, "part_n": 32}, slices=1, share_pieces=2), 1),
        ("F16", 9, 16, 328, Direct(**ONE_TILE, slices=1), 1),
        ("F16", 1, 9, 250, Direct(**ONE_TILE, slices=2, share_pieces=2, own_rows=1), 1),
    ],
)
def test_matches_the_reference(tmp_path, monkeypatch, format, m, n, k, tiling, splits):
    w = random_weights(format, (n, k))
    x = np.random.default_rng(0).standard_normal((m, k), np.float32) * np.logspace(-9, 9, m, dtype=np.float32)[:, None]
    with emulated_device(tmp_path, monkeypatch) as device, restricted(candidate=Candidate(tiling, splits)):
        y = vg.linear(x, vg.asarray(w, device=device))
    assert reference.row_error(y, reference.linear(x, w)) < 2e-3


def test_element_order_is_found_when_all_lanes_agree():
    assert lanes.element_order(lanes.B_INDICES[:, [2, 3, 0, 1]], lanes.B_INDICES) == 0x1032


def test_another_layout_gives_no_order():
    one_lane_differs = lanes.B_INDICES.copy()
    one_lane_differs[7] = one_lane_differs[7, ::-1]
    assert lanes.element_order(one_lane_differs, lanes.B_INDICES) is None
    assert lanes.element_order(np.arange(128).reshape(32, 4), lanes.B_INDICES) is None


@pytest.mark.parametrize("prologue", ["norm", "gate"])
def test_fuses_a_prologue(tmp_path, monkeypatch, prologue):
    rng, w = np.random.default_rng(0), random_weights("Q4_0", (16, 480))
    x, gate = rng.standard_normal((2, 2, 480), np.float32)
    x *= np.float32([[1e-3], [1e30]])
    extra = gate[0] if prologue == "norm" else gate
    wide = x.astype(np.float64)
    factor = 1 / np.sqrt(np.mean(wide**2, -1, keepdims=True) + 1e-5) if prologue == "norm" else 1 / (1 + np.exp(-gate))
    candidate = Candidate(Direct(**ONE_TILE, slices=2, own_rows=2), 1)
    with emulated_device(tmp_path, monkeypatch) as device, restricted(candidate=candidate):
        weights = vg.asarray(w, device=device)
        assert len(vg.explain(vg.linear, x, weights, **{prologue: extra})._dispatches) == 1
        y = vg.linear(x, weights, **{prologue: extra})
    assert reference.row_error(y, reference.linear(wide * extra * factor, w)) < 2e-3


def test_float8_weights_with_block_scales(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, 208)).astype(ml_dtypes.float8_e4m3fn) for rows in (9, 16))
    a_scale, b_scale = rng.random((9, 2), np.float32), rng.random((16, 2), np.float32)
    candidate = Candidate(Direct(**ONE_TILE, slices=1), 1)
    with emulated_device(tmp_path, monkeypatch) as device, restricted(candidate=candidate):
        y = vg.scaled_mm(a, vg.asarray(b, device=device), a_scale, b_scale)
    assert reference.row_error(y, reference.scaled_mm(a, b, a_scale, b_scale)) < 2e-3
