"""What `_compat`'s gguf, pretrained and quantizer rely on in transformers. A failure here means that it has changed."""

import pytest
import torch
from transformers.core_model_loading import MergeModulelist

from tests.support.checkpoints import EXPERTS, random_model, write_folder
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


@pytest.mark.parametrize(("model_type", "interleaves"), [("mixtral", False), ("gpt_oss", True)])
def test_experts_say_how_their_gate_and_up_lie(model_type, interleaves):
    assert gguf.interleaves_gate_and_up(random_model(model_type, **EXPERTS).model.layers[0].mlp.experts) == interleaves
