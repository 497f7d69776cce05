"""What `_compat`'s gguf, pretrained and quantizer rely on in transformers. A failure here means that it has changed."""

import numpy as np
import pytest
import torch
import transformers
from transformers.core_model_loading import MergeModulelist

from tests.support.checkpoints import EXPERTS, random_model, write_folder
from vkgemm._checkpoints.architectures import ARCHITECTURES
from vkgemm.transformers._compat import gguf, pretrained
from vkgemm.transformers._compat.quantizer import Storage
from vkgemm.transformers._loading.quantizer import Quantizer


def readers(tensors, calls):
    return {name: lambda name=name: calls.append(name) or tensors[name] for name in tensors}


def test_readers_are_called_once_and_the_report_names_what_is_left_over():
    cpu, calls = random_model(), []
    tensors = cpu.state_dict()
    tensors["odd"] = tensors.pop("model.norm.weight")
    loaded = pretrained.from_pretrained(
        type(cpu), readers(tensors, calls), {"config": cpu.config, "dtype": torch.float32}
    )
    assert (loaded.missing, loaded.unused) == (["model.norm.weight"], ["odd"])
    assert sorted(calls) == sorted(tensors.keys() - {"odd"})
    assert torch.equal(loaded.model.lm_head.weight, cpu.lm_head.weight)


def test_a_conversion_s_error_reaches_us_and_others_see_transformers_own(tmp_path, monkeypatch):
    cpu = random_model("mixtral", **EXPERTS)
    folder = str(write_folder(tmp_path, cpu))
    monkeypatch.setattr(MergeModulelist, "convert", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pretrained.from_pretrained(type(cpu), folder, {})
    with pytest.raises(RuntimeError, match="conversion"):
        type(cpu).from_pretrained(folder)


def test_a_decoder_s_layers_are_not_split():
    assert pretrained.unsplit_classes(random_model()) == {"LlamaDecoderLayer"}


def test_the_hook_sees_the_empty_model_and_then_gives_each_stacked_weight(tmp_path, monkeypatch):
    cpu, seen = random_model("mixtral", **EXPERTS), []

    def place(hook, name, loaded, expected):
        assert (expected.is_meta, expected.shape, hook.quantization_config.format) == (True, loaded.shape, "Q8_0")
        seen.append(name)
        return loaded + 1

    monkeypatch.setattr(Quantizer, "prepare", lambda hook, model: seen.append(model.device.type))
    monkeypatch.setattr(Quantizer, "place", place)
    model = type(cpu).from_pretrained(write_folder(tmp_path, cpu), quantization_config=Storage(format="Q8_0"))
    assert (seen[0], sorted(seen[1:])) == ("meta", sorted(cpu.state_dict()))
    torch.testing.assert_close(model.state_dict(), {name: each + 1 for name, each in cpu.state_dict().items()})
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path / "saved")


def test_the_architectures_that_transformers_renames():
    assert set(filter(gguf.renames_tensors, ARCHITECTURES)) == {"qwen35", "qwen35moe", "lfm2"}


def test_its_conversions_take_a_gguf_file_s_names(monkeypatch):
    cpu = random_model("lfm2", layer_types=["conv", "full_attention"])
    kernel = cpu.model.layers[0].conv.conv.weight
    monkeypatch.setattr(Quantizer, "place", lambda hook, name, loaded, expected: loaded)
    options = {"config": cpu.config, "dtype": torch.float32, "quantization_config": Storage(gguf_architecture="lfm2")}
    tensors = {"blk.0.shortconv.conv.weight": kernel.detach().squeeze(1)}
    loaded = pretrained.from_pretrained(type(cpu), readers(tensors, []), options)
    assert torch.equal(loaded.model.model.layers[0].conv.conv.weight, kernel)


@pytest.mark.parametrize(
    ("architecture", "name", "stored", "expected"),
    [
        ("llama", "blk.0.attn_q.bias", range(8), [0, 2, 1, 3, 4, 6, 5, 7]),
        ("llama", "blk.0.attn_k.bias", range(4), [0, 2, 1, 3]),
        ("qwen2", "blk.0.attn_q.bias", range(4), [0, 1, 2, 3]),
        ("bloom", "blk.0.attn_qkv.bias", range(6), [0, 2, 4, 1, 3, 5]),
        *((name, "blk.0.attn_norm.weight", [3], [2]) for name in ("gemma2", "gemma3", "nemotron")),
        ("gemma4", "blk.0.attn_norm.weight", [3], [3]),
        ("mamba", "blk.0.ssm_a", [[-1.0]], [[0.0]]),
        ("mamba", "blk.0.ssm_conv1d.weight", [[1, 2]], [[[1, 2]]]),
        ("qwen2moe", "blk.0.ffn_gate_inp_shexp.weight", [1, 2], [[1, 2]]),
    ],
)
def test_it_undoes_the_converter_s_changes(architecture, name, stored, expected):
    config = transformers.PreTrainedConfig(num_attention_heads=2, num_key_value_heads=1, n_head=2, hidden_size=2)
    assert gguf.unconverter(architecture, config)(name, np.array(stored)).tolist() == expected


@pytest.mark.parametrize(("model_type", "interleaves"), [("mixtral", False), ("gpt_oss", True)])
def test_experts_say_how_their_gate_and_up_lie(model_type, interleaves):
    assert gguf.interleaves_gate_and_up(random_model(model_type, **EXPERTS).model.layers[0].mlp.experts) == interleaves
