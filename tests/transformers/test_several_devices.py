"""More than one GPU, as two logical devices on the one that there is."""

import os
import subprocess
import sys
from itertools import pairwise
from unittest import mock

import pytest
import torch
import transformers

import vkgemm as vg
from tests.support.checkpoints import (
    STATEFUL,
    assert_same_logits,
    assert_same_model,
    random_ids,
    random_model,
    write_folder,
    write_gguf,
    write_tokenizer,
)
from tests.support.paths import ROOT
from vkgemm._engine.executor import Executor
from vkgemm.transformers import load


@pytest.fixture
def second_device(monkeypatch):
    with vg.Device() as other:
        monkeypatch.setattr("vkgemm.torch._device.devices._further_selectors", lambda: [None])
        monkeypatch.setattr("vkgemm.torch._device.devices._opened", {1: other})
        yield other
        torch.vk.synchronize(1)  # which reads any checks that are left, while it is open
    torch._C._set_multithreading_enabled(True)


@pytest.mark.thorough
@pytest.mark.usefixtures("second_device")
@pytest.mark.parametrize("is_tied", [False, pytest.param(True, marks=pytest.mark.rare)])
def test_auto_spreads_quantized_layers_by_free_memory(tmp_path, monkeypatch, is_tied):
    monkeypatch.setattr(torch.vk, "mem_get_info", lambda device: ((1 << 30, 3 << 30)[device.index], 0))
    cpu = random_model(num_hidden_layers=4, tie_word_embeddings=is_tied)
    model, _ = load(
        write_gguf(tmp_path / "model.gguf", cpu, "llama"), tokenizer=write_tokenizer(tmp_path), device_map="auto"
    )
    weights = [layer.mlp.up_proj.weight for layer in model.model.layers]
    assert [(each.device.index, each.format) for each in weights] == [(0, "Q8_0"), *[(1, "Q8_0")] * 3]
    assert model.lm_head.weight.device.index == (not is_tied)
    assert_same_model(model, cpu)
    ids = random_ids(1, 8)
    assert torch.equal(model.generate(ids.to("vk"), max_new_tokens=3).cpu(), cpu.generate(ids, max_new_tokens=3))
    moved = weights[0].to("vk:1")
    assert (moved.device.index, moved.format, torch.equal(moved.cpu(), weights[0].cpu())) == (1, "Q8_0", True)


@pytest.mark.parametrize(
    ("model_type", "kv_format"),
    [
        pytest.param("qwen3", "q8_0", marks=pytest.mark.thorough),
        pytest.param("qwen3_5_text", "f32", marks=pytest.mark.rare),
    ],
)
@pytest.mark.filterwarnings("error:vkgemm.* an operator at a time")
@torch.no_grad()
def test_each_device_replays_its_own_layers(tmp_path, second_device, model_type, kv_format):
    fields = STATEFUL.get(model_type, {"layer_types": ["full_attention"] * 2})
    cpu = random_model(model_type, **fields | {"num_hidden_layers": 4, "layer_types": 2 * fields["layer_types"]})
    model, _ = load(write_folder(tmp_path, cpu), device_map="auto", kv_format=kv_format)
    assert {each.device.index for each in model.model.layers.parameters()} == {0, 1}
    ids, mask = random_ids(2, 12), (torch.arange(12) >= torch.tensor([[0], [3]])).long()
    expected, cache = cpu(ids, attention_mask=mask).logits, None
    for start, end in pairwise([0, 8, 9, 10, 11, 12]):
        with mock.patch.object(Executor, "replay", autospec=True, side_effect=Executor.replay) as replay:
            output = model(ids[:, start:end].to("vk"), attention_mask=mask[:, :end].to("vk"), cache=cache)
        cache = output.cache
        assert_same_logits(output.logits[:, -1], expected[:, end - 1], 1e-3 if kv_format == "q8_0" else 1e-4)
    assert {call.args[0] for call in replay.call_args_list} == {vg.default_device()._executor, second_device._executor}
    stored = cache.layers[3].lease.slots.layers[3].k
    assert (stored.device, stored.format) == (second_device, kv_format.upper())


@pytest.mark.parametrize(
    "model_type",
    [pytest.param("qwen3", marks=pytest.mark.thorough), pytest.param("qwen3_5_text", marks=pytest.mark.rare)],
)
def test_a_batch_replays_its_steps_on_each_device(tmp_path, second_device, model_type, caplog):
    fields = STATEFUL.get(model_type, {"layer_types": ["full_attention"] * 2})
    cpu = random_model(model_type, **fields | {"num_hidden_layers": 4, "layer_types": 2 * fields["layer_types"]})
    model, _ = load(write_folder(tmp_path, cpu), device_map="auto", kv_format="f32")
    prompts = [random_ids(1, length)[0].tolist() for length in (3, 20)]
    generation = transformers.GenerationConfig(max_new_tokens=8, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(page_size=16, max_batch_tokens=16)
    with mock.patch.object(Executor, "replay", autospec=True, side_effect=Executor.replay) as replay:
        results = model.generate_batch(prompts, generation, sizes, warmup=False).values()
    for prompt, result in zip(prompts, results, strict=True):
        expected = cpu.generate(torch.tensor([prompt]), generation)[0, len(prompt) :]
        assert result.generated_tokens == expected.tolist()
    assert "one request at a time" not in caplog.text
    assert sum(call.args[0] is second_device._executor for call in replay.call_args_list) >= 5


def test_a_call_is_not_repeated_on_a_device_that_has_closed(second_device, monkeypatch):
    for _ in range(2):
        with vg.Device() as opened:
            monkeypatch.setattr("vkgemm.torch._device.devices._opened", {1: opened})
            assert [torch.arange(3, device="vk:1").tolist() for _ in range(3)] == [[0, 1, 2]] * 3
    monkeypatch.setattr("vkgemm.torch._device.devices._opened", {1: second_device})


@pytest.mark.usefixtures("second_device")
def test_set_device_comes_before_any_work():
    with pytest.raises(RuntimeError, match="before any work"):
        torch.vk.set_device(1)


@pytest.mark.rare
def test_two_ranks_under_torchrun(tmp_path):
    folder = write_folder(tmp_path, random_model(num_key_value_heads=2))
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = ["-m", "tests.transformers.ranks", folder]
    done = subprocess.run(
        [*launch, *ranks], cwd=ROOT, capture_output=True, text=True, timeout=600, env=os.environ | loopback
    )
    assert (done.returncode, done.stdout.strip()) == (0, "all is well"), done.stderr[-6000:]
