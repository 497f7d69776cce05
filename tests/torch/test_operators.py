"""A seeded part of PyTorch's operator suite. scripts/torch-operators runs all of it."""

from random import Random

import pytest

from tests.torch import operator_suite

COUNTS = {"float32": 28, "float16": 6, "int64": 6}
CASES = [
    (name, dtype)
    for dtype, count in COUNTS.items()
    for name in Random(0).sample(sorted(operator_suite.names_for(operator_suite.DTYPES[dtype])), count)
    if not name.startswith("jiterator")  # it compiles CUDA source, so the CPU cannot be its oracle
]


@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_an_operator_gives_the_cpus_values_and_gradients(name, dtype):
    outcome = operator_suite.run_entry(name, operator_suite.DTYPES[dtype], 2)
    if outcome.verdict in ("refused", "no samples"):
        pytest.skip(outcome.detail)
    assert outcome.verdict in ("native", "fallback"), outcome.cpu_errors


def test_an_error_on_the_cpu_is_neither_a_pass_nor_a_refusal(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("no oracle")

    monkeypatch.setattr(operator_suite.ENTRIES["isnan"], "op", broken)
    outcome = operator_suite.run_entry("isnan", operator_suite.DTYPES["float32"], 1)
    assert (outcome.verdict, outcome.compared) == ("cpu error", 0)
    assert outcome.cpu_errors == ["with_gradients: RuntimeError('no oracle')"] * 2
