"""`scaled_mm`'s arguments, errors and capture. Its results are covered by the conformance suite."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import vkgemm as vg
from vkgemm._conformance.scaled_call import typical_operand
from vkgemm._oracle import reference
from vkgemm._plan.selection import restricted
from vkgemm._weights.samples import random_weights

M, N, K = 33, 131, 768
RNG = np.random.default_rng(0)
A, B = (typical_operand("E4M3", RNG, (rows, K)) for rows in (M, N))
A8, B8 = (typical_operand("I8", RNG, (rows, K)) for rows in (M, N))
TWO_BITS = random_weights("INT2_ROW", (N, K))
both_kinds = pytest.mark.parametrize(("a", "b", "tolerance"), [(A, B, 2e-3), (A8, B8, 1e-6)], ids=["float8", "int8"])


def scales(*shape):
    return np.random.default_rng(shape).uniform(0.5, 2, shape).astype(np.float32)


def test_the_reference_is_the_definition():
    a_scale, b_scale, k = scales(M, 6).astype(np.float64), scales(2, 6).astype(np.float64), np.arange(700)
    a = A8[:, :700] * a_scale[:, k // 128]
    b = B8[:, :700] * b_scale[np.arange(N)[:, None] // 128, k // 128]
    assert reference.row_error(reference.scaled_mm(A8[:, :700], B8[:, :700], a_scale, b_scale), a @ b.T) < 1e-12
    np.testing.assert_array_equal(reference.scaled_mm(A8, B8, 2, [0.25]), A8.astype(int) @ B8.T.astype(int) / 2)


@both_kinds
@pytest.mark.parametrize(
    "scale", [2, 0.5, np.float32(0.5), np.array(0.5), np.full(1, 0.5, np.float16), np.full((1, 1), 0.5)], ids=repr
)
def test_host_operands_take_a_scalar_in_any_form(device, a, b, tolerance, scale):
    y = vg.scaled_mm(a, b, scale, scale)
    assert (type(y), y.dtype) == (np.ndarray, np.float32)
    assert reference.row_error(y, reference.scaled_mm(a, b, scale, scale)) < tolerance


@both_kinds
def test_float16_accumulation_changes_nothing(device, a, b, tolerance):
    results = [vg.scaled_mm(a, b, scales(M, 1), scales(N, 1), accumulate=kind) for kind in ("float32", "float16")]
    np.testing.assert_array_equal(*results)


@both_kinds
def test_a_replay_follows_new_operands_and_scales(device, a, b, tolerance):
    on_device = [vg.asarray(each, device=device) for each in (a, b, scales(N, 1))]
    with device.capture() as graph:
        y = vg.scaled_mm(on_device[0], on_device[1], 0.25, on_device[2])
    for contents in ((a, b, scales(N, 1)), (a[::-1], b[::-1], 1e6 * scales(N, 1))):
        for array, values in zip(on_device, contents, strict=True):
            array.copy_from(values)
        graph.replay()
        assert reference.row_error(y.numpy(), reference.scaled_mm(*contents[:2], 0.25, contents[2])) < tolerance


@both_kinds
def test_a_repeated_call_follows_a_new_number(device, a, b, tolerance):
    first, second = (vg.scaled_mm(a, b, scale, 1.0) for scale in (1.0, 4.0))
    np.testing.assert_array_equal(4 * first, second)


def test_int8_on_a_matrix_path_needs_int8_matrices():
    with vg.Device() as device:
        shapes = tuple(shape for shape in device.caps.matrix_shapes if shape.operands != "I8")
        device._caps = dataclasses.replace(device.caps, matrix_shapes=shapes, workgroup_shapes=())
        b = vg.asarray(B8, device=device)
        for path in ("coopmat", "coopmat2"):
            with pytest.raises(vg.UnsupportedError, match=path):
                vg.scaled_mm(A8, b, 1.0, 1.0, path=path)
        assert vg.explain(vg.scaled_mm, A8, b, 1.0, 1.0).path in ("plain", "matvec")


def test_the_integer_coopmat_tiles_of_a_gpu_are_exact():
    """A CPU driver is normally not given them."""
    with vg.Device() as device:
        device._caps, device._poison = dataclasses.replace(device.caps, kind="discrete"), True
        b = vg.asarray(B8, device=device)
        with restricted(splits=1):
            candidates = vg.explain(vg.scaled_mm, A8, b, 1.0, 1.0, path="plain")._choice.ranked
        assert len(candidates) > 1
        for candidate in candidates:
            with restricted(candidate=candidate):
                np.testing.assert_array_equal(vg.scaled_mm(A8, b, 1.0, 1.0), A8.astype(int) @ B8.T.astype(int))


def test_explain_names_the_integer_kernel(device):
    plan = vg.explain(vg.scaled_mm, A8, B8, 1.0, 1.0, path="plain")
    assert (plan.path, plan.kernel.split(",")[0]) == ("plain", "integer_plain")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"b": B.T}, ValueError, "transposed"),
        ({"a": A8, "b": B8.T}, ValueError, "transposed"),
        ({"a": A8, "b": TWO_BITS.T}, ValueError, "transposed"),
        ({"b": B[:, :512]}, ValueError, "512"),
        ({"a": A[0]}, ValueError, r"\[m, k\]"),
        ({"b": B[None]}, ValueError, r"\[n, k\]"),
        ({"a_scale": scales(1, M)}, ValueError, "transposed"),
        ({"a_scale": scales(6, M)}, ValueError, "transposed"),
        ({"b_scale": scales(1, N)}, ValueError, "transposed"),
        ({"b_scale": scales(6, 2)}, ValueError, "transposed"),
        ({"a_scale": scales(M)}, ValueError, "a_scale"),
        ({"a_scale": scales(M, 5)}, ValueError, "a_scale"),
        ({"a_scale": scales(1, 6)}, ValueError, "a_scale"),
        ({"b_scale": scales(1, 6)}, ValueError, "b_scale"),
        ({"b_scale": scales(N, 1, 1)}, ValueError, "b_scale"),
        ({"a": A8, "b": TWO_BITS, "b_scale": scales(2, 6)}, ValueError, "b_scale"),
        ({"a_scale": 1e39}, ValueError, "too large for float32"),
        ({"a_scale": None}, TypeError, "a_scale"),
        ({"b_scale": np.ones((N, 1), np.int32)}, TypeError, "b_scale"),
        ({"a": A8}, TypeError, "int8"),
        ({"b": B8}, TypeError, "int8"),
        ({"b": TWO_BITS}, TypeError, "INT2_ROW"),
        ({"a": A8, "b": random_weights("INT2_G64", (N, K))}, TypeError, "INT2_G64"),
        ({"a": A8.view(np.uint8), "b": B8}, TypeError, "uint8"),
        ({"a": A.astype(np.float32)}, TypeError, "float32"),
        ({"a": A.view(ml_dtypes.float8_e4m3fnuz)}, TypeError, "e4m3fnuz"),
        ({"out": np.zeros((N, M), np.float32)}, ValueError, "out"),
        ({"out_dtype": np.int32}, TypeError, "int32"),
        ({"accumulate": "int32"}, ValueError, "accumulate"),
        ({"path": "tensor"}, ValueError, "path"),
    ],
)
def test_bad_arguments_are_named(device, change, error, message):
    with pytest.raises(error, match=f"scaled_mm: .*{message}"):
        vg.scaled_mm(**{"a": A, "b": B, "a_scale": 1.0, "b_scale": 1.0} | change)
