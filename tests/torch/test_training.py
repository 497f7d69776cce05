"""The backward passes that are written by hand, and the optimizer."""

import copy
import gc

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.support.beside_cpu import assert_close, assert_like_cpu, learnable, moved, with_gradients
from vkgemm._oracle import tolerances
from vkgemm._plan.paths import path_rejection


def dispatches(device, function):
    with device.profile() as profile:
        function()
    return [each.kernel for each in profile.events]


@pytest.mark.parametrize("kind", ["causal", "mask", "learned mask"])
def test_attention_with_grouped_heads(device, kind):
    def attend(q, k, v, mask):
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)

    mask = {"causal": None, "mask": torch.rand(2, 1, 5, 7) < 0.7, "learned mask": learnable(5, 7)}[kind]
    args = (learnable(2, 5, 4, 8), learnable(2, 7, 2, 8), learnable(2, 7, 2, 8), mask)
    assert_like_cpu(with_gradients(attend), *args)
    ours = moved(args)
    assert any("attention" in each for each in dispatches(device, lambda: attend(*ours))) == (kind != "learned mask")


def test_a_second_derivative_of_attention_needs_the_math_backend():
    def penalty(x):
        (gradient,) = torch.autograd.grad(functional.scaled_dot_product_attention(x, x, x).sum(), x, create_graph=True)
        return gradient.square()

    x = learnable(1, 1, 3, 8)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        with_gradients(penalty)(moved(x))
    with sdpa_kernel(SDPBackend.MATH):
        assert_like_cpu(with_gradients(penalty), x, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy_with_ignored_rows_and_huge_logits(monkeypatch, reduction):
    monkeypatch.setattr("vkgemm.torch._fused.cross_entropy.MOST_EXPONENTIALS", 20)
    logits = (torch.randn(5, 9) + torch.tensor([0, 1e4, -1e4, 0, 0])[:, None]).requires_grad_()
    logits.data[0, 3] = -torch.inf
    loss = with_gradients(lambda x, target: functional.cross_entropy(x, target, reduction=reduction))
    assert_like_cpu(loss, logits, torch.tensor([1, 8, 0, -100, 4]))


def test_the_gradient_of_silu_is_one_kernel(device):
    assert_like_cpu(with_gradients(functional.silu), learnable(3, 40))
    gradient, x = moved((torch.randn(3, 40), torch.randn(3, 40)))
    assert len(dispatches(device, lambda: torch.ops.aten.silu_backward(gradient, x))) == 1


def test_cross_entropy_keeps_no_copy_of_the_logits():
    logits, target = moved((learnable(64, 4096), torch.randint(4096, (64,))))
    gc.collect()
    before = torch.vk.memory_allocated()
    loss = functional.cross_entropy(logits, target)
    assert torch.vk.memory_allocated() - before < logits.nbytes / 10
    assert loss.requires_grad


@pytest.mark.parametrize("seed", range(3))
def test_repeated_indices_all_add(seed):
    torch.manual_seed(seed)
    ids, table = torch.randint(6, (3, 11)), learnable(7, 4)
    assert_like_cpu(with_gradients(lambda table, ids: functional.embedding(ids, table, padding_idx=2)), table, ids)
    assert_like_cpu(with_gradients(lambda table, ids: table.T[:, ids - 6]), table, ids)
    whole = torch.randint(2**60, (3, 11)) // 16
    assert_like_cpu(lambda x, ids: x.T.scatter_add_(0, ids.T, x.T.clone()), whole, ids, rtol=0, atol=0)


@pytest.mark.parametrize("count", [1, 2, 4, 5, 13, 16, 17, 64, 200])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_row_gets_each_of_its_addends_once_and_no_others(count, rows):
    ids, addends = torch.arange(count) * 7 % rows, torch.arange(count * 4.0).view(count, 4)
    addends[-1, 0] = torch.inf
    assert_like_cpu(lambda x, *given: x.index_add(0, *given), torch.ones(rows, 4), ids, addends, rtol=0, atol=0)


@pytest.mark.parametrize("convolve", [functional.conv2d, functional.conv_transpose2d])
def test_convolution_with_groups_strides_and_gaps(convolve):
    def layer(x, w, bias):
        return convolve(x, w, bias, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2)

    assert_like_cpu(with_gradients(layer), learnable(2, 4, 7, 6), learnable(4, 2, 3, 2), learnable(4))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers(kind):
    cpu, x = kind(4, 4), learnable(3, 2, 4)
    layers = {"cpu": cpu, "vk": copy.deepcopy(cpu).to("vk")}
    assert_like_cpu(with_gradients(lambda x: layers[x.device.type](x)[0]), x)


def network():
    layers = torch.nn.Embedding(11, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 16), torch.nn.GELU()
    return torch.nn.Sequential(*layers, torch.nn.RMSNorm(16), torch.nn.Linear(16, 11))


def train(model, steps, **options):
    ids = torch.arange(20, device=next(model.parameters()).device) % 11
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, **options)
    for _ in range(steps):
        optimizer.zero_grad()
        functional.cross_entropy(model(ids), ids.flip(0)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"fused": True, "maximize": True}])
def test_adamw_trains_as_on_the_cpu(device, options):
    cpu = network()
    ours = copy.deepcopy(cpu).to("vk")
    assert_close(train(ours, 3, **options), train(cpu, 3, **options), rtol=1e-3, atol=1e-4)
    assert ("adamw" in dispatches(device, lambda: train(ours, 1, **options))) == ("fused" in options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fused_adamw_takes_sixteen_bit_parameters(dtype):
    def step(x):
        x.grad = x.detach().cos()
        optimizer = torch.optim.AdamW([x], lr=0.25, fused=True)
        optimizer.step()
        return optimizer.state[x]["exp_avg"]

    assert_like_cpu(step, torch.randn(33).to(dtype).requires_grad_(), rtol=2 * torch.finfo(dtype).eps, atol=1e-3)


@pytest.mark.falls_back  # the scaler works on its one number in float64
@pytest.mark.filterwarnings("ignore:vkgemm. .* ran on the CPU")
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_step_that_overflowed(fused):
    def steps(x):
        optimizer, scaler = torch.optim.AdamW([x], lr=0.1, fused=fused), torch.amp.GradScaler(x.device.type)
        for factor in (1, torch.inf, 2):
            optimizer.zero_grad()
            scaler.scale((x * factor).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    assert_like_cpu(steps, learnable(5))


@pytest.mark.parametrize("steps", [20, pytest.param(10_000, marks=pytest.mark.rare)])
def test_training_takes_no_more_memory_as_it_goes(steps):
    model, used = network().to("vk"), []
    for count in (3, steps):
        train(model, count, fused=True)
        gc.collect()
        used.append((torch.vk.memory_allocated(), torch.vk.memory_reserved()))
    assert used[0] == used[1]


@pytest.mark.parametrize("learned", ["xwb", "x", "w", "b"])
def test_a_linear_layer_has_true_derivatives_of_the_first_and_second_order(learned):
    def loss(*args):
        return functional.linear(*args).sin()

    def penalty(*args):
        return torch.autograd.grad(loss(*args).sum(), args["xwb".index(learned[0])], create_graph=True)[0]

    shapes = {"x": (2, 3, 8), "w": (5, 8), "b": (5,)}
    for function in (loss, loss, penalty):  # the second is served by the dispatch cache
        args = [torch.randn(shape, requires_grad=name in learned) for name, shape in shapes.items()]
        assert_like_cpu(with_gradients(function), *args)


def test_autograd_notices_an_addition_to_many_tensors():
    for _ in range(3):
        x = torch.ones(3, device="vk", requires_grad=True)
        y = x.exp()
        with torch.no_grad():
            torch._foreach_add_([y], 1)
        assert_close(y, torch.ones(3).exp() + 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.thorough
def test_attention_in_float16_takes_the_fused_backward_pass(device):
    q, k, v = (learnable(2, 20, heads, 8) for heads in (4, 2, 2))
    ours = [each.detach().half().to("vk").requires_grad_() for each in (q, k, v)]

    def step(*args):
        heads_first = (each.transpose(1, 2) for each in args)
        functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).square().sum().backward()

    step(q, k, v)
    assert ("attention_backward" in dispatches(device, lambda: step(*ours))) == bool(device.caps.matrix_shapes)
    for found, exact in zip(ours, (q, k, v), strict=True):
        assert (found.grad.cpu() - exact.grad).norm() < tolerances.ATTENTION * exact.grad.norm()


@pytest.mark.parametrize("way", ["reentrant", "plain", "compiled"])
def test_checkpointing_draws_the_same_numbers_again(way):
    def layer(x, w):
        h = functional.dropout(x @ w, 0.5).sin()
        return (h + torch.rand(h.shape, device=h.device)).square()

    def two_layers(run, x, w):
        return run(layer, functional.dropout(run(layer, x, w), 0.3), w).sum()

    def gradients(run):
        torch.manual_seed(1)
        torch.compiler.reset()
        x, w = moved((learnable(6, 8), learnable(8, 8)))
        loss = torch.compile(two_layers, backend="vkgemm", fullgraph=True, disable=way != "compiled")(run, x, w)
        loss.backward()
        return loss, x.grad, w.grad, torch.vk.get_rng_state()

    expected = gradients(lambda function, *args: function(*args))
    assert_close(
        gradients(lambda function, *args: checkpoint(function, *args, use_reentrant=way == "reentrant")), expected
    )


@pytest.mark.parametrize("p", [0, 0.25])
def test_attention_with_dropout_and_a_learned_bias_stores_no_scores(p, device):
    if reason := path_rejection("coopmat", device.caps):
        pytest.skip(reason)
    q, k, bias = (torch.randn(shape).half().requires_grad_() for shape in ((2, 3, 40, 16), (2, 3, 24, 16), (3, 40, 24)))
    identity = torch.eye(24).expand(2, 3, 24, 24).half().requires_grad_()  # so that y shows which weights were kept
    with device.profile() as profile:
        attend = with_gradients(lambda *given: functional.scaled_dot_product_attention(*given, dropout_p=p))
        y, gradients = attend(*moved((q, k, identity, bias)))
    assert not any(each.kernel == "softmax" for each in profile.events)
    kept = y.cpu() != 0
    assert abs(kept.float().mean() - (1 - p)) < 0.03
    steps = with_gradients(lambda q, k, v, bias: ((q @ k.mT / 4 + bias).softmax(-1) * kept / (1 - p)) @ v)
    expected, expected_gradients = steps(*(each.detach().float().requires_grad_() for each in (q, k, identity, bias)))
    for found, exact in zip((y, *gradients), (expected, *expected_gradients), strict=True):
        assert (found.cpu() - exact).norm() < 5e-3 * exact.norm()
