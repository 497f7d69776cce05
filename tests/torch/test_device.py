"""What users expect of a device: storage, views, files, seeds, memory and errors."""

import copy
import gc
import io
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import vkgemm as vg
import vkgemm.torch
from tests.support.beside_cpu import assert_close, assert_like_cpu, moved
from vkgemm.torch._device import devices as _devices

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64, torch.complex64, torch.int16])
def test_a_strided_tensor_of_any_dtype_goes_there_and_back(dtype):
    x = torch.randint(100, (4, 6)).to(dtype)[1:, ::2].T
    ours = x.to("vk")
    assert (ours.device, ours.dtype) == (torch.device("vk:0"), dtype)
    assert torch.equal(ours.cpu(), x)
    assert repr(ours).startswith(repr(x).split("]]")[0])


def test_views_share_their_storage_with_in_place_and_out_forms():
    def write(x, y):
        x[1:, ::2].mul_(y[0, :3])
        torch.add(y, 1, out=x.T[:, 0].expand(1, 6))
        x[2].copy_(x[3].flip(0))
        x[:, -1] = 7
        x[:2].masked_fill_(y > 0, -3).masked_fill_(y < -1, y[0, 0])
        for column in (1, 2):
            x[3:, column].expand(5).fill_(-0.0)
        return x.view(2, 12), torch.sum(x, 0, out=x.new_empty(0))

    assert_like_cpu(write, torch.randn(4, 6), torch.randn(1, 6))


def test_nothing_waits_until_a_value_is_read(device):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).to("vk")
    x = torch.randn(2, 5, 16, device="vk")
    expected = layer(x)
    with device.capture() as graph:  # where any wait raises
        y = layer(x)
    graph.replay()
    assert_close(y, expected)


def test_moving_a_module_keeps_its_parameters_so_tied_ones_stay_tied():
    model = torch.nn.Sequential(torch.nn.Embedding(4, 3), torch.nn.Linear(3, 4, bias=False))
    weight = model[1].weight = model[0].weight
    values = weight.detach().clone()
    for device in ("vk", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert weight.device.type == device
        assert_close(weight * 2, values * 2)
    assert torch.nn.LazyLinear(2).to("vk").half().float()(values.to("vk")).shape == (4, 2)


def test_a_histogram_takes_integers_as_cudas_does():
    ids = torch.randint(-1, 62, (300,))
    assert ids.int().to("vk").histc(60, 0, 59).tolist() == ids.double().histc(60, 0, 59).tolist()


@pytest.mark.parametrize("bounds", [(5,), (0, 7, 2.0), (3, -4, -3), (2, 2)])
def test_a_range_of_integers_takes_whole_floats_too(bounds):
    assert torch.arange(*bounds, dtype=torch.int64, device="vk").tolist() == [*range(*map(int, bounds))]


def test_arrays_and_tensors_share_memory():
    x = torch.zeros(3, 4, dtype=torch.bfloat16, device="vk")
    vkgemm.torch.as_array(x[1:].T)[2] = 5
    assert x[:, 2].tolist() == [0, 5, 5]
    array = vg.zeros((2, 3), vg.int64)
    vkgemm.torch.as_tensor(array[:, 1:]).add_(2**40)
    assert array.numpy().tolist() == [[0, 2**40, 2**40]] * 2
    with pytest.raises(TypeError, match="float32 on cpu"):
        vkgemm.torch.as_array(torch.zeros(1))
    with pytest.raises(ValueError, match="negative strides"):
        vkgemm.torch.as_tensor(array[::-1])


def test_saving_and_copying_keep_values_and_sharing(tmp_path):
    base, file = torch.randn(4, 4), io.BytesIO()
    ours = base.to("vk")
    torch.save([ours, ours[1]], file)
    for whole, row in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy([ours, ours[1]])):
        assert whole.device == ours.device
        assert_close(whole, base)
        row.zero_()
        assert whole[1].tolist() == [0] * 4
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0], base)
    safetensors.torch.save_file({"a": ours, "b": ours.bfloat16()}, tmp_path / "weights")
    for device in ("cpu", "vk"):
        loaded = safetensors.torch.load_file(tmp_path / "weights", device)
        assert_close(loaded, {"a": base, "b": base.bfloat16()})
        assert loaded["a"].device.type == device


def test_pickle_and_a_bare_storage_reach_the_same_memory():
    x = torch.arange(6, dtype=torch.int32, device="vk")
    storage = x.untyped_storage()
    assert pickle.loads(pickle.dumps(x)).tolist() == [*range(6)]
    assert (storage[4:8].tolist(), storage.new().device) == ([1, 0, 0, 0], x.device)
    storage.byteswap(torch.int32)
    assert torch.from_dlpack(torch.to_dlpack(x[1:3])).tolist() == [1 << 24, 2 << 24]


def test_no_address_is_given_twice_while_it_is_in_use(monkeypatch):
    monkeypatch.setattr("vkgemm.torch._device.storages._ADDRESSES", range(1 << 61, (1 << 61) + (3 << 38), 1 << 38))
    kept = torch.empty(1, device="vk")
    assert kept.data_ptr() not in {torch.empty(1, device="vk").data_ptr() for _ in range(6)}


@torch.no_grad()
def test_torchs_own_encoder_keeps_off_its_path_for_nested_tensors():
    cpu = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    found = copy.deepcopy(cpu).to("vk")(x.to("vk"), src_key_padding_mask=padding.to("vk"))
    assert_close(found[~padding], cpu(x, src_key_padding_mask=padding)[~padding])


def test_seeds_and_states_repeat_draws_of_the_right_distribution():
    def draws(**options):
        return torch.cat([each(4096, device="vk", **options) for each in (torch.randn, torch.rand)]).cpu()

    torch.manual_seed(3)
    first, state, second = draws(), torch.vk.get_rng_state(), draws()
    torch.vk.set_rng_state(state)
    assert torch.equal(draws(), second)
    torch.manual_seed(3)
    assert torch.equal(draws(), first)
    assert not torch.equal(first, second)
    assert torch.equal(*(draws(generator=torch.Generator().manual_seed(1)) for _ in range(2)))
    normal, uniform = first.chunk(2)
    with pytest.raises(RuntimeError, match="probability"):
        torch.tensor([1.0, -1], device="vk").multinomial(1).item()
    picks = torch.tensor([1.0, 0, 3], device="vk").expand(4096, 3).multinomial(1).float()
    found = torch.stack([normal.mean(), normal.std(), uniform.mean(), picks.mean().cpu()])
    assert_close(found, torch.tensor([0, 1, 0.5, 1.5]), atol=0.06, rtol=0)  # four standard errors


def test_autocast_narrows_products_and_widens_losses():
    x, w = torch.randn(4, 8), torch.randn(3, 8)
    with torch.autocast("vk", torch.bfloat16):
        y = torch.nn.functional.linear(*moved((x, w)))
        assert (y.dtype, y.softmax(-1).dtype, (x @ w.T).dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert_close(y, x.bfloat16() @ w.bfloat16().T, rtol=2**-7, atol=1e-2)


def test_memory_is_counted_given_back_and_refused():
    gc.collect()
    before = torch.vk.memory_allocated()
    x = torch.empty(1 << 26, dtype=torch.uint8, device="vk")
    assert torch.vk.memory_allocated() - before == 1 << 26
    reserved = torch.vk.memory_reserved()
    del x
    torch.accelerator.empty_cache()
    assert torch.vk.memory_allocated() == torch.accelerator.memory_allocated() == before
    assert torch.vk.memory_reserved() < reserved
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.vk.mem_get_info()[1] * 2, dtype=torch.uint8, device="vk")
    assert torch.ones(2, device="vk").sum().item() == 2


def test_the_peak_counts_memory_that_the_pool_already_had():
    def hold(*megabytes):
        return sum(x.nbytes for x in [torch.empty(each << 20, dtype=torch.uint8, device="vk") for each in megabytes])

    gc.collect()
    for sizes in ((8,), (4,), (4, 8), (4,)):
        torch.vk.reset_peak_memory_stats()
        assert torch.vk.memory_allocated() + hold(*sizes) == torch.vk.max_memory_allocated()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i],
        lambda x, i: torch.nn.functional.embedding(i, x),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: torch.nn.functional.cross_entropy(x[:2], i),
    ],
)
def test_an_index_out_of_range_raises_at_the_next_read_and_only_once(use):
    x = torch.ones(3, 3, device="vk")
    y = use(x, torch.tensor([0, 3], device="vk"))
    with pytest.raises(IndexError, match="out of range"):
        y.cpu()
    assert x.sum().item() == 9


def test_mistakes_get_pytorchs_own_errors():
    x = torch.ones(2, 3, device="vk")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2, 3)
    with pytest.raises(RuntimeError, match="broadcast"):
        x + x.T
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:1].expand(2, 3).add_(1)
    with pytest.raises(RuntimeError, match="there is no vk:9"):
        x.to("vk:9")


@pytest.mark.falls_back
def test_any_other_operator_runs_on_the_cpu_and_warns_once(monkeypatch):
    monkeypatch.setattr("vkgemm.torch._dispatch.fallback._counts", type(vkgemm.torch.fallbacks())())
    x = torch.rand(5)
    with pytest.warns(RuntimeWarning, match="lgamma ran on the CPU") as caught:
        assert_like_cpu(lambda x: x.lgamma().lgamma(), x)
    assert (len(caught), vkgemm.torch.fallbacks()) == (1, {"lgamma": 2})
    with pytest.warns(RuntimeWarning, match="ran on the CPU"):
        assert_like_cpu(lambda x: (x.double() + 1e-12, torch.complex(x, x).conj().resolve_conj()), x, rtol=0, atol=0)


@pytest.fixture
def two_devices(monkeypatch, device):
    """The one device, opened twice."""
    monkeypatch.setattr(_devices, "_further_selectors", lambda: [device.caps.name])
    monkeypatch.setattr(_devices, "_opened", {})


@pytest.mark.usefixtures("two_devices")
def test_a_second_device_has_its_own_memory_and_trains(device):
    assert torch.vk.device_count() == 2
    x, w = torch.randn(4, 8), torch.randn(8, 3, requires_grad=True)
    (x @ w).tanh().max(1).values.sum().backward()
    there = moved(w, "vk:1")
    loss = (x.to("vk").to("vk:1") @ there).tanh().max(1).values.sum()
    loss.to("vk:0").backward()
    assert loss.device == there.grad.device == torch.device("vk:1")
    assert vkgemm.torch.as_array(loss).device is not device
    assert_close(there.grad, w.grad)
    assert copy.deepcopy(there).device == torch.arange(3, device="vk:1").device == there.device
    with pytest.raises(RuntimeError, match="same device"):
        there + w.to("vk")


@pytest.mark.thorough
def test_importing_it_opens_no_device_and_breaks_no_cpu_work():
    program = """
import sys, torch, vkgemm.torch
from vkgemm._engine import device
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.AdamW(model.parameters())
for batch in torch.utils.data.DataLoader(torch.ones(4, 2), 2, pin_memory=True):
    torch.utils.checkpoint.checkpoint(model, batch, use_reentrant=False).sum().backward()
    optimizer.step()
torch.accelerator.empty_cache()
print(model.bias.grad.item(), device._default)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "4.0 None\n"
