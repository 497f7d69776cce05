"""The product kernels and tiles that only AMD and Intel get, against float64."""

import numpy as np
import pytest

import vkgemm as vg
from tests.support.records import RECORDS
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.matmul.choice import INTEGER_TILINGS, TILINGS
from vkgemm._plan.matmul.intel_tiles import REGISTERS, intel_registers
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.paths import has_bfloat_matrices, path_rejection
from vkgemm._plan.selection import restricted
from vkgemm._weights.samples import random_weights

M, N, K = 131, 135, 288
# A problem that each kernel takes. The direct kernel's tiles run in Intel's lane order, in test_direct_kernel.py.
TYPES = {"matmul_strided": ("F16", "F16"), "matmul_split": ("F32", "F32"), "matmul_bfloat": ("BF16", "BF16")}
TYPES |= dict.fromkeys(("matmul_plain", "matmul_packed", "matmul_bytes", "matmul_coopmat"), ("F32", "Q8_0"))
TYPES |= dict.fromkeys(("integer_plain", "integer_coopmat"), ("I8", "I8"))


def intel_tilings():
    for kind in (kind for kind in (*TILINGS, *INTEGER_TILINGS) if kind.kernel in TYPES):
        problem = Problem(M, N, K, *TYPES[kind.kernel], byte_products=True)
        yield from kind.options(problem, RECORDS["anv-xe2"])


def test_every_tile_in_intels_table_is_offered():
    offered = {(each.kernel, tuple(vars(each).values())[:5]) for each in intel_tilings()}
    assert offered == {(kernel, tile) for kernel in TYPES for tile in REGISTERS[kernel]}
    assert intel_registers("matmul_coopmat2", (128, 128, 64, 2, 256)) is None


@pytest.mark.rare
@pytest.mark.parametrize("tiling", list(intel_tilings()), ids=repr)
def test_intels_tiles(device, tiling):
    x_type, w_type = TYPES[tiling.kernel]
    if obstacle := path_rejection(tiling.path, device.caps):
        pytest.skip(obstacle)
    if x_type == "BF16" and not has_bfloat_matrices(device.caps):
        pytest.skip("the device has no bfloat16 matrices")
    candidate = Candidate(tiling, 1)
    if not candidate.fits(Problem(M, N, K, x_type, w_type), device.caps):
        pytest.skip("the tile is past this device's limits")
    if x_type == "I8":
        x, w = (np.random.default_rng(rows).integers(-128, 128, (rows, K), np.int8) for rows in (M, N))
    else:
        x, w = random_weights(x_type, (M, K), 1), random_weights(w_type, (N, K))
    with restricted(candidate=candidate):
        y = vg.scaled_mm(x, w, 1.0, 1.0) if x_type == "I8" else vg.linear(x, w, out_dtype=np.float32)
    limit = tolerances.RELAXED_SUMS if tiling.kernel == "matmul_bytes" else tolerances.PRODUCT
    expected = x.astype(float) @ w.astype(float).T if x_type == "I8" else reference.linear(x, w)
    assert reference.row_error(y, expected) < limit


@pytest.mark.parametrize("format", ["Q4_K", "INT4_G32"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_infinity_in_one_row_of_x_takes_the_signs_of_its_weights(device, format, dtype):
    """A kernel that applies a block's offset apart from its codes would give NaN for most."""
    w, x = random_weights(format, (32, 256)), np.ones((1, 256), dtype)
    x[0, 77] = np.inf
    with np.errstate(invalid="ignore"):
        expected = reference.linear(x, w)
    np.testing.assert_array_equal(vg.linear(x, w, path="matvec", out_dtype=np.float32), expected)
