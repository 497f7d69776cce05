import numpy as np
import pytest

import vkgemm as vg
from tests.support.views import assert_same
from vkgemm._weights.samples import random_weights


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("format", ["Q4_K", "Q8_0", "INT4_G128", "INT2_ROW", "BF16"])
def test_joined_weights_decode_to_their_parts(format, batch):
    parts = [random_weights(format, (*batch, rows, 256), seed=rows) for rows in (5, 1, 16)]
    joined = vg.concatenate(parts)
    assert type(joined) is type(parts[0])
    assert joined.nbytes == sum(part.nbytes for part in parts)
    assert_same(vg.dequantize(joined), np.concatenate([vg.dequantize(part) for part in parts], axis=-2))


def test_biases_join_along_their_one_axis():
    assert vg.concatenate([np.ones(2), np.zeros(1)]).tolist() == [1, 1, 0]
