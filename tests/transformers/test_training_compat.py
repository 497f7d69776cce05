"""What fine-tuning assumes of peft, `Trainer` and transformers' layers. Run it before you widen their bounds."""

import importlib
import sys

import peft
import pytest
import torch
import transformers

from tests.support.checkpoints import random_model
from vkgemm.torch._compat import adapted_by, after_import, is_lora_linear, plain_lora_of
from vkgemm.torch._eager.spellings import is_rope_of_halves, spelling_of
from vkgemm.transformers._compat import trainer
from vkgemm.transformers._compat.layers import GATE


def test_a_plain_lora_is_the_sum_that_we_compute():
    config = peft.LoraConfig(target_modules=["0"], lora_alpha=3, init_lora_weights=False)
    model = peft.get_peft_model(torch.nn.Sequential(base := torch.nn.Linear(4, 5)), config)
    layer, x = model.get_base_model()[0], torch.randn(3, 4)
    found = plain_lora_of(layer)
    assert (is_lora_linear(layer), is_lora_linear(base), adapted_by(layer)) == (True, False, (base, "weight"))
    torch.testing.assert_close(layer(x), found.base(x) + found.scale * found.b(found.a(found.dropout(x))))
    with model.disable_adapter():
        assert plain_lora_of(layer) is None
    model.add_adapter("dora", peft.LoraConfig(target_modules=["0"], use_dora=True))
    for names in ("dora", ["default", "dora"]):
        model.base_model.set_adapter(names)
        assert plain_lora_of(layer) is None
    model.set_adapter("default")
    model.merge_adapter()
    assert plain_lora_of(layer) is None


@pytest.mark.parametrize("is_quantized", [False, True])
def test_our_mark_has_peft_checkpoint_a_model_and_keep_its_dtype(is_quantized):
    trainer.mark_quantized(model := random_model().bfloat16(), is_quantized)
    peft.prepare_model_for_kbit_training(model)
    assert (model.is_gradient_checkpointing, model.dtype == torch.bfloat16) == (is_quantized, is_quantized)


def test_only_a_name_that_was_offered_gets_our_tokenizer(monkeypatch, tmp_path):
    assert transformers.Trainer.create_accelerator_and_postprocess.__wrapped__
    monkeypatch.setitem(trainer._tokenizers, "model.gguf", lambda: "ours")
    assert transformers.AutoTokenizer.from_pretrained("model.gguf", revision=None, trust_remote_code=False) == "ours"
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(pretrained_model_name_or_path=tmp_path).vocab_size == 256


def test_a_module_is_noticed_once_it_has_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "later_module.py").write_text("value = 7")
    seen = []
    for _ in range(2):
        after_import("later_module", lambda module: seen.append(module.value))
    assert not seen
    importlib.import_module("later_module")
    after_import("later_module", lambda module: seen.append(sys.modules.pop(module.__name__).value))
    assert seen == [7, 7, 7]


SPELLINGS = {
    ("llama", "LlamaRMSNorm", "forward"): "rms_norm",
    ("gpt_oss", "GptOssRMSNorm", "forward"): "rms_norm",
    ("gemma3", "Gemma3RMSNorm", "forward"): "zero_centred_norm",
    ("qwen3_5", "Qwen3_5RMSNorm", "forward"): "zero_centred_norm",
    ("cohere", "CohereLayerNorm", "forward"): None,
    ("gemma4", "Gemma4RMSNorm", "forward"): None,
    ("qwen3_moe", "Qwen3MoeExperts", GATE): "gate_of_halves",
    ("gpt_oss", "GptOssExperts", GATE): "limited_gate",
}


def modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def test_layers_are_known_by_their_steps():
    assert {key: spelling_of(getattr(modeling(key[0]), key[1]), key[2]) for key in SPELLINGS} == SPELLINGS
    assert [is_rope_of_halves(type(modeling(each).apply_rotary_pos_emb)) for each in ("gpt_oss", "llama")] == [
        True,
        False,
    ]
