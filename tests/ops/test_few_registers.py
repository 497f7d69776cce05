"""The kernels in their forms for Intel's few registers, on a device that claims as few."""

import dataclasses
from itertools import product

import numpy as np
import pytest

import vkgemm as vg
from tests.support import plans
from tests.support.records import RECORDS
from vkgemm._conformance.expect import F16, F32, expect_close
from vkgemm._oracle import recurrent, reference, tolerances
from vkgemm._plan.attention.choice import candidates
from vkgemm._plan.attention.direct_tilings import Wide
from vkgemm._plan.attention.plain_tiling import Plain
from vkgemm._plan.attention.problem import Problem
from vkgemm._plan.matmul import scalar_tilings
from vkgemm._plan.matmul.candidate import Candidate
from vkgemm._plan.selection import restricted
from vkgemm._weights.samples import random_weights

INTEL = [name for name, caps in RECORDS.items() if caps.vendor == "Intel"]


@pytest.fixture(scope="module")
def intel():
    with vg.Device() as device:
        if device.caps.subgroup_sizes != (8,) or not device.caps.lane_orders:
            pytest.skip("needs lavapipe's matrices")
        device._caps = dataclasses.replace(device.caps, vendor="Intel", max_invocations=512, max_workgroup_subgroups=64)
        device._poison = True
        device._verdicts |= dict.fromkeys(("attention_direct", "attention_plain", "attention_backward"), True)
        yield device


def normal(seed, *shape, dtype=F32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("name", INTEL)
def test_no_attention_that_would_spill_is_chosen(name):
    caps = RECORDS[name]
    for format, queries, d in product(("F16", "BF16", "Q8_0"), (1, 2048), (64, 96, 128, 256, 512)):
        tiling = plans.attention(caps, format, queries, 8192, d)._choice.candidate.tiling
        problem = Problem(8, 4 * queries, 8192, d, d, format, format, 1, 1 + (format == "Q8_0"))
        assert tiling.registers(problem, caps) * tiling.lanes(problem, caps) <= 128 * min(caps.subgroup_sizes)


@pytest.mark.parametrize("d", [64, 96, 128, 256])
def test_xe2_attends_to_a_prompt_on_its_matrices(d):
    assert plans.attention(RECORDS["anv-xe2"], "F16", 2048, 2048, d).kernel.startswith("attention_direct")


def test_a_wide_step_and_the_chunks_give_way_where_they_would_spill():
    xe2, older = RECORDS["anv-xe2"], RECORDS["anv-xe-lp"]
    lanes = [
        [plan._dispatches[0].lanes for plan in plans.steps(caps, 1, 8, 2, 256, d)][:1]
        for caps, d in product((xe2, older), (128, 256, 512))
    ]
    assert lanes == [[16], [16], [], [8], [], []]
    taken = [list(plans.recurrent_layer(xe2, 1, 512, 128, path=path))[1].path for path in (None, "coopmat")]
    assert taken == ["plain", "coopmat"]


@pytest.mark.parametrize(
    ("tiling", "d", "format"),
    [
        pytest.param(Wide(16, 16, 32, 1, 1, True, 4), 32, "Q8_0", marks=pytest.mark.thorough),
        pytest.param(Wide(8, 16, 48, 1, 1, True, 3), 48, "F16", marks=pytest.mark.rare),
        pytest.param(Wide(8, 16, 160, 1, 1, True, 10), 160, "BF16", marks=pytest.mark.rare),
        pytest.param(Wide(8, 16, 320, 1, 1, True, 20), 320, "F16", marks=pytest.mark.rare),
        pytest.param(Plain(64, 64, 40, 4, 32, 32, 16), 40, "BF16", marks=pytest.mark.thorough),
        pytest.param(Plain(32, 32, 128, 4, 32, 32, 16), 128, "F32", marks=pytest.mark.rare),
        pytest.param(Plain(16, 32, 64, 2, 16, 32, 16), 64, "Q8_0", marks=pytest.mark.rare),
        pytest.param(Plain(4, 64, 128, 1, 32, 32, 16), 128, "F16", marks=pytest.mark.rare),
    ],
)
def test_attention(intel, tiling, d, format):
    q, mask = normal(0, 1, 2, 37, d, dtype=F16), normal(1, 37, 77) < 1
    k, v = (random_weights(format, (1, 1, 77, d), seed, size=1) for seed in (2, 3))
    offered = candidates(Problem(1, 74, 77, d, d, format, format), intel.caps, tiling.path)
    with restricted(candidate=next(each for each in offered if each.tiling == tiling)):
        out = vg.attention(q, vg.asarray(k, device=intel), v, causal=True, mask=mask)
    expect_close(out, reference.attention(q, k, v, causal=True, mask=mask)[0], F16, tolerances.ATTENTION)


def test_the_plain_product_that_fetches_nothing_ahead(intel):
    x, w = normal(0, 70, 96), random_weights("Q8_0", (67, 96))
    with restricted(candidate=Candidate(scalar_tilings.Plain(64, 64, 16, 8, 4), 1)):
        y = vg.linear(x, vg.asarray(w, device=intel))
    assert reference.row_error(y, reference.linear(x, w)) < tolerances.PRODUCT
    assert not plans.linear(RECORDS["anv-alchemist"], "Q6_K", 512, 4096, 4096)._dispatches[0].constants["FETCHES_AHEAD"]


@pytest.mark.rare
def test_the_backward_pass_in_uneven_parts(intel):
    dy, q = normal(0, 1, 2, 19, 24, dtype=F16), normal(1, 1, 2, 19, 40, dtype=F16)
    k, v = normal(2, 1, 1, 70, 40, dtype=F16), normal(3, 1, 1, 70, 24, dtype=F16)
    y, lse = reference.attention(q, k, v, causal=True)
    given = [vg.asarray(each, device=intel) for each in (dy, q, k, v, y.astype(F16), lse.astype(F32))]
    with intel.profile() as profile:
        found = vg.attention_backward(*given, causal=True, path="coopmat")
    assert "attention_backward" in str(profile)
    for ours, exact in zip(found, reference.attention_backward(dy, q, k, v, causal=True), strict=True):
        expect_close(ours.numpy().reshape(1, -1), exact.reshape(1, -1), F16, tolerances.ATTENTION)


def test_the_delta_rule(intel):
    q, k, v, gates = (normal(seed, 1, 19, 2, 24) / 5 for seed in range(4))
    given = (q, k, v, -np.abs(gates[..., 0]), np.abs(gates[..., 1]), normal(4, 1, 2, 24, 24))
    y = vg.gated_delta_rule(*(vg.asarray(each, device=intel) for each in given))
    expect_close(y.numpy(), recurrent.gated_delta_rule(*given)[0], F32, tolerances.RECURRENCE)


def test_the_selective_scan(intel):
    x, b, c = (normal(seed, 1, 19, 2, 24) for seed in range(3))
    given = (x, np.abs(normal(3, 1, 19, 2)), -np.abs(normal(4, 2)), b, c, normal(5, 1, 2, 24, 24))
    y = vg.selective_scan(*(vg.asarray(each, device=intel) for each in given))
    expect_close(y.numpy(), recurrent.selective_scan(*given)[0], F32, tolerances.RECURRENCE)
