import numpy as np
import pytest

import vkgemm as vg
from vkgemm._engine.stowed import Stowed
from vkgemm._oracle import windows
from vkgemm._weights.samples import random_weights

X, W = np.ones((2, 4, 6, 6), np.float32), np.ones((8, 4, 3, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "complaint"),
    [
        (lambda: vg.conv(X[0, 0], W), ValueError, "1 to 3 sizes"),
        (lambda: vg.conv(X, W[:, :3]), ValueError, r"\[out, in / groups, \*taps\]"),
        (lambda: vg.conv(X, W, transposed=True), ValueError, r"\[in, out / groups, \*taps\]"),
        (lambda: vg.conv(X, W.astype(np.int32)), TypeError, "weight must be float32"),
        (lambda: vg.conv(X, W, bias=np.ones(4, np.float32)), ValueError, r"bias must have shape \(8,\)"),
        (lambda: vg.conv(X, W, stride=(1, 1, 1)), ValueError, "stride must be one integer or 2"),
        (lambda: vg.conv(X, W, stride=0), ValueError, "stride must be at least 1"),
        (lambda: vg.conv(X, W, padding="same"), TypeError, "padding must be an integer"),
        (lambda: vg.conv(X, W, dilation=3), ValueError, "too small for a span"),
        (lambda: vg.conv(X, W, output_padding=1, stride=2), ValueError, "needs transposed=True"),
        (lambda: vg.conv(X, W, path="matvec"), vg.UnsupportedError, "no kernel for convolution"),
        (lambda: vg.conv(X, W[:4], transposed=True, stride=65), vg.UnsupportedError, "multiply to over 4096"),
        (lambda: vg.conv(X, W, out=X.copy()), ValueError, "out has shape"),
        (lambda: vg.conv_backward(X, X, W), ValueError, "the shape of conv's result"),
        (lambda: vg.conv_backward(X, X, W[:4], padding=1, only="bias"), ValueError, "only must be"),
        (lambda: vg.max_pool(X, 7), ValueError, "does not fit"),
        (lambda: vg.max_pool(X, 2, padding=2), ValueError, "over half"),
        (lambda: vg.avg_pool(X, 2, divisor=0), ValueError, "must not be 0"),
        (lambda: vg.resize(X, 8, mode="cubic"), ValueError, "mode must be"),
        (lambda: vg.resize(X, 8, align_corners=True), ValueError, "to align corners"),
        (lambda: vg.resize(X, 8, scales=[2]), ValueError, "scales needs 2"),
        (lambda: vg.resize(X, 1 << 20), vg.UnsupportedError, "32 bits"),
        (lambda: vg.group_norm(X, 3), ValueError, "3 equal groups"),
        (lambda: vg.group_norm(X, 2, X[0, 0, 0]), ValueError, r"must have shape \(4,\)"),
        (lambda: vg.group_norm(X, 2, activation="tanh"), ValueError, "activation must be"),
        (lambda: vg.vecdot(X, X[..., :1]), ValueError, "one length along axis -1"),
    ],
)
def test_bad_input_is_refused_before_any_work(device, call, error, complaint):
    with device.profile() as profile, pytest.raises(error, match=complaint):
        call()
    assert not profile.events


def test_a_convolution_may_write_over_its_input(device):
    rng = np.random.default_rng(0)
    values, w = rng.standard_normal((1, 12, 10, 8), np.float32), rng.standard_normal((8, 8, 3, 3), np.float32)
    x = vg.asarray(values).transpose(0, 3, 1, 2)
    assert vg.conv(x, w, padding=1, out=x) is x
    np.testing.assert_allclose(x.numpy(), windows.conv(values.transpose(0, 3, 1, 2), w, padding=1), atol=1e-4)


def test_a_copy_between_any_two_orders_moves_every_element(device):
    rng = np.random.default_rng(0)
    for _ in range(40):
        shape = rng.choice([1, 2, 5, 8, 16, 33, 40], rng.integers(2, 5))
        values = rng.integers(-99, 99, shape).astype(rng.choice([np.float16, np.float32]))
        order = rng.permutation(len(shape)).tolist()
        turned = vg.asarray(values).transpose(order).astype(rng.choice([np.float16, np.float32]))
        np.testing.assert_array_equal(turned.numpy(), values.transpose(order))


def test_views_of_one_array_of_weights_come_back_as_one(device):
    weights = vg.asarray(random_weights("Q4_K", (64, 256)))
    expected, stowed = weights.numpy(), [Stowed(weights[:16]), Stowed(weights[16:])]
    first, second = (each.on(device) for each in stowed)
    assert first._buffer is second._buffer is not weights._buffer
    np.testing.assert_array_equal(np.concatenate([first.numpy(), second.numpy()]), expected)
