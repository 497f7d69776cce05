"""A multi-token head's logits are llama.cpp's, from a GGUF file and from the same weights in safetensors."""

import copy

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import vkgemm as vg
from tests.support.checkpoints import STATEFUL, random_model, with_weights_of, write_folder, write_tokenizer
from tests.support.paths import DATA
from tests.support.vision import random_vision_model, text_ids
from tests.transformers.test_converted_files import IN_FLOAT16
from tests.transformers.test_drafts import without_drafts
from vkgemm.transformers import load
from vkgemm.transformers._generation.drafts.models import FromHead
from vkgemm.transformers._generation.drafts.policy import Policy

FILES = {name: DATA / "heads" / f"{name}.gguf" for name in ("qwen35", "qwen35moe")}
FILES |= {name: DATA / "converted" / f"{name}.gguf" for name in ("glm4moe", "deepseek2-glm")}
LLAMA_CPP = np.load(DATA / "heads" / "logits.npz")
QWENS_OWN = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}


def on_the_cpu(model):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    del (config := copy.deepcopy(model.config)).quantization_config
    return with_weights_of(model, type(model)._from_config(config, **options)).eval()


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load_file(path) | tensors, path, {"format": "pt"})
    return folder


def as_safetensors(folder, path, model):
    """Under the names that the makers' checkpoints have."""
    cpu, layer = on_the_cpu(model), on_the_cpu(model.generate.drafts.helper.layer)
    layer.save_pretrained(folder / "layer")
    stored, count = safetensors.torch.load_file(folder / "layer" / "model.safetensors"), cpu.config.num_hidden_layers
    file = {each.name: each for each in gguf.GGUFReader(path).tensors}
    own = {name: file[f"blk.{count}.nextn.{name}.weight"] for name in QWENS_OWN}
    own = {name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for name, each in own.items()}
    if cpu.config.model_type.startswith("qwen"):
        prefix, head = "mtp.layers.0.", {"mtp.norm.weight": stored["norm.weight"]}
        head |= {f"mtp.{QWENS_OWN[name]}.weight": each - float(each.ndim == 1) for name, each in own.items()}
    else:
        prefix = f"model.layers.{count}."
        own |= {"shared_head.norm": stored["norm.weight"], "shared_head.head": cpu.lm_head.weight.detach().clone()}
        head = {f"{prefix}{name}.weight": each for name, each in own.items()}
    head |= {name.replace("layers.0.", prefix): each for name, each in stored.items() if name.startswith("layers.0.")}
    return add_tensors(write_folder(folder / "whole", cpu), head)


def with_a_head(folder, cpu, lacking=None):
    """A copy of Qwen's last layer stands for it."""
    width, last = cpu.config.get_text_config().hidden_size, cpu.get_decoder().layers[-1]
    head = {f"mtp.layers.0.{name}": each.bfloat16() for name, each in last.state_dict().items() if name != lacking}
    head |= {
        f"mtp.{name}.weight": torch.zeros(width) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    return add_tensors(write_folder(folder, cpu), head | {"mtp.fc.weight": torch.randn(width, 2 * width).bfloat16()})


@pytest.fixture
def drafted(monkeypatch):
    """The head's logits, of three drafts at every step."""
    made, step = [], FromHead._step
    monkeypatch.setattr(FromHead, "_step", lambda *args: made.append(step(*args)) or made[-1])
    monkeypatch.setattr(Policy, "count", lambda *_, **__: 3)
    return made


@pytest.mark.rare
@pytest.mark.parametrize("is_gguf", [True, False], ids=["GGUF", "safetensors"])
@pytest.mark.parametrize("name", FILES)
@torch.no_grad()
def test_a_head_gives_llama_cpps_logits(tmp_path, drafted, name, is_gguf):
    model = load(FILES[name], tokenizer=write_tokenizer(tmp_path), draft="mtp")[0]
    model = model if is_gguf else load(as_safetensors(tmp_path, FILES[name], model))[0]
    ids = torch.from_numpy(LLAMA_CPP["ids"])[None].to("vk")
    drafter = model.generate.drafts.drafter_for(model, ids[0].tolist())
    drafter.hidden.append(model.model(ids[:, :-1]).last_hidden_state)
    drafter.draft(3, ids)
    errors = torch.cat(drafted, 1)[0].cpu().numpy() - LLAMA_CPP[name]
    assert (np.linalg.norm(errors, axis=1) / np.linalg.norm(LLAMA_CPP[name], axis=1)).max() < IN_FLOAT16


@pytest.mark.rare
@pytest.mark.parametrize("name", ["qwen35", "glm4moe", "deepseek2-glm"])
@pytest.mark.parametrize("on_pages", [False, True], ids=["generate", "a lone request"])
@torch.no_grad()
def test_each_step_drafts_as_if_from_the_start(tmp_path, monkeypatch, drafted, name, on_pages):
    """So the head's cache and the hidden states that wait for it hold only what was accepted."""
    model, firsts, draft = load(FILES[name], tokenizer=write_tokenizer(tmp_path))[0], [], FromHead.draft

    def noting(self, count, like):
        firsts.append((list(self.tokens), len(drafted)))
        return draft(self, count, like)

    monkeypatch.setattr(FromHead, "draft", noting)
    ids = torch.from_numpy(LLAMA_CPP["ids"])[None].to("vk")
    options = {"max_new_tokens": 16, "eos_token_id": model.config.vocab_size, "do_sample": False}
    expected = without_drafts(model, ids, **options)[0].tolist()
    if on_pages:
        sizes = transformers.ContinuousBatchingConfig(max_batch_tokens=16, max_requests_per_batch=4)
        results = model.generate_batch(ids.tolist(), transformers.GenerationConfig(**options), sizes, warmup=False)
        assert [each.prompt_ids + each.generated_tokens for each in results.values()] == [expected]
    else:
        assert model.generate(ids, **options).tolist() == [expected]
    assert len(firsts) > 2
    cpu = on_the_cpu(model)
    for tokens, place in firsts:
        fresh = model.generate.drafts.drafter_for(model, list(tokens))
        fresh.hidden.append(cpu.model(torch.tensor([tokens[:-1]])).last_hidden_state.to("vk"))
        draft(fresh, 1, ids)
        assert (drafted[place] - drafted[-1]).norm() < IN_FLOAT16 * drafted[-1].norm()


@pytest.mark.rare
@pytest.mark.parametrize("format", [None, "Q8_0"])
def test_a_model_that_sees_drafts_with_its_head(tmp_path, drafted, format):
    model = load(with_a_head(tmp_path, random_vision_model("qwen3_5")), format=format, kv_format="f32")[0]
    ids, options = text_ids(1, 6).to("vk"), {"max_new_tokens": 8, "min_new_tokens": 8}
    assert model.generate(ids, **options).tolist() == without_drafts(model, ids, **options).tolist()
    assert drafted
    assert model.generate.drafts.helper.layer.layers[0].mlp.up_proj.weight.format == (format or "BF16")


@pytest.mark.parametrize("lacking", ["self_attn.q_norm.weight", "mlp.experts.down_proj"])
def test_a_head_that_is_not_whole_is_left_alone(tmp_path, lacking):
    folder = with_a_head(tmp_path, random_model("qwen3_5_moe_text", **STATEFUL["qwen3_5_moe_text"]), lacking)
    assert load(folder)[0].generate.drafts.helper is None
    with pytest.raises(vg.UnsupportedError, match=f"its head has no {lacking}"):
        load(folder, draft="mtp")
