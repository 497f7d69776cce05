"""A call that the device cannot compute runs on the CPU, with a reason. A mistake gets PyTorch's own error."""

import functools
import inspect
from collections import Counter

import pytest
import torch

import vkgemm.torch
from tests.support.beside_cpu import assert_like_cpu
from vkgemm.torch import _compat, _ops
from vkgemm.torch._dispatch.registry import run_steps
from vkgemm.torch._dispatch.signatures import Signature
from vkgemm.torch._ops.indexing import with_integer_indices
from vkgemm.torch._ops.memory import MEMORY

pytestmark = [pytest.mark.falls_back, pytest.mark.filterwarnings("ignore:vkgemm. .* ran on the CPU")]


@pytest.fixture
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("float64_by_default")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_integers_give_float64_where_that_is_the_default(is_compiled):
    def calls(n):
        large = n + 2**40
        return n / 3, n.sqrt(), n * 0.1, (large > 2**40 + 2.5) & (n > 0), torch.where(n > 1, n, 0.5), n.sigmoid()

    torch.compiler.reset()
    fast = torch.compile(calls, backend="vkgemm", disable=not is_compiled)
    assert_like_cpu(lambda n: fast(n) if n.is_vk else calls(n), torch.arange(5), rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("reason", "call", "x"),
    [
        ("does not compute in torch.float64", lambda x: x + 1, torch.ones(2, dtype=torch.float64)),
        ("-1 is outside torch.uint8", lambda x: x + -1, torch.ones(2, dtype=torch.uint8)),
        ("only in floats", lambda x: x @ x, torch.eye(2, dtype=torch.int64)),
        ("no kernel for it in torch.bool", torch.sign, torch.tensor([True, False])),
        ("no kernel for it", torch.lgamma, torch.ones(2)),
    ],
)
def test_the_warning_gives_the_reason(monkeypatch, reason, call, x):
    monkeypatch.setattr("vkgemm.torch._dispatch.fallback._counts", Counter())
    with pytest.warns(RuntimeWarning, match=reason):
        assert_like_cpu(call, x)


@pytest.mark.parametrize("kind", [TypeError, ValueError, AttributeError])
def test_a_fault_in_a_kernel_is_not_taken_for_a_refusal(monkeypatch, kind):
    def broken(*args, **kwargs):
        raise kind("a fault")

    x, before = torch.ones(2, 23, device="vk"), vkgemm.torch.fallbacks()
    monkeypatch.setattr(vkgemm, "linear", broken)
    monkeypatch.setattr(vkgemm, "atan2", broken)
    for call in (torch.nn.functional.linear, torch.atan2):
        with pytest.raises(kind, match="a fault"):
            call(x, x)
    assert vkgemm.torch.fallbacks() == before


def test_each_row_takes_the_arguments_of_every_overload_that_it_serves():
    """Otherwise a rare overload, such as `round.decimals`, would end in a `TypeError`."""
    misfits = []
    for op in _compat.backend_operators(_ops.is_in_a_table):
        way = _ops._way_of(signature := Signature(op))
        way = way or ((steps := _compat.decomposition_of(op)) and functools.partial(run_steps, steps))
        if way and signature.name not in MEMORY:
            row = (way.args[0] if way.func is with_integer_indices else way).args[0]
            passed = [each for each in op._schema.arguments if not each.is_out or way.func is run_steps]
            named = {each.name: None for each in passed if each.kwarg_only}
            try:
                inspect.signature(getattr(row, "function", row)).bind(*[None] * (len(passed) - len(named)), **named)
            except TypeError:
                misfits.append(signature.name)
    assert misfits == []
