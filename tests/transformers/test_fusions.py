"""What a recorded token comes to, for each way in which models write attention and routers."""

from collections import Counter

import pytest
import torch

import vkgemm as vg
from tests.support.checkpoints import (
    EXPERTS,
    STATEFUL,
    assert_same_logits,
    assert_same_model,
    random_ids,
    random_model,
    write_folder,
)
from vkgemm.transformers import load

LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 24}
LATENT |= {"num_key_value_heads": 4, "num_attention_heads": 4, "head_dim": 16}
GROUPS = EXPERTS | {
    "n_routed_experts": 8,
    "num_local_experts": 8,
    "num_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 0,
}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
MODELS = {
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "deepseek_v3": LATENT | GROUPS,
    "deepseek_v2": LATENT | GROUPS | {"topk_method": "group_limited_greedy", "q_lora_rank": None},
    "glm4_moe_lite": LATENT | GROUPS | {"n_group": 1, "topk_group": 1, "mlp_layer_types": ["sparse"] * 2},
    "glm4_moe": GROUPS | {"use_qk_norm": True, "head_dim": 32},
    "olmoe": EXPERTS,
    "mixtral": EXPERTS,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "gpt_oss": EXPERTS | {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 4},
    "gemma4_text": STATEFUL["gemma4_text"] | GEMMA_4_EXPERTS | {"num_kv_shared_layers": 0},
    "phi3": {},
}
USUAL = {"qwen3_moe": [], "deepseek_v3": [pytest.mark.thorough], "gemma4_text": [pytest.mark.thorough]}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def with_random_buffers(model):
    """A router's bias starts as zeros, which would hide a mistake."""
    for name, each in model.named_buffers():
        if name.endswith("correction_bias"):
            each.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    return model


@pytest.mark.parametrize("name", [pytest.param(each, marks=USUAL.get(each, pytest.mark.rare)) for each in MODELS])
def test_attention_and_the_router_are_one_dispatch_each(tmp_path, name):
    cpu = with_random_buffers(random_model(name, **MODELS[name]))
    model, layers = load(write_folder(tmp_path, cpu))[0], cpu.config.num_hidden_layers
    assert_same_model(model, cpu)
    ids, cache = random_ids(1, 1).to("vk"), None
    for _ in range(4):
        with vg.default_device().profile() as profile:
            cache = model(ids, cache=cache).cache
    kernels = Counter(each.kernel for each in profile.events)
    assert (kernels["attention_step"], kernels["router"]) == (layers, layers * ("num_experts" in MODELS[name]))
    assert not {"rotate", "kv_append", "sort", "softmax"} & kernels.keys()
    names = [each.kernel for each in profile.events]
    first, second = [place for place, each in enumerate(names) if each == "attention_step"][:2]
    copies = {"copy"} if name == "deepseek_v2" else set()  # its rope is in complex numbers, which no rewrite knows
    assert {"copy", "indexed", "reduce"} & set(names[first:second]) == copies  # the others would check indices


@pytest.mark.thorough
def test_a_step_on_a_weight_alone_runs_only_when_that_is_written(tmp_path):
    cpu, ids = random_model("gemma3_text"), random_ids(1, 1)
    model = load(write_folder(tmp_path, cpu))[0]

    def dispatches():
        with vg.default_device().profile() as profile:
            assert_same_logits(model(ids.to("vk")).logits, cpu(ids).logits)
        return len(profile.events)

    usual, runner = [dispatches() for _ in range(4)][-1], model.model.forward.runner()
    for each in (model, cpu):
        each.model.layers[1].input_layernorm.weight.data.mul_(-3).add_(0.5)
    assert dispatches() > usual == dispatches()
    assert model.model.forward.runner() is runner
