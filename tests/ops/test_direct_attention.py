"""The direct attention kernel in each GPU's lane order, on emulated lanes."""

import numpy as np
import pytest

import vkgemm as vg
from tests.support.emulation import emulated_device
from tests.support.lane_orders import HARDWARE, tiered
from vkgemm._conformance.expect import BF16, F16, F32, expect_close, expect_log_sums
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.attention.candidate import Candidate
from vkgemm._plan.attention.choice import candidates
from vkgemm._plan.attention.direct_tilings import Wide
from vkgemm._plan.attention.problem import Problem
from vkgemm._plan.selection import restricted
from vkgemm._weights.samples import random_weights

MASK = np.random.default_rng(0).random((5, 45)) < 0.7


def on_the_smallest_tile(device, problem, sliced, splits):
    offered = candidates(problem, device.caps, "coopmat")
    smallest = min(
        (each for each in offered if each.kernel == "attention_direct" and (each.tiling.parts > 1) == sliced),
        key=lambda each: (each.tiling.tile_keys, each.tiling.tile_rows),
    )
    return restricted(candidate=smallest._replace(splits=splits))


@pytest.mark.parametrize(
    ("name", "dtype", "queries", "d", "k_format", "v_format", "sliced", "splits", "options"),
    [
        *(
            tiered(name, F16, 19, 24, "F16", "F16", False, 1, {"causal": True, "sinks": [0.0, 1.0]})
            for name in HARDWARE
        ),
        tiered("nvidia", F32, 1, 32, "Q8_0", "Q4_0", True, 2, {"kv_lengths": [41]}),
        tiered(
            "nvidia", BF16, 5, 16, "F32", "BF16", True, 1, {"mask": MASK, "softcap": 2.0, "alibi_slopes": [0.5, 0.1]}
        ),
    ],
)
def test_matches_the_reference(
    tmp_path, monkeypatch, name, dtype, queries, d, k_format, v_format, sliced, splits, options
):
    q = np.random.default_rng(0).standard_normal((1, 2, queries, d)).astype(dtype)
    k, v = (random_weights(format, (1, 1, 45, d), seed, size=1) for seed, format in enumerate((k_format, v_format)))
    with (
        emulated_device(HARDWARE[name], tmp_path, monkeypatch) as device,
        on_the_smallest_tile(device, Problem(1, 2 * queries, 45, d, d, k_format, v_format), sliced, splits),
    ):
        out, lse = vg.attention(q, vg.asarray(k, device=device), v, **options, return_lse=True)
    expected, expected_lse = reference.attention(q, k, v, **options)
    expect_close(out, expected, dtype, tolerances.ATTENTION)
    expect_log_sums(lse, expected_lse, tolerances.ATTENTION)


@pytest.mark.rare
@pytest.mark.parametrize("name", [name for name in HARDWARE if name != "nvidia"])
def test_widely_spread_float32_logits_and_a_value_that_only_the_last_query_sees(tmp_path, monkeypatch, name):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 1, rows, 16), np.float32) for rows in (19, 45, 45))
    q *= 300
    expected, _ = reference.attention(q, k, v, causal=True)
    v[:, :, -1] = np.nan
    with (
        emulated_device(HARDWARE[name], tmp_path, monkeypatch) as device,
        on_the_smallest_tile(device, Problem(1, 19, 45, 16, 16, "F32", "F32", 2, 2), True, 1),
    ):
        out = vg.attention(q, vg.asarray(k, device=device), v, causal=True)
    expect_close(out[:, :, :-1], expected[:, :, :-1], F32, tolerances.ATTENTION)
    assert np.isnan(out[:, :, -1]).all()


@pytest.mark.parametrize("name", [tiered(name) for name in ("nvidia", "rdna3-32")])
def test_subgroups_share_out_a_wide_latent_head(tmp_path, monkeypatch, name):
    rng = np.random.default_rng(0)
    q, k = (rng.standard_normal(shape).astype(F16) for shape in ((1, 3, 2, 160), (1, 1, 21, 160)))
    with emulated_device(HARDWARE[name], tmp_path, monkeypatch) as device:
        offered = candidates(Problem(1, 6, 21, 160, 32, "F16", "F16", values_in_keys=True), device.caps, "coopmat")
        keys = vg.asarray(k, device=device)
        with restricted(candidate=next(each for each in offered if isinstance(each.tiling, Wide))):
            out = vg.attention(q, keys, keys[..., :32], causal=True)
    expect_close(out, reference.attention(q, k, k[..., :32], causal=True)[0], F16, tolerances.ATTENTION)


@pytest.mark.parametrize(
    ("name", "format"),
    [tiered("xe2", "F16"), pytest.param("xe2", "Q8_0", marks=pytest.mark.rare), tiered("rdna3-64", "Q4_0")],
)
def test_the_parts_of_a_head_take_turns_with_its_scores(tmp_path, monkeypatch, name, format):
    q = np.random.default_rng(0).standard_normal((1, 2, 5, 32)).astype(F16)
    k, v = (random_weights(format, (1, 1, 45, 32), seed, size=1) for seed in (1, 2))
    with (
        emulated_device(HARDWARE[name], tmp_path, monkeypatch) as device,
        restricted(candidate=Candidate(Wide(16, 16, 32, 1, 1, True, 2), 1)),
    ):
        out = vg.attention(q, vg.asarray(k, device=device), v, mask=MASK)
    expect_close(out, reference.attention(q, k, v, mask=MASK)[0], F16, tolerances.ATTENTION)


@pytest.mark.parametrize("name", [tiered("xe2")])
def test_workgroups_share_out_the_values_of_a_latent_head(tmp_path, monkeypatch, name):
    rng = np.random.default_rng(0)
    q, k = (rng.standard_normal(shape).astype(F16) for shape in ((1, 3, 2, 32), (1, 1, 21, 32)))
    tiling = Wide(16, 16, 16, 1, 1, True, 2)
    with emulated_device(HARDWARE[name], tmp_path, monkeypatch) as device, restricted(candidate=Candidate(tiling, 1)):
        assert tiling.constants(Problem(1, 6, 21, 32, 24, "F16", "F16", values_in_keys=True), device.caps)["V_IN_K"]
        keys = vg.asarray(k, device=device)
        out = vg.attention(q, keys, keys[..., :24], causal=True)
    expect_close(out, reference.attention(q, k, k[..., :24], causal=True)[0], F16, tolerances.ATTENTION)
