"""Each of transformers' causal language models, tiny and random, through `load`. Run it with scripts/torch-models."""

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.beside_cpu import moved
from tests.support.checkpoints import assert_same_logits, random_ids, write_folder
from tests.transformers.architectures import SIZES, tiny_config
from vkgemm.transformers import load

MOST_PARAMETERS = 30e6
MORE_SIZES = {
    "num_hidden_layers": 4,
    "max_position_embeddings": 256,
    "ffn_hidden_size": 96,
    "intermediate_size_mlp": 96,
}
MORE_SIZES |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "n_shared_experts": 1}
MORE_SIZES |= {"moe_num_experts": 4, "moe_k": 2, "expert_ffn_hidden_size": 32, "o_lora_rank": 16, "o_groups": 2}
MORE_SIZES |= {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
MORE_SIZES |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
MORE_SIZES |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MORE_SIZES |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_d_ssm": 128, "mamba_chunk_size": 8}
MORE_SIZES |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2}
# With few heads an indexer's scores tie at zero, and either key is then a right choice.
MORE_SIZES |= {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 4}
LAYER_TYPES = {  # where four layers would otherwise be all of one type
    **dict.fromkeys(("gemma3n_text", "gemma4_text", "gemma4_unified_text"), "sliding_attention"),
    **dict.fromkeys(("bailing_hybrid", "granitemoehybrid", "kimi_linear"), "linear_attention"),
    "lfm2_moe": "conv",
}


def tiny_model(name):
    sizes, defaults = SIZES | MORE_SIZES, transformers.AutoConfig.for_model(name)
    if hasattr(defaults, "kv_lora_rank"):  # latent attention derives its head's size, and shares no keys
        sizes = {key: value for key, value in sizes.items() if key != "head_dim"} | {"num_key_value_heads": 4}
    layers = {"layer_types": [LAYER_TYPES[name], "full_attention"] * 2} if name in LAYER_TYPES else {}
    config = tiny_config(name, sizes, layers)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            pytest.skip("it has sizes that this test does not shrink")
    model = transformers.AutoModelForCausalLM.from_config(config).float()
    for each in model.parameters():  # or routers would tie, and a mistake in attention would not show
        each.add_(torch.randn_like(each) * 0.06 if each.is_floating_point() else 0)
    return model


def logits_of(model, inputs):
    options = {"max_new_tokens": 4, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(**inputs, **options, do_sample=False).logits)


@torch.no_grad()
@pytest.mark.falls_back
@pytest.mark.parametrize("name", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_a_prompt_and_a_padded_batch(tmp_path, name):
    ids = random_ids(2, 14)
    mask = (torch.arange(14) >= torch.tensor([[0], [3]])).long()
    calls = [{"input_ids": ids[:rows], "attention_mask": mask[:rows]} for rows in (1, 2)]
    try:
        cpu = transformers.AutoModelForCausalLM.from_pretrained(write_folder(tmp_path / "model", tiny_model(name)))
        expected = [logits_of(cpu, each) for each in calls]
    except Exception as error:
        pytest.skip(f"transformers cannot run it on the CPU at these sizes: {type(error).__name__}")
    model, _ = load(tmp_path / "model")
    for inputs, logits in zip(calls, expected, strict=True):
        assert_same_logits(logits_of(model, moved(inputs)), logits)
