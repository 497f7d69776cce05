"""Small random models of many of transformers' architectures, beside the CPU. Run it with scripts/torch-models."""

import copy
import json

import pytest
import torch
import transformers

from bench import torch_models
from tests.support.beside_cpu import moved

TOLERANCE = 1e-4  # relative, in L2
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 4, "moe_intermediate_size": 32}
SIZES |= {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 32}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0, "rotary_dim": 8}
SIZES |= {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 96,
    "encoder_ffn_dim": 96,
    "ffn_dim": 96,
}
SIZES |= {"word_embed_proj_dim": 64, "embedding_size": 64, "image_size": 32, "patch_size": 8}

DECODERS = "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 cohere granite starcoder2 stablelm"
DECODERS += " gpt_neox gptj gpt_bigcode opt bloom falcon mpt mixtral qwen2_moe qwen3_moe olmoe gpt_oss mamba"
ENCODERS = "roberta distilbert albert electra deberta-v2 mpnet modernbert clip_text_model bart t5"
VISION = {
    **{name: {} for name in ("clip_vision_model", "siglip_vision_model", "deit", "beit")},
    "swin": {"patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
    "convnext": {"patch_size": 2, "num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "regnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "groups_width": 4},
}
MODELS = {
    **{name: (transformers.AutoModelForCausalLM, {}) for name in DECODERS.split()},
    **{name: (transformers.AutoModel, {}) for name in ENCODERS.split()},
    **{name: (transformers.AutoModel, sizes) for name, sizes in VISION.items()},
}


def tiny_config(name, sizes, changes):
    """With those of the sizes that it has."""
    defaults = transformers.AutoConfig.for_model(name)
    names = {each: defaults.attribute_map.get(each, each) for each in sizes}
    known = {names[each]: value for each, value in sizes.items() if names[each] in vars(defaults)}
    return transformers.AutoConfig.for_model(name, **known | changes)


def build(name):
    kind, changes = MODELS[name]
    model = kind.from_config(tiny_config(name, SIZES, changes)).float().eval()
    if name in VISION:
        return model, {"pixel_values": torch.randn(2, 3, 32, 32)}
    inputs = {
        "input_ids": torch.randint(3, 96, (2, 7)),
        "attention_mask": (torch.arange(7) < torch.tensor([[7], [5]])).long(),
    }
    return model, inputs | ({"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else {})


def assert_close(found, expected):
    assert (found.cpu().double() - expected).norm() < TOLERANCE * expected.norm()


def with_gradients(model, inputs):
    y = model(**inputs)[0]
    y.backward(torch.arange(y.numel()).view(y.shape).cos().to(y.device))
    return y, torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


@pytest.mark.parametrize("name", MODELS)
def test_results_and_gradients(name):
    cpu, inputs = build(name)
    found = with_gradients(copy.deepcopy(cpu).to("vk"), moved(inputs))
    for ours, theirs in zip(found, with_gradients(cpu, inputs), strict=True):
        assert_close(ours, theirs)


@torch.no_grad()
@pytest.mark.parametrize("name", MODELS)
def test_compiled_and_replayed(name):
    torch.compiler.reset()
    cpu, inputs = build(name)
    fast = torch.compile(copy.deepcopy(cpu).to("vk"), backend="vkgemm")
    for _ in range(2):
        assert_close(fast(**moved(inputs))[0], cpu(**inputs)[0])


def test_the_benchmark_runs_every_row(tmp_path):
    assert torch_models.main(["--small", "--out", str(tmp_path / "vk.json")]) == 0
    rows = json.loads((tmp_path / "vk.json").read_bytes())["rows"]
    assert [row["peak_bytes"] > 0 for row in rows] == [True] * 7
