"""`matmul` and `linear` against NumPy, for any broadcasting and any strides. The values make every sum exact."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vkgemm as vg
from tests.support.views import Embedded, assert_same, small_integers
from vkgemm._plan.paths import path_rejection

BATCH_SIZES = st.sampled_from([2, 3, 2, 1] * 4 + [0])
PATHS = st.sampled_from(["plain", "coopmat", "matvec"])


def usable(device, path):
    return "plain" if path_rejection(path, device.caps) else path


def exact_q8_0(shape):
    """Weights with a scale of one, and their values."""
    values = small_integers(shape, np.int8, seed=2)
    codes = values.reshape(-1, 32).view(np.uint8)
    blocks = np.hstack([np.ones((len(codes), 1), np.float16).view(np.uint8), codes])
    return vg.from_blocks(blocks.reshape(-1), "Q8_0", shape), values.astype(np.float32)


@st.composite
def batch_pairs(draw):
    batch = draw(st.lists(BATCH_SIZES, max_size=4))
    return [
        tuple(draw(st.sampled_from([size, 1])) for size in batch[draw(st.sampled_from([0, 0, 0, 1, 4])) :])
        for _ in "ab"
    ]


@st.composite
def quantized_views(draw, device, shape):
    """Rows and experts cut from a larger tensor whose batch axes are in another order."""
    *outer, k = shape
    margins = [draw(st.tuples(st.integers(0, 1), st.integers(0, 1))) for _ in outer]
    key = tuple(slice(before, before + size) for size, (before, _) in zip(outer, margins, strict=True))
    sizes = [size + sum(margin) for size, margin in zip(outer, margins, strict=True)]
    rank = max(len(shape) - 2, 0)
    axes = (*draw(st.permutations(range(rank))), *range(rank, len(shape)))
    w, values = exact_q8_0(tuple([*sizes, k][axes.index(axis)] for axis in range(len(shape))))
    return vg.asarray(w, device=device).transpose(axes)[key], values.transpose(axes)[key]


@settings(max_examples=120)
@given(st.data(), batch_pairs(), PATHS)
def test_dense_matmul_follows_numpy(device, data, batches, path):
    m, n = data.draw(st.sampled_from([3, 1, None])), data.draw(st.sampled_from([5, 1, None]))
    k = data.draw(st.sampled_from([8, 16, 5, 1, 0]))
    a = Embedded(data, device, (*batches[0], m, k) if m else (k,))
    b = Embedded(data, device, (*batches[1], n, k) if n else (k,), np.float16, seed=1)
    axes = (*range(b.host.ndim - 2), -1, -2) if n else (0,)
    expected = np.asarray(a.host @ b.host.transpose(axes))
    out = Embedded(data, device, expected.shape)
    assert vg.matmul(a.array, b.array.transpose(axes), out=out.array, path=usable(device, path)) is out.array
    out.host[...] = expected
    assert_same(out.whole, out.host_whole)


@settings(max_examples=70)
@given(st.data(), batch_pairs(), PATHS, st.booleans())
def test_quantized_matmul_follows_numpy(device, data, batches, path, transposed):
    m, n = data.draw(st.sampled_from([3, 1, None])), data.draw(st.sampled_from([5, 9, 1, 0, None]))
    b, values = data.draw(quantized_views(device, (32,) if n is None else (*batches[1], n, 32)))
    if n is not None and transposed:
        b, values = b.T, values.swapaxes(-1, -2)
    elif n is not None:
        path = "plain"
    k = values.shape[-min(2, values.ndim)]
    a = Embedded(data, device, (*batches[0], m, k) if m else (k,))
    assert_same(b, values)
    assert_same(vg.matmul(a.array, b, path=usable(device, path)), a.host @ values)


@given(st.data(), st.lists(st.integers(1, 3), max_size=3), st.sampled_from([8, 5, 0]))
def test_linear_takes_any_strides_in_its_epilogue(device, data, rows, k):
    shape = (*rows, 5)
    residual_shape = tuple(data.draw(st.sampled_from([size, 1])) for size in shape[data.draw(st.integers(0, 4)) :])
    x, bias, residual, out = (
        Embedded(data, device, each, seed=seed) for seed, each in enumerate([(*rows, k), (5,), residual_shape, shape])
    )
    w = Embedded(data, device, (5, k), np.float16, seed=5)
    residual = data.draw(st.sampled_from([residual, out]))
    vg.linear(x.array, w.array, bias.array, activation="relu", residual=residual.array, out=out.array, path="plain")
    out.host[...] = np.maximum(x.host @ w.host.T + bias.host, 0) + residual.host
    assert_same(out.whole, out.host_whole)


@pytest.mark.parametrize(
    "view",
    [
        lambda w: w[1],
        lambda w: w[-1, 3:],
        lambda w: w[2, 4],
        lambda w: w[:, 4],
        lambda w: w[1:, None, 2:9],
        lambda w: w[..., 4:4, :],
        lambda w: w[None, 1],
        lambda w: w.reshape(-1, 64)[7:20],
        lambda w: w[1].T[:, 2:],
        lambda w: w[1].T[:, 2],
        lambda w: w[1].T.T,
        lambda w: w[:, 4].T,
    ],
)
def test_views_of_quantized_arrays_decode_as_numpy_slices(device, view):
    w, values = exact_q8_0((3, 11, 64))
    array, target = view(vg.asarray(w, device=device)), vg.empty(view(values).shape, device=device)
    assert (array.format, array.nbytes) == ("Q8_0", view(values).size // 32 * 34)
    assert_same(array, view(values))
    assert_same(target.copy_from(array), view(values))


def test_quantized_rows_that_lie_apart_are_refused_with_a_mend(device):
    w = vg.asarray(exact_q8_0((3, 11, 32))[0], device=device)[:, 4]
    with pytest.raises(ValueError, match=r"^linear: .*not neighbours.*dequantize"):
        vg.linear(np.ones(32), w)
    with pytest.raises(ValueError, match=r"^matmul: .*not neighbours.*dequantize"):
        vg.matmul(np.ones((2, 3)), w)


def test_quantized_weights_with_no_columns_give_zeros(device):
    w = vg.asarray(exact_q8_0((2, 5, 0))[0], device=device)
    assert_same(vg.matmul(np.ones((3, 0)), w.T), np.zeros((2, 3, 5), np.float32))
    assert_same(w, np.zeros((2, 5, 0), np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("on_device", [False, True])
def test_out_may_be_a_strided_ndarray(device, dtype, on_device):
    a, b, whole = small_integers((3, 8)), small_integers((8, 5), np.float16), np.zeros((5, 6), dtype)
    out = whole[::-1, ::2].T
    operands = (vg.asarray(a, device=device) if on_device else a), vg.asarray(b, device=device)
    assert vg.matmul(*operands, out=out, path="plain") is out
    assert_same(out, (a @ b).astype(dtype))
    assert not whole[:, 1::2].any()


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    "out",
    [lambda m: m[:72], lambda m: m[72:144], lambda m: m[40:112].T, lambda m: m[145:], lambda m: m[144:216][::-1]],
    ids=["x", "w", "x and w", "shifted residual", "reversed residual"],
)
def test_out_may_overlap_any_input(device, out, on_device):
    host = small_integers((217, 72))
    whole = vg.asarray(host, device=device) if on_device else host.copy()
    vg.linear(whole[:72], whole[72:144], whole[0], residual=whole[144:216], out=out(whole), path="plain")
    out(host)[...] = host[:72] @ host[72:144].T + host[0] + host[144:216]
    assert_same(whole, host)
