"""Layers with a sliding window, which keep only their last tokens. The same model on the CPU is the oracle."""

import copy
from unittest import mock

import pytest
import torch
import transformers

from tests.support.checkpoints import assert_same_logits, random_ids, random_model, write_folder
from vkgemm.transformers import load
from vkgemm.transformers._generation import slot_steps
from vkgemm.transformers._generation.conversation import Conversation

WINDOW, RING, IDS = 6, 32, random_ids(1, 100)


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    monkeypatch.setattr(slot_steps, "MOST_TOKENS", 16)
    monkeypatch.setattr(slot_steps, "LEAST_CAPACITY", 64)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    cpu = random_model("mistral", sliding_window=WINDOW, max_position_embeddings=256)
    return load(write_folder(tmp_path_factory.mktemp("window"), cpu))[0], cpu


@pytest.fixture
def check(pair):
    model, expected = pair[0], pair[1](IDS).logits

    def run(cache, start, end, is_replayed=True):
        output = model(IDS[:, start:end].to("vk"), cache=cache, output_hidden_states=not is_replayed)
        assert_same_logits(output.logits, expected[:, start:end])
        assert (output.cache.get_seq_length(), output.cache.layers[0].is_replayed) == (end, is_replayed)
        return output.cache

    return run


def test_a_window_wraps_round_grows_goes_back_a_step_and_refuses_to_go_further(check):
    cache = check(None, 0, 45)
    assert [each.k.shape[2] for each in cache.layers[0].lease.slots.layers.values()] == [RING, RING]
    for end in range(46, 49):
        check(cache, end - 1, end)
    cache.crop(-16)
    check(cache, 32, 99)  # past the slots' capacity
    with pytest.raises(ValueError, match=r"has dropped the tokens .* DynamicCache\(\)"):
        cache.crop(-40)
    check(cache, 99, 100)


@pytest.mark.thorough
def test_a_window_may_be_read_copied_and_used_by_the_models_own_way(pair, check):
    cache = check(None, 0, 60)
    twin, expected = copy.deepcopy(cache), pair[1](IDS[:, :60]).cache.layers[1].keys
    assert twin.layers[1].keys.shape[2] == 60
    torch.testing.assert_close(twin.layers[1].keys[:, :, 1 - WINDOW :].cpu(), expected, atol=0.01, rtol=0.01)
    check(twin, 60, 62, is_replayed=False)
    check(twin, 62, 63)
    check(cache, 60, 61)


def test_a_cache_with_no_config_keeps_every_token(check):
    cache = check(transformers.DynamicCache(), 0, 60)
    cache.crop(-55)
    check(cache, 5, 6)


def test_a_pass_that_is_cut_short_never_leaves_a_wrong_window(pair, check):
    cache, step, calls = check(None, 0, 70), slot_steps.SlotSteps._step, []

    def interrupted(*args):
        calls.append(step(*args))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls[-1]

    with mock.patch.object(slot_steps.SlotSteps, "_step", interrupted), pytest.raises(KeyboardInterrupt):
        pair[0](IDS[:, :48].to("vk"), cache=cache)
    with pytest.raises(RuntimeError, match="cut short"):
        pair[0](IDS[:, 70:71].to("vk"), cache=cache)


@pytest.mark.thorough
def test_a_conversation_goes_back_past_a_long_answer_that_its_template_writes_anew(pair, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_folder(tmp_path, pair[1]))
    tokenizer.chat_template = (
        "{% for m in messages %}w3 {{ m.content }} w4 {% endfor %}{{ 'w3 w5' * add_generation_prompt }}"
    )
    for each in pair:
        each.generation_config.min_new_tokens = 40
    ours, theirs = (
        [chat.answer(text, lambda _: None) for text in ("w7 w8 w9 " * 11, "w10 w11")]
        for chat in (Conversation(each, tokenizer, None, None, 40, do_sample=False) for each in pair)
    )
    assert [each.text for each in ours] == [each.text for each in theirs]
    assert ours[1].cached_tokens == 35


@pytest.mark.rare
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 3},
        {"attention_mask": torch.arange(60) >= torch.tensor([[0], [57]])},
    ],
)
def test_beams_drafts_and_padding_past_the_ring(pair, options):
    ids = random_ids(len(options.get("attention_mask", [1])), 20).repeat(1, 3)
    ours, theirs = (
        each.generate(
            ids.to(each.device),
            max_new_tokens=9,
            pad_token_id=0,
            **{
                name: value.long().to(each.device) if torch.is_tensor(value) else value
                for name, value in options.items()
            },
        ).tolist()
        for each in pair
    )
    assert ours == theirs
