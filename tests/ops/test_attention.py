"""What the conformance cases cannot show of attention: its reference, its costs, its plans, and random calls."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vkgemm as vg
from tests.support.paths import ROOT
from tests.support.records import RECORDS
from vkgemm._conformance import all_cases
from vkgemm._conformance.expect import F16, F32, expect_close, expect_log_sums
from vkgemm._core.caps import Caps
from vkgemm._oracle import reference
from vkgemm._plan.attention.arguments import parse_options
from vkgemm._plan.attention.calls import plan_attention
from vkgemm._plan.attention.matrix_tilings import Staged
from vkgemm._plan.attention.problem import KV_TYPES
from vkgemm._plan.layout import contiguous
from vkgemm._plan.paths import path_rejection
from vkgemm._plan.selection import restricted

H100 = Caps.from_json(json.loads((ROOT / "bench/results/h100-check.json").read_text())["device"])
PATHS = ("coopmat2", "coopmat", "plain")


def operands(queries, keys, d=32, batch=2, seed=0):
    rng = np.random.default_rng(seed)
    shapes = ((4, queries), (2, keys), (2, keys))
    return [rng.standard_normal((batch, *shape, d), np.float32).astype(F16) for shape in shapes]


def h100_plan(queries, keys, path, format="F16"):
    q, kv = contiguous("F16", (1, 32, queries, 128)), contiguous(format, (1, 8, keys, 128))
    options = parse_options(None, None, True, None, True, path)
    return plan_attention(H100, q, kv, kv, *[None] * 7, False, options)


def pipelines(plans):
    return {(each.module, each.threads, *each.constants.items()) for plan in plans for each in plan._dispatches}


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [[1, 2, 4], [1, 2, 4]]),
        ({"scale": 2}, [[1, 4, 16], [1, 4, 16]]),
        ({"causal": True}, [[1, 2, 0], [1, 2, 4]]),
        ({"causal": "upper_left"}, [[1, 0, 0], [1, 2, 0]]),
        ({"causal": True, "kv_lengths": [1]}, [[0, 0, 0], [1, 0, 0]]),
        ({"window": (0, 1)}, [[0, 2, 4], [0, 0, 4]]),
        ({"mask": [True, False, True]}, [[1, 0, 4], [1, 0, 4]]),
        ({"alibi_slopes": [np.log(2)]}, [[1 / 2, 2, 2], [1 / 4, 1, 4]]),
        ({"scale": 1e9, "softcap": np.log(3), "mask": np.log([5, 1, 2])}, [[5, 3, 6], [5, 3, 6]]),
        ({"sinks": [np.log(3)]}, [[1, 2, 4, 3], [1, 2, 4, 3]]),
    ],
)
def test_the_reference_gives_known_weights(options, weights):
    q, k, v = np.ones((1, 1, 2, 1)), np.log([1, 2, 4]).reshape(1, 1, 3, 1), np.eye(3)[None, None]
    out, lse = reference.attention(q, k, v, **options)
    sums = np.sum(weights, axis=1)
    np.testing.assert_allclose(np.exp(lse[0, 0]), sums)
    np.testing.assert_allclose(out[0, 0], np.array(weights)[:, :3] / np.maximum(sums, 1)[:, None])


def test_the_conformance_cases_cover_every_format_on_every_path():
    covered = {(case.format, case.route.path) for case in all_cases() if case.operation == "attention"}
    assert covered == {(format, path) for format in KV_TYPES for path in (*PATHS, None)}


@pytest.mark.parametrize("path", [None, *PATHS])
@pytest.mark.parametrize("queries", [1, 37])
def test_200_lengths_share_a_handful_of_pipelines_on_the_h100(path, queries):
    assert len(pipelines(h100_plan(queries, keys, path) for keys in range(1, 201))) <= 8


def test_200_lengths_run_on_a_handful_of_pipelines(device):
    host = operands(1, 200)
    (q, k, v), compiled = map(vg.asarray, host), device._executor.context.pipelines
    before = len(compiled)
    for keys in range(1, 201):
        expected, _ = reference.attention(*host, kv_lengths=[keys, keys])
        expect_close(vg.attention(q, k[:, :, :keys], v[:, :, :keys]).numpy(), expected, F16, 5e-3)
    assert len(compiled) - before <= 8


@pytest.mark.parametrize("path", [None, *PATHS])
@pytest.mark.parametrize("format", ["F16", "Q4_0"])
@pytest.mark.parametrize("queries", [1, 16, 512, 131072])
def test_scratch_is_linear_at_131072_keys_on_the_h100(path, format, queries):
    scratch = sum(h100_plan(queries, 131072, path, format)._scratch_bytes)
    # 512 bytes a key. The scores of 512 queries would take 65,536.
    assert scratch <= 512 * 131072


def test_131072_keys_run_in_less_memory_than_their_scores():
    host = operands(16, 131072, d=8, batch=1)
    with vg.Device() as device:
        q, k, v = (vg.asarray(each, device=device) for each in host)
        sizes, allocate = [], device._executor.allocate
        device._executor.allocate = lambda size, *args: sizes.append(size) or allocate(size, *args)
        out = vg.attention(q, k, v, causal=True).numpy()
    scores_bytes = 4 * 4 * 16 * 131072
    assert 0 < sum(sizes) < scores_bytes / 16
    expect_close(out, reference.attention(*host, causal=True)[0], F16, 5e-3)


def test_explain_names_the_kernel_and_why_the_others_lost(device):
    plan = vg.explain(vg.attention, *operands(5, 70), causal=True, path="plain")
    assert (plan.path, plan.kernel.split(",")[0]) == ("plain", "attention_plain")
    assert "not coopmat: plain was asked for" in str(plan)
    assert "not matvec: " in str(vg.explain(vg.attention, *operands(5, 70)))
    assert "runs attention_merge" in str(h100_plan(1, 32768, None))


@pytest.mark.filterwarnings("error:tune")
def test_tune_keeps_a_right_choice_for_later_calls(device, tmp_path, monkeypatch):
    monkeypatch.setenv("VKGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(device, "_tuned", {})
    monkeypatch.setattr(device, "_programs", {})
    host, options = operands(1, 200), {"kv_lengths": [200, 0], "causal": True}
    call = options | {"return_lse": True, "path": "plain"}
    plan = vg.tune(vg.attention, *host, budget_s=60, **call)
    assert plan.kernel.endswith("tuned")
    assert vg.explain(vg.attention, *host, **call).kernel == plan.kernel
    expect_close(vg.attention(*host, **call)[0], reference.attention(*host, **options)[0], F16, 5e-3)


def test_out_may_be_q_or_of_another_dtype(device):
    host = operands(20, 70)
    expected, _ = reference.attention(*host)
    q = vg.asarray(host[0])
    assert vg.attention(q, *host[1:], out=q) is q
    expect_close(q.numpy(), expected, F16, 5e-3)
    out = np.empty(q.shape, np.float32)
    assert vg.attention(*host, out=out) is out
    assert reference.row_error(out, expected) < 5e-3


def test_lengths_on_the_device_are_clamped(device):
    host = operands(20, 70)
    expected, _ = reference.attention(*host, kv_lengths=[0, 70])
    expect_close(vg.attention(*host, kv_lengths=vg.asarray([-5, 10**6])), expected, F16, 5e-3)


@st.composite
def calls(draw):
    """Only what makes no new pipeline varies, but for the lengths."""
    queries, keys, reach = draw(st.integers(1, 40)), draw(st.integers(0, 150)), st.none() | st.integers(0, 70)
    options = {
        "causal": st.sampled_from([False, True, "upper_left"]),
        "window": st.none() | st.tuples(reach, reach),
        "kv_lengths": st.none() | st.lists(st.integers(0, keys), min_size=2, max_size=2),
        "sinks": st.none() | st.lists(st.floats(-3, 3), min_size=4, max_size=4),
        "scale": st.none() | st.floats(-0.5, 0.5),
    }
    return operands(queries, keys, seed=draw(st.integers(0, 99))), draw(st.fixed_dictionaries(options))


@pytest.mark.parametrize("path", [pytest.param(path, marks=[pytest.mark.rare] * (path == "coopmat")) for path in PATHS])
@given(call=calls())
def test_random_calls_match_the_reference(device, path, call):
    if reason := path_rejection(path, device.caps):
        pytest.skip(reason)
    host, options = call
    out, lse = vg.attention(*host, **options, return_lse=True, path=path)
    expected, expected_lse = reference.attention(*host, **options)
    expect_close(out, expected, F16, 5e-3)
    expect_log_sums(lse, expected_lse, 5e-3)


@given(seed=st.integers(0, 99), number=st.sampled_from([1e12, -1e30, 3e38, np.inf, np.nan]), is_added=st.booleans())
def test_masked_keys_are_as_if_absent(device, seed, number, is_added):
    q, k, v = (each.astype(F32) for each in operands(20, 70, seed=seed))
    kept = np.random.default_rng(seed).random(70) < seed / 99
    expected, expected_lse = reference.attention(q, k[:, :, kept], v[:, :, kept])
    k[:, :, ~kept] = v[:, :, ~kept] = number
    out, lse = vg.attention(q, k, v, mask=np.where(kept, 0, -np.inf).astype(F32) if is_added else kept, return_lse=True)
    expect_close(out, expected, F32, 5e-3)
    expect_log_sums(lse, expected_lse, 5e-3)


@pytest.mark.parametrize("name", ["radv-rdna3", "anv-xe2", "lavapipe", "nvidia-hopper"])
def test_only_nvidia_gets_the_staged_kernel_unrolled_by_hand(name):
    assert Staged(16, 16, 32, True).module(RECORDS[name]).endswith(".loops") != name.startswith("nvidia")


@pytest.mark.rare  # Mesa takes 4 GB to compile it
def test_the_staged_kernel_as_nvidia_gets_it(device, monkeypatch):
    if reason := path_rejection("coopmat", device.caps):
        pytest.skip(reason)
    monkeypatch.setattr(Staged, "module", lambda tiling, caps: tiling.kernel)
    monkeypatch.setattr(device, "_programs", {})
    host = operands(20, 70, d=16)
    with restricted(kernel="attention_coopmat"):
        out = vg.attention(*host, causal=True)
    expect_close(out, reference.attention(*host, causal=True)[0], F16, 5e-3)


@pytest.mark.thorough
def test_the_matrix_units_keep_widely_spread_logits_unless_they_may_round(device):
    if reason := path_rejection("coopmat", device.caps):
        pytest.skip(reason)
    q, k, v = operands(20, 70, d=16)
    q = q.astype(F32) * F32.type(333.3)
    expected, _ = reference.attention(q, k, v)
    with restricted(kernel="attention_direct" if device.caps.lane_orders else "attention_coopmat"):
        exact, rounded = (vg.attention(q, k, v, qk_precision=each) for each in ("float32", "float16"))
    assert reference.row_error(exact, expected) < 5e-3 < reference.row_error(rounded, expected) < 0.5


@pytest.mark.parametrize(
    ("q_type", "k_type", "precision", "are_split"),
    [
        ("F32", "F32", "float32", (True, True)),
        ("F32", "F16", "float32", (True, False)),
        ("F16", "Q8_0", "float32", (False, True)),
        ("BF16", "BF16", "float32", (False, False)),
        ("F32", "Q8_0", "float16", (False, False)),
    ],
)
def test_only_operands_with_more_digits_than_float16_are_split(q_type, k_type, precision, are_split):
    q, kv = contiguous(q_type, (1, 32, 512, 128)), contiguous(k_type, (1, 8, 512, 128))
    options = parse_options(None, None, True, None, False, None, precision)
    plan = plan_attention(H100, q, kv, kv, *[None] * 7, False, options)
    constants = plan._dispatches[0].constants
    assert (plan.path, constants["Q_SPLIT"], constants["K_SPLIT"]) == ("coopmat", *are_split)
    assert ("terms" in plan._choice.key) == any(are_split)  # a tuned choice for one is not taken for the other


@given(cut=st.integers(0, 70), seed=st.integers(0, 99))
def test_merging_any_cut_of_the_keys_gives_the_whole(device, cut, seed):
    q, k, v = operands(20, 70, seed=seed)
    a, b = (vg.attention(q, k[:, :, part], v[:, :, part], return_lse=True) for part in (np.s_[:cut], np.s_[cut:]))
    out, lse = vg.merge_attention(*a, *b)
    expected, expected_lse = reference.attention(q, k, v)
    expect_close(out, expected, F16, 5e-3)
    expect_log_sums(lse, expected_lse, 5e-3)
