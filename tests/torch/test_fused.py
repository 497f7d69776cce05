"""Each fused operator agrees with its schema and its fake, and eager mode and the compiler emit the same one."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import vkgemm as vg
from tests.support.beside_cpu import assert_close, learnable, moved
from vkgemm.torch._compiler import recording
from vkgemm.torch._device.handles import handle_of

ops = torch.ops.vkgemm


def samples():
    x, w, gain, bias = moved((learnable(2, 3, 32), learnable(16, 32), learnable(32), learnable(16)))
    heads, ids = moved((learnable(1, 2, 3, 8), torch.tensor([[0], [1], [1]], dtype=torch.int32)))
    handle, rows = handle_of(vg.asarray(vg.quantize(w.detach().cpu().numpy(), "Q8_0"))), x[0].detach()
    fixed = [each.detach() for each in (x, w, gain, bias)]
    yield ops.attention, (heads, heads * 2, heads + 1, None, True, None, True)
    yield ops.cross_entropy, (x[0], ids[:, 0].long(), -100)
    yield ops.rms_norm, (x, gain, 1e-5)
    yield ops.layer_norm, (fixed[0], [32], fixed[2], None, 1e-5)
    yield ops.rope, (heads.transpose(1, 2), rows[0, :8], rows[1, :8], False)
    yield ops.linear, (x, w, bias)
    yield ops.linear, (x, handle, None, 16, "Q8_0")
    yield ops.linear, (fixed[0], *fixed[1::2], 0, None, None, fixed[2], 1e-5, "relu", rows.T.clone(), torch.float16)
    yield ops.quantized_matmul, (x[..., :16], handle, 32, "Q8_0")
    yield ops.joined_linear, (rows, [fixed[1], fixed[1][:4]], [], [16, 4], torch.float32)
    yield ops.experts, (rows, fixed[1].view(2, 8, 32), None, ids, None, 8, rows.dtype)
    yield ops.experts, (rows, fixed[1].view(2, 8, 32), fixed[3].view(2, 8), ids, rows[:, :1], 8, rows.dtype)
    yield ops.route, (rows, 4)


def test_each_fake_gives_its_kernels_layout():
    def layouts(results):
        return [
            (each.shape, each.stride(), each.dtype) for each in (results if isinstance(results, tuple) else [results])
        ]

    for op, args in samples():
        with torch.no_grad():
            on_meta = torch.utils._pytree.tree_map_only(
                torch.Tensor,
                lambda each: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta"),
                args,
            )
            assert layouts(op(*on_meta)) == layouts(op(*args)), op


def test_an_operator_has_the_same_gradients_through_the_dispatcher():
    def gradients(linear, rms_norm, x, w, gain):
        return torch.autograd.grad(linear(rms_norm(x, gain, 1e-5), w, None).sin().sum(), (x, w, gain))

    args = learnable(3, 8), learnable(4, 8), learnable(8)
    expected = gradients(functional.linear, lambda x, gain, eps: functional.rms_norm(x, (8,), gain, eps), *args)
    assert_close(gradients(ops.linear, ops.rms_norm, *moved(args)), expected)


@torch.no_grad()
def test_a_recording_is_made_of_the_operators_that_eager_mode_calls():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.name())
            return op(*args, **kwargs or {})

    def layer(x):
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain
        return functional.layer_norm(functional.linear(x, w).relu() + normed, (8,))

    x, w, gain, names = torch.randn(3, 8, device="vk"), torch.randn(8, 8, device="vk"), torch.ones(8, device="vk"), []
    expected, fused = recording.record(layer, x)
    with Names():
        found = fused(x)
    assert_close(found, expected)
    assert names == ["vkgemm::rms_norm", "vkgemm::linear", "vkgemm::layer_norm"]


@torch.no_grad()
@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore:vkgemm.*ran on the CPU")
@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (lambda x: x * torch.arange(8.0).to("vk"), "copies to or from the host"),
        (lambda x: x * x.tolist()[0], "copies to or from the host"),
        (lambda x: torch.empty(8).copy_(x), "copies to or from the host"),
        (lambda x: x.cummax(0)[0], "runs on the CPU"),
    ],
)
def test_a_run_in_which_the_host_has_a_turn_is_not_recorded(steps, reason):
    with pytest.raises(vg.UnsupportedError, match=reason):
        recording.record(steps, torch.ones(8, device="vk"))


@torch.no_grad()
def test_a_recording_fuses_on_either_side_of_a_write_and_moves_no_read_past_it(device):
    def steps(x):
        y = (x * 2).sin()
        before = y * 3
        y[:, ::2] = x[:, 1::2]
        return (before + 1) * y

    x = torch.randn(3, 8)
    _, fused = recording.record(steps, torch.zeros(3, 8, device="vk"))
    ours = x.to("vk")
    with device.profile() as profile:
        found = fused(ours)
    assert_close(found, steps(x))
    assert len(profile.events) == 4
