"""`torch.compile(backend="vkgemm")`: the CPU's results, from fewer dispatches and one submission."""

import copy
import gc
from random import Random

import pytest
import safetensors.torch
import torch
from torch.nn import functional

import vkgemm as vg
import vkgemm.torch
from tests.support.beside_cpu import assert_close, assert_like_cpu, learnable, moved, with_gradients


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


def normed(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


def norm_and_then_gate(x, gate, weight):
    return weight * normed(x) * functional.silu(gate)


def gate_and_then_norm_of_groups(x, gate, weight):
    return weight * normed((x * functional.silu(gate)).view(2, 3, 4, 8)).view(x.shape)


@pytest.mark.thorough
@pytest.mark.parametrize("layer", [norm_and_then_gate, gate_and_then_norm_of_groups])
def test_a_gated_norm_is_one_dispatch(device, layer):
    args = torch.randn(2, 3, 32), torch.randn(2, 3, 32), torch.randn(32)
    ours = compiled(layer)
    assert_close(ours(*moved(args)), layer(*args))
    assert dispatch_count(device, compiled(layer), *moved(args)) == 1
    args = args[0], args[1][:, :1], args[2]  # a gate that broadcasts is left in steps
    assert_close(ours(*moved(args)), layer(*args))


def test_bias_activation_and_residual_join_the_product(device):
    def layer(x, w, bias):
        return x + functional.gelu(functional.linear(x, w, bias))

    args = torch.randn(2, 3, 16), torch.randn(16, 16), torch.randn(16)
    ours = moved(args)
    assert_close(compiled(layer)(*ours), layer(*args))
    assert dispatch_count(device, compiled(layer), *ours) == dispatch_count(device, functional.linear, *ours)


class Block(torch.nn.Module):
    """A Llama layer, written out as transformers writes it."""

    def __init__(self, bias=False):
        super().__init__()
        sizes = {"q": (32, 32), "k": (32, 16), "v": (32, 16), "o": (32, 32), "gate": (32, 48), "up": (32, 48)}
        for name, size in {**sizes, "down": (48, 32)}.items():
            self.add_module(name, torch.nn.Linear(*size, bias))
        self.gains = torch.nn.Parameter(torch.rand(2, 32) + 0.5)

    def forward(self, x, cos, sin):
        def norm(x, gain):
            wide = x.float()
            return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

        def rope(x):
            return x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin

        def repeat(x):
            return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)

        h = norm(x, self.gains[0])
        q, k, v = (each(h).unflatten(-1, (-1, 8)).transpose(1, 2) for each in (self.q, self.k, self.v))
        h = functional.scaled_dot_product_attention(rope(q), repeat(rope(k)), repeat(v), is_causal=True)
        x = x + self.o(h.transpose(1, 2).flatten(2))
        h = norm(x, self.gains[1])
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


def block_inputs(length):
    return torch.randn(2, length, 32), torch.randn(length, 8), torch.randn(length, 8)


@torch.no_grad()
@pytest.mark.parametrize("bias", [False, True])
def test_a_llama_layer_has_four_products_and_copies_nothing(device, monkeypatch, bias):
    cpu, calls = Block(bias), []
    ours = copy.deepcopy(cpu).to("vk")
    fast, linear = compiled(ours), vg.linear

    def noted(*args, accumulate, **options):
        assert accumulate == "float32"
        calls.append({name for name, each in options.items() if each is not None and (name != "norm_eps" or each)})
        return linear(*args, **options)

    monkeypatch.setattr(vg, "linear", noted)
    for length in (3, 4, 4):
        args = block_inputs(length)
        assert_close(fast(*moved(args)), cpu(*args))
    norm = {"norm", "norm_eps"}
    # The last call repeats the dispatches of the one before.
    assert [each - {"out_dtype", "out", "gate_activation"} for each in calls] == [
        norm,
        {"residual"},
        norm,
        {"gate", "residual"},
    ] * 2
    args = moved(block_inputs(5))
    with device.profile() as profile:
        fast(*args)
    assert [each.kernel[:5] for each in profile.events if each.kernel.startswith(("chain", "copy"))] == ["chain"] * 2


@torch.no_grad()
def test_joined_weights_keep_one_copy_and_still_behave_as_separate_tensors(device):
    def both(x, a, b):
        return functional.linear(x, a).flatten() * functional.linear(x, b).flatten()

    x, cpu = torch.randn(3, 256), [torch.randn(256, 256) / 16 for _ in range(4)]
    a, b, c, d = (torch.nn.Parameter(each.to("vk")) for each in cpu)
    fast, row, lent = compiled(both), b[1], vkgemm.torch.as_array(c)
    gc.collect()
    before = torch.vk.memory_allocated()
    for weights, places in (((a, b), (0, 1)), ((c, d), (2, 3)), ((b, a), (1, 0))):
        for _ in range(3):
            assert_close(fast(x.to("vk"), *weights), both(x, *(cpu[each] for each in places)))
            row.mul_(2), cpu[1][1].mul_(2)
            lent[0] += 0.25
            cpu[2][0] += 0.25
    assert vkgemm.torch.as_array(a)._buffer is vkgemm.torch.as_array(b)._buffer
    assert torch.vk.memory_allocated() - before < a.nbytes
    assert_close(safetensors.torch.load(safetensors.torch.save({"a": a, "b": b})), {"a": cpu[0], "b": cpu[1]})


def half_turn(x, cut=4):
    return torch.cat((-x[..., cut:], x[..., :cut]), -1)


def inverse_rms(x, axis=-1):
    return torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 1e-3)


def route(logits, **options):
    top, ids = logits.topk(3, **options)
    return top.softmax(-1), ids


def turn_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def route_by_shares(logits):
    top, ids = logits.softmax(-1).topk(3)
    return top / top.sum(-1, keepdim=True), ids.int() + 1


def route_with_scales(logits, scales):
    weights, ids = route(logits)
    return weights * scales[ids]


@torch.no_grad()
@pytest.mark.parametrize(
    ("layer", "dispatches"),
    [
        (route, 2),
        (route_by_shares, 2),
        (lambda x: route_with_scales(x, x[0]), 1),
        (lambda x: turn_halves(x, x[0, :4], x[1, :4]), 1),
    ],
)
def test_routers_and_turned_halves_are_one_dispatch_beside_any_cast(device, layer, dispatches):
    x = torch.randn(5, 8)
    assert_close(compiled(layer)(x.to("vk")), layer(x))
    assert dispatch_count(device, compiled(layer), x.to("vk")) == dispatches


NEAR_MISSES = {
    "a norm down the columns": lambda x, y, w: x * inverse_rms(x, 0) * y[0],
    "a norm of something else": lambda x, y, w: y * inverse_rms(x) * y[0],
    "a norm with a gain for each element": lambda x, y, w: x * inverse_rms(x) * y,
    "a norm that is cut to integers": lambda x, y, w: (x * inverse_rms(x)).int() * y[0],
    "a norm of half of each row": lambda x, y, w: ((h := x.view(16, 4)) * inverse_rms(h) * y[0, :4]).view(8, 8) @ w,
    "unequal halves": lambda x, y, w: x * y + half_turn(x, 3) * w,
    "halves of something else": lambda x, y, w: x * y + half_turn(y) * w,
    "a rotation that broadcasts": lambda x, y, w: x[0] * y + half_turn(x[0]) * w,
    "a gate that broadcasts": lambda x, y, w: (functional.silu(x[:1]) * y) @ w,
    "a residual that is scaled": lambda x, y, w: torch.add(x @ w, y, alpha=2),
    "a product that is its own residual": lambda x, y, w: (h := x @ w) + h,
    "a router of the smallest": lambda x, y, w: route(x, largest=False),
    "a router down the columns": lambda x, y, w: route(x, dim=0),
    "a router whose shares are not summed to one": lambda x, y, w: x.softmax(-1).topk(3)[:],
    "a router that is summed over all": lambda x, y, w: ((top := x.softmax(-1).topk(3))[0] / top[0].sum(), top[1]),
    "a router with more scales than experts": lambda x, y, w: route_with_scales(x, y.flatten()),
    "a router with the scales of another choice": lambda x, y, w: route(x)[0] * y[0][route(w)[1]],
    "halves that are turned the other way": lambda x, y, w: (
        turn_halves(x, y[:, :4], w[:, :4]).flip(0) + turn_halves(x, y[:, :4], -w[:, :1])
    ),
    "two products in one sum": lambda x, y, w: x @ w + y @ w,
}


@pytest.mark.thorough
def test_what_only_looks_like_a_layer_keeps_its_meaning():
    def every(*args):
        return {name: function(*args) for name, function in NEAR_MISSES.items()}

    args = [torch.randn(8, 8) for _ in range(3)]
    assert_close(compiled(every)(*moved(args)), every(*args))


STEPS = (
    lambda a, b, layer: layer(a),
    lambda a, b, layer: layer(a),
    lambda a, b, layer: functional.linear(a, layer.weight),
    lambda a, b, layer: a + b,
    lambda a, b, layer: a @ b / 8,
    lambda a, b, layer: a.T,
    lambda a, b, layer: a.reshape(2, 4, 8).transpose(0, 1).reshape(8, 8),
    lambda a, b, layer: a[1:2].expand(8, 8),
    lambda a, b, layer: a.relu(),
    lambda a, b, layer: functional.silu(a) * b,
    lambda a, b, layer: a * inverse_rms(a) * layer.bias,
    lambda a, b, layer: functional.layer_norm(a, (8,), layer.bias),
    lambda a, b, layer: a * b[0] + half_turn(a) * b,
    lambda a, b, layer: a.mul_(0.5) if a.is_contiguous() else a.clone(),
)


@torch.no_grad()
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(each, marks=pytest.mark.rare) for each in range(2, 150))])
def test_a_random_program_gives_the_cpus_results_at_each_call(seed):
    random = Random(seed)
    steps = [
        (random.choice(STEPS), random.randint(max(count - 3, 0), count), random.randint(0, count), random.randrange(3))
        for count in range(1, 13)
    ]
    outputs = [-1, *random.sample(range(13), 2)]

    def program(layers, *values):
        for step, a, b, layer in steps:
            values += (step(values[a], values[b], layers[layer]),)
        return [values[each] for each in outputs]

    cpu, state = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(3)), torch.randn(8, 8)
    fast, ours, our_state = compiled(program), copy.deepcopy(cpu).to("vk"), state.to("vk")
    for x in torch.randn(3, 8, 8):
        found = fast(ours, our_x := x.to("vk"), our_state)
        assert_close((found, our_x, our_state), (program(cpu, x, state), x, state), rtol=1e-3, atol=1e-4)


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


def read_then_write(a, b):
    r = b * 2 + 1
    a.index_copy_(0, torch.arange(2, device=a.device), a.new_zeros(2))
    return r * 3


def write_then_read(a, b):
    a.add_(1)
    return b * 3


def two_writes(a, b):
    a.mul_(2)
    b.add_(1)
    return a + 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [read_then_write, write_then_read, two_writes])
def test_inputs_that_come_to_share_memory_see_each_others_writes_in_order(function, mode):
    def calls(function, x, y):
        shares = [(x[:4], y[:4])] * 3 + [(x[:4], x[:4]), (x[:4], x[1:5]), (x[:4], x[4:]), (x[:4], y[:4])]
        return [function(a, b) for a, b in shares], x, y

    with mode():
        args = torch.arange(1.0, 9), torch.ones(8)
        assert_close(calls(compiled(function), *moved(args)), calls(function, *args))
