"""Recurrent layers on the recorded path: each family, their dispatches, and going back. The CPU is the oracle."""

import copy
import itertools
import warnings
from unittest import mock

import pytest
import torch
import transformers

import vkgemm as vg
from tests.support.checkpoints import (
    EXPERTS,
    STATEFUL,
    assert_same_logits,
    assert_same_model,
    random_ids,
    random_model,
    write_folder,
    write_tokenizer,
)
from tests.transformers.test_converted_files import FILES, IN_FLOAT16, assert_near_the_source, ids_of
from vkgemm.torch import as_array
from vkgemm.torch._device.handles import column_order_of
from vkgemm.transformers import load
from vkgemm.transformers._state import recurrent_layer, undo

_LAYERS = ["linear_attention", "full_attention"]
_GRANITE = {"layer_types": _LAYERS, "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_n_groups": 2}
_GRANITE |= {"shared_intermediate_size": 32, "mamba_chunk_size": 8, "num_local_experts": 0, "num_experts_per_tok": 0}
_NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 8}
_ROUTED = {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32, "moe_intermediate_size": 32}
MODELS = {
    "mamba": ("mamba", {"state_size": 8}),
    "mamba2": ("mamba2", {"num_heads": 4, "state_size": 16, "n_groups": 2, "chunk_size": 8}),
    "granite": ("granitemoehybrid", _GRANITE),
    "granite-moe": ("granitemoehybrid", _GRANITE | EXPERTS),
    "nemotron": ("nemotron_h", _NEMOTRON | {"layers_block_type": [*_LAYERS, "mlp"], "num_hidden_layers": 3}),
    "nemotron-moe": (
        "nemotron_h",
        _NEMOTRON | _ROUTED | {"layers_block_type": [*_LAYERS, "moe"], "num_hidden_layers": 3},
    ),
    "lfm2": ("lfm2", STATEFUL["lfm2"]),
    "lfm2-moe": ("lfm2_moe", STATEFUL["lfm2"] | EXPERTS | {"num_dense_layers": 1}),
    "delta": ("qwen3_5_text", STATEFUL["qwen3_5_text"]),
}


def some(thorough, *rare):
    marks = dict.fromkeys(rare, pytest.mark.rare) | {thorough: pytest.mark.thorough}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, mark in marks.items()])


@pytest.fixture(autouse=True)
def recorded_and_without_gradients():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "vkgemm: .* (an operator at a time|on the CPU)")
        yield


@pytest.fixture(scope="module")
def pair_of(tmp_path_factory):
    pairs = {}

    def pair(name):
        if name not in pairs:
            cpu = random_model(MODELS[name][0], **MODELS[name][1])
            pairs[name] = load(write_folder(tmp_path_factory.mktemp(name), cpu))[0], cpu
        return pairs[name]

    return pair


def kernels_of_a_token(model, ids):
    """The logits of a prompt and then of single tokens, and the last token's kernels."""
    steps = [model(ids[:, :8], use_cache=True)]
    for place in range(8, ids.shape[1]):
        with as_array(ids).device.profile() as profile:
            steps.append(model(ids[:, place : place + 1], cache=steps[-1].cache, use_cache=True))
    return torch.cat([each.logits for each in steps], 1), [each.kernel.partition(".")[0] for each in profile.events]


def between_products(kernels, kernel):
    """The run of kernels round this one."""
    runs = (list(run) for _, run in itertools.groupby(kernels, lambda each: each.startswith(("matvec", "matmul"))))
    return next(run for run in runs if kernel in run)


@some("mamba2", *(name for name in MODELS if name != "delta"))
def test_each_family_is_replayed(pair_of, name):
    with mock.patch.object(vg.Graph, "replay", autospec=True, side_effect=vg.Graph.replay) as replay:
        assert_same_model(*pair_of(name))
    assert replay.call_count >= 2


@some("qwen35", "qwen35moe", "qwen3next")
def test_a_delta_rule_layer_is_one_dispatch_between_its_products(tmp_path, name):
    model = load(FILES[name], tokenizer=write_tokenizer(tmp_path))[0]
    weight = model.model.layers[0].linear_attn.out_proj.weight
    assert (column_order_of(weight.handle) is not None) == (name == "qwen35")  # a head is half a block there
    logits, kernels = kernels_of_a_token(model, ids_of(name).to("vk"))
    assert_near_the_source(logits, name, IN_FLOAT16)
    assert between_products(kernels, "delta_step") == ["delta_step"]


@pytest.mark.rare
@pytest.mark.parametrize(
    ("name", "between"),
    {
        "nemotron_h": ["causal_conv", "selective_scan", "gated_norm"],
        "lfm2": ["chain", "causal_conv", "chain"],
        "mamba": ["selective_scan", "chain"],
    }.items(),
)
def test_other_layers_copy_and_decode_nothing_between_their_products(tmp_path, name, between):
    model = load(FILES[name], tokenizer=write_tokenizer(tmp_path))[0]
    logits, kernels = kernels_of_a_token(model, ids_of(name).to("vk"))
    assert_near_the_source(logits, name, IN_FLOAT16)
    assert between_products(kernels, next(each for each in between if each != "chain")) == between
    assert kernels.count("unpack") == 1  # the embedding


@pytest.mark.rare
@pytest.mark.parametrize("name", ["mamba", "mamba2", "granite", "nemotron"])
def test_a_padded_batch_and_beams(pair_of, name):
    (model, cpu), ids, mask = pair_of(name), random_ids(2, 6), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    for beams in (1, 2):
        options = {"max_new_tokens": 5, "pad_token_id": 0, "eos_token_id": -1, "num_beams": beams}
        ours = model.generate(ids.to("vk"), attention_mask=mask.to("vk"), **options)
        assert torch.equal(ours.cpu(), cpu.generate(ids, attention_mask=mask, **options))


class Drafts:
    """Feeds a model the true tokens and then some wrong ones, and checks its logits for the true."""

    def __init__(self, model, cpu, keep):
        self.model, self.ids, self.length = model, random_ids(1, 60), 0
        self.expected, self.cache = cpu(self.ids).logits, transformers.DynamicCache(config=model.config)
        self.cache.activate_past_recording(recurrent_states_to_keep=keep)

    def feed(self, true, wrong=0, is_replayed=True):
        end = self.length + true
        ids = torch.cat([self.ids[:, self.length : end], torch.full((1, wrong), 7)], 1).to("vk")
        logits = self.model(ids, cache=self.cache, output_hidden_states=not is_replayed, use_cache=True).logits
        if true:
            assert_same_logits(logits[:, :true], self.expected[:, self.length : end])
        assert self.cache.layers[0].is_replayed == is_replayed
        self.length = end

    def crop(self, count):
        self.cache.crop(-count)
        assert self.cache.get_seq_length() == self.length


@some("delta", "mamba", "mamba2", "granite", "lfm2")
def test_drafts_are_taken_back_on_the_recorded_path(pair_of, name):
    drafts = Drafts(*pair_of(name), keep=4)
    for true, wrong in ((19, 3), (1, 4), (5, 0), (2, 2), (0, 3), (3, 1)):  # the graph is captured on the way
        drafts.feed(true, wrong)
        drafts.crop(wrong)
    for true, wrong in ((2, 0), (1, 2), (0, 1), (0, 2), (0, 1)):  # as an assistant, which crops after several calls
        drafts.feed(true, wrong)
    drafts.crop(6)
    drafts.feed(2, 3)
    drafts.cache = copy.deepcopy(drafts.cache)  # which takes the states out of their slots
    drafts.crop(3)
    drafts.feed(1)
    drafts.crop(0)
    with pytest.raises(RuntimeError, match="no record of its last 2 tokens"):
        next(each for each in drafts.cache.layers if isinstance(each, recurrent_layer.RecurrentLayer)).crop(-2)


@pytest.mark.rare
def test_drafts_may_change_between_the_two_ways(pair_of):
    drafts = Drafts(*pair_of("delta"), keep=3)
    drafts.feed(2, 1)
    drafts.feed(0, 2, is_replayed=False)
    drafts.crop(3)
    drafts.feed(2, 2, is_replayed=False)
    drafts.crop(2)
    drafts.feed(3, 1)
    drafts.crop(1)
    drafts.feed(2, is_replayed=False)
    with mock.patch.object(vg.Graph, "replay") as replay:  # only transformers could undo the last call
        drafts.model(drafts.ids[:, :2].to("vk"), cache=drafts.cache)
    assert not replay.called
    drafts.crop(2)
    drafts.feed(4)


@pytest.mark.rare
def test_a_hybrid_may_be_the_assistant(pair_of):
    (model, cpu), helper, ids = pair_of("delta"), pair_of("granite")[0], random_ids(1, 7)
    helper.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    options = {"max_new_tokens": 9, "eos_token_id": -1, "pad_token_id": 0}
    ours = model.generate(ids.to("vk"), assistant_model=helper, **options)
    assert torch.equal(ours.cpu(), cpu.generate(ids, **options))


@pytest.mark.thorough
def test_a_cache_that_outlives_generate_is_copied_only_inside_the_graph(pair_of, monkeypatch):
    model, ids = pair_of("delta")[0], random_ids(1, 6).to("vk")
    options = {"max_new_tokens": 8, "eos_token_id": -1, "return_dict_in_generate": True}
    model.generate(ids, **options)
    copies = mock.Mock(side_effect=undo.copies_of)
    for module in (undo, recurrent_layer):
        monkeypatch.setattr(module, "copies_of", copies)
    model.generate(ids, **options)
    assert not copies.called
