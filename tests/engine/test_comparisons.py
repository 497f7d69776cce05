"""Python's operators on arrays and weights give NumPy's answers, or an error."""

import operator

import numpy as np
import pytest

import vkgemm as vg
from tests.support.views import assert_same

OPERATORS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
X = np.float32([[1, 2, np.nan], [0.1, 5, -np.inf]])


@pytest.mark.parametrize("compare", OPERATORS)
@pytest.mark.parametrize("other", [2, 0.1, np.float32(5), [1, 5, 0], X[::-1]], ids=repr)
def test_comparisons_are_numpys(device, compare, other):
    x = vg.asarray(X)
    assert_same(compare(x, other), compare(X, other))
    assert_same(compare(other, x), compare(other, X))
    assert_same(compare(x, vg.asarray(other)), compare(X, np.float32(other)))


def test_one_element_has_a_truth_value(device):
    five = vg.asarray([5])
    assert (bool(five[0] == 5), bool(five[0] != 5), 5 in five, 6 in five) == (True, False, True, False)
    assert five[0] in five
    with pytest.raises(ValueError, match="ambiguous"):
        bool(vg.asarray(X) == X)


def test_arrays_and_weights_are_keys_by_identity_and_differ_from_other_things(device):
    for make in (lambda: vg.asarray(X), lambda: vg.quantize(np.ones((2, 32)), "Q8_0")):
        one, other = make(), make()
        assert {one: 1, other: 2}[one] == 1
        assert (operator.eq(one, None), one != "text") == (False, True)


def test_weights_are_equal_by_value():
    values = np.arange(128.0).reshape(2, 64)
    w = vg.quantize(values, "Q8_0")
    assert (w == vg.quantize(values, "Q8_0"), w[1] in w) == (True, True)
    assert all(w != other for other in (w.T, w[:1], vg.quantize(-values, "Q8_0"), vg.quantize(values, "Q4_0")))
    for mistake in (lambda: w == 0, lambda: 0 in w, lambda: w != values):
        with pytest.raises(TypeError, match="dequantize"):
            mistake()
