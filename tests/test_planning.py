"""Plans for GPUs that are not here, and the tiles that only such GPUs are given."""

import dataclasses
import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vkgemm as vg
from vkgemm import _reference
from vkgemm._caps import Caps, MatrixShape
from vkgemm._formats import DENSE_FORMATS, FORMATS
from vkgemm._layout import contiguous
from vkgemm._plan.attention.arguments import parse_options
from vkgemm._plan.attention.calls import plan_attention
from vkgemm._plan.attention.problem import KV_TYPES
from vkgemm._plan.matmul.calls import Options, plan_linear
from vkgemm._plan.matmul.experts import plan_moe
from vkgemm._plan.matmul.scaled import plan_scaled
from vkgemm._plan.selection import restricted
from vkgemm._runtime import modules
from vkgemm._samples import random_weights

REPORT = json.loads((Path(__file__).parents[1] / "bench" / "results" / "h100-check.json").read_text())
H100 = Caps.from_json(REPORT["device"])
DEFAULTS = Options(None, "float32", None)


def without_coopmat2(vendor, shape, **changes):
    """The H100's record with another GPU's published matrix shape and limits. No such device was queried."""
    shapes = (MatrixShape(*shape, "F16", "F32"),) if shape else ()
    common = {"lane_orders": None, "workgroup_shapes": (), "coopmat2_missing": ("all",), "compute_units": 0}
    return dataclasses.replace(H100, vendor=vendor, driver_id="other", matrix_shapes=shapes, **common | changes)


DEVICES = {
    "H100": H100,
    "16x16x16, 32 KiB": without_coopmat2("AMD", (16, 16, 16), max_shared_memory=32768),
    "16x16x16, 64 lanes": without_coopmat2("AMD", (16, 16, 16), subgroup_size=64),
    "8x16x16": without_coopmat2("Intel", (8, 16, 16)),
    "8x8x16": without_coopmat2("Intel", (8, 8, 16)),
    "no matrices, 64 lanes": without_coopmat2("AMD", None, subgroup_size=64, subgroup_sizes=()),
    "the least": without_coopmat2("other", None, subgroup_ops=False, max_shared_memory=16384, max_invocations=128),
}
devices = st.sampled_from(list(DEVICES.values()))


def check_fits(plan, caps):
    assert plan._dispatches
    for dispatch in plan._dispatches:
        assert dispatch.threads <= caps.max_threads
        assert max(dispatch.grid) <= caps.max_workgroup_count
        assert set(dispatch.constants) <= set(modules.manifest()[dispatch.module]["constants"])
        if "SHAPE_M" in dispatch.constants:
            shape = tuple(dispatch.constants[f"SHAPE_{axis}"] for axis in "MNK")
            assert shape in {advertised[:3] for advertised in caps.matrix_shapes}


@given(
    devices,
    st.sampled_from([*FORMATS, *DENSE_FORMATS]),
    st.integers(1, 5000),
    st.integers(1, 200_000),
    st.integers(1, 120),
)
def test_every_product_gets_a_plan_that_fits_and_covers_its_result(caps, format, m, n, blocks):
    k = 256 * blocks
    plan = plan_linear(caps, contiguous("F32", (m, k)), contiguous(format, (n, k)), *[None] * 5, False, DEFAULTS)
    check_fits(plan, caps)
    tiling = plan._choice.candidate.tiling
    (product,) = [dispatch for dispatch in plan._dispatches if dispatch.module.startswith(tiling.kernel + ".")]
    tiles = math.ceil(m / tiling.tile_m) * math.ceil(n / tiling.tile_n)
    assert math.prod(product.grid) >= tiles * math.ceil(k / product.arguments["splitLength"])


@given(devices, st.sampled_from(list(KV_TYPES)), st.integers(1, 5000), st.integers(1, 200_000), st.integers(1, 18))
def test_every_attention_gets_a_plan_that_fits(caps, format, queries, keys, chunks):
    q, kv = contiguous("F16", (1, 8, queries, 32 * chunks)), contiguous(format, (1, 2, keys, 32 * chunks))
    options = parse_options(None, None, True, None, False, None)
    check_fits(plan_attention(caps, q, kv, kv, None, None, None, None, None, False, options), caps)


@given(devices, st.integers(1, 5000), st.integers(1, 3000), st.integers(1, 8))
def test_every_routing_gets_a_plan_that_fits(caps, tokens, experts, top):
    x, w = contiguous("F32", (tokens, 512)), contiguous("Q4_K", (experts, 300, 512))
    check_fits(plan_moe(caps, x, w, contiguous("I32", (tokens, top)), None, None, False, DEFAULTS), caps)


@given(
    devices,
    st.sampled_from(["E4M3", "I8"]),
    st.booleans(),
    st.integers(1, 5000),
    st.integers(1, 20_000),
    st.integers(1, 100_000),
)
def test_every_scaled_product_gets_a_plan_that_fits(caps, type, in_blocks, m, n, k):
    shapes = [(m, math.ceil(k / 128)), (math.ceil(n / 128), math.ceil(k / 128))] if in_blocks else [(m, 1), (n, 1)]
    operands = contiguous(type, (m, k)), contiguous(type, (n, k)), *(contiguous("F32", shape) for shape in shapes)
    check_fits(plan_scaled(caps, *operands, None, False, DEFAULTS), caps)


@pytest.mark.parametrize(
    ("name", "m", "kernel"),
    [
        ("H100", 1, "matmul_direct"),
        ("H100", 512, "matmul_direct"),
        ("16x16x16, 32 KiB", 1, "matvec"),
        ("16x16x16, 32 KiB", 512, "matmul_coopmat"),
        ("8x16x16", 512, "matmul_coopmat"),
        ("8x8x16", 512, "matmul_coopmat"),
        ("no matrices, 64 lanes", 1, "matvec"),
        ("no matrices, 64 lanes", 512, "matmul_plain"),
        ("the least", 1, "matmul_plain"),
    ],
)
def test_the_kernel_suits_the_device(name, m, kernel):
    x, w = contiguous("F32", (m, 4096)), contiguous("Q4_K", (4096, 4096))
    assert plan_linear(DEVICES[name], x, w, *[None] * 5, False, DEFAULTS)._choice.candidate.kernel == kernel


@pytest.mark.parametrize("path", ["plain", "matvec"])
def test_the_tiles_and_known_shapes_of_a_gpu_are_right(path):
    """A CPU driver is normally given neither."""
    w, x = random_weights("Q3_K", (256, 1024)), np.random.default_rng(0).standard_normal((3, 1024), np.float32)
    with vg.Device() as device:
        device._caps, device._poison = dataclasses.replace(device.caps, kind="discrete"), True
        weights = vg.asarray(w, device=device)
        with restricted(splits=1):
            candidates = vg.explain(vg.linear, x, weights, path=path)._choice.ranked
        assert len(candidates) > 2
        for candidate in candidates:
            with restricted(candidate=candidate):
                assert _reference.row_error(vg.linear(x, weights), _reference.linear(x, w)) < 1e-5, candidate
