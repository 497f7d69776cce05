"""Every kind of layer's state on the recorded path. The same model on the CPU is the oracle."""

import copy
import gc
import warnings
from unittest import mock

import pytest
import torch
import transformers

import vkgemm as vg
from tests.support.beside_cpu import moved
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
from vkgemm.transformers._generation import slot_steps
from vkgemm.transformers._generation.conversation import Conversation

MODELS = STATEFUL | {
    "gpt_oss": EXPERTS | {"sliding_window": 4},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
}
GRIFFIN = {"num_hidden_layers": 3, "attention_window_size": 4}  # its recurrent state is in its layers' attributes


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def pair_of(folder, model_type, **options):
    cpu = random_model(model_type, **MODELS.get(model_type, {}))
    return load(write_folder(folder, cpu), **options)[0], cpu


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return pair_of(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return pair_of(tmp_path_factory.mktemp("dense"), "mistral", sliding_window=6)


@pytest.fixture
def replays():
    with mock.patch.object(vg.Graph, "replay", autospec=True, side_effect=vg.Graph.replay) as replay:
        yield replay


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(each, marks=pytest.mark.thorough if "moe_text" in each else pytest.mark.rare) for each in MODELS],
)
def test_each_family_is_replayed(tmp_path, replays, model_type):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "vkgemm: .* an operator at a time")
        assert_same_model(*pair_of(tmp_path, model_type, kv_format="f32"))
    assert replays.call_count == 2


def test_a_recurrent_state_may_be_grown_copied_read_and_taken_back(hybrid, monkeypatch):
    (model, cpu), ids = hybrid, random_ids(2, 44)
    monkeypatch.setattr(slot_steps, "MOST_TOKENS", 32)
    monkeypatch.setattr("vkgemm.transformers._generation.runner.MOST_STRETCH", 1)
    monkeypatch.setattr(slot_steps, "LEAST_CAPACITY", 64)
    expected = cpu(ids)

    def check(cache, start, end, is_replayed=True):
        output = model(ids[:, start:end].to("vk"), cache=cache, output_hidden_states=not is_replayed)
        assert_same_logits(output.logits, expected.logits[:, start:end])
        assert (output.cache.get_seq_length(), output.cache.layers[0].is_replayed) == (end, is_replayed)
        return output.cache

    cache = check(None, 0, 19)
    for each in cache.layers:
        each.save()
    check(cache, 19, 41)  # past the slots' capacity
    cache.crop(-22)
    check(cache, 19, 20)
    with pytest.raises(RuntimeError, match="does not track past states"):
        copy.deepcopy(cache).crop(-3)
    twin = copy.deepcopy(cache)
    check(twin, 20, 24, is_replayed=False)
    twin.crop(-5)
    check(twin, 19, 44)
    check(cache, 20, 21)
    for name in ("conv_states", "recurrent_states"):
        found, wanted = (getattr(each.layers[0], name)[0] for each in (twin, expected.cache))
        torch.testing.assert_close(found.cpu(), wanted, atol=0.01, rtol=0.01)
    del cache, twin
    check(None, 0, 3)  # on slots that hold another sequence's state


@pytest.mark.parametrize("place", [1, 3])
def test_the_step_past_the_end_leaves_no_trace_in_a_recurrent_state(hybrid, place):
    ids = random_ids(1, 6)
    end = hybrid[1].generate(ids, max_new_tokens=6)[0, 6 + place].item()

    def next_logits(model):
        output = model.generate(ids.to(model.device), max_new_tokens=6, eos_token_id=end, return_dict_in_generate=True)
        return output.sequences.tolist(), model(output.sequences[:, -1:], cache=output.cache).logits

    (ours, logits), (theirs, expected) = map(next_logits, hybrid)
    assert ours == theirs
    assert_same_logits(logits, expected)


PADDING = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1] * 7, [1, 1, 0, 1, 1, 1, 1]])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dense", {"attention_mask": PADDING}),
        ("dense", {"num_beams": 2}),
        pytest.param("dense", {"attention_mask": PADDING, "num_beams": 2}, marks=pytest.mark.rare),
        pytest.param("hybrid", {"num_beams": 2}, marks=pytest.mark.rare),
        ("hybrid", {"attention_mask": PADDING}),
        pytest.param("hybrid", {"attention_mask": PADDING, "num_beams": 2}, marks=pytest.mark.rare),
        pytest.param("hybrid", {"prompt_lookup_num_tokens": 2}, marks=pytest.mark.rare),
    ],
)
def test_padded_batches_beams_and_drafts(request, replays, kind, options):
    model, cpu = request.getfixturevalue(kind)
    cpu.config.sliding_window = getattr(model.config, "sliding_window", None)
    ids = random_ids(len(options.get("attention_mask", [1])), 4).repeat(1, 2)[:, :7]
    options |= {"max_new_tokens": 7, "pad_token_id": 0, "eos_token_id": -1}
    with mock.patch.object(cpu.base_model, "forward", wraps=cpu.base_model.forward) as passes:
        expected = cpu.generate(ids, **options)
    for _ in range(3):  # a size of step that comes once a call is recorded, then run, and then captured
        replays.reset_mock()
        assert torch.equal(model.generate(ids.to("vk"), **moved(options)).cpu(), expected)
    assert replays.call_count >= passes.call_count > 3


@pytest.mark.rare
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next", "lfm2"])
def test_recurrent_layers_take_padding_anywhere_in_a_long_prompt_as_transformers_does(
    tmp_path, monkeypatch, model_type
):
    (model, cpu), ids = pair_of(tmp_path, model_type, kv_format="f32"), random_ids(2, 36)
    monkeypatch.setattr(slot_steps, "MOST_TOKENS", 32)
    monkeypatch.setattr("vkgemm.transformers._generation.runner.MOST_STRETCH", 1)
    mask = torch.ones_like(ids)
    mask[0, :18] = mask[1, 5] = mask[1, 32] = mask[0, 34] = 0
    ours = theirs = None
    for start, end in (0, 33), (33, 35), (35, 36):
        inputs = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
        ours, theirs = model(**moved(inputs), cache=ours and ours.cache), cpu(**inputs, cache=theirs and theirs.cache)
        is_token = mask[:, start:end].bool()
        assert_same_logits(ours.logits.cpu()[is_token], theirs.logits[is_token])
        assert ours.cache.layers[0].is_replayed


@pytest.mark.thorough
def test_a_conversation_computes_only_what_its_template_writes_anew(hybrid, tmp_path):
    model, cpu = hybrid
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_folder(tmp_path, cpu))
    # As Qwen's does, it opens an answer with a word that it leaves out of the history.
    tokenizer.chat_template = (
        "{% for m in messages %}w3 {{ m.content }} w4 {% endfor %}{{ 'w3 w5' * add_generation_prompt }}"
    )
    ours, theirs = (Conversation(each, tokenizer, None, None, 4, do_sample=False) for each in (model, cpu))
    answers = [
        [each.answer(text, lambda _: None) for text in ("w7 w8 w9", "w10 w11", "w12")] for each in (ours, theirs)
    ]
    assert [each.text for each in answers[0]] == [each.text for each in answers[1]]
    assert [each.cached_tokens for each in answers[0]] == [0, 5, answers[0][1].prompt_tokens - 2]


@pytest.mark.thorough
def test_a_model_that_cannot_be_recorded_says_why_once(tmp_path):
    model, cpu = pair_of(tmp_path, "bloom")
    with pytest.warns(RuntimeWarning, match="an operator at a time, which is slow: it has an attention") as warned:
        assert_same_model(model, cpu)
    assert sum("operator at a time" in str(each.message) for each in warned) == 1


@pytest.mark.rare
@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("llama", {"sliding_window": 4}, "a sliding window that its mask lacks"),
        ("phimoe", EXPERTS, "copies to or from the host"),
        ("minimax", EXPERTS, "fails on our cache"),
        ("recurrent_gemma", GRIFFIN, "leave their cache alone"),
    ],
)
def test_a_model_whose_recording_fails_goes_on_as_on_the_cpu(tmp_path, model_type, changes, reason):
    cpu = random_model(model_type, **changes)
    model, _ = load(write_folder(tmp_path, cpu))
    with pytest.warns(RuntimeWarning, match=reason):
        assert_same_answer(model, cpu)
    assert_same_answer(model, cpu)


@pytest.mark.rare
@pytest.mark.filterwarnings("ignore:vkgemm.*an operator at a time")
def test_a_windows_mask_takes_its_length_from_a_layer_that_has_one(tmp_path):
    cpu = random_model("recurrent_gemma", **GRIFFIN)
    assert_same_answer(load(write_folder(tmp_path, cpu), kv_format="f32")[0], cpu)


def assert_same_answer(model, cpu):
    ids, options = random_ids(1, 9), {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours, expected = model.generate(ids.to("vk"), **options), cpu.generate(ids, **options)
    assert_same_logits(torch.cat(ours.logits), torch.cat(expected.logits))


def test_a_cache_that_only_the_collector_frees_leaves_no_slots_to_the_next(dense):
    model, cpu = dense
    ids = random_ids(1, 5)
    cycle = [model(ids.to("vk"), use_cache=True).cache]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert_same_logits(model(ids.to("vk"), use_cache=True).logits, cpu(ids).logits)
