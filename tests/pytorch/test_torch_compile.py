"""`torch.compile(backend="vkgemm")`: the CPU's results, from fewer dispatches and one submission."""

import copy
import gc

import pytest
import torch
from beside_cpu import assert_close, assert_like_cpu, learnable, moved, with_gradients
from torch.nn import functional

import vkgemm as vg


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], vg.Graph.replay
    monkeypatch.setattr(vg.Graph, "replay", lambda graph: (graphs.append(id(graph)), replay(graph)))
    return graphs


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="vkgemm", fullgraph=True, **options)


def dispatch_count(device, function, *args):
    with device.profile() as profile:
        function(*args)
    return len(profile.events)


def test_a_chain_of_mixed_types_is_one_dispatch(device):
    def chain(x, y, n):
        return torch.where(n > 1, (x.float() * 2 + y).tanh(), y) * n

    args = torch.randn(4, 8).half().T, torch.randn(4), torch.arange(8)[:, None]
    assert_close(compiled(chain)(*moved(args)), chain(*args))
    assert dispatch_count(device, compiled(chain), *moved(args)) == 1


def test_bias_activation_and_residual_join_the_product(device):
    def layer(x, w, bias):
        return x + functional.gelu(functional.linear(x, w, bias))

    args = torch.randn(2, 3, 16), torch.randn(16, 16), torch.randn(16)
    ours = moved(args)
    assert_close(compiled(layer)(*ours), layer(*args))
    assert dispatch_count(device, compiled(layer), *ours) == dispatch_count(device, functional.linear, *ours)


@torch.no_grad()
def test_replays_see_new_inputs_and_weights_and_leave_old_results_alone(replays):
    cpu = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.Linear(6, 3)).eval()
    ours = copy.deepcopy(cpu).to("vk")
    fast, found, expected = compiled(ours), [], []
    for step in range(8):
        x = torch.randn(2, 4, 8)
        for model in (cpu, ours):
            model[2].weight.mul_(1.1)
            if step == 4:
                model[2].bias.data = model[2].bias + 1
        found.append(fast(x.to("vk")))
        expected.append(cpu(x))
    assert_close(found, expected)
    assert len(replays) == 6  # all but the first call, and the one that met the new bias


def test_a_cache_is_written_in_place_and_outputs_keep_their_sharing(replays):
    def step(cache, place, x):
        cache.index_copy_(0, place, x)
        place.add_(1)
        y = cache.sum(0) * 2
        return y, y[1:], x.T

    fast, cpu = compiled(step), (torch.zeros(4, 3), torch.tensor([0]))
    ours = moved(cpu)
    for _ in range(4):
        x = torch.randn(2, 3)
        given = x.to("vk")[1:]
        found = fast(*ours, given)
        assert_close((found, ours), (step(*cpu, x[1:]), cpu))
    assert len(replays) == 3
    assert (found[1].data_ptr(), found[2].data_ptr()) == (found[0].data_ptr() + 4, given.data_ptr())
    with pytest.raises(IndexError, match="out of range"):
        fast(*ours, given)[0].cpu()


def test_new_lengths_need_no_new_trace():
    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True).relu() * x.shape[2]

    fast = compiled(attend)
    for length in (3, 4, 9, 9, 5, 9):
        x = torch.randn(1, 2, length, 8)
        with torch.compiler.set_stance("fail_on_recompile" if length > 4 else "default"):
            assert_close(fast(x.to("vk")), attend(x))


def test_a_training_graph_gives_the_cpus_gradients():
    def loss(x, w, ids):
        h = functional.layer_norm(functional.silu(x[ids] @ w), (8,))[None, None]
        return functional.cross_entropy(functional.scaled_dot_product_attention(h, h, h)[0, 0] + h[0, 0], ids)

    args = learnable(6, 8), learnable(8, 8), torch.tensor([1, 5, 1, 0])
    assert_close(with_gradients(compiled(loss))(*moved(args)), with_gradients(loss)(*args))


@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore:vkgemm. lgamma ran on the CPU")
def test_what_cannot_be_replayed_still_runs(replays):
    draw, x = compiled(lambda x: torch.rand_like(x) + x), torch.zeros(8, device="vk")
    assert len({tuple(draw(x).tolist()) for _ in range(3)}) == 3
    fast = compiled(lambda x: (x + 1).lgamma() * 2)
    for _ in range(3):
        assert_like_cpu(lambda x: fast(x) if x.is_vk else (x + 1).lgamma() * 2, torch.rand(4))
    assert not replays


def test_a_recording_lets_go_of_weights_that_are_dropped():
    fast, x = compiled(lambda x, w: (x * w).sum()), torch.ones(1, device="vk")
    gc.collect()
    before, w = torch.vk.memory_allocated(), torch.ones(1 << 20, device="vk")
    assert [fast(x, w).item() for _ in range(3)] == [1 << 20] * 3
    del w
    gc.collect()
    assert torch.vk.memory_allocated() - before < 1 << 20
