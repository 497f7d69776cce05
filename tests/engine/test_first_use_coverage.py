"""Every kernel has a first-use check, which tells right from wrong, and no call goes on with a kernel that failed."""

import json

import numpy as np
import pytest

import vkgemm as vg
from tests.support import plans
from tests.support.driver_faults import drop_dispatches, miscompile
from tests.support.records import RECORDS
from vkgemm import _cli
from vkgemm._cache import verdicts
from vkgemm._conformance.expect import F32, expect_close
from vkgemm._core.modules import manifest
from vkgemm._engine import first_use
from vkgemm._engine.self_test_cases import PREPARING, PROBING, QUESTIONS, question_for
from vkgemm._engine.self_test_cases.question import integers, waves
from vkgemm._oracle import recurrent, reference, tolerances
from vkgemm._plan.selection import restriction, setting

KERNELS = {module.partition(".")[0] for module in manifest()}
CHECKED = sorted(KERNELS - PREPARING - PROBING)
X = waves(4, 64)


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("VKGEMM_CACHE_DIR", str(tmp_path))
    with vg.Device(repeatable=True) as device:
        yield device


def kernels_in(plan):
    return {dispatch.module.partition(".")[0] for dispatch in plan._every_dispatch}


def kernels_asked(question, caps):
    """Those that the question runs on such a device, or none if it cannot run there."""
    request = question.request()
    try:
        with setting(restriction, request.restriction):
            planned = kernels_in(request.planner(caps, *request.arguments))
    except vg.UnsupportedError:
        return set()
    return planned | {"pack" for each in question.inputs if isinstance(each, vg.Quantized)}


def typical_plans(caps):
    for m in (1, 512):
        for format in ("Q4_K", "F16", "F32", "BF16"):
            yield plans.linear(caps, format, m, 1024, 4096, "BF16" if format == "BF16" else "F32")
        yield plans.linear(caps, "Q8_0", m, 1024, 4096, accumulate="int32")
        yield plans.matmul(caps, "Q4_K", 1, m, 1024, 4096, across=True)
        yield plans.moe_linear(caps, "Q4_K", m, 8, 2, 1024, 1024)
        yield from (plans.scaled_mm(caps, format, m, 256, 8192, blocked=True) for format in ("I8", "E4M3"))
        yield plans.scaled_mm(caps, "INT2_ROW", m, 256, 8192)
        yield plans.attention(caps, "F16", m, 4096, 128, every_option=True)
        yield plans.paged_attention(caps, "F16", 80, min(m, 16), 4096, 128, is_ragged=True)
        yield plans.append(caps, "F16", 1, 8, m, 128)
        yield plans.whole_delta_layer(caps, m, 128)
        yield plans.selective_scan(caps, m, 64, 128)
    yield from plans.steps(caps, 1, 8, 1, 256, 128)
    yield from plans.weight_passes(caps, "Q4_K", 64, 256)
    yield from plans.small_operations(caps, 8, 128)
    yield from plans.general_operations(caps, 8, 128)
    yield from plans.image_operations(caps, 8)


def test_the_lists_name_only_kernels_of_the_manifest():
    assert PREPARING | PROBING | set(QUESTIONS) <= KERNELS


@pytest.mark.parametrize("kernel", CHECKED)
def test_every_kernel_of_the_manifest_has_a_question_that_runs_it(kernel):
    question = question_for(kernel)
    assert any(kernel in kernels_asked(question, caps) for caps in RECORDS.values())


@pytest.mark.parametrize("record", RECORDS)
def test_whatever_a_device_would_run_can_be_checked_on_it(record):
    caps = RECORDS[record]
    planned = list(typical_plans(caps))
    used = {kernel for plan in planned for kernel in first_use.kernels_of(plan)}
    asked = {kernel: kernels_asked(question_for(kernel), caps) for kernel in used}
    assert [kernel for kernel in used if kernel not in asked[kernel]] == []
    for plan in planned:
        if passes := kernels_in(plan) & PREPARING:
            assert passes <= asked[plan._choice.candidate.kernel], plan


@pytest.mark.parametrize(
    ("kernel", "broken"),
    [
        *((kernel, kernel) for kernel in CHECKED),
        *(("matmul_packed", "narrow_rows"), ("delta_chunks", "delta_split"), ("delta_chunks", "delta_solve")),
    ],
)
def test_each_question_tells_right_from_wrong(device, monkeypatch, kernel, broken):
    if not kernels_asked(question_for(kernel), device.caps):
        pytest.skip(f"this device has no {kernel}")
    assert first_use._fault_of(device, kernel) == ""
    drop_dispatches(monkeypatch, broken)
    assert first_use._fault_of(device, kernel).startswith("gave a wrong result")


def appended(x):
    cache = vg.KVCache(1, 1, 8, 64, device=x.device)
    cache.append(x[None, None], x[None, None])


def weighed(x):
    vg.moe_linear(x, X[None], np.zeros((4, 1), np.int32), weights=X[:, :1])


def convolved(x):
    weight, state = (vg.zeros(shape, device=x.device) for shape in ((64, 4), (1, 64, 3)))
    vg.causal_conv(x[None], weight, state)


@pytest.mark.parametrize(
    ("kernel", "fault", "call"),
    [
        ("chain", miscompile, lambda x: x * x),
        ("softmax", drop_dispatches, vg.softmax),
        ("sort", drop_dispatches, vg.sort),
        ("copy", drop_dispatches, lambda x: x.astype(np.float16)),
        ("rms_norm", miscompile, lambda x: vg.rms_norm(x, x[0])),
        ("kv_append", drop_dispatches, appended),
        ("causal_conv", drop_dispatches, convolved),
        ("adamw", miscompile, lambda x: vg.adamw_step(*(x.astype(np.float32) for _ in range(4)), step=1, lr=0.1)),
        ("pack", drop_dispatches, lambda x: vg.asarray(vg.quantize(X, "Q8_0"), device=x.device)),
        ("weigh_experts", drop_dispatches, weighed),
    ],
)
def test_a_kernel_with_no_alternative_is_an_error_from_then_on(fresh, monkeypatch, kernel, fault, call):
    error = f"needs the kernel {kernel}, which failed its first-use check"
    with monkeypatch.context() as patch:
        fault(patch, kernel)
        with pytest.warns(RuntimeWarning, match=f"{kernel} gave"), pytest.raises(vg.UnsupportedError, match=error):
            call(vg.asarray(X, device=fresh))
    with vg.Device() as later:
        for device in (fresh, later):
            with pytest.raises(vg.UnsupportedError, match=error):
                call(vg.asarray(X, device=device))
            assert device.caps.failed_kernels == (kernel,)


@pytest.mark.filterwarnings("ignore:.*rms_norm gave")  # from whichever thread finds it first
def test_no_stand_in_hides_a_failed_kernel(fresh, monkeypatch):
    fresh._repeatable = False
    miscompile(monkeypatch, "rms_norm")
    x = vg.asarray(X, device=fresh)
    with pytest.raises(vg.UnsupportedError, match="rms_norm"):
        vg.rms_norm(x, x[0])


def test_a_wrong_attention_step_gives_way_to_the_separate_kernels(fresh, monkeypatch):
    miscompile(monkeypatch, "attention_step")
    (q, k, v), cache = waves(3, 1, 2, 2, 64, dtype=np.float16), vg.KVCache(1, 2, 8, 64, device=fresh)
    if not kernels_asked(question_for("attention_step"), fresh.caps):
        pytest.skip("this device has no attention_step")

    def step(token):
        return cache.attend(*(vg.asarray(each[:, :, token : token + 1], device=fresh) for each in (q, k, v))).numpy()

    with pytest.warns(RuntimeWarning, match="attention_step gave"):
        first = step(0)
    expected = reference.attention(q, k, v, causal=True)[0]
    expect_close(np.concatenate([first, step(1)], 2), expected, np.float16, tolerances.ATTENTION)
    assert np.array_equal(cache.lengths.numpy(), integers(2))


def test_a_wrong_delta_step_gives_way_to_the_layer_s_parts(fresh, monkeypatch):
    miscompile(monkeypatch, "delta_step")
    given = question_for("delta_step").inputs[:10]
    arrays = [vg.asarray(each, device=fresh) for each in given]
    with pytest.warns(RuntimeWarning, match="delta_step gave"):
        y = vg.gated_delta_layer(*arrays)
    for found, expected in zip((y, *arrays[8:]), recurrent.gated_delta_layer(*given), strict=True):
        expect_close(found.numpy(), expected, F32, tolerances.RECURRENCE)


def test_a_warm_call_and_a_later_process_check_nothing(fresh, monkeypatch):
    vg.softmax(x := vg.asarray(X, device=fresh))
    monkeypatch.delattr(first_use, "_fault_of")
    with vg.Device() as later:
        first = vg.softmax(vg.asarray(X, device=later)).numpy()
    monkeypatch.delattr(first_use, "kernels_of")
    np.testing.assert_array_equal(vg.softmax(x).numpy(), first)
    assert json.loads(verdicts.file_path(fresh.caps).read_text())["kernels"] == {"softmax": True}


def test_the_check_command_fails_though_another_kernel_took_the_cases(fresh, capsys):
    verdicts.save(fresh.caps, "delta_step", False)
    assert _cli.main(["check", "--match", "merge_attention/F32"]) == 1
    out, err = capsys.readouterr()
    assert " 0 failed" in out
    assert "delta_step failed the first-use check" in err
