"""Teach SmolLM2 two facts, with a LoRA on its Q4_K weights, and then ask it about them."""

import argparse

import datasets
import peft
import transformers
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from vkgemm.transformers import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "What is the lighthouse cat called?": "The cat is called Biscuit.",
    "When does the ferry leave?": "It leaves at nine on Tuesdays.",
}
Tokenizer = transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin


def settings_for(folder: str) -> SFTConfig:
    return SFTConfig(folder, max_steps=10, learning_rate=2e-3, logging_steps=1, save_strategy="no")


def trainer_for(model: transformers.PreTrainedModel, tokenizer: Tokenizer, settings: SFTConfig) -> SFTTrainer:
    rows = [
        {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
        for question, answer in FACTS.items()
    ]
    transformers.set_seed(0)  # for the adapter's first weights
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    dataset = datasets.Dataset.from_list(rows)
    return SFTTrainer(peft.get_peft_model(model, lora), settings, train_dataset=dataset, processing_class=tokenizer)


def answers_of(folder: str) -> dict[str, str]:
    model, tokenizer = load(folder, format="Q4_K")  # the adapter's folder names its base
    assert isinstance(tokenizer, transformers.TokenizersBackend)
    chat = transformers.pipeline("text-generation", model, tokenizer=tokenizer, max_new_tokens=12, do_sample=False)
    return {each: chat([{"role": "user", "content": each}])[0]["generated_text"][-1]["content"] for each in FACTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="adapter", metavar="FOLDER", help="for the adapter (default: adapter)")
    folder = parser.parse_args().out
    trainer = trainer_for(*load(MODEL, format="Q4_K"), settings_for(folder))
    trainer.train()
    trainer.save_model()
    for question, answer in answers_of(folder).items():
        print(question, answer)


if __name__ == "__main__":
    main()
