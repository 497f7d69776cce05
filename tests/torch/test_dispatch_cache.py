"""A call like an earlier one repeats its dispatches, and must still give its own result."""

import contextlib
import gc
from functools import partial
from random import Random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import vkgemm as vg
import vkgemm.torch
from tests.support.beside_cpu import assert_close, assert_like_cpu, learnable
from vkgemm._engine import launch
from vkgemm._plan.selection import ANY_SIZE
from vkgemm.torch._dispatch import dispatch_cache


@pytest.fixture
def planned(monkeypatch):
    """The requests that reach the engine, as those of a cached call do not."""
    requests, prepare = [], launch.prepare
    monkeypatch.setattr(dispatch_cache, "_entries", {})
    monkeypatch.setattr(launch, "prepare", lambda device, request: requests.append(request) or prepare(device, request))
    return requests


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def test_a_repeated_call_sees_all_that_differs_from_the_last():
    def calls(x):
        results = [1 / (x[:4] * zero) for zero in (0.0, -0.0)]
        results += [x[first : first + 4] + x[8:12].clone() for first in (0, 0, 1, 4)]
        results += [(x > 0) + one for one in (True, 1, 1.0)]
        results += [x[:4] * torch.tensor(factor) for factor in (2.0, 3.0)]
        results += [x[:4] - x[:4], x[:4] - x[4:8].clone(), x[:4] - x[4:8]]
        return results

    assert_like_cpu(calls, torch.randn(12))
    x = torch.arange(4100.0, device="vk")
    x[4:].add_(torch.zeros(4096, device="vk"))
    x[4:].add_(x[:-4])  # the CPU refuses the overlap
    assert x[4:].tolist() == [2.0 * each + 4 for each in range(4096)]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: torch.cat([a, b, c], -1).mean(-1),
        lambda a, b, c: F.layer_norm(a @ b.mT, (4,)).softmax(0),
        lambda a, b, c: F.avg_pool2d(a * b + c, 2),
        attend,
    ],
)
def test_a_like_call_plans_nothing_and_computes_with_its_own_values(planned, function):
    def both(a, b, c):
        y = function(a, b, c)
        return y, torch.autograd.grad(y, a, y.detach())

    for _ in range(3):  # the first call may check a kernel, and so not be cached
        given = [learnable(1, 2, 4, 8) for _ in range(3)]
        ours = [each.detach().to("vk").requires_grad_() for each in given]
        planned.clear()
        found, count = both(*ours), len(planned)
        assert_close(found, both(*given), rtol=1e-3, atol=1e-4)
    assert count == 0


@pytest.mark.parametrize("seed", range(3))
def test_views_of_shared_and_separate_storages_in_any_order(seed):
    def calls(x, y):
        random, results = Random(seed), []
        for _ in range(60):
            a, b = (random.choice((x, y))[first : first + 8] for first in random.choices((0, 4, 8, 9), k=2))
            results += [torch.cat([a, b]), a - b, a.dot(b)]
            y[24:].copy_(a).mul_(b)
            x[random.choice((0, 4)) :][:8].copy_(y[24:].tanh())
        return results

    assert_like_cpu(calls, torch.randn(32), torch.randn(32))


def test_an_operator_that_reads_a_views_whole_storage():
    def calls(x):
        return [x[first:][:8].as_strided_scatter(x[:2].clone(), (2,), (1,), 8) for first in (4, 4, 4, 8)]

    assert_like_cpu(calls, torch.randn(16))


def test_an_out_is_resized_each_time():
    assert_like_cpu(lambda x: [torch.add(x, x, out=x.new_empty(0)) for _ in range(3)], torch.randn(5))


def test_random_numbers_and_values_that_are_read_are_never_repeated():
    x = torch.ones(64, device="vk")
    assert len({tuple(F.dropout(x).tolist()) for _ in range(4)}) == 4
    assert_like_cpu(lambda x: [(x > limit).nonzero() for limit in (0, 0, 0, 1)], torch.randn(20))


def test_an_index_out_of_range_is_seen_in_a_like_call():
    x = torch.ones(4, device="vk")
    for _ in range(3):
        assert x[torch.tensor([3], device="vk")].item() == 1
    with pytest.raises(IndexError):
        x[torch.tensor([4], device="vk")].item()


def test_attention_follows_the_settings_of_each_call(planned, monkeypatch):
    given = [torch.randn(1, 2, 4, 8) for _ in range(3)]
    ours, paths, attention = [each.to("vk") for each in given], [], vg.attention
    monkeypatch.setattr(vg, "attention", lambda *args, **more: paths.append(more["path"]) or attention(*args, **more))
    for _ in range(3):
        attend(*ours)
    assert set(paths) == {"plain"}
    paths.clear()
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(attend(*ours), attend(*given))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert_close(attend(*ours), attend(*given), rtol=5e-3, atol=5e-3)
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    assert paths == [None]


def test_autocast_does_not_reach_into_an_operators_steps(planned):
    def gradients(x, w, scope):
        y = F.conv1d(x, w)
        with scope:
            return torch.autograd.grad(y, (x, w), y.detach())

    for scope in (torch.autocast("vk"), contextlib.nullcontext()):
        assert_like_cpu(partial(gradients, scope=scope), learnable(1, 3, 8), learnable(2, 3, 3))


@torch.no_grad()
def test_a_tracer_sees_the_steps_of_a_layer():
    def layers(x, w):
        return attend(*[F.layer_norm(F.linear(x, w), (8,))] * 3)

    x, w = torch.randn(1, 2, 4, 8), torch.randn(8, 8)
    graph = make_fx(layers)(x.to("vk"), w.to("vk"))
    assert_close(graph(-x.to("vk"), w.to("vk")), layers(-x, w))


def test_neither_a_stand_in_nor_a_dropped_program_is_kept(planned, device, monkeypatch):
    def counts():
        found = []
        for _ in range(3):
            planned.clear()
            x @ x
            found.append(len(planned))
        return found

    x = torch.randn(24, 24, device="vk")
    assert counts()[-1] == 0
    monkeypatch.setattr(device, "_programs", {})
    monkeypatch.setattr(device, "_repeatable", False)
    monkeypatch.setattr(device, "_poison", False)
    monkeypatch.setattr(
        device._stand_ins, "program_for", lambda _, asked: launch.prepare(device, asked._replace(restriction=ANY_SIZE))
    )
    assert all(counts())


def test_a_cached_call_frees_its_temporaries_as_it_goes(planned):
    def long_chain(x):
        for _ in range(12):
            x = x + 1
        return x

    x, peaks = torch.zeros(1 << 19, device="vk"), []
    gc.collect()
    before = torch.vk.memory_allocated()
    for _ in range(3):
        torch.vk.reset_peak_memory_stats()
        assert dispatch_cache.run_cached(long_chain, x)[0].item() == 12
        peaks.append(torch.vk.max_memory_allocated() - before)
    assert max(peaks) < 4 * x.nbytes
    assert torch.vk.memory_allocated() == before


def test_the_cache_is_bounded(planned, monkeypatch):
    monkeypatch.setattr(dispatch_cache, "MOST_STEPS", 20)
    assert_like_cpu(lambda x: [x + number / 7 for number in range(50)], torch.randn(3))
    assert 0 < len(dispatch_cache._entries) <= 11
