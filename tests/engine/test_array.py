import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import vkgemm as vg
from tests.support.views import Embedded, assert_same, regroupings, shapes, small_integers

FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16]
DTYPES = [*FLOATS, np.int32, np.int8, np.uint8, np.bool_]


class Foreign:
    """Another library's tensor, which speaks DLPack alone."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@settings(max_examples=120)
@given(st.data(), shapes(7))
def test_chains_of_views_match_numpy(device, data, shape):
    host = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    array = vg.asarray(host, device=device)
    for step in data.draw(st.lists(st.sampled_from(["index", "transpose", "reshape"]), min_size=1, max_size=4)):
        if step == "index":
            key = data.draw(basic_indices(host.shape, allow_newaxis=True))
            host, array = np.asarray(host[key]), array[key]
        elif step == "transpose":
            axes = data.draw(st.permutations(range(-host.ndim, 0)))
            host, array = host.transpose(axes), array.transpose(axes)
        else:
            new_shape = data.draw(regroupings(host.size))
            host, array = host.reshape(new_shape), array.reshape(new_shape)
        assert (array.shape, array.ndim, array.nbytes) == (host.shape, host.ndim, host.nbytes)
        assert_same(array, host)


def test_more_unmergeable_axes_than_the_copy_kernel_has(device):
    host = np.arange(3**7, dtype=np.float32).reshape((3,) * 7)
    key = (slice(None, None, -2),) * 7
    assert_same(vg.asarray(host, device=device).T[key], host.T[key])


@given(st.data(), shapes(5), st.sampled_from(DTYPES))
def test_strided_host_arrays_of_every_type_come_back(device, data, shape, dtype):
    view = Embedded(data, device, shape, dtype)
    assert_same(view.array, view.host)
    assert_same(vg.asarray(view.host, device=device), view.host)


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", [*FLOATS, np.int32])
def test_astype_matches_numpy(device, source, target):
    values = np.array([0, 1, -1, 2.5, -2.5, 127, -128, 255, 2049, 257, -0.75] * 3)
    host = (values if source in FLOATS else values.astype(np.int32)).astype(source)
    assert_same(vg.asarray(host, device=device).astype(target), host.astype(target))


def test_astype_copies_and_reshape_views_where_it_can(device):
    array = vg.zeros((4, 6), device=device)
    copied, viewed = array.astype(np.float32), array[::2].reshape(2, 2, 3)
    array[...] = 1
    assert (copied.numpy().sum(), viewed.numpy().sum()) == (0, 12)


@settings(max_examples=70)
@given(st.data(), shapes(5), st.booleans())
def test_copy_from_broadcasts_and_touches_nothing_else(device, data, shape, from_host):
    kept = shape[data.draw(st.integers(0, len(shape))) :]
    source_shape = tuple(data.draw(st.sampled_from([size, size, 1])) for size in kept)
    source, target = Embedded(data, device, source_shape, np.float16, seed=1), Embedded(data, device, shape)
    assert target.array.copy_from(source.host if from_host else source.array) is target.array
    target.host[...] = source.host
    assert_same(target.whole, target.host_whole)


@pytest.mark.parametrize("on_device", [False, True])
def test_assignment_drops_leading_axes_of_one_as_numpy_does(device, on_device):
    array, row = vg.zeros((2, 3), device=device), small_integers((1, 1, 3))
    array[1] = vg.asarray(row, device=device) if on_device else row
    assert_same(array, np.vstack([np.zeros(3, np.float32), row[0]]))


@pytest.mark.parametrize(
    ("target", "source"),
    [
        (lambda a: a[1:], lambda a: a[:-1]),
        (lambda a: a[:, :-1], lambda a: a[:, 1:]),
        (lambda a: a, lambda a: a[::-1, ::-1]),
        (lambda a: a, lambda a: a.T),
        (lambda a: a, lambda a: a[:, 7]),
        (lambda a: a, lambda a: a),
        (lambda a: a[::2], lambda a: a[1::2]),
    ],
)
def test_overlapping_copies_read_the_old_values(device, target, source):
    host = np.arange(200 * 200, dtype=np.float32).reshape(200, 200)
    array = vg.asarray(host, device=device)
    target(array).copy_from(source(array))
    target(host)[...] = source(host).copy()
    assert_same(array, host)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([[1.5, 2], [3, 4]], np.array([[1.5, 2], [3, 4]], np.float32)),
        ([1, -(2**31)], np.array([1, -(2**31)], np.int32)),
        ([], np.zeros(0, np.float32)),
        (2.5, np.float32(2.5)),
        (True, np.True_),
        (np.arange(3, dtype=">f4"), np.arange(3, dtype=np.float32)),
        (np.arange(3, dtype=np.uint16), np.arange(3, dtype=np.int32)),
        (np.broadcast_to(np.float16(3), (2, 5)), np.full((2, 5), 3, np.float16)),
    ],
)
def test_asarray_takes_what_numpy_takes(device, value, expected):
    assert_same(vg.asarray(value, device=device), expected)


def test_asarray_takes_a_snapshot_of_host_data_and_passes_arrays_through(device):
    host = np.ones(5, np.float32)
    array = vg.asarray(host, device=device)
    host[:] = 2
    assert_same(array, host / 2)
    assert vg.asarray(array) is vg.asarray(array, np.float32) is array
    assert_same(vg.asarray(array, np.float16), np.ones(5, np.float16))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), 7])
def test_zeros_clears_reused_memory(device, dtype, shape):
    vg.asarray(np.ones(shape, dtype), device=device)
    assert_same(vg.zeros(shape, dtype, device=device), np.zeros(shape, dtype))


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype is not ml_dtypes.bfloat16])
def test_dlpack_goes_both_ways(device, dtype):
    host = small_integers((4, 6), dtype)[::-1, 1::2]
    array = vg.asarray(Foreign(host), device=device)
    assert_same(array, host)
    assert_same(np.from_dlpack(array.T), host.T)


def test_exports_that_cannot_be_made_say_what_to_do(device):
    array = vg.zeros(3, device=device)
    with pytest.raises(BufferError, match="only get a copy"):
        array.__dlpack__(copy=False)
    with pytest.raises(ValueError, match="only get a copy"):
        array.__array__(copy=False)
    with pytest.raises(BufferError, match=r"bfloat16.*astype"):
        np.from_dlpack(array.astype(ml_dtypes.bfloat16))
    with pytest.raises(TypeError, match=r"pickle \.numpy"):
        pickle.dumps(array)


def test_an_array_is_a_sequence_with_a_useful_repr(device):
    host = small_integers((3, 2), np.float16)
    array = vg.asarray(host, device=device)
    assert len(array) == 3
    assert_same(np.stack([row.numpy() for row in array]), host)
    assert repr(array) == f"Array(float16, shape=(3, 2), device={device.caps.name!r})"


def test_transfers_longer_than_the_staging_ring():
    host = np.arange(100_001, dtype=np.int32)
    with vg.Device(limits={"max_allocation_size": 400_004}) as device:
        arrays = [vg.asarray(host + i, device=device) for i in range(5)]
        for i, array in enumerate(arrays):
            assert_same(array, host + i)


def test_floats_become_integers_by_one_rule_on_the_host_and_the_device(device):
    floats = np.float32([3e10, -3e10, np.inf, -np.inf, np.nan, 2.9, -2.9, 2147483520, 2**31, -(2**31)])
    most, least = 2**31 - 1, -(2**31)
    expected = np.int32([most, least, most, least, 0, 2, -2, 2147483520, most, least])
    assert_same(vg.asarray(floats, np.int32), expected)
    assert_same(vg.asarray(floats).astype(np.int32), expected)
    assert_same(vg.zeros(10, np.int32).copy_from(floats.astype(np.float64)), expected)


def test_an_empty_list_of_ids_is_no_rows(device):
    assert vg.embedding(np.ones((4, 8), np.float32), []).shape == (0, 8)
    assert vg.rope(np.ones((0, 8), np.float32), []).shape == (0, 8)
