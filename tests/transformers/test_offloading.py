"""A model that is larger than its device's room keeps the least read weights in the host's memory."""

import copy
import gc
import logging

import pytest
import torch

import vkgemm as vg
from tests.support.checkpoints import assert_same_model, random_ids, random_model, write_folder
from vkgemm._backend import host_room, is_in_host
from vkgemm.torch._device.handles import weights_of
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers import load
from vkgemm.transformers._loading import memory_budget

pytestmark = pytest.mark.skipif(
    vg.devices()[0].kind == "integrated", reason="an integrated GPU's memory is the host's already"
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """In float16: an embedding and a head of 0.26 MB, and two layers with 0.79 MB of experts and 0.1 MB besides."""
    sizes = {"hidden_size": 128, "vocab_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    cpu = random_model("qwen3_moe", **sizes, **experts, head_dim=32, tie_word_embeddings=False).half()
    return write_folder(tmp_path_factory.mktemp("experts"), cpu), cpu.float()


def in_host(model):
    moved = {
        name.rpartition(".")[0]
        for name, each in model.named_parameters()
        if isinstance(each, QuantizedTensor) and is_in_host(weights_of(each.handle))
    }
    return {name.removeprefix("model.") for name in moved}


EXPERTS = ["layers.0.mlp.experts", "layers.1.mlp.experts"]


@pytest.mark.parametrize(
    ("limit", "moved"),
    [
        ("4MB", []),
        ("2.8MB", ["embed_tokens"]),
        ("2MB", ["embed_tokens", EXPERTS[0]]),
        ("1MB", ["embed_tokens", *EXPERTS]),
        ({0: "2.2MB", "cpu": "0.3MB"}, ["embed_tokens"]),  # which leaves less room to work
    ],
)
def test_the_least_read_go_first(source, limit, moved):
    assert in_host(load(source[0], max_memory=limit)[0]) == set(moved)


def test_the_devices_free_memory_is_the_default_limit(source, monkeypatch):
    torch.vk.empty_cache()
    idle = torch.vk.memory_reserved() - torch.vk.memory_allocated()
    monkeypatch.setattr(torch.vk, "mem_get_info", lambda device: (1_000_000 - idle, 1 << 30))
    assert in_host(load(source[0])[0]) == {"embed_tokens", *EXPERTS}


def test_the_host_keeps_memory_to_spare(source, monkeypatch):
    monkeypatch.setattr(memory_budget, "_HOST_SPARE", 1 << 60)
    with pytest.raises(torch.OutOfMemoryError, match="the model takes 2"):
        load(source[0], max_memory="1MB")


@pytest.mark.thorough
@pytest.mark.parametrize("format", [None, pytest.param("Q8_0", marks=pytest.mark.rare)])
@pytest.mark.filterwarnings("error:vkgemm.* an operator at a time")
@torch.no_grad()
def test_the_answers_are_the_same_and_the_host_has_one_copy(source, caplog, format):
    gc.collect()
    (folder, cpu), before = source, (torch.vk.memory_allocated(), host_room(vg.default_device()))
    with caplog.at_level(logging.WARNING, "vkgemm"):
        model, _ = load(folder, max_memory="0.2MB", format=format)
    assert {"lm_head", "layers.0.self_attn.q_proj"} & in_host(model)
    (line,) = caplog.messages
    assert all(part in line for part in ("on vk:0", "of embeddings", "of experts", "of dense layers in the host's"))
    stored = sum(weights_of(each.handle).nbytes for each in model.parameters() if isinstance(each, QuantizedTensor))
    assert torch.vk.memory_allocated() - before[0] < 200_000
    assert 0 < before[1] - host_room(vg.default_device()) < 1.02 * stored
    if format:
        cpu = copy.deepcopy(cpu)
        cpu.load_state_dict({name: each.cpu() for name, each in model.state_dict().items()})
    assert_same_model(model, cpu)
    ids = random_ids(1, 100)  # enough for the weights to be copied across
    torch.testing.assert_close(model(ids.to("vk")).logits[:, -1].cpu(), cpu(ids).logits[:, -1], atol=0.02, rtol=0)


@pytest.mark.thorough
@torch.no_grad()
def test_the_model_works_after_running_out(source, monkeypatch):
    (folder, cpu), ids = source, random_ids(1, 40)
    model, _ = load(folder, max_memory="1MB")
    pool = vg.default_device()._executor.context.pool
    cache = model(ids[:, :8].to("vk")).cache
    for allowed in (0, 5, 40):
        with monkeypatch.context() as patch:
            patch.setattr(pool, "take", failing_after(allowed, pool.take))
            with pytest.raises(torch.OutOfMemoryError):
                model(ids[:, 8:].to("vk"), cache=cache)
    found = model(ids[:, 8:].to("vk"), cache=cache).logits[:, -1]
    torch.testing.assert_close(found.cpu(), cpu(ids).logits[:, -1], atol=0.02, rtol=0)


def failing_after(count, take):
    left = iter(range(count))

    def limited(*args, **kwargs):
        if next(left, None) is None:
            raise vg.OutOfMemoryError("the device is full")
        return take(*args, **kwargs)

    return limited
