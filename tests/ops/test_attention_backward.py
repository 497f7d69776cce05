"""`attention_backward` against central differences of the float64 reference."""

import ml_dtypes
import numpy as np
import pytest

import vkgemm as vg
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.paths import path_rejection

BATCH, HEADS, KV_HEADS, LQ, LK, D, DV = 2, 4, 2, 5, 7, 8, 8
RNG = np.random.default_rng(0)
KEPT = RNG.random((BATCH, 1, LQ, LK)) < 0.6
KEPT[0, 0, 2] = False
OPTIONS = {
    "none": {},
    "causal": {"causal": True, "scale": 0.5},
    "a mask with an empty row": {"mask": KEPT},
    "upper left, in a window": {"causal": "upper_left", "window": (2, None)},
    "a float mask, a cap and slopes": {
        "mask": RNG.standard_normal((LQ, LK)).astype(np.float32),
        "softcap": 1.5,
        "alibi_slopes": np.float32([0.5, 0.25, 0.1, 0]),
    },
    "lengths and sinks": {"kv_lengths": [3, 7], "causal": True, "sinks": np.float32([0, 1, -1, 30])},
}


def operands(dtype=np.float32):
    rng = np.random.default_rng(1)
    shapes = (BATCH, HEADS, LQ, DV), (BATCH, HEADS, LQ, D), (BATCH, KV_HEADS, LK, D), (BATCH, KV_HEADS, LK, DV)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def differences(grad_out, *inputs, **options):
    inputs, gradients = [np.asarray(each, np.float64) for each in inputs], []
    for array in inputs:
        gradients.append(np.zeros(array.shape))
        # Sequences do not meet, so one step serves them all.
        for place in np.ndindex(array.shape[1:]):
            for step in (1e-5, -1e-5):
                array[(slice(None), *place)] += step
                losses = (reference.attention(*inputs, **options)[0] * np.float64(grad_out)).sum((1, 2, 3))
                gradients[-1][(slice(None), *place)] += losses / (2 * step)
                array[(slice(None), *place)] -= step
    return gradients


def gradients(grad_out, q, k, v, **options):
    return vg.attention_backward(grad_out, q, k, v, *vg.attention(q, k, v, return_lse=True, **options), **options)


def assert_close(found, expected, limit):
    for ours, exact in zip(found, expected, strict=True):
        assert np.linalg.norm(np.asarray(ours, np.float64) - exact) < limit * np.linalg.norm(exact)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_gives_the_true_gradients_whole_and_in_blocks(device, monkeypatch, name):
    given = operands()
    expected = differences(*given, **OPTIONS[name])
    if "kv_lengths" in OPTIONS[name]:
        given[2][0, :, 3:] = given[3][0, :, 3:] = np.nan
    assert_close(gradients(*given, path="plain", **OPTIONS[name]), expected, tolerances.SMALL_OPERATION)
    monkeypatch.setattr("vkgemm._ops.attention_backward.MOST_SCORES", 3 * HEADS * LK)
    assert_close(gradients(*given, path="plain", **OPTIONS[name]), expected, tolerances.SMALL_OPERATION)


def test_the_conformance_suite_s_reference_gives_the_true_gradients():
    options = {"causal": True, "scale": 0.5, "mask": KEPT}
    assert_close(reference.attention_backward(*operands(), **options), differences(*operands(), **options), 1e-8)


def test_the_fused_kernel_is_right_for_logits_that_the_log_sum_exp_cannot_resolve(device):
    if reason := path_rejection("coopmat", device.caps):
        pytest.skip(reason)
    grad_out, q, k, v = (vg.asarray(each, device=device) for each in operands(np.float16))
    with device.profile() as profile:
        _, _, dv = gradients(grad_out, q, k, v, scale=1e7, path="coopmat")
    assert [event.kernel for event in profile.events].count("attention_backward") == 3
    expected = reference.attention_backward(*operands(np.float16), scale=1e7)[2]
    assert_close([dv], [expected], tolerances.ATTENTION)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bit_arrays_give_arrays_of_their_type(device, dtype):
    given = operands(dtype)
    found = gradients(*(vg.asarray(each, device=device) for each in given), causal=True)
    assert [(type(each), each.dtype) for each in found] == [(vg.Array, dtype)] * 3
    # Both `out` and the gradient are rounded.
    assert_close(found, differences(*given, causal=True), tolerances.ATTENTION + 2 * tolerances.rounding(dtype))


def test_a_row_that_is_masked_with_the_lowest_float_averages_its_gradient(device):
    grad_out, q, k, v = operands()
    _, _, dv = gradients(grad_out, q, k, v, mask=np.full((LQ, LK), np.finfo(np.float32).min), path="plain")
    expected = grad_out.reshape(BATCH, KV_HEADS, -1, DV).sum(2, keepdims=True) / LK
    assert_close([dv], [np.broadcast_to(expected, dv.shape)], tolerances.SMALL_OPERATION)


def test_memory_does_not_grow_with_the_scores(monkeypatch):
    monkeypatch.setattr("vkgemm._ops.attention_backward.MOST_SCORES", 1 << 17)
    with vg.Device(limits={"max_memory": 12 << 20}) as device:  # the scores are 16 MB
        x = vg.ones((1, 1, 2048, 8), device=device)
        _, _, dv = gradients(x, x, x, x, path="plain")
        np.testing.assert_allclose(dv.numpy(), 1, rtol=1e-4)


def test_bad_operands_are_refused(device):
    grad_out, q, k, v = operands()
    lse = grad_out[..., 0]
    with pytest.raises(ValueError, match=r"lse must have shape \(2, 4, 5\)"):
        vg.attention_backward(grad_out, q, k, v, grad_out, grad_out)
    with pytest.raises(TypeError, match="grad_out"):
        vg.attention_backward(grad_out.astype(np.int32), q, k, v, grad_out, lse)
    with pytest.raises(ValueError, match="must be a multiple"):
        vg.attention_backward(grad_out, q[:, :3], k, v, grad_out, lse)
