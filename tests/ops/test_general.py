"""`Array` beside `ndarray`: types, broadcasting, keys and axes. The kernels' own cases are in the conformance suite."""

import operator
from itertools import product

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import integer_array_indices, mutually_broadcastable_shapes, valid_tuple_axes

import vkgemm as vg
from tests.support.views import Embedded, assert_same, shapes, small_integers
from vkgemm._oracle import general

DTYPES = [np.bool_, np.int8, np.uint8, np.int32, np.int64, np.float16, np.float32]
NARROWED = {np.dtype(np.float64): np.float32, np.dtype(np.int16): np.int32}
X = small_integers((3, 4, 5))


def planned_dtype(function, *operands):
    return vg.Array(None, None, vg.explain(function, *operands)._outputs[0]).dtype


def test_types_promote_as_in_numpy(device):
    arrays = {dtype: vg.zeros(1, dtype) for dtype in (*DTYPES, ml_dtypes.bfloat16)}
    for a, b in product(DTYPES, DTYPES):
        expected = np.promote_types(a, b)
        assert planned_dtype(vg.multiply, arrays[a], arrays[b]) == NARROWED.get(expected, expected), (a, b)
    for dtype, number, expected in [
        *((dtype, 2, dtype) for dtype in DTYPES[1:]),
        (np.bool_, 2, np.int32),
        (np.int64, 2.0, np.float32),
        (np.float16, 2.0, np.float16),
        (np.float16, np.float32(2), np.float32),
        (np.int32, np.int64(2**40), np.int64),
        (ml_dtypes.bfloat16, arrays[np.float16], np.float32),
        (ml_dtypes.bfloat16, arrays[np.int8], ml_dtypes.bfloat16),
    ]:
        assert planned_dtype(vg.multiply, arrays[dtype], number) == expected, (dtype, number)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
)
def test_operators_in_their_three_forms(device, name):
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    host = np.arange(1, 9, dtype=np.int32)
    array = vg.asarray(host)
    assert_same(plain(array, 3), plain(host, 3))
    assert_same(plain(3, array), plain(3, host))
    assert in_place(array, 3) is array
    assert_same(array, plain(host, 3))


def test_the_other_operators(device):
    x = vg.asarray(X)
    assert_same(-abs(+x) / 4, -abs(X) / 4)
    assert_same(~(x > 0), ~(X > 0))
    assert_same(x @ x.mT, X @ X.swapaxes(1, 2))
    assert_same(vg.clip(x, -1, 2.5), X.clip(-1, 2.5))
    assert (x[0, 0, 1].item(), float(x[0, 0, 1]), int(x[0, 0, 1]), x.size) == (X[0, 0, 1],) * 3 + (60,)


@settings(max_examples=25)
@given(st.data(), mutually_broadcastable_shapes(num_shapes=2, max_dims=6, min_side=0, max_side=5))
def test_any_views_broadcast_and_touch_nothing_else(device, data, found):
    a, b, out = (Embedded(data, device, shape, seed=i) for i, shape in enumerate((*found[0], found.result_shape)))
    vg.subtract(a.array, b.array, out=out.array)
    out.host[...] = a.host - b.host
    assert_same(out.whole, out.host_whole)


@settings(max_examples=30)
@given(st.data(), shapes(5), st.booleans())
def test_sums_over_any_axes_of_any_view(device, data, shape, keepdims):
    x, axes = Embedded(data, device, shape), data.draw(st.none() | valid_tuple_axes(len(shape)))
    assert_same(vg.sum(x.array, axes, keepdims=keepdims), x.host.sum(axes, keepdims=keepdims))


@settings(max_examples=12)
@given(st.data(), shapes(4).filter(len))
def test_lines_along_any_axis_of_any_view(device, data, shape):
    x, axis = Embedded(data, device, shape), data.draw(st.integers(-len(shape), len(shape) - 1))
    assert_same(x.array.cumsum(axis), x.host.cumsum(axis))
    assert_same(vg.sort(x.array, axis, descending=True), np.flip(np.sort(x.host, axis), axis))


@st.composite
def keys(draw, shape):
    arrays = draw(integer_array_indices(shape, result_shape=st.sampled_from([(3,), (2, 1), (2, 3)])))
    others = [st.sampled_from([slice(None), slice(None, None, -2), size - 1]) for size in shape]
    key = [draw(st.just(array) | other) for array, other in zip(arrays, others, strict=True)]
    key.insert(draw(st.integers(0, len(key))), draw(st.sampled_from([None, ...])))
    return tuple(key)


@settings(max_examples=40)
@given(keys(X.shape))
def test_keys_with_arrays_read_and_write_as_in_numpy(device, key):
    host, array = X.copy(), vg.asarray(X)
    assert_same(array[key], host[key])
    array[key] = host[key] = small_integers(host[key].shape, seed=1)
    assert_same(array, host)


def test_masks_and_taking(device):
    host, array = X.copy(), vg.asarray(X)
    assert_same(array[array > 0], host[host > 0])
    assert_same(array[1:, host[0] > 1], host[1:, host[0] > 1])
    array[array < 0], host[host < 0] = 9, 9
    array[[0, 2], 1] += 1
    host[[0, 2], 1] += 1
    assert_same(array, host)
    assert_same(array[vg.asarray(1)], host[1])
    assert_same(array[[]], host[[]])
    assert_same(vg.take(array, [[7], [-1]]), host.take([[7], [-1]]))
    assert_same(vg.take_along_axis(array, vg.argsort(array, 1), 1), np.sort(host, 1))


def test_an_assignment_may_read_its_own_target(device):
    array = vg.asarray(np.int32([3, 0, 1, 2]))
    array[array] = array
    assert_same(array, np.int32([0, 1, 2, 3]))


def test_joining_and_creation(device):
    x, halves = vg.asarray(X), X.astype(np.float16)
    assert_same(vg.concatenate([x, x[:0], halves[:1]]), np.concatenate([X, X[:1]]))
    assert_same(vg.concat([x.T, x], axis=None), np.concatenate([X.T, X], axis=None))
    assert_same(vg.stack([x, x], axis=-1), np.stack([X, X], -1))
    assert_same(vg.concatenate([X, X]), np.concatenate([X, X], axis=-2))
    assert_same(vg.full((2, 3), 2**40, vg.int64), np.full((2, 3), 2**40))
    assert_same(vg.ones_like(x > 0), np.ones(X.shape, bool))
    assert_same(vg.arange(9, -4, -3), np.arange(9, -4, -3, np.int32))
    assert_same(vg.arange(0, 1, 0.25), np.arange(0, 1, 0.25, np.float32))
    assert_same(vg.cumulative_sum(x[0, 0], include_initial=True), np.pad(X[0, 0].cumsum(), (1, 0)))


def test_host_arrays_give_host_arrays(device):
    for found, expected in [(vg.abs(X), abs(X)), (vg.sum(X, 1), X.sum(1)), (vg.argmin(X), np.int32(X.argmin()))]:
        assert isinstance(found, np.ndarray)
        assert_same(found, expected)
    assert isinstance(vg.multiply(X, vg.asarray(X)), vg.Array)
    np.testing.assert_allclose(vg.asarray(X).var(1, ddof=1), X.var(1, ddof=1), 1e-6)


def test_numpys_functions_give_what_they_gave_before_arrays_had_methods(device):
    x = vg.asarray(X)
    for name in ("sum", "max", "amin", "mean", "std", "argmax", "cumsum", "all", "sort", "shape", "median"):
        found, expected = getattr(np, name)(x), getattr(np, name)(X)
        assert type(found) is type(expected)
        assert_same(found, expected)
    assert_same(np.concatenate([x, x]), np.concatenate([X, X]))
    assert np.allclose(x, X)


def test_int64_comes_only_by_name(device):
    wide = np.int64([2**53 + 1, -(2**63), 2**63 - 1])
    assert (vg.asarray(wide // 2**40).dtype, vg.zeros(1, int).dtype) == (np.int32, np.int32)
    assert (vg.asarray(wide, np.int64)[::-1] - wide[::-1] + 1).numpy().tolist() == [1, 1, 1]
    assert vg.asarray([1e30, -1e30, np.nan], np.int64).numpy().tolist() == [2**63 - 1, -(2**63), 0]
    assert vg.asarray(np.full(3, 2**31 - 1)).sum().item() == 3 * (2**31 - 1)
    with pytest.raises(ValueError, match=r"ask asarray for dtype=np\.int64"):
        vg.asarray(wide)


def test_programs_that_named_int64_when_it_meant_int32_still_work(device):
    table, ids = vg.asarray(X[0]), vg.asarray([2, 2**32 + 1], np.int64)
    assert_same(vg.embedding(table, ids), np.stack([X[0, 2], np.zeros(5, np.float32)]))
    token, position = vg.zeros(4, np.int64), vg.zeros(1, np.int64)
    pair = (vg.zeros((4, 1)), vg.zeros((4, 1), np.int64))
    with device.capture() as graph:
        vg.argmax(table, out=token)
        vg.topk_softmax(table, 1, out=pair)
        turned = vg.rope(table[:1, :4], vg.add(position, 1, out=position))
    graph.replay()
    assert token.numpy().tolist() == pair[1].numpy()[:, 0].tolist() == X[0].argmax(1).tolist()
    assert_same(turned, vg.rope(X[0, :1, :4], [1]))


def test_a_fused_function_is_one_dispatch_and_sees_new_numbers(device):
    scale, x = 2.0, vg.asarray(X)
    inner = vg.fuse(lambda x: vg.add(x, 1))
    fused = vg.fuse(lambda x, y: (inner(x) * scale - y).astype(np.float16))
    for scale in (2.0, 3.0):
        with device.profile() as profile:
            result = fused(x, y=x[0])
        assert len(profile.events) == 1
        assert_same(result, ((X + 1) * scale - X[0]).astype(np.float16))


def test_a_repeated_call_takes_its_own_arrays_and_devices(device):
    a, b = (vg.asarray(np.arange(6.0).reshape(2, 3) * size, device=device) for size in (1, 10))
    for x, y in ((a, a), (a, b), (b, a), (a[0], b[0]), (a[1], b[0]), (a[1], b[1]), (a.T, b.T)):
        assert (x - y).numpy().tolist() == (x.numpy() - y.numpy()).tolist()
    with vg.Device() as other, pytest.raises(ValueError, match="device"):
        a - vg.asarray(b.numpy(), device=other)


def test_the_stream_is_split_mix():
    assert general.split_mix(0x9E3779B97F4A7C15, 2).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_each_replay_draws_the_next_numbers(device):
    rng = vg.random.default_rng(3)
    with device.capture() as graph:
        drawn = rng.random(4000)
    found = [(graph.replay(), drawn.numpy())[1] for _ in range(2)]
    assert_same(np.concatenate(found), vg.random.default_rng(3).random(8000))
    assert np.abs(np.histogram(found, 8, (0, 1))[0] - 1000).max() < 150


def test_star_import_hides_no_builtin():
    assert set(vg.__all__).isdisjoint({*__builtins__, "random"})


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, r"subtract: the shapes \(3, 4, 5\) and \(3, 4\)", lambda x, i, q: x - x[..., 0]),
        (ValueError, "exp: out has shape", lambda x, i, q: vg.exp(x, out=x[0])),
        (TypeError, "divide: the result is float32, which an array of int32", lambda x, i, q: operator.itruediv(i, 2)),
        (TypeError, "bitwise_and: the operands must be integers", lambda x, i, q: x & 1),
        (TypeError, "multiply: there is no arithmetic in Q8_0", lambda x, i, q: q * 2),
        (TypeError, "unsupported operand", lambda x, i, q: x + None),
        (TypeError, "where: the condition must be bool", lambda x, i, q: vg.where(x, 1, 2)),
        (OverflowError, "does not fit int32", lambda x, i, q: i * 2**31),
        (ValueError, "no negative powers", lambda x, i, q: i**-1),
        (np.exceptions.AxisError, "sum: axis 3", lambda x, i, q: x.sum(3)),
        (ValueError, "names an axis twice", lambda x, i, q: x.sum((0, -3))),
        (ValueError, "max: .* has no elements", lambda x, i, q: x[:0].max(0)),
        (TypeError, "sum: it cannot give int32 from float32", lambda x, i, q: x.sum(dtype=np.int32)),
        (TypeError, "softmax: x must be float32", lambda x, i, q: vg.softmax(i)),
        (ValueError, "layer_norm: .*its last axes", lambda x, i, q: vg.layer_norm(x, x[:, 0, 0])),
        (ValueError, "topk: k must be at most 5", lambda x, i, q: vg.topk(x, 6)),
        (IndexError, "index 3 is out of bounds", lambda x, i, q: x[[0, 3]]),
        (IndexError, "must be integers or bool", lambda x, i, q: x[x]),
        (IndexError, "a mask of shape", lambda x, i, q: x[[True, False]]),
        (IndexError, "do not broadcast", lambda x, i, q: x[[0, 1], [0, 1, 2]]),
        (TypeError, "embedding picks its rows", lambda x, i, q: q[[0]]),
        (ValueError, "must be the same but for axis 0", lambda x, i, q: vg.concat([x, x[0]])),
        (ValueError, "not one element", lambda x, i, q: x.item()),
        (TypeError, "fuse: only elementwise", lambda x, i, q: vg.fuse(vg.sum)(x)),
        (TypeError, "fuse: .*use where", lambda x, i, q: vg.fuse(lambda x: x if x > 0 else -x)(x)),
        (ValueError, "step not 0", lambda x, i, q: vg.arange(0, 4, 0)),
        (OverflowError, "arange: 299 does not fit uint8", lambda x, i, q: vg.arange(300, dtype=np.uint8)),
    ],
)
def test_mistakes_are_named_before_any_work(device, error, message, call):
    operands = vg.asarray(X), vg.asarray([1, 2]), vg.asarray(vg.quantize(np.ones((2, 32)), "Q8_0"))
    with device.profile() as profile, pytest.raises(error, match=message):
        call(*operands)
    assert not profile.events
