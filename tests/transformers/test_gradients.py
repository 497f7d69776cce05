"""A loaded model's loss and gradients. transformers' own layers on the CPU, in float64, are the oracle."""

import copy

import peft
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import vkgemm as vg
from tests.support.checkpoints import (
    EXPERTS,
    STATEFUL,
    WORDS,
    assert_within_rounding,
    random_ids,
    random_model,
    with_weights_of,
    write_folder,
)
from vkgemm.transformers import load
from vkgemm.transformers._training import logits as lazy

SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
MODELS = {
    "llama": {},
    "qwen3_moe": EXPERTS,
    "gpt_oss": SLIDING | {"num_experts_per_tok": 2, "num_local_experts": 4},
    "gemma2": SLIDING | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "qwen3_5_text": STATEFUL["qwen3_5_text"],
}
KERNELS = {"qwen3_moe": "route_experts", "gpt_oss": "route_experts", "qwen3_5_text": "delta_backward"}
IDS = random_ids(2, 11)


def pair_of(folder, name, config=None, **options):
    cpu = random_model(name, **MODELS[name])
    ours = load(write_folder(folder, cpu), **{"format": "Q8_0"} | options)[0]
    cpu = with_weights_of(ours, cpu)
    cpu.set_experts_implementation("eager")
    if config is None:
        return ours, cpu.double()
    ours, cpu = (peft.get_peft_model(each, copy.deepcopy(config)) for each in (ours, cpu))
    peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(cpu, save_embedding_layers=False))
    return ours, cpu.double()


def lora(**options):
    targets = ["q_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_a"]
    return peft.LoraConfig(**{"r": 8, "lora_alpha": 4, "target_modules": targets, "init_lora_weights": False} | options)


def assert_same_gradients(ours, cpu, most_error):
    wanted = {name: each.grad for name, each in cpu.named_parameters()}
    found = {name: each.grad for name, each in ours.named_parameters() if each.requires_grad}
    errors = {name: float((each.cpu() - wanted[name]).norm() / wanted[name].norm()) for name, each in found.items()}
    assert max(errors.values()) < most_error, errors


def losses_after_backward(ours, cpu, **inputs):
    labels = IDS.masked_fill(IDS % 5 == 0, -100)
    losses = []
    for model, device in (ours, "vk"), (cpu, "cpu"):
        given = {name: each.to(device) for name, each in inputs.items()}
        (loss := model.train()(IDS.to(device), labels=labels.to(device), use_cache=False, **given).loss).backward()
        losses.append(loss.item())
    return losses


@pytest.fixture
def few_logits(monkeypatch):
    monkeypatch.setattr(lazy, "MOST_LOGITS", 8 * WORDS)


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=pytest.mark.thorough if each == "gpt_oss" else pytest.mark.rare) for each in MODELS],
)
def test_a_checkpointed_lora_has_the_cpus_gradients(tmp_path, name, few_logits):
    ours, cpu = pair_of(tmp_path, name, lora())
    ours.activation_checkpointing_enable()
    with vg.default_device().profile() as profile:
        found, wanted = losses_after_backward(ours, cpu)
    assert found == pytest.approx(wanted, rel=1e-3)
    assert_same_gradients(ours, cpu, 0.01)
    assert {"norm_backward", KERNELS.get(name, "norm_backward")} <= {each.kernel for each in profile.events}


@pytest.mark.rare
@pytest.mark.parametrize("name", ["gpt_oss", "gemma2", "qwen3_5_text"])
def test_what_is_not_quantized_has_gradients_too_in_a_padded_batch(tmp_path, name):
    """Sinks, the experts' biases, routers, norms and decays."""
    ours, cpu = pair_of(tmp_path, name, **{} if name == "gpt_oss" else {"format": None, "dtype": torch.float32})
    losses_after_backward(ours, cpu, attention_mask=(torch.arange(11) < torch.tensor([[11], [8]])).long())
    assert_same_gradients(ours, cpu, 0.02 if name == "gpt_oss" else 1e-3)


@pytest.mark.rare
@pytest.mark.parametrize("name", ["gpt_oss", "gemma2"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_in_float16_caps_and_sinks_take_the_fused_kernel(tmp_path, name, autocasts, device):
    ours, cpu = pair_of(tmp_path, name, lora(), dtype=torch.float32 if autocasts else torch.float16)
    with device.profile() as profile, torch.autocast("vk", torch.float16, enabled=autocasts):
        losses_after_backward(ours, cpu)
    assert_same_gradients(ours, cpu, 0.03)
    assert ("attention_backward" in {each.kernel for each in profile.events}) == bool(device.caps.matrix_shapes)


@pytest.mark.rare
def test_the_experts_themselves_take_an_adapter(tmp_path):
    ours, cpu = pair_of(tmp_path, "qwen3_moe", lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"]))
    losses_after_backward(ours, cpu)
    assert_same_gradients(ours, cpu, 0.01)
    merged, exact = (each.merge_and_unload().state_dict() for each in (ours, cpu))
    for name, each in exact.items():
        assert_within_rounding(merged[name], each)


@pytest.mark.rare
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
@sdpa_kernel(SDPBackend.MATH)
def test_without_fused_attention_there_are_second_derivatives(tmp_path, name):
    pair = pair_of(tmp_path, name, lora())
    for model, device in zip(pair, ("vk", "cpu"), strict=True):
        weights = [each for each in model.parameters() if each.requires_grad]
        result = model(IDS.to(device), use_cache=False).logits.square().mean()
        sum(each.square().sum() for each in torch.autograd.grad(result, weights, create_graph=True)).backward()
    assert_same_gradients(*pair, 0.02)


@pytest.mark.rare
def test_a_model_that_is_partly_in_the_host_trains(tmp_path, monkeypatch):
    from vkgemm.transformers._loading import models

    usual = models.placement_for

    def placement_for(model, *args):
        names = tuple(name for name, _ in model.named_modules() if name.endswith(("experts", "q_proj", "lm_head")))
        return usual(model, *args)._replace(in_host=names)

    monkeypatch.setattr(models, "placement_for", placement_for)
    ours, cpu = pair_of(tmp_path, "qwen3_moe", lora())
    losses_after_backward(ours, cpu)
    assert_same_gradients(ours, cpu, 0.01)


@pytest.mark.rare
@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_the_loss_never_holds_all_the_logits(tmp_path, monkeypatch, saved):
    words, ids = 1 << 14, random_ids(1, 512).to("vk")
    monkeypatch.setattr(lazy, "MOST_LOGITS", 16 * words)
    model = load(write_folder(tmp_path, random_model(vocab_size=words, num_hidden_layers=1)), format="Q8_0")[0]
    model = peft.get_peft_model(model, lora(modules_to_save=saved)).train()
    for _ in range(2):  # the first step checks kernels
        model.zero_grad()
        held = torch.vk.memory_allocated()
        torch.vk.reset_peak_memory_stats()
        model(ids, labels=ids, use_cache=False).loss.backward()
    assert torch.vk.max_memory_allocated() - held < 4 * 512 * words


class _Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: 2 * x)


def _written(logits):
    logits[..., :5] = 1
    logits *= 3
    return logits


USES = {
    "a function of the user's": _Doubled.apply,
    "writes": _written,
    "steps": lambda logits: (logits.float() / 2).tanh()[:, :-1],
    "an alias that is written": lambda logits: (logits.detach().mul_(2), logits + 0)[1],
}


@pytest.mark.thorough
def test_lazy_logits_pass_for_ordinary_ones(tmp_path, few_logits):
    ours, cpu = pair_of(tmp_path, "llama", lora(modules_to_save=["lm_head"]))
    for use in USES.values():
        results = []
        for model, device in (ours, "vk"), (cpu, "cpu"):
            model.zero_grad()
            logits = model(IDS.to(device), use_cache=False).logits
            assert isinstance(logits, lazy.LazyLogits) == (device == "vk")
            (result := use(logits).logsumexp(-1).sum()).backward()
            results.append(result.item())
        assert results[0] == pytest.approx(results[1], rel=1e-3)
        assert_same_gradients(ours, cpu, 0.01)
    output = ours(IDS.to("vk"), labels=IDS.to("vk"), use_cache=False)
    output.loss.backward()
    torch.optim.SGD([each for each in ours.parameters() if each.requires_grad], 10).step()
    torch.testing.assert_close(torch.tensor(output.logits.tolist()), cpu(IDS).logits.float(), atol=0.02, rtol=0)
