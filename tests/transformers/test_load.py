"""`vkgemm.transformers.load` gives the model that the checkpoint holds, or says why not."""

import gc
import json
import re
from types import SimpleNamespace

import psutil
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import vkgemm as vg
from tests.support.checkpoints import (
    EXPERTS,
    assert_same_model,
    random_ids,
    random_model,
    with_weights_of,
    write_folder,
    write_gguf,
    write_tokenizer,
)
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers import load
from vkgemm.transformers._loading.load import configs_of


def formats(model):
    return {name: each.format for name, each in model.named_parameters() if isinstance(each, QuantizedTensor)}


def with_experts(writer):
    writer.add_expert_count(4)
    writer.add_expert_used_count(2)
    writer.add_expert_feed_forward_length(32)


def with_window(writer):
    writer.add_sliding_window(4)


def as_gpt_oss(writer):
    with_experts(writer)
    writer.add_sliding_window(4)
    writer.add_rope_freq_base(10000)


def rare(*values):
    return pytest.param(*values, marks=pytest.mark.rare)


LLAMA_4 = {**EXPERTS, "intermediate_size_mlp": 96}
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
ARCHITECTURES = [
    ("llama", "llama", {}, None),
    ("qwen3_moe", "qwen3moe", {**EXPERTS, "norm_topk_prob": True}, with_experts),
    ("gpt2", "gpt2", {"n_inner": 96, "tie_word_embeddings": True}, None),
    rare("qwen2", "qwen2", {"tie_word_embeddings": True}, None),
    rare("qwen3", "qwen3", {}, None),
    rare("phi3", "phi3", {}, None),
    rare("mistral", "llama", {"sliding_window": 4}, with_window),
    rare("mixtral", "llama", {**EXPERTS, **PLAIN_ROPE}, with_experts),
    rare(
        "gemma2", "gemma2", {"sliding_window": 4, "query_pre_attn_scalar": 32, "tie_word_embeddings": True}, with_window
    ),
    rare("gpt_oss", "gpt-oss", {**EXPERTS, **PLAIN_ROPE, "intermediate_size": 32, "sliding_window": 4}, as_gpt_oss),
    rare("bloom", "bloom", {"tie_word_embeddings": True}, None),
    rare("starcoder2", "starcoder2", {}, None),
]


@pytest.mark.parametrize(("model_type", "architecture", "changes", "describe"), ARCHITECTURES)
def test_a_gguf_file_gives_its_model_and_stays_quantized(tmp_path, model_type, architecture, changes, describe):
    cpu = random_model(model_type, **changes)
    path = write_gguf(tmp_path / "model.gguf", cpu, architecture, describe)
    model, _ = load(path, tokenizer=write_tokenizer(tmp_path))
    matrices = [name for name, each in model.named_parameters() if each.ndim > 1 and min(each.shape[-2:]) >= 32]
    assert formats(model) == dict.fromkeys(matrices, "Q8_0")
    assert_same_model(model, cpu)


def test_a_gguf_file_s_sampling_settings_reach_generation(tmp_path):
    def describe(writer):
        writer.add_sampling_temp(5.0)
        writer.add_sampling_top_k(2)

    path = write_gguf(tmp_path / "m.gguf", cpu := random_model(), "llama", describe)
    model, _ = load(path, tokenizer=write_tokenizer(tmp_path))
    for settings in model.generation_config, configs_of(str(path)).generation:  # the second is the server's
        assert (settings.do_sample, settings.temperature, settings.top_k) == (True, 5.0, 2)
    ids = random_ids(1, 8)
    drawn = {model.generate(ids.to("vk"), max_new_tokens=1)[0, -1].item() for _ in range(12)}
    assert drawn == set(cpu(ids).logits[0, -1].topk(2).indices.tolist())


def test_a_gguf_file_of_rotated_weights_is_refused(tmp_path):
    path = write_gguf(
        tmp_path / "m.gguf", random_model(), "llama", lambda writer: writer.add_uint32("prism.hadamard.version", 1)
    )
    with pytest.raises(vg.UnsupportedError, match=r"prism\.hadamard"):
        load(path)


def test_any_shard_of_a_split_file_serves(tmp_path):
    cpu = random_model()
    write_gguf(tmp_path / "model.gguf", cpu, "llama", split_max_tensors=8)
    assert_same_model(load(sorted(tmp_path.glob("*.gguf"))[1], tokenizer=write_tokenizer(tmp_path))[0], cpu)


@pytest.mark.parametrize(
    ("model_type", "changes", "format", "stored"),
    [
        ("llama", {}, None, {"BF16"}),
        ("llama", {"tie_word_embeddings": True}, "q4_k", {"Q5_0", "Q8_0"}),
        rare("mixtral", EXPERTS, "Q8_0", {"Q8_0"}),
        rare("gpt_oss", {**EXPERTS, "sliding_window": 4}, "Q8_0", {"Q8_0"}),
        rare("gpt_oss", EXPERTS, None, {"BF16"}),
        rare("gpt2", {}, None, {"BF16"}),
        rare("llama4_text", LLAMA_4, None, {"BF16"}),
        rare("llama4_text", LLAMA_4, "Q8_0", {"Q8_0", "BF16"}),  # its routers are linear layers, too small to encode
        rare(
            "gemma3_text", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}, None, {"BF16"}
        ),
        rare("llama", {"head_dim": 100}, None, {"BF16"}),
        rare("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, None, {"BF16"}),
    ],
)
def test_a_folder_gives_its_model(tmp_path, model_type, changes, format, stored):
    saved = random_model(model_type, **changes).bfloat16()
    model, tokenizer = load(write_folder(tmp_path, saved, max_shard_size="100KB"), format=format)
    assert tokenizer("w5 w7").input_ids == [5, 7]
    assert set(formats(model).values()) == stored
    for name, each in saved.state_dict().items():
        error = (model.state_dict()[name].cpu() - each).norm() / each.float().norm()
        assert error <= (0.06 if format else 0), name
    assert_same_model(model, with_weights_of(model, random_model(model_type, **changes)))


def test_the_weights_are_on_the_device_once_and_leave_with_the_model(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", random_model(hidden_size=512, intermediate_size=96), "llama")
    gc.collect()
    before = torch.vk.memory_allocated()
    model, _ = load(path, tokenizer=write_tokenizer(tmp_path))
    assert torch.vk.memory_allocated() - before < 1.1 * path.stat().st_size
    del model
    gc.collect()
    assert torch.vk.memory_allocated() - before < 4096


def test_a_dtype_gives_a_dense_model_ordinary_parameters(tmp_path):
    cpu = random_model()
    model, _ = load(write_folder(tmp_path, cpu), dtype=torch.float32)
    assert all(type(each) is torch.nn.Parameter and each.requires_grad for each in model.parameters())
    assert_same_model(model, cpu)


def edit(folder, change, **config):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.torch.save_file(
        {name: each.clone().contiguous() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def nibbles(codes, order=range(8)):
    """Eight of the last axis in each int32."""
    return sum(codes[..., place::8] << 4 * nibble for nibble, place in enumerate(order)).int()


def in_groups(method, act_order):
    def pack(n, k):
        codes, zeros = torch.randint(16, (k, n)), torch.randint(7, 10, (k // 32, n))
        scales, groups = (torch.rand(zeros.shape) * 0.01 + 0.02).half(), torch.arange(k) // 32
        groups = groups[torch.randperm(k)] if act_order else groups
        if method == "gptq":
            parts = {"qweight": nibbles(codes.T).T, "qzeros": nibbles(zeros - 1), "g_idx": groups.int()}
        else:
            parts = {"qweight": nibbles(codes, AWQ_ORDER), "qzeros": nibbles(zeros, AWQ_ORDER)}
        return parts | {"scales": scales}, ((codes - zeros[groups]) * scales[groups].float()).T

    return {"quant_method": method, "bits": 4, "group_size": 32, "desc_act": act_order, "sym": False}, pack


def in_float8(n, k):
    codes, scale = torch.randn(n, k).to(torch.float8_e4m3fn), torch.rand(1, 1) * 0.05 + 0.1
    return {"weight": codes, "weight_scale_inv": scale}, codes.float() * scale


def packed_pair(folder, model, settings, pack):
    """The folder with its layers packed, and a second one with their decoded weights."""
    decoded = {}

    def replace(tensors):
        for name in [name for name in tensors if re.search(r"(_proj|w\d)\.weight", name)]:
            parts, decoded[name] = pack(*tensors.pop(name).shape)
            tensors |= {name.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()}

    packed = edit(write_folder(folder / "packed", model), replace, quantization_config=settings)
    plain = edit(write_folder(folder / "plain", model), lambda tensors: tensors.update(decoded))
    return packed, transformers.AutoModelForCausalLM.from_pretrained(plain)


AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}


@pytest.mark.parametrize(
    ("model_type", "settings", "pack", "format"),
    [
        pytest.param("llama", *in_groups("gptq", True), "INT4_G32", marks=pytest.mark.thorough),
        rare("qwen2", *in_groups("awq", False), "INT4_G32"),
        rare("mixtral", *in_groups("gptq", False), "INT4_G32"),
        rare("qwen3_moe", FP8, in_float8, "FP8_ROW"),
    ],
)
def test_a_quantized_folder_gives_its_model_and_stays_quantized(tmp_path, model_type, settings, pack, format):
    folder, cpu = packed_pair(tmp_path, random_model(model_type, **EXPERTS), settings, pack)
    model, _ = load(folder)
    projections = [name for name, each in model.named_parameters() if "_proj" in name and each.ndim > 1]
    assert formats(model) == dict.fromkeys(projections, format)
    assert_same_model(model, cpu)


def test_a_quantized_gemma_3n_keeps_its_own_scales(tmp_path):
    sizes = {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 32, "laurel_rank": 32}
    sizes |= {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]}
    folder, cpu = packed_pair(tmp_path, random_model("gemma3n_text", **sizes), FP8, in_float8)
    model, _ = load(folder)
    assert "model.layers.0.altup.correct_output_scale" in model.state_dict()
    torch.testing.assert_close({name: each.cpu() for name, each in model.state_dict().items()}, cpu.state_dict())


def test_experts_in_act_order_are_refused(tmp_path):
    with pytest.raises(ValueError, match="act-order"):
        load(packed_pair(tmp_path, random_model("mixtral", **EXPERTS), *in_groups("gptq", True))[0])


@pytest.mark.rare
def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    cpu = random_model("gpt_oss", **EXPERTS, intermediate_size=64)  # so that `down_proj` fits either way round

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, k, n = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 123, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            cpu.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()

    model, _ = load(edit(write_folder(tmp_path, cpu), pack, quantization_config={"quant_method": "mxfp4"}))
    assert set(formats(model).values()) == {"MXFP4"}
    assert_same_model(model, cpu)


def test_a_path_that_is_missing_is_named():
    with pytest.raises(FileNotFoundError, match="no file or folder '/no/such/model'"):
        load("/no/such/model")


def test_a_head_of_its_own_is_used_though_the_config_says_tied(tmp_path):
    cpu = random_model().half()
    model, _ = load(edit(write_folder(tmp_path, cpu), dict, tie_word_embeddings=True))
    assert torch.equal(model.lm_head.weight.cpu(), cpu.lm_head.weight.float())
    assert torch.equal(model.model.embed_tokens.weight.cpu(), cpu.model.embed_tokens.weight.float())


def test_a_tied_table_may_be_stored_as_the_head(tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    cpu = random_model(tie_word_embeddings=True).half()
    model, _ = load(edit(write_folder(tmp_path, cpu), rename))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight.cpu(), cpu.lm_head.weight.float())


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"), {}, "lacks.*layers.1.mlp.up_proj"),
        (dict, {"intermediate_size": 128}, r"mlp.*\(64, 96\).*\(64, 128\)"),
    ],
)
def test_weights_that_do_not_suit_the_config_are_refused(tmp_path, change, config, message):
    with pytest.raises(ValueError, match=message):
        load(edit(write_folder(tmp_path, random_model()), change, **config))


def test_a_model_that_is_too_large_is_refused_with_a_format_that_fits(tmp_path, monkeypatch):
    folder = write_folder(tmp_path, random_model(hidden_size=256, intermediate_size=1024).half())
    monkeypatch.setattr(torch.vk, "mem_get_info", lambda device: (1_300_000, 2**40))
    monkeypatch.setattr(torch.vk, "memory_reserved", torch.vk.memory_allocated)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=0))
    with pytest.raises(torch.OutOfMemoryError, match=r"takes 3\.4 MB.* has 1\.3 MB free.*Q4_K"):
        load(folder)
    assert "Q4_K" in formats(load(folder, format="Q4_K")[0]).values()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"format": "Q9"}, "format must be"), ({"kv_format": "Q4_K"}, "kv_format"), ({"device_map": "cpu"}, "device_map")],
)
def test_a_wrong_option_is_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        load(write_folder(tmp_path, random_model()), **options)
