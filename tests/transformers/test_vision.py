"""Vision-language models on the recorded path. The same model on the CPU is the oracle."""

import copy
import warnings
from unittest import mock

import pytest
import torch

import vkgemm as vg
from tests.support.beside_cpu import moved
from tests.support.checkpoints import GEMMA_4, assert_same_logits, random_model, write_folder
from tests.support.vision import MODELS, prompt_for, random_vision_model, text_ids
from vkgemm.transformers import load
from vkgemm.transformers._generation import decoding, runner, slot_steps

STEPS = 6
OPTIONS = {"max_new_tokens": STEPS, "eos_token_id": -1, "pad_token_id": 0, "return_dict_in_generate": True}
OPTIONS |= {"output_logits": True, "suppress_tokens": list(range(91, 96))}
UNRECORDED = ("paligemma", "llama4")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def pair_of(folder, name, **changes):
    cpu = random_vision_model(name, **changes)
    return load(write_folder(folder, cpu), kv_format="f32")[0], cpu


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def assert_same_answer(model, cpu, inputs, **options):
    ours, theirs = model.generate(**moved(inputs), **OPTIONS, **options), cpu.generate(**inputs, **OPTIONS, **options)
    assert torch.equal(ours.sequences.cpu(), theirs.sequences)
    assert_same_logits(torch.stack(ours.logits), torch.stack(theirs.logits))
    return ours, theirs


def cases(names, common):
    return [pytest.param(each, marks=pytest.mark.thorough if each in common else pytest.mark.rare) for each in names]


@pytest.mark.parametrize("name", cases([each for each in MODELS if each not in UNRECORDED], ["gemma3", "qwen3_5"]))
def test_text_is_replayed_with_and_without_an_image_before_it(tmp_path, name):
    model, cpu = pair_of(tmp_path, name)
    warnings.filterwarnings("error", "vkgemm: .* an operator at a time")
    with spy(vg.Graph, "replay") as replay, spy(decoding.theirs, "arguments_after") as slow_steps:
        assert_same_answer(model, cpu, prompt_for(cpu.config, has_image=True))
    assert (replay.call_count, slow_steps.call_count) == (STEPS - 3, 1)  # two steps record and warm up
    with spy(runner, "record") as record, spy(slot_steps.SlotSteps, "run") as run:
        assert_same_answer(model, cpu, prompt_for(cpu.config, has_image=False))
    assert ["input_ids" in each.args[1] for each in run.mock_calls] == [True] * STEPS
    assert record.call_count == 1  # the prompt's size. A new prompt is no change to the model


@pytest.mark.rare
@pytest.mark.falls_back  # Llama 4's tower multiplies complex numbers
@pytest.mark.parametrize("name", UNRECORDED)
def test_a_model_that_cannot_be_recorded_is_right_and_says_so_once(tmp_path, name):
    model, cpu = pair_of(tmp_path, name)
    with pytest.warns(RuntimeWarning, match="an operator at a time") as warned:  # noqa: PT031
        for has_image in (True, False):
            assert_same_answer(model, cpu, prompt_for(cpu.config, has_image))
    assert sum("operator at a time" in str(each.message) for each in warned) == 1


@pytest.mark.rare
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_steps_by_hand_go_on_from_an_image(tmp_path, name):
    pair, ids = pair_of(tmp_path, name), text_ids(1, 7)

    def logits_of(model):
        prompt = prompt_for(model.config, has_image=True)
        outputs = [model(**moved(prompt, model.device))]
        for part in ids.split([1, 1, 1, 4], 1):
            outputs.append(model(part.to(model.device), cache=outputs[-1].cache))
        return torch.cat([each.logits for each in outputs], 1)

    with spy(vg.Graph, "replay") as replay:
        assert_same_logits(*map(logits_of, pair))
    assert replay.called
    assert_same_logits(logits_of(copy.deepcopy(pair[0])), logits_of(pair[1]))


@pytest.mark.rare
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_padded_batches_and_beams(tmp_path, name):
    model, cpu = pair_of(tmp_path, name)
    padded = {"input_ids": text_ids(2, 5), "attention_mask": (torch.arange(5) >= torch.tensor([[2], [0]])).long()}
    for inputs, beams in (padded, 1), (prompt_for(cpu.config, has_image=True), 2):
        with spy(vg.Graph, "replay") as replay:
            assert_same_answer(model, cpu, inputs, num_beams=beams)
        assert replay.call_count >= STEPS - 3


@pytest.mark.rare
def test_an_image_token_past_the_vocabulary_is_no_obstacle(tmp_path):
    model, cpu = pair_of(tmp_path, "gemma3", image_token_id=96)
    with spy(vg.Graph, "replay") as replay:
        assert_same_answer(model, cpu, {"input_ids": torch.tensor([[5, 96, 7]])})
    assert replay.called


@pytest.mark.rare
def test_a_hook_in_the_tower_costs_the_text_nothing_and_one_outside_it_is_run(tmp_path):
    (model, cpu), hook = pair_of(tmp_path, "gemma3"), mock.Mock(return_value=None)
    model.model.vision_tower.register_forward_hook(hook)
    with spy(vg.Graph, "replay") as replay:
        assert_same_answer(model, cpu, prompt_for(cpu.config, has_image=True))
    assert (hook.call_count, replay.call_count) == (1, STEPS - 3)
    model.model.language_model.register_forward_hook(hook)
    with pytest.warns(RuntimeWarning, match="it has hooks"):
        assert_same_answer(model, cpu, prompt_for(cpu.config, has_image=False))
    assert hook.call_count == 1 + STEPS


@pytest.mark.rare
def test_batched_generation_takes_a_model_with_a_tower(tmp_path):
    (model, cpu), ids = pair_of(tmp_path, "qwen3_vl"), text_ids(1, 5)
    config = copy.deepcopy(model.generation_config)
    config.update(max_new_tokens=4, eos_token_id=-1, do_sample=False)
    (output,) = model.generate_batch(ids.tolist(), config).values()
    assert output.generated_tokens == cpu.generate(ids, generation_config=config)[0, 5:].tolist()


@pytest.mark.thorough
def test_embeddings_are_recorded_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("vkgemm.transformers._generation.runner.MOST_STRETCH", 1)
    monkeypatch.setattr(slot_steps, "MOST_TOKENS", 16)
    cpu = random_model(num_hidden_layers=1)
    model, embeddings = load(write_folder(tmp_path, cpu))[0], torch.randn(1, 56, 64)
    with spy(vg.Graph, "replay") as replay:
        assert_same_logits(model(inputs_embeds=embeddings.to("vk")).logits, cpu(inputs_embeds=embeddings).logits)
    assert replay.call_count == 2


@pytest.mark.rare
def test_embeddings_that_cannot_be_recorded_leave_ids_on_the_fast_path(tmp_path):
    cpu, ids = random_model("gemma4_text", **GEMMA_4), text_ids(1, 3)
    model = load(write_folder(tmp_path, cpu))[0]
    with pytest.warns(RuntimeWarning, match="reads a value back"):  # it finds each embedding's token
        logits = model(inputs_embeds=model.get_input_embeddings()(ids.to("vk"))).logits
    assert_same_logits(logits, cpu(ids).logits)
    assert model(ids.to("vk")).cache.layers[0].is_replayed
