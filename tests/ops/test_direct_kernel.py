"""The direct matmul kernel in each GPU's lane order, on emulated lanes."""

import ml_dtypes
import numpy as np
import pytest

import vkgemm as vg
from tests.support.emulation import emulated_device
from tests.support.lane_orders import HARDWARE, tiered
from vkgemm._oracle import reference, small, tolerances
from vkgemm._plan.atom import atom_of
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.matmul.direct_tiling import Direct
from vkgemm._plan.selection import restricted
from vkgemm._weights.samples import random_weights

MIRRORED = [name for name, hardware in HARDWARE.items() if atom_of(hardware.order()).is_mirrored]
# format, m, n, k, the tiling's fragments and other fields, and splits
PROBLEMS = [
    ("Q4_0", 19, 35, 480, {"fragments": (2, 2), "slices": 2, "x_ahead": 2}, 1),
    ("BF16", 3, 33, 200, {"share_pieces": 2}, 1),
]
MORE_PROBLEMS = [
    ("Q4_K", 2, 40, 1024, {"slices": 2, "own_rows": 2}, 2),
    ("Q8_0", 13, 16, 96, {"fragments": (2, 1), "x_ahead": 4}, 1),
    ("IQ4_XS", 29, 16, 256, {"fragments": (4, 1)}, 1),
    ("F32", 9, 16, 328, {}, 1),
    ("F16", 1, 9, 250, {"slices": 2, "share_pieces": 2, "own_rows": 1}, 1),
]


def held_to(name, splits=1, fragments=(1, 1), slices=1, x_ahead=1, **fields):
    atom = atom_of(HARDWARE[name].order())
    m, n = fragments[0] * atom.other_height, fragments[1] * atom.own_height
    return restricted(candidate=Candidate(Direct(m, n, m, n, slices, x_ahead, **fields), splits))


@pytest.fixture
def emulated(name, tmp_path, monkeypatch):
    with emulated_device(HARDWARE[name], tmp_path, monkeypatch) as device:
        yield device


@pytest.mark.parametrize(
    ("name", "format", "m", "n", "k", "tiling", "splits"),
    [
        *(tiered(name, *problem) for name in HARDWARE for problem in PROBLEMS),
        *(tiered("nvidia", *each) for each in MORE_PROBLEMS),
    ],
)
def test_matches_the_reference(emulated, name, format, m, n, k, tiling, splits):
    w = random_weights(format, (n, k))
    x = np.random.default_rng(0).standard_normal((m, k), np.float32) * np.logspace(-9, 9, m, dtype=np.float32)[:, None]
    with held_to(name, splits, **tiling):
        y = vg.linear(x, vg.asarray(w, device=emulated))
    assert reference.row_error(y, reference.linear(x, w)) < tolerances.PRODUCT


@pytest.mark.parametrize("name", [tiered("rdna3-32"), tiered("xe2")])
def test_experts(emulated, name):
    rng, w = np.random.default_rng(0), random_weights("Q4_0", (3, 16, 128))
    x, ids = rng.standard_normal((20, 128), np.float32), rng.integers(3, size=(20, 2))
    with held_to(name):
        y = vg.moe_linear(x, vg.asarray(w, device=emulated), ids)
    assert reference.row_error(y, reference.moe_linear(x, w, ids)) < tolerances.PRODUCT


@pytest.mark.parametrize(
    ("name", "format", "top", "n"),
    [tiered("nvidia", "Q4_0", 3, 19), *(tiered(name, "BF16", 8, 16) for name in MIRRORED)],
)
def test_weighs_a_tokens_experts_in_the_product(emulated, name, format, top, n):
    rng, w = np.random.default_rng(0), random_weights(format, (64, n, 224))
    x, gate = rng.standard_normal((2, 2, top, 224), np.float32)
    sizes = np.logspace(-12, 12, top, dtype=np.float32)
    x, weights = x * sizes[:, None], rng.uniform(0.1, 1, (2, top)).astype(np.float32) / sizes
    ids = rng.integers(64, size=(2, top), dtype=np.int32)
    ids[1, 1], weights[1, 1], x[1, 1] = 64, np.nan, np.nan
    bias, residual = rng.standard_normal((64, n), np.float32) * 1e-13, rng.standard_normal((2, n), np.float32)
    operands = x, vg.asarray(w, device=emulated), vg.asarray(ids, device=emulated)
    options = {"weights": weights, "gate": gate, "bias": bias, "residual": residual}
    with held_to(name, slices=8, x_ahead=0, own_rows=4 if top < 4 else 8):
        assert len(vg.explain(vg.moe_linear, *operands, **options)._dispatches) == 1
        y = vg.moe_linear(*operands, **options)
    expected = reference.moe_linear(small.swiglu(gate, x), w, ids, weights, bias) + residual
    assert reference.row_error(y, expected) < tolerances.PRODUCT


@pytest.mark.parametrize("name", [tiered(name) for name in MIRRORED])
def test_finds_a_tokens_experts_from_their_scores(emulated, name):
    rng, w = np.random.default_rng(0), random_weights("Q4_0", (70, 16, 128))
    x, scores = rng.standard_normal((2, 128), np.float32), -rng.random((2, 70), np.float32)
    scores[0, [69, 5, 37, 6]], scores[1], scores[1, 68] = (0.0, -0.0, 0.0, -np.inf), -np.inf, np.nan
    operands = x, vg.asarray(w, device=emulated), scores
    with held_to(name, x_ahead=0, own_rows=1):
        assert len(vg.explain(vg.moe_linear, *operands, top=3)._dispatches) == 1
        y = vg.moe_linear(*operands, top=3)
    expected = reference.moe_linear(x, w, np.array([[5, 37, 69], [68, 0, 1]]))
    assert reference.row_error(y, expected) < tolerances.PRODUCT


@pytest.mark.parametrize(("name", "prologue"), [tiered("nvidia", "gate"), *(tiered(name, "norm") for name in MIRRORED)])
def test_fuses_a_prologue(emulated, name, prologue):
    rng, w = np.random.default_rng(0), random_weights("Q4_0", (16, 480))
    x, gate = rng.uniform(-1, 1, (2, 2, 480)).astype(np.float32)
    x *= np.float32([[3e-38], [3e38]] if prologue == "norm" else [[1e-3], [1e30]])
    operand = 3 * gate[0] if prologue == "norm" else gate
    expected = reference.linear(small.rms_norm(x, operand) if prologue == "norm" else small.swiglu(gate, x), w)
    with held_to(name, slices=2, own_rows=2):
        weights = vg.asarray(w, device=emulated)
        assert len(vg.explain(vg.linear, x, weights, **{prologue: operand})._dispatches) == 1
        y = vg.linear(x, weights, **{prologue: operand})
    assert reference.row_error(y, expected) < tolerances.PRODUCT


@pytest.mark.parametrize("name", [tiered("nvidia"), tiered("rdna4-32")])
def test_float8_weights_with_block_scales(emulated, name):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, 208)).astype(ml_dtypes.float8_e4m3fn) for rows in (9, 16))
    a_scale, b_scale = rng.random((9, 2), np.float32), rng.random((16, 2), np.float32)
    with held_to(name):
        y = vg.scaled_mm(a, vg.asarray(b, device=emulated), a_scale, b_scale)
    assert reference.row_error(y, reference.scaled_mm(a, b, a_scale, b_scale)) < tolerances.PRODUCT
