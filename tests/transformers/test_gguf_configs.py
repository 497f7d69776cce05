"""A config read from GGUF keys must give the logits of the config that the keys describe."""

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vkgemm.transformers._loading.load import configs_of

KEYS = {
    "block_count": 2,
    "context_length": 64,
    "embedding_length": 32,
    "feed_forward_length": 48,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 0.125,
    "rope.freq_base": 500.0,
}
SETTINGS = {
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.125,
    "vocab_size": 40,
    "pad_token_id": None,
    "tie_word_embeddings": True,
}


def write(folder, architecture, keys, tensors=(), tokenizer=(), **options):
    """A key set to None is left out. Only the tensors' names and shapes matter, so a tuple stands for one."""
    writer = gguf.GGUFWriter(folder / "m.gguf", architecture, **options)
    for prefix, values in (architecture, KEYS | keys), ("tokenizer.ggml", dict(tokenizer)):
        for key, value in values.items():
            if value is not None:
                writer.add_key_value(f"{prefix}.{key}", value, gguf.GGUFValueType.get_type(value))
    usual = {"token_embd.weight": (40, 32), **{f"blk.{i}.attn_norm.weight": (32,) for i in range(6)}}
    for name, tensor in (usual | dict(tensors)).items():
        writer.add_tensor(name, np.zeros(tensor, "f4") if isinstance(tensor, tuple) else np.array(tensor, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return max(folder.glob("*.gguf"))


def config_of(path):
    return configs_of(str(path)).model


def rope(rope_type="default", **more):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **more}}


def llama_3(context):
    """The settings, and the tensor that stands for them."""
    more = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": context}
    blends = np.clip((context / (2 * np.pi * 5e5 ** (np.arange(16) / 16)) - 1) / 3, 0, 1)
    settings = rope("llama3", rope_theta=5e5, **more) | {"head_dim": 32, "max_position_embeddings": 2**14}
    keys = {"rope.freq_base": 5e5, "attention.key_length": 32, "context_length": 2**14}
    return "llama", keys, {"rope_freqs.weight": 1 / ((1 - blends) / 8 + blends)}, "llama", settings


YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16}
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
WINDOW, EXPERTS = {"attention.sliding_window": 3}, {"expert_count": 4, "expert_used_count": 3}
DOWN = {"blk.0.ffn_down_exps.weight": (4, 32, 16)}
OTHER_EPSILON = {"attention.layer_norm_rms_epsilon": None, "attention.layer_norm_epsilon": 0.125}
WIDE = {"attention.key_length": 16}
LOCAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
HALF, GEMMA = {"factor": 0.5}, {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 3}
TWO_ROPES = {"rope_parameters": LOCAL | {"full_attention": rope()["rope_parameters"]}}
# The architecture, keys and tensors of a file, then the model type and settings that they mean.
CASES = {
    "a factor with no type": ("llama", {"rope.scaling.factor": 4.0}, {}, "llama", rope("linear", factor=4.0)),
    "the old linear key": ("llama", {"rope.scale_linear": 2.0}, {}, "llama", rope("linear", factor=2.0)),
    "linear by 1": ("llama", {"rope.scaling.type": "linear", "rope.scaling.factor": 1.0}, {}, "llama", {}),
    "scaling switched off": ("llama", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, {}, "llama", {}),
    "no base": ("qwen2", {"rope.freq_base": None}, {}, "qwen2", rope(rope_theta=1e4)),
    "yarn": ("qwen3", YARN_KEYS | WIDE, {}, "qwen3", rope("yarn", **YARN) | {"head_dim": 16}),
    "Llama 3's table": llama_3(8192),
    "another table": llama_3(32),
    "yarn's factor for attention": (
        *("qwen2", YARN_KEYS | {"rope.scaling.yarn_attn_factor": 0.5}, {}, "qwen2"),
        rope("yarn", **YARN),
    ),
    "yarn that shortens": ("qwen2", YARN_KEYS | {"rope.scaling.factor": 0.5}, {}, "qwen2", rope("yarn", **YARN | HALF)),
    # In 16 positions, yarn keeps pair 0 and slows the others by 4. The table slows them all by 2 more.
    "yarn and a table": (
        *("llama", YARN_KEYS, {"rope_freqs.weight": [2] * 4}, "llama"),
        rope("longrope", **YARN, short_factor=[2, 8, 8, 8], long_factor=[2, 8, 8, 8], attention_factor=1.138629),
    ),
    "the other norm's epsilon": ("llama", {"attention.layer_norm_epsilon": 9.0}, {}, "llama", {}),
    "a size for each layer": ("llama", {"attention.head_count_kv": [2, 2]}, {}, "llama", {}),
    "a window in one layer of Qwen3": (
        *("qwen3", WINDOW | {"attention.sliding_window_pattern": [False, True]}, {}, "qwen3"),
        {"head_dim": 8, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ),
    "Gemma 2 with a window everywhere": (
        *("gemma2", WINDOW | {"attention.sliding_window_pattern": 0}, {}, "gemma2"),
        GEMMA | {"layer_types": ["sliding_attention"] * 2},
    ),
    "Gemma 3 with its own pattern": (
        *("gemma3", WINDOW | {"attention.sliding_window_pattern": 2}, {}, "gemma3_text"),
        GEMMA | TWO_ROPES | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "Gemma 3 with a window and a cap of 0": (
        *("gemma3", {"attention.sliding_window": 0, "final_logit_softcapping": 0.0}, {}, "gemma3_text"),
        GEMMA | TWO_ROPES | {"layer_types": ["full_attention"] * 2},
    ),
    "a window": ("llama", WINDOW, {}, "mistral", {"sliding_window": 3}),
    "a window in Qwen2": (
        *("qwen2", WINDOW, {}, "qwen2"),
        {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0},
    ),
    "Qwen3's head size, unstated": ("qwen3", {}, {}, "qwen3", {"head_dim": 8}),
    "biases and two tables": (
        *("llama", {}, {"output.weight": (40, 32), "blk.0.attn_q.bias": (32,), "blk.0.ffn_up.bias": (48,)}, "llama"),
        {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True},
    ),
    "Mixtral": ("llama", EXPERTS, {}, "mixtral", {"num_local_experts": 4, "num_experts_per_tok": 3}),
    "Qwen3 with experts": (
        *("qwen3moe", EXPERTS, DOWN, "qwen3_moe"),
        {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "norm_topk_prob": True},
    ),
    "gpt-oss": (
        *("gpt-oss", EXPERTS | YARN_KEYS | WINDOW | WIDE, DOWN, "gpt_oss"),
        rope("yarn", **YARN, truncate=False)
        | {
            "num_local_experts": 4,
            "num_experts_per_tok": 3,
            "intermediate_size": 16,
            "sliding_window": 3,
            "head_dim": 16,
        },
    ),
    "Phi-3's long rope": (
        "phi3",
        {"rope.dimension_count": 4, "rope.scaling.original_context_length": 8, "rope.scaling.attn_factor": 1.25},
        {"rope_factors_short.weight": [1, 2], "rope_factors_long.weight": [3, 9]},
        "phi3",
        rope("longrope", short_factor=[1, 2], long_factor=[3, 9], attention_factor=1.25, partial_rotary_factor=0.5)
        | {"original_max_position_embeddings": 8},
    ),
    "Gemma 2's caps": (
        *("gemma2", WINDOW | WIDE | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, {}, "gemma2"),
        {"sliding_window": 3, "head_dim": 16, "query_pre_attn_scalar": 16}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "Gemma 3's two ropes": (
        *("gemma3", WINDOW | WIDE | {"block_count": 6, "rope.scaling.factor": 8.0}, {}, "gemma3_text"),
        {"num_hidden_layers": 6, "sliding_window": 3, "head_dim": 16, "query_pre_attn_scalar": 16}
        | {"rope_parameters": LOCAL | {"full_attention": rope("linear", factor=8.0)["rope_parameters"]}},
    ),
    "Gemma 4's two kinds of layer": (
        "gemma4",
        WINDOW
        | WIDE
        | {"attention.key_length_swa": 8, "attention.sliding_window_pattern": [True, False]}
        | {"attention.head_count_kv": [2, 1], "embedding_length_per_layer_input": 0},
        {"rope_freqs.weight": [1, 1] + [1e30] * 6},
        "gemma4_text",
        {"sliding_window": 3, "head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
        | {
            "layer_types": ["sliding_attention", "full_attention"],
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        }
        | {
            "rope_parameters": LOCAL
            | {"full_attention": rope("proportional", partial_rotary_factor=0.25)["rope_parameters"]}
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_logits(tmp_path, case):
    architecture, keys, tensors, model_type, settings = CASES[case]
    configs = (
        AutoConfig.for_model(model_type, **SETTINGS | rope() | settings),
        config_of(write(tmp_path, architecture, keys, tensors)),
    )
    meant, read = (AutoModelForCausalLM.from_config(each, attn_implementation="eager").eval() for each in configs)
    ids = torch.randint(40, (1, 20))
    with torch.no_grad():
        for parameter in meant.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        read.load_state_dict(meant.state_dict())
        torch.testing.assert_close(read(ids).logits, meant(ids).logits, atol=1e-4, rtol=0)
    assert (read.config.model_type, read.config.tie_word_embeddings) == (model_type, meant.config.tie_word_embeddings)


def test_llama_3_needs_no_rope_that_reads_positions_on_the_host(tmp_path):
    assert config_of(write(tmp_path, *llama_3(8192)[:3])).rope_parameters["rope_type"] == "llama3"


def test_qwen_3_5_s_list_of_recurrent_layers_comes_before_its_interval(tmp_path):
    keys = {f"ssm.{name}": 4 for name in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")}
    keys |= {"rope.dimension_sections": [2, 1, 1, 0], "full_attention_interval": 2}
    assert config_of(write(tmp_path, "qwen35", keys)).layer_types == ["linear_attention", "full_attention"]
    keys["attention.recurrent_layers"] = [False, True]
    assert config_of(write(tmp_path, "qwen35", keys)).layer_types == ["full_attention", "linear_attention"]


def test_the_last_shard_gives_the_whole_config(tmp_path):
    config = config_of(write(tmp_path, "llama", {}, {"output.weight": (40, 32)}, split_max_tensors=3))
    assert (config.vocab_size, config.hidden_size, config.tie_word_embeddings) == (40, 32, False)


def test_every_token_that_ends_a_turn_stops_generation(tmp_path):
    tokens = ["a", "<|eot_id|>", "b", "c", "<|end|>", "<|return|>"]
    tokenizer = {"tokens": tokens, "bos_token_id": 0, "eos_token_id": 3, "eot_token_id": 2, "padding_token_id": 999}
    config = config_of(write(tmp_path, "llama", {}, tokenizer=tokenizer))
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (0, [3, 2, 1, 5], None)


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "message"),
    [
        ("\x1b[2Jnew", {}, {}, r"architecture '\\x1b\[2Jnew' is not supported"),
        ("llama", {"logit_scale": 8.0}, {}, "cannot apply 'llama.logit_scale' = 8.0"),
        ("llama", {"attention.causal": False}, {}, "cannot apply 'llama.attention.causal'"),
        ("llama", {"rope.dimension_count": 4}, {}, "only 4 of a head's 8"),
        ("llama", {"rope.scaling.type": "new"}, {}, "rope scaling 'new'"),
        ("llama", {"rope.scaling.factor": -1.0}, {}, "factor' must be a positive number"),
        ("llama", {}, {"rope_factors_long.weight": [1, 2, 3, 4]}, "or a short and a long one"),
        ("llama", {}, {"rope_freqs.weight": (5,)}, "does not hold 4 numbers"),
        ("llama", {"feed_forward_length": [48, 64]}, {}, "differs from layer to layer"),
        ("llama", {"embedding_length": None}, {}, "lacks 'llama.embedding_length'"),
        ("llama", OTHER_EPSILON, {}, "lacks 'llama.attention.layer_norm_rms_epsilon'"),
        ("llama", {"block_count": 2**30}, {}, "too few for 1073741824 layers"),
        ("llama", {"rope.freq_base": 0.0}, {}, "freq_base' must be a positive number"),
        ("llama", {"expert_count": 4}, {}, "lacks 'llama.expert_used_count'"),
        ("gemma2", {"rope.freq_base_swa": 9.0}, {}, "cannot apply 'gemma2.rope.freq_base_swa'"),
        (
            "gemma4",
            {"attention.sliding_window_pattern": [False, True], "attention.key_length_swa": 8},
            {},
            "end with a",
        ),
        ("gpt-oss", EXPERTS, DOWN, "lacks 'gpt-oss.attention.sliding_window'"),
        ("llama", {"nextn_predict_layers": 2}, {}, "only layers that predict ahead"),
        ("granite", {"rope.scaling.finetuned": False}, {}, "cannot apply 'granite.rope.scaling.finetuned'"),
        ("falcon", {}, {}, "one KV head"),
    ],
)
def test_refusals(tmp_path, architecture, keys, tensors, message):
    with pytest.raises(ValueError, match=message):
        config_of(write(tmp_path, architecture, keys, tensors))
