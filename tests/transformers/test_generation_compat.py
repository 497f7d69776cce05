"""What generation and serving assume of transformers' insides. A new version must pass these before it is admitted."""

import inspect

import pytest
import torch
import transformers
from transformers.cli.serve import Serve
from transformers.cli.serving import chat_completion, completion, model_manager, utils
from transformers.generation.continuous_batching import continuous_api

from tests.support.checkpoints import EXPERTS, STATEFUL, random_ids, random_model
from vkgemm.transformers._compat import batching, layers, models, server

# Each class of ours, and the methods of its base that it replaces.
REPLACED = {
    batching.BlockAllocator: ["perform_cache_copy"],
    batching.Processor: ["_generation_step"],
    batching.Manager: ["_get_batch_processor"],
    server.BatchRunner: ["_build_continuous_batching_kwargs", "_collect_output"],
    server._EngineClient: ["_send_request"],
}
CALLERS = "".join(map(inspect.getsource, (continuous_api, model_manager, utils)))


@pytest.mark.parametrize("kind", REPLACED)
def test_each_method_that_we_replace_is_still_called_with_the_same_arguments(kind):
    (base,) = kind.__bases__
    assert sorted(name for name in vars(kind) if hasattr(base, name) and "__" not in name) == REPLACED[kind]
    for name in REPLACED[kind]:
        assert f".{name}(" in CALLERS
        ours, theirs = (inspect.signature(getattr(each, name)).parameters for each in (kind, base))
        assert len(ours) == len(theirs)


def test_each_name_that_we_patch_is_still_looked_up_when_it_is_used():
    uses = {
        continuous_api: "ContinuousBatchingManager(",
        model_manager: "CBGenerateRunner(",
        chat_completion: "EventStream(",
        completion: "EventStream(",
        Serve: "build_server(",
    }
    assert [use for owner, use in uses.items() if use not in inspect.getsource(owner)] == []
    assert "EngineClient(" in inspect.getsource(model_manager.ModelManager)


def test_a_requests_prompt_and_forks_are_told_apart():
    state = batching.RequestState("a", [1, 2, 3])
    state.generated_tokens += [4, 5]
    assert batching.prompt_length_of(state) == batching.prompt_length_of(state.create_equivalent_initial_request()) == 3
    assert "__child#" in CALLERS
    assert (batching.fork_of("a"), batching.fork_of("a__child#1")) == ("", "1")


def test_the_allocator_never_gives_out_its_first_pages():
    config = transformers.ContinuousBatchingConfig(page_size=16, num_blocks=4, max_batch_tokens=16)
    config.num_sectors = 4
    pages = batching.BlockAllocator(config, print)
    assert pages.can_store_request_tokens(batching.RequestState("a", [0] * 60), 60)
    assert sorted(pages.pages_of("a")) == list(range(batching.FIRST_PAGE, batching.FIRST_PAGE + 4))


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
