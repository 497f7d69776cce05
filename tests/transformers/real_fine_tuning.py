"""examples/fine_tune.py on the published SmolLM2, beside the CPU. Run it with scripts/torch-models."""

from dataclasses import replace

import peft
import pytest
import torch
import transformers

from examples.fine_tune import FACTS, MODEL, answers_of, settings_for, trainer_for
from tests.support.checkpoints import with_weights_of
from vkgemm.transformers import load

TEXT = "The capital of France is Paris. It lies on the Seine, and has been the seat of government for a thousand years."


def losses_of(trainer):
    trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


@torch.no_grad()
def odds_of(model, tokenizer):
    """Of each token in the answers that it was taught, and then in a text that it was not."""
    odds = []
    for question, answer in FACTS.items():
        asked = [{"role": "user", "content": question}]
        start = len(tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": answer}], return_tensors="pt")[
            "input_ids"
        ]
        logits = model(ids.to(model.device), use_cache=False).logits[0, start - 1 : -2].cpu()
        odds.append(torch.nn.functional.cross_entropy(logits, ids[0, start:-1], reduction="none"))
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"].to(model.device)
    return torch.cat(odds).mean().item(), model(ids, labels=ids, use_cache=False).loss.item()


def test_the_example_follows_the_cpu_and_the_answer_shows_what_it_learned(tmp_path):
    model, tokenizer = load(MODEL, format="Q4_K")
    cpu = with_weights_of(model, transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))
    print("base", odds_of(cpu, tokenizer))
    settings = replace(settings_for(str(tmp_path)), bf16=False)
    found = losses_of(trainer := trainer_for(model, tokenizer, settings))
    wanted = losses_of(trainer_for(cpu, tokenizer, replace(settings, use_cpu=True)))
    print("losses", found, wanted)
    assert found == pytest.approx(wanted, abs=0.02)
    trainer.save_model()

    assert answers_of(str(tmp_path)) == FACTS
    model, tokenizer = load(tmp_path, format="Q4_K")
    print("with the adapter", adapted := odds_of(model, tokenizer))
    print("merged", merged := odds_of(model.merge_and_unload(), tokenizer))
    dense = peft.PeftModel.from_pretrained(load(MODEL, format="Q4_K")[0].dequantize(), tmp_path).merge_and_unload()
    print("dequantized and merged", exact := odds_of(dense, tokenizer))
    assert exact == pytest.approx(adapted, abs=0.01)
    assert merged == pytest.approx(adapted, abs=0.1)
