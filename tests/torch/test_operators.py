"""A seeded part of PyTorch's operator suite. scripts/torch-operators runs all of it."""

from random import Random

import pytest

from tests.torch import operator_suite

COUNTS = {"float32": 28, "float16": 6, "int64": 6}
CASES = [
    (name, dtype)
    for dtype, count in COUNTS.items()
    for name in Random(0).sample(sorted(operator_suite.names_for(operator_suite.DTYPES[dtype])), count)
]


@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_an_operator_gives_the_cpus_values_and_gradients(name, dtype):
    if operator_suite.run_entry(name, operator_suite.DTYPES[dtype], 2) == "refused":
        pytest.skip("it needs sparse tensors or CUDA")
