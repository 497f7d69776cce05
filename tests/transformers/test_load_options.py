"""Each option of `load` is applied, or refused by name."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from transformers.core_model_loading import MergeModulelist

import vkgemm as vg
from tests.support.checkpoints import EXPERTS, random_model, write_folder, write_gguf, write_tokenizer
from tests.transformers.test_load import FP8, edit, formats, in_float8, in_groups, packed_pair, with_experts
from tests.transformers.test_several_devices import second_device  # noqa: F401
from vkgemm.transformers import load


def weights(model):
    return {name: each.cpu() for name, each in model.state_dict().items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """3.4 MB of weights."""
    return write_folder(tmp_path_factory.mktemp("dense"), random_model(hidden_size=256, intermediate_size=1024).half())


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """1.3 MB of weights: four layers of 0.27 MB, and two tables of 0.05 MB."""
    cpu = random_model(hidden_size=512, num_hidden_layers=4)
    return write_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", cpu, "llama")


@pytest.mark.parametrize("limit", [{0: "2MB"}, {0: "1.9MiB", "disk": "1GB"}, {"vk:0": 2_000_000, "cpu": 0}])
def test_a_dict_with_no_room_in_the_host_is_a_budget_for_all_the_weights(folder, limit):
    with pytest.raises(torch.OutOfMemoryError, match=r"takes 3\.4 MB.* 2\.0 MB free within max_memory.*Q6_K"):
        load(folder, max_memory=limit)
    assert "Q6_K" in formats(load(folder, max_memory=limit, format="Q6_K")[0]).values()


def test_only_a_model_that_fits_in_neither_is_refused(folder):
    with pytest.raises(
        torch.OutOfMemoryError, match=r"3\.4 MB.* 1\.0 MB free within max_memory, and the host 1\.0.*Q6_K"
    ):
        load(folder, device_map="auto", max_memory={0: "1MB", "cpu": "1MB"})
    with pytest.raises(torch.OutOfMemoryError, match=r"2\.0 MB free within max_memory\."):
        load(folder, max_memory="2MB", dtype=torch.float16)  # trainable parameters stay on the device
    with pytest.raises(vg.UnsupportedError, match="max_memory has no entry for vk:0"):
        load(folder, max_memory={"cpu": "1GB"})


@pytest.mark.parametrize("limit", ["12", "much", "-1GB", -1, 1.5, True, ["1GB"], {0: None}, {"cuda:0": "1GB"}, {99: 1}])
def test_a_max_memory_that_is_no_size(folder, limit):
    with pytest.raises(ValueError, match="max_memory"):
        load(folder, max_memory=limit)


def test_max_memory_holds_where_weights_grow_as_they_load(folder, tmp_path):
    torch.save(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), tmp_path / "pytorch_model.bin")
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(tmp_path)
    model, _ = load(tmp_path, tokenizer=folder, max_memory={0: "4MB"})
    assert set(formats(model).values()) == {"F16"}
    exact = sum(2 * each.numel() if each.ndim > 1 else each.nbytes for each in model.parameters())
    with pytest.raises(torch.OutOfMemoryError, match=f"took .* bytes, and max_memory allows {exact:,}"):
        load(tmp_path, tokenizer=folder, max_memory={0: exact})  # which leaves nothing for the rope's frequencies


@pytest.mark.usefixtures("second_device")
@pytest.mark.parametrize(
    ("limits", "places"),
    [
        ({0: "0.4MB", 1: "1.2MB"}, [0, 1, 1, 1]),
        ({0: "3MB", 1: "1MB"}, [0, 0, 0, 1]),
        ({0: "0.92MB", 1: "0.4MB"}, [0, 0, 0, 1]),
        ({0: "0.7MB", 1: "0.7MB"}, [0, 0, 1, 1]),
        ({1: "2MB"}, [1, 1, 1, 1]),
    ],
)
def test_auto_follows_max_memory(file, folder, limits, places):
    model, _ = load(file, tokenizer=folder, device_map="auto", max_memory=limits)
    assert [layer.mlp.up_proj.weight.device.index for layer in model.model.layers] == places


@pytest.mark.usefixtures("second_device")
def test_each_device_must_hold_its_own_part(file, folder):
    own_map = {"model": 0, "lm_head": 1}
    with pytest.raises(torch.OutOfMemoryError, match="the layers on vk:0 take"):
        load(file, tokenizer=folder, device_map=own_map, max_memory={0: "1MB", 1: "1MB"})
    with pytest.raises(vg.UnsupportedError, match="no entry for vk:1"):
        load(file, tokenizer=folder, device_map=own_map, max_memory={0: "2MB"})


def test_format_leaves_a_quantized_file_as_it_is_and_the_room_check_agrees(file, folder):
    stored, _ = load(file, tokenizer=folder)
    for format in "Q2_K", "F16":
        model, _ = load(file, tokenizer=folder, format=format, max_memory={0: "1.3MB"})
        assert formats(model) == formats(stored)
        torch.testing.assert_close(weights(model), weights(stored), atol=0, rtol=0)
    with pytest.raises(torch.OutOfMemoryError, match="quantized already"):
        load(file, tokenizer=folder, format="Q2_K", max_memory={0: "1MB"})


def test_format_encodes_only_the_dense_layers_of_a_quantized_folder(tmp_path):
    model, _ = load(packed_pair(tmp_path, random_model(), *in_groups("gptq", False))[0], format="Q8_0")
    assert {name for name, format in formats(model).items() if format != "INT4_G32"} == {
        *("lm_head.weight", "model.embed_tokens.weight")
    }
    assert formats(model)["lm_head.weight"] == "Q8_0"


def test_format_leaves_experts_whose_gate_and_up_differ_in_format(tmp_path, monkeypatch):
    add = gguf.GGUFWriter.add_tensor

    def with_coarser_gates(writer, name, values, raw_dtype=None):
        if "gate_exps" in name:
            values, raw_dtype = gguf.dequantize(values, raw_dtype), gguf.GGMLQuantizationType.Q5_0
            values = gguf.quantize(values, raw_dtype)
        add(writer, name, values, raw_dtype=raw_dtype)

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", with_coarser_gates)
    path = write_gguf(tmp_path / "m.gguf", random_model("mixtral", **EXPERTS), "llama", with_experts)
    model, _ = load(path, tokenizer=write_tokenizer(tmp_path), format="Q4_0")
    for part, format in ("gate", "Q5_0"), ("up", "Q8_0"):
        weights = getattr(model.model.layers[0].mlp.experts, f"{part}_proj")
        assert weights.format == format
        np.testing.assert_array_equal(weights.cpu(), vg.dequantize(vg.load_gguf(path)[f"blk.0.ffn_{part}_exps.weight"]))


@pytest.mark.parametrize("options", [{"torch_dtype": torch.bfloat16}, {"dtype": "bfloat16"}])
def test_the_dtype_under_either_name(folder, options):
    model, _ = load(folder, **options)
    assert {(type(each), each.dtype) for each in model.parameters()} == {(torch.nn.Parameter, torch.bfloat16)}


@pytest.mark.parametrize("options", [{"variant": "other"}, {"subfolder": "other"}, {"use_safetensors": False}])
def test_options_that_choose_among_a_folder_s_weights(tmp_path, options):
    usual, other = random_model(), random_model()
    other.lm_head.weight.data += 1
    write_folder(tmp_path / "other", other)
    torch.save(other.state_dict(), write_folder(tmp_path, usual) / "pytorch_model.bin")
    write_folder(tmp_path, other, variant="other", max_shard_size="150KB")
    torch.testing.assert_close(weights(load(tmp_path, **options)[0]), other.state_dict())
    torch.testing.assert_close(weights(load(tmp_path)[0]), usual.state_dict())


def test_a_config_of_the_caller_s_is_used_and_left_as_it_was(folder, tmp_path):
    config = transformers.AutoConfig.from_pretrained(folder, rms_norm_eps=0.5)
    config.save_pretrained(tmp_path)
    for given in config, str(tmp_path):
        model, _ = load(folder, config=given, eos_token_id=7)
        assert (model.config.rms_norm_eps, model.config.eos_token_id) == (0.5, 7)
        assert model.generation_config.eos_token_id == 7
    assert config.eos_token_id == 2


def test_generation_settings_in_an_older_config(tmp_path):
    (edit(write_folder(tmp_path, random_model()), dict, no_repeat_ngram_size=3) / "generation_config.json").unlink()
    assert load(tmp_path)[0].generation_config.no_repeat_ngram_size == 3


def test_a_model_s_own_generate_needs_trust(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (write_folder(tmp_path / "m", random_model()) / "custom_generate").mkdir()
    (tmp_path / "m/custom_generate/generate.py").write_text("def generate(model):\n    return type(model).__name__\n")
    assert load(tmp_path / "m", trust_remote_code=True)[0].generate() == "LlamaForCausalLM"
    assert load(tmp_path / "m")[0].generate.__name__ == "generate"


@pytest.mark.parametrize(
    "options",
    [
        {"quantization_config": {"quant_method": "fp8"}},
        {"state_dict": {"lm_head.weight": None}},
        {"output_loading_info": True},
        {"offload_folder": "offload"},
        {"adapter_kwargs": {"subfolder": "adapter"}},
        {"variant": "fp16"},
        {"use_safetensors": True},
        {"key_mapping": {"a": "b"}},
        {"subfolder": "other"},
        {"gguf_file": "other.gguf"},
        {"no_such_option": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_cannot_be_applied_is_named(file, folder, options):
    with pytest.raises((vg.UnsupportedError, ValueError, TypeError), match=next(iter(options))):
        load(file, tokenizer=folder, **options)


def test_a_quantized_pytorch_file_is_refused(tmp_path):
    packed, cpu = packed_pair(tmp_path, random_model(), FP8, in_float8)
    (packed / "model.safetensors").unlink()
    torch.save(cpu.state_dict(), packed / "pytorch_model.bin")
    with pytest.raises(vg.UnsupportedError, match="must come from safetensors"):
        load(packed)


@pytest.mark.parametrize(
    ("step", "options"),
    [
        ((vg, "asarray"), {}),
        ((MergeModulelist, "convert"), {"format": "Q8_0"}),
        ((MergeModulelist, "convert"), {"dtype": torch.float32}),
    ],
)
def test_running_out_of_memory_is_pytorch_s_error(tmp_path, monkeypatch, step, options):
    def fail(*_, **__):
        raise vg.OutOfMemoryError("no room for the test")

    write_folder(tmp_path, random_model("mixtral", **EXPERTS).half())
    monkeypatch.setattr(*step, fail)
    with pytest.raises(torch.OutOfMemoryError, match="no room for the test"):
        load(tmp_path, **options)
