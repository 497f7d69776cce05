"""What generation and batching assume of transformers' insides. A new version must pass these before it is admitted."""

import inspect

import torch
import transformers
from transformers.generation.continuous_batching import continuous_api

from tests.support.checkpoints import EXPERTS, STATEFUL, random_ids, random_model
from vkgemm.transformers._compat import batching, layers, models


def test_generate_batch_still_looks_up_its_manager_and_its_forks_as_we_do():
    source, model = inspect.getsource(continuous_api.ContinuousMixin), torch.nn.Module()
    assert "return ContinuousBatchingManager(" in source
    assert batching.fork_ids("{request_id}", 2)[1].replace("0", "{i}") in source
    batching.keep_manager(model, "ours")
    (name,) = (name for name, each in vars(model).items() if each == "ours")
    assert f'"{name}"' in source


@torch.no_grad()
def test_experts_and_attention_are_chosen_by_name_and_have_their_own_ways():
    model = random_model("qwen3_moe", **EXPERTS)
    experts, x = model.model.layers[0].mlp.experts, torch.randn(3, 64)
    ids, shares = torch.tensor([[0, 1]] * 3), torch.ones(3, 2)
    assert all(hasattr(experts, name) for name in layers.Experts.__annotations__)
    by_hand = sum(layers.gated(experts, x @ experts.gate_up_proj[e].T) @ experts.down_proj[e].T for e in (0, 1))
    torch.testing.assert_close(layers.one_expert_at_a_time(experts, x, ids, shares), by_hand)
    assert "eager" in models.implementations_of(model.config)
    assert sum("vkgemm" in each for each in layers.registered_functions()) == 3


@torch.no_grad()
def test_asking_for_hidden_states_leaves_only_hooks_that_we_know():
    model = random_model("gemma2", sliding_window=4)
    output = model(random_ids(1, 2), output_hidden_states=True)
    hooks = [hook for each in model.modules() for hook in each._forward_hooks.values()]
    assert {models.is_output_hook(each) for each in hooks} == {True}
    assert {type(each) for each in output.cache.layers} == set(models.KV_LAYERS)
    assert isinstance(output, models.ModelOutput)


@torch.no_grad()
def test_a_recurrent_layer_goes_on_from_states_that_are_put_back():
    model, ids = random_model("qwen3_5_text", **STATEFUL["qwen3_5_text"]), random_ids(1, 6)
    assert models.can_choose_attention(model)
    cache = transformers.DynamicCache(config=model.config)
    assert [models.is_new_recurrent_layer(each) for each in cache.layers] == [True, False]
    model(ids[:, :5], cache=cache)
    states = {name: each.clone() for name, each in models.states_of(cache.layers[0]).items()}
    assert (list(states), models.is_new_recurrent_layer(cache.layers[0])) == (["convolution", "recurrence"], False)
    cache.layers[0] = models.LinearAttentionLayer()
    models.restore_states(cache.layers[0], states, 5)
    torch.testing.assert_close(model(ids[:, 5:], cache=cache).logits, model(ids).logits[:, 5:], atol=1e-4, rtol=1e-4)
