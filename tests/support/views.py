"""Hypothesis strategies for views, each applied alike to an ndarray and to an Array."""

import math

import numpy as np
from hypothesis import strategies as st

import vkgemm as vg

SIZES = st.sampled_from([2, 3, 1, 2, 3, 1, 8, 5, 2, 0])


def small_integers(shape, dtype=np.float32, seed=0):
    """Values that every type holds, and whose products and sums are exact."""
    return np.asarray(np.random.default_rng(seed).integers(-4, 5, shape)).astype(dtype)


def assert_same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))


def shapes(max_rank):
    return st.lists(SIZES, max_size=max_rank).map(tuple).filter(lambda shape: math.prod(shape) <= 4096)


@st.composite
def regroupings(draw, size):
    """A shape with `size` elements."""
    if size == 0:
        return tuple(draw(st.permutations([0, *draw(shapes(2))])))
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([factor for factor in range(1, size + 1) if size % factor == 0])))
        size //= shape[-1]
    return (*shape, draw(st.sampled_from([size, -1])))


@st.composite
def windows(draw, shape, unit=1):
    """(larger shape, axes, key), such that `larger.transpose(axes)[key]` has `shape`."""
    style = draw(st.sampled_from(["any", "whole rows", "any", "contiguous"]))
    rank, sizes, key = len(shape), [], []
    movable = {"any": rank, "whole rows": max(rank - 1, 0), "contiguous": 0}[style]
    for axis, size in enumerate(shape):
        step, before, after = 1, 0, 0
        if axis < movable:
            step, before, after = draw(st.tuples(st.sampled_from([1, 1, -1, 2, -3]), *[st.integers(0, 1)] * 2))
        elif style == "whole rows":
            before = unit * draw(st.integers(0, 1))
        span = size * abs(step)
        sizes.append(before + span + after)
        forwards = slice(before, before + span, abs(step))
        key.append(forwards if step > 0 or not size else slice(before + span - 1, before - 1 if before else None, step))
    axes = (*draw(st.permutations(range(movable))), *range(movable, rank))
    return tuple(sizes[axes.index(axis)] for axis in range(rank)), axes, (*key, ...)


class Embedded:
    """A view of `shape` inside a larger array, on the host and on the device."""

    def __init__(self, data, device, shape, dtype=np.float32, seed=0):
        larger, axes, key = data.draw(windows(shape, unit=8))
        self.host_whole = small_integers(larger, dtype, seed)
        self.whole = vg.asarray(self.host_whole, device=device)
        self.host, self.array = self.host_whole.transpose(axes)[key], self.whole.transpose(axes)[key]
        assert self.host.shape == self.array.shape == shape
