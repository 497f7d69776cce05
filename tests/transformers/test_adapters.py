"""An adapter after its training: loaded, merged, saved and served. peft on the CPU is the oracle."""

import copy
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers

import vkgemm as vg
from tests.support.checkpoints import (
    STATEFUL,
    assert_same_logits,
    assert_same_model,
    assert_within_rounding,
    random_ids,
    random_model,
    with_weights_of,
    write_folder,
    write_gguf,
    write_tokenizer,
)
from tests.support.served import NAME, serving
from tests.transformers.test_converted_files import FILES, assert_near_the_source, ids_of
from tests.transformers.test_manual import add_vocabulary
from tests.transformers.test_serve import FLAGS, assert_greedy, prompt, text_of, write_endless
from vkgemm._checkpoints.formats import FORMATS, levels_of
from vkgemm._cli import main
from vkgemm.torch import quantize_
from vkgemm.torch._quantization.quantize import matrices_of
from vkgemm.transformers import load

IDS = random_ids(1, 7)


def write_adapter(folder, cpu, base="", seed=0, **options):
    """Gives the CPU's model with it."""
    torch.manual_seed(seed)
    options = {"r": 8, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    model = peft.get_peft_model(copy.deepcopy(cpu), peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    model.peft_config["default"].base_model_name_or_path = str(base)
    model.save_pretrained(folder, save_embedding_layers="lm_head" in options["target_modules"])
    return model


@pytest.fixture
def cpu(tmp_path, monkeypatch):
    """The model whose file is model.gguf, in the current folder."""
    monkeypatch.chdir(tmp_path)
    write_gguf("model.gguf", model := random_model(), "llama", add_vocabulary)
    return model


def dispatches_of(model):
    with torch.no_grad():
        output = model(IDS.to("vk"))
        for _ in range(4):
            with vg.default_device().profile() as profile:
                output = model(IDS[:, :1].to("vk"), cache=output.cache)
    return [each.kernel for each in profile.events if "narrow" not in each.kernel]  # which is part of a product


@pytest.mark.thorough
@pytest.mark.filterwarnings("error:vkgemm.*an operator at a time")
def test_an_adapters_folder_finds_its_base_and_adds_only_products(cpu):
    wanted = write_adapter("adapter", cpu, "model.gguf")
    model = load("adapter")[0]
    assert_same_model(model, wanted)
    assert not any(each.requires_grad for each in model.parameters())
    plain, adapted = dispatches_of(load("model.gguf")[0]), dispatches_of(model)
    assert len(adapted) <= len(plain) + 2 * (4 + 7), adapted  # a layer's first products are joined as its own are
    with model.disable_adapter():
        assert_same_model(model, cpu)


KINDS = {
    "dora": {"use_dora": True, "target_modules": ["q_proj"]},
    "a saved head": {"modules_to_save": ["lm_head", "norm"], "target_modules": ["v_proj"]},
    "tables": {"target_modules": ["embed_tokens", "lm_head"]},
    "ranks of their own": {"use_rslora": True, "rank_pattern": {"k_proj": 3}},
}


@pytest.mark.rare
@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_load_and_merge(cpu, kind):
    wanted = write_adapter("adapter", cpu, **KINDS[kind])
    model = load("model.gguf", adapter="adapter")[0]
    assert_same_model(model, wanted)
    assert_same_model(model.merge_and_unload(), wanted, 2e-3)


@pytest.mark.rare
@pytest.mark.filterwarnings("error:vkgemm.*an operator at a time")
@pytest.mark.parametrize("name", ["deepseek2-v3", "qwen35moe", "gpt-oss", "gemma3", "gpt2", "phi3"])
def test_an_adapter_stays_on_the_fast_path_in_any_kind_of_layer(name, tmp_path):
    words = write_tokenizer(tmp_path)
    base = load(FILES[name], tokenizer=words)[0]
    config = copy.deepcopy(base.config)
    cpu = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    linear = [each for each, matrix in matrices_of(cpu) if each.endswith(".weight") and not matrix.is_table]
    pattern = "|".join(each.removesuffix(".weight") for each in linear)
    wanted = write_adapter(tmp_path / "adapter", with_weights_of(base, cpu), target_modules=pattern, lora_alpha=1)
    model, ids = load(FILES[name], tokenizer=words, adapter=tmp_path / "adapter")[0], ids_of(name)[:, :8]
    with torch.no_grad():
        outputs = [model(ids[:, :5].to("vk"))]
        outputs += [model(ids[:, place, None].to("vk"), cache=outputs[0].cache) for place in range(5, 8)]
        assert_same_logits(torch.cat([each.logits for each in outputs], 1), wanted(ids).logits, 2e-3)


@pytest.mark.rare
def test_chat_takes_an_adapter_either_way(cpu, capsys):
    wanted, answers = write_adapter("adapter", cpu, "model.gguf", lora_alpha=32), []
    for words in ("model.gguf --adapter adapter", "adapter", "model.gguf"):
        assert main(f"chat {words} abc --temperature 0 --max-tokens 6".split()) == 0
        answers.append(capsys.readouterr().out)
    tokenizer = load("model.gguf")[1]
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "abc"}], return_tensors="pt")["input_ids"]
    expected = tokenizer.decode(wanted.generate(ids, max_new_tokens=6)[0, ids.shape[1] :], skip_special_tokens=True)
    assert answers[0].strip() == answers[1].strip() == expected.strip() != answers[2].strip()


OTHER_MODELS = {
    r"layers.0.mlp.gate_proj.lora_B.weight. is \(128, 8\), and not \(96, 8\)": {"intermediate_size": 128},
    "layers.1.self_attn.q_proj.lora_A.weight. is missing": {"num_hidden_layers": 1},
    "layers.2.mlp.gate_proj.lora_A.weight. has no place": {"num_hidden_layers": 3},
    "c_attn.lora_A.weight. has no place": {"model_type": "gpt2"},
}


@pytest.mark.parametrize("fault", OTHER_MODELS)
def test_an_adapter_of_another_model_is_refused_before_any_weights_load(cpu, fault):
    other = random_model(**OTHER_MODELS[fault])
    write_adapter("adapter", other, target_modules=["c_attn"] if "c_attn" in fault else ["q_proj", "gate_proj"])
    with vg.default_device().profile() as profile, pytest.raises(vg.UnsupportedError, match=f"another model.*{fault}"):
        load("model.gguf", adapter="adapter")
    assert not profile.events


def test_a_folder_that_cannot_serve_says_why(cpu, tmp_path):
    write_adapter("adapter", cpu, "gone.gguf")
    with pytest.raises(FileNotFoundError, match=r"made for 'gone\.gguf', which is not there"):
        load("adapter")
    with pytest.raises(FileNotFoundError, match="no adapter's folder"):
        load("model.gguf", adapter=tmp_path)
    (config := tmp_path / "adapter/adapter_config.json").write_text(config.read_text().replace("gone", "model"))
    with pytest.raises(ValueError, match="an adapter already"):
        load("adapter", adapter="adapter")
    os.truncate("adapter/adapter_model.safetensors", 5000)
    with pytest.raises(ValueError, match="is damaged"):
        load("adapter")
    for text in ("[]", "{", json.dumps({"base_model_name_or_path": "adapter"})):
        config.write_text(text)
        with pytest.raises(ValueError, match="names no base model"):
            load("adapter")
    for words in ("a=adapter --adapter a=adapter", "model.gguf", "a="):
        assert main(f"serve model.gguf --adapter {words}".split()) == 2


@pytest.mark.thorough
def test_merging_encodes_the_sum_again_and_can_be_undone(cpu):
    wanted = write_adapter("adapter", cpu, target_modules=["v_proj"])
    model = peft.PeftModel.from_pretrained(load("model.gguf")[0], "adapter")
    name = "model.layers.0.self_attn.v_proj"
    model.merge_adapter()
    model.unmerge_adapter()
    assert torch.equal(
        model.base_model.model.get_parameter(f"{name}.base_layer.weight").detach().cpu(),
        cpu.get_parameter(f"{name}.weight"),
    )
    merged = model.merge_and_unload(safe_merge=True).get_parameter(f"{name}.weight")
    exact = wanted.merge_and_unload().get_parameter(f"{name}.weight")
    assert merged.format == "Q8_0"
    assert_within_rounding(merged, exact)


@pytest.mark.parametrize(
    "format", [each if each == "Q4_K" else pytest.param(each, marks=pytest.mark.rare) for each in FORMATS[2:]]
)
def test_merging_keeps_a_change_that_is_far_under_a_step(format):
    torch.manual_seed(0)
    base = quantize_(torch.nn.Sequential(torch.nn.Linear(512, 512)), format)
    before = base[0].weight.detach().cpu()
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    base[0].scaling["default"] = 2.0 ** -(levels_of(format).codes.bit_length() + 3)
    wanted = base[0].get_delta_weight("default").detach().cpu()
    found = model.merge_and_unload()[0].weight.detach().cpu() - before
    assert (found * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("room", [None, pytest.param(300_000, marks=pytest.mark.rare)])
def test_dequantized_and_merged_it_saves_as_an_ordinary_checkpoint(cpu, room, monkeypatch):
    wanted = write_adapter("adapter", cpu)
    model, tokenizer = load("model.gguf", adapter="adapter")
    with pytest.raises(ValueError, match="dequantize"):
        load("model.gguf")[0].save_pretrained("merged")
    monkeypatch.setattr("vkgemm.transformers._loading.quantizer.ceiling_of", lambda *_: room)
    with pytest.warns(match="now on the CPU") if room else torch.no_grad():
        model.dequantize()
    model.merge_and_unload().save_pretrained("merged")
    tokenizer.save_pretrained("merged")
    assert "quantization_config" not in json.loads(Path("merged/config.json").read_bytes())
    assert_same_logits(
        transformers.AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, wanted(IDS).logits, 1e-9
    )


@pytest.mark.rare
@pytest.mark.parametrize("name", [each for each in FILES if each != "qwen3vl" and each != "qwen3vlmoe"])
def test_each_converted_file_saves_as_its_source(name, tmp_path):
    model = load(FILES[name], tokenizer=write_tokenizer(tmp_path))[0]
    model.dequantize().save_pretrained(tmp_path / "saved")
    saved, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    assert_near_the_source(saved(ids_of(name)).logits, name, 1e-5)


def test_saving_spares_the_base_and_an_interrupted_save_does_not_load(tmp_path):
    base, saved = write_folder(tmp_path / "base", random_model()), tmp_path / "saved"
    model, before = load(base, dtype=torch.float32)[0], {each: each.read_bytes() for each in base.iterdir()}
    model.save_pretrained(saved)
    model.save_pretrained(saved, max_shard_size="100KB")
    assert not (saved / "model.safetensors").exists()  # which would hide the shards
    files = {each.name: each.read_bytes() for each in saved.iterdir()}
    model.lm_head.weight.data += 1

    def fail_at(count, usual):
        calls = iter(range(count))

        def call(*args, **kwargs):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return usual(*args, **kwargs)

        return call

    def interrupt(name, usual, count):
        with mock.patch(name, fail_at(count, usual)), pytest.raises(KeyboardInterrupt):
            model.save_pretrained(saved, max_shard_size="100KB")

    interrupt("transformers.modeling_utils.safe_save_file", safetensors.torch.save_file, 1)
    assert {each.name: each.read_bytes() for each in saved.iterdir()} == files
    interrupt("os.replace", os.replace, 3)
    assert not (saved / "config.json").exists()

    for each in (model, peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig())):
        with pytest.raises(ValueError, match="over the model's own base"):
            each.save_pretrained(saved / ".." / "base")
    assert {each: each.read_bytes() for each in base.iterdir()} == before


@pytest.mark.rare
@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_request_chooses_its_adapter_and_shares_no_prefix_with_another(tmp_path, name):
    folder = write_endless(tmp_path / "base", cpu := random_model(name, **STATEFUL.get(name, {})))
    models = {NAME: cpu, "one": write_adapter(tmp_path / "1", cpu, seed=1, lora_alpha=16)}
    models[str(tmp_path / "2")] = write_adapter(tmp_path / "2", cpu, seed=2, r=3, target_modules=["q_proj", "up_proj"])

    def ask(model, ids):
        return served.client.completions.create(model=model, prompt=text_of(ids), max_tokens=8, temperature=0)

    with serving(folder, f"{FLAGS} --adapter one={tmp_path / '1'} --adapter {tmp_path / '2'}") as served:
        assert [each.id for each in served.client.models.list()] == list(models)
        for cached in (0, 64):
            for model, wanted in models.items():
                answer = ask(model, prompt(66))
                assert_greedy(wanted, prompt(66), answer.choices[0].text)
                assert answer.usage.prompt_tokens_details.cached_tokens == cached or name != "llama"
        asked = [(model, prompt(length)) for length in (2, 9, 5) for model in models]
        with ThreadPoolExecutor(9) as pool:
            for (model, ids), answer in zip(asked, pool.map(lambda each: ask(*each), asked), strict=True):
                assert_greedy(models[model], ids, answer.choices[0].text)
