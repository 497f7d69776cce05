import random

import pytest
import torch
from torch.nn import functional

import vkgemm as vg
import vkgemm.torch
from tests.support.beside_cpu import assert_close, assert_like_cpu, learnable, moved, with_gradients
from vkgemm.torch._quantization.tensor import QuantizedTensor

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("seed", range(16))
def test_any_convolution_has_the_cpus_values_and_gradients(seed):
    draw, rank, is_transposed = random.Random(seed), 1 + seed % 3, seed % 2 == 0
    groups, (ins, outs) = draw.choice((1, 1, 2, 3)), (draw.choice((1, 3, 8)) for _ in range(2))
    taps, stride, dilation = ([draw.randint(1, 3) for _ in range(rank)] for _ in range(3))
    options = {"stride": stride, "dilation": dilation, "groups": groups, "padding": [draw.randint(0, 2) for _ in taps]}
    if is_transposed:
        options["output_padding"] = [draw.randrange(each) for each in stride]
    x = learnable(draw.randint(1, 3), groups * ins, *(draw.randint(7, 9) for _ in taps))
    w = learnable(groups * ins, outs, *taps) if is_transposed else learnable(groups * outs, ins, *taps)
    convolve = getattr(functional, f"conv{'_transpose' * is_transposed}{rank}d")
    order = draw.choice((channels_last, torch.clone))
    run = with_gradients(lambda x, w, bias: convolve(order(x), w, bias, **options))
    assert_like_cpu(run, x, w, learnable(groups * outs), **LOOSE)


LAYERS = {
    "conv": lambda: torch.nn.Conv2d(8, 8, 3),
    "group norm": lambda: torch.nn.GroupNorm(2, 8),
    "batch norm": lambda: torch.nn.BatchNorm2d(8),
    "batch norm in inference": lambda: torch.nn.BatchNorm2d(8).eval(),
    "max pool": lambda: torch.nn.MaxPool2d(3, 2, 1),
    "average pool": lambda: torch.nn.AvgPool2d(2),
    "nearest": lambda: torch.nn.Upsample(scale_factor=2.0),
    "bilinear": lambda: torch.nn.Upsample(scale_factor=1.7, mode="bilinear"),
}


@pytest.mark.parametrize("order", [torch.clone, channels_last])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_the_cpus_memory_order_in_a_few_dispatches(name, order):
    cpu, x = LAYERS[name](), order(torch.randn(2, 8, 6, 10)).requires_grad_()
    ours = LAYERS[name]().to("vk")
    ours.load_state_dict(cpu.state_dict())
    assert_close(with_gradients(ours)(moved(x)), with_gradients(cpu)(x), **LOOSE)
    assert_close(ours.state_dict(), cpu.state_dict())
    given = moved(x)
    with torch.no_grad(), vg.default_device().profile() as profile:
        y = ours(given)
    assert y.stride() == cpu(x).stride()
    assert name in ("conv", "batch norm") or len(profile.events) <= 2


def test_a_convolution_stores_no_patches():
    x, w = torch.randn(1, 16, 128, 128, device="vk"), torch.randn(16, 16, 5, 5, device="vk")
    functional.conv2d(x, w)
    torch.vk.reset_peak_memory_stats()
    held = torch.vk.memory_allocated()
    functional.conv2d(x, w)
    assert torch.vk.max_memory_allocated() - held < 4 * x.nbytes


@pytest.mark.parametrize("order", [torch.clone, channels_last])
def test_a_compiled_group_norm_takes_its_activation_and_views_still_hold(order):
    layers = torch.nn.Conv2d(8, 8, 3), torch.nn.GroupNorm(2, 8), torch.nn.SiLU(), torch.nn.Flatten()
    cpu, x = torch.nn.Sequential(*layers), order(torch.randn(2, 8, 6, 10))
    expected = with_gradients(cpu)(x.requires_grad_())
    compiled, given = torch.compile(cpu.to("vk"), backend="vkgemm"), moved(x)
    assert_close(with_gradients(compiled)(given), expected, **LOOSE)
    with torch.no_grad(), vg.default_device().profile() as profile:
        found = compiled(given)
    assert_close(found, expected[0], **LOOSE)
    assert [each.kernel for each in profile.events][-2:] == ["group_norm"] * 2


@pytest.mark.falls_back
@pytest.mark.parametrize(
    "call",
    [
        lambda x: functional.conv2d(x, x[:, :3, :3, :3]),
        lambda x: functional.conv2d(x, x[..., :3, :3], x[0, :5, 0, 0]),
        lambda x: functional.conv2d(x, x[..., :3, :3].half()),
        lambda x: functional.conv2d(x, x[..., :3, :3], stride=0),
        lambda x: functional.conv2d(x, x[..., :3, :3], padding=-1),
        lambda x: functional.conv2d(x, x, dilation=2),
        lambda x: functional.conv_transpose2d(x, x.transpose(0, 1), output_padding=1),
        lambda x: functional.max_pool2d(x, 7),
        lambda x: functional.avg_pool2d(x, 2, padding=2),
        lambda x: functional.group_norm(x, 3),
        lambda x: functional.batch_norm(x, x[0, :5, 0, 0], x[0, :5, 0, 0]),
    ],
)
def test_a_mistake_gets_pytorchs_kind_of_error(call):
    x = torch.randn(2, 8, 6, 6)
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        call(x)
    with pytest.raises(theirs.type):
        call(x.to("vk"))


def test_cat_promotes_its_parts_on_the_device():
    assert_like_cpu(lambda *parts: torch.cat(parts), torch.randn(3).bfloat16(), torch.arange(2), torch.randn(4).half())


def test_complex_ropes_and_bit_shifts_stay_on_the_device():
    def steps(x, table, ids):
        rows = torch.cat([table[ids], table[:3].clone()], dim=-1)
        turned = torch.view_as_complex(x.reshape(3, 2, -1, 2)) * rows[:, None]
        shifted = ids.clone()
        shifted <<= 3
        return torch.view_as_real(turned), ids.to(torch.uint8) << 7, shifted >> ids

    assert_like_cpu(steps, torch.randn(3, 2, 16), torch.randn(9, 4, dtype=torch.complex64), torch.tensor([4, 0, 7]))


@pytest.mark.parametrize("format", ["Q4_K", "F16"])
def test_quantized_weights_wait_on_the_cpu_in_their_blocks(format):
    model = vkgemm.torch.quantize_(torch.nn.Sequential(torch.nn.Embedding(40, 256), torch.nn.Linear(256, 2048)), format)
    ids = torch.arange(5)
    assert type(model[1].weight.detach().cpu()) is torch.Tensor
    expected, held = model(ids.to("vk")).cpu(), torch.vk.memory_allocated()
    assert {(type(each.weight), each.weight.device.type) for each in model.to("cpu")} == {(QuantizedTensor, "cpu")}
    assert held - torch.vk.memory_allocated() > 2048 * 256 // 2
    assert (model(ids) - expected).norm() < 2e-3 * expected.norm()
    assert (model.to("vk")(ids.to("vk")).cpu() - expected).norm() < 2e-3 * expected.norm()
    assert model[1].weight.format == format
