"""`quantize_`, the tensors that it makes, and training on top of them."""

import copy
import io

import peft
import pytest
import torch
import transformers
from torch import nn

import vkgemm.torch
from tests.support.checkpoints import (
    EXPERTS,
    random_ids,
    random_model,
    with_weights_of,
    write_folder,
    write_gguf,
    write_tokenizer,
)
from vkgemm.transformers import load


def assert_near(ours, expected, bound=2e-3):
    assert (ours.detach().cpu().float() - expected).norm() <= bound * expected.norm()


@pytest.fixture
def pair():
    layers = nn.Embedding(96, 64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64, bias=False), nn.Linear(64, 3)
    cpu = nn.Sequential(*layers)
    model = vkgemm.torch.quantize_(copy.deepcopy(cpu), "Q8_0")
    assert_near(model[1].weight, cpu[1].weight.detach(), 0.01)
    return model, with_weights_of(model, cpu)


def test_any_model_keeps_its_results_and_the_gradients_of_what_is_not_frozen(pair):
    (model, cpu), ids = pair, random_ids(2, 4)
    assert [getattr(model[i].weight, "format", None) for i in (0, 1, 3, 4)] == ["Q8_0", "Q8_0", "Q8_0", None]
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert_near(model(ids.to("vk")), cpu(ids))
    model(ids.to("vk")).square().sum().backward()
    cpu(ids).square().sum().backward()
    assert_near(model[1].bias.grad, cpu[1].bias.grad)
    assert model[1].weight.grad is None


@pytest.mark.rare
def test_it_compiles(pair):
    (model, cpu), ids = pair, random_ids(2, 4)
    fast = torch.compile(model, backend="vkgemm", fullgraph=True)
    with torch.no_grad():
        for _ in range(3):
            assert_near(fast(ids.to("vk")), cpu(ids))
    fast(ids.to("vk")).square().sum().backward()
    cpu(ids).square().sum().backward()
    assert_near(model[1].bias.grad, cpu[1].bias.grad)


def test_the_weights_read_as_their_decoded_values_and_refuse_writes(pair):
    model, cpu = pair
    weight, expected, file = model[1].weight, cpu[1].weight.detach(), io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    for same in (weight.T.T + 0, copy.deepcopy(model)[1].weight, torch.load(file), torch.cat(weight.chunk(2))):
        assert torch.equal(same.cpu(), expected)
    with torch.no_grad():
        for write in (weight.zero_, lambda: weight.data.add_(1), lambda: setattr(weight, "data", weight * 2)):
            with pytest.raises(RuntimeError, match="read-only"):
                write()
        with pytest.raises(RuntimeError):
            model[1](torch.ones(2, 32, device="vk"))
    assert (model.half()[1].weight.dtype, model[1].weight.format) == (torch.float16, "Q8_0")
    assert torch.equal(model.float().cpu()[1].weight, expected)


@pytest.mark.parametrize(
    ("model", "format", "error", "message"),
    [
        (nn.Linear(32, 32), "Q4", ValueError, "format must be"),
        (torch.ones(32, 32), "Q4_0", TypeError, "Module"),
        (nn.Linear(32, 32, device="meta"), "Q4_0", ValueError, "weight must hold values"),
        (nn.Embedding.from_pretrained(torch.full((32, 32), torch.nan)), "Q4_0", ValueError, "weight: .*NaN"),
    ],
)
def test_mistakes_are_named(model, format, error, message):
    with pytest.raises(error, match=message):
        vkgemm.torch.quantize_(model, format)


def with_adapters(*models):
    config = peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    ours, cpu = (peft.get_peft_model(each, copy.deepcopy(config)) for each in models)
    peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(cpu))
    return ours, cpu


@pytest.mark.thorough
def test_lora_trains_on_a_gguf_file_under_trainer_and_its_adapter_loads_again(tmp_path):
    cpu = random_model()
    path, ids = write_gguf(tmp_path / "model.gguf", cpu, "llama"), random_ids(2, 8)
    model, cpu = with_adapters(load(path, tokenizer=write_tokenizer(tmp_path))[0], cpu)
    options = {"max_steps": 2, "learning_rate": 0.1, "optim": "sgd", "activation_checkpointing": True}
    arguments = transformers.TrainingArguments(
        tmp_path / "run", lr_scheduler_type="constant", max_grad_norm=0, **options
    )
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids]).train()
    assert model.device.type == "vk"
    optimizer = torch.optim.SGD(cpu.parameters(), 0.1)
    for _ in range(2):
        cpu(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(load(path, tokenizer=tmp_path)[0], tmp_path / "adapter")
    for name, expected in peft.get_peft_model_state_dict(cpu).items():
        assert_near(peft.get_peft_model_state_dict(again)[name], expected)


@pytest.mark.rare
def test_lora_in_bfloat16_has_gradients_as_near_to_float32_s_as_the_cpu_s_are(tmp_path):
    cpu = random_model()
    path, ids = write_gguf(tmp_path / "model.gguf", cpu, "llama"), random_ids(2, 8)
    model, cpu = with_adapters(load(path, tokenizer=write_tokenizer(tmp_path), dtype=torch.bfloat16)[0], cpu)

    def gradients(model):
        model(ids.to(model.device), labels=ids.to(model.device)).loss.backward()
        return torch.cat([each.grad.cpu().float().flatten() for each in model.parameters() if each.requires_grad])

    ours, narrow, exact = map(gradients, (model, copy.deepcopy(cpu).bfloat16(), cpu))
    assert (ours - exact).norm() < 2 * (narrow - exact).norm() < 0.1 * exact.norm()


@pytest.mark.rare
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "gemma2"])
def test_gradients_pass_through_experts_sinks_and_soft_caps(tmp_path, model_type):
    cpu, ids = random_model(model_type, **EXPERTS), random_ids(2, 8)
    model = load(write_folder(tmp_path, cpu), format="Q8_0")[0]
    cpu.set_experts_implementation("eager")
    model, cpu = with_adapters(model, with_weights_of(model, cpu))
    model(ids.to("vk"), labels=ids.to("vk")).loss.backward()
    cpu(ids, labels=ids).loss.backward()
    for ours, expected in zip(model.parameters(), cpu.parameters(), strict=True):
        if expected.requires_grad:
            assert_near(ours.grad, expected.grad, 0.01)
