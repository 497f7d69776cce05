"""The recipes that people copy, on a GGUF file. The same recipe on the CPU, on the decoded weights, is the oracle."""

import warnings

import datasets
import huggingface_hub
import peft
import pytest
import torch
import transformers
import trl

from tests.support.checkpoints import random_ids, random_model, write_gguf
from tests.transformers.test_manual import add_vocabulary
from vkgemm.transformers import load

USUAL = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.01, "logging_steps": 1}
ROWS = [dict.fromkeys(("input_ids", "labels"), each) for each in random_ids(8, 9).tolist()]
TEXTS = datasets.Dataset.from_dict({"text": ["abc", "defgh", "ij", "klmnop"] * 2})
CHOICES = datasets.Dataset.from_dict({"prompt": ["ab", "c"] * 2, "chosen": ["de"] * 4, "rejected": ["fgh", "i"] * 2})


@pytest.fixture
def cpu(tmp_path, monkeypatch):
    """The model whose file is model.gguf, in the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")  # so that only the model can tell `Trainer` the device
    monkeypatch.setattr(huggingface_hub.HfApi, "file_exists", lambda *_, **__: pytest.fail("the hub was asked"))
    write_gguf("model.gguf", model := random_model(num_hidden_layers=1), "llama", add_vocabulary)
    return model


def adapted(model, **options):
    """With the same start on any device."""
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for name, each in model.named_parameters():
        if "lora_A" in name:
            each.data.copy_(torch.randn(each.shape, generator=torch.Generator().manual_seed(len(name))) / 8)
    return model


def losses_of(trainer, device="vk", **options):
    trainer.train(**options)
    assert {each.device.type for each in trainer.model.parameters()} == {device}
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


@pytest.mark.thorough
def test_the_qlora_recipe_with_arguments_made_first(cpu):
    arguments = transformers.TrainingArguments("out", bf16=True, **USUAL)
    model = peft.prepare_model_for_kbit_training(load("model.gguf", dtype=torch.bfloat16)[0])
    assert model.is_gradient_checkpointing
    model = adapted(model, modules_to_save=["lm_head"])
    found = losses_of(transformers.Trainer(model, arguments, train_dataset=ROWS))
    usual = transformers.TrainingArguments("cpu", use_cpu=True, **USUAL)
    wanted = losses_of(
        transformers.Trainer(adapted(cpu, modules_to_save=["lm_head"]), usual, train_dataset=ROWS), "cpu"
    )
    assert found == pytest.approx(wanted, rel=0.02)
    with warnings.catch_warnings(action="error"):
        model.save_pretrained("adapter")
    ids = random_ids(1, 5).to("vk")
    with torch.no_grad():
        again = load("adapter", dtype=torch.bfloat16)[0](ids).logits
        torch.testing.assert_close(again.float(), model.eval()(ids).logits.float(), atol=0.1, rtol=0)


@pytest.mark.rare
@pytest.mark.parametrize(
    "options",
    [{}, {"packing": True, "max_length": 12}, pytest.param({"fp16": True}, marks=pytest.mark.falls_back)],
    ids=str,
)
def test_sft_with_its_defaults(cpu, options):
    model, tokenizer = load("model.gguf")
    found = losses_of(trl.SFTTrainer(adapted(model), trl.SFTConfig("out", **USUAL | options), train_dataset=TEXTS))
    usual = trl.SFTConfig("cpu", use_cpu=True, bf16=False, **USUAL | options | {"fp16": False})
    wanted = losses_of(trl.SFTTrainer(adapted(cpu), usual, train_dataset=TEXTS, processing_class=tokenizer), "cpu")
    assert found == pytest.approx(wanted, rel=0.02)
    assert load("out/checkpoint-4")[1].pad_token == tokenizer.eos_token  # which TRL set in its own


@pytest.mark.rare
def test_dpo_with_its_defaults(cpu):
    model, tokenizer = load("model.gguf")
    found = losses_of(trl.DPOTrainer(adapted(model), args=trl.DPOConfig("out", **USUAL), train_dataset=CHOICES))
    usual = trl.DPOConfig("cpu", use_cpu=True, bf16=False, **USUAL)
    trainer = trl.DPOTrainer(adapted(cpu), args=usual, train_dataset=CHOICES, processing_class=tokenizer)
    assert found == pytest.approx(losses_of(trainer, "cpu"), abs=0.01)
    assert found[-1] < found[0]


@pytest.mark.rare
def test_trl_adds_the_adapter_itself(cpu):
    config, arguments = peft.LoraConfig(target_modules="all-linear"), trl.SFTConfig("out", **USUAL | {"max_steps": 8})
    found = losses_of(trl.SFTTrainer(load("model.gguf")[0], arguments, train_dataset=TEXTS, peft_config=config))
    assert found[-1] < found[0]


@pytest.mark.rare
def test_a_resumed_run_goes_on_as_if_it_had_not_stopped(cpu):
    def run(**options):
        arguments = transformers.TrainingArguments("out", save_steps=2, **USUAL)
        model = adapted(load("model.gguf")[0], lora_dropout=0.5)
        return losses_of(transformers.Trainer(model, arguments, train_dataset=ROWS), **options)

    assert run() == pytest.approx(run(resume_from_checkpoint="out/checkpoint-2"), rel=1e-5)


@pytest.mark.rare
@pytest.mark.parametrize("other", ["mps", "cuda"])
def test_the_model_stays_where_another_accelerator_is_present(cpu, monkeypatch, other):
    with monkeypatch.context() as patched:
        patched.delenv("ACCELERATE_TORCH_DEVICE")
        patched.setattr("transformers.training_args.is_torch_mps_available", lambda: other == "mps")
        patched.setattr("accelerate.state.PartialState.default_device", torch.device(other))
        patched.setattr(torch.cuda, "is_available", lambda: other == "cuda")
        patched.setattr(torch.cuda, "device_count", lambda: 2)
        patched.setattr(torch.cuda, "set_device", lambda _: None)
        arguments = transformers.TrainingArguments("out", **USUAL)
        assert arguments.device.type == other
    trainer = transformers.Trainer(
        model_init=lambda: adapted(load("model.gguf")[0]), args=arguments, train_dataset=ROWS
    )
    assert (len(losses_of(trainer)), arguments.train_batch_size) == (4, 2)
