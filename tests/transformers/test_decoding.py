"""A loaded model's `generate` gives what transformers' own loop gives on the CPU."""

import copy
import gc
import inspect
import io
import math
import weakref
from unittest import mock

import pytest
import torch
import transformers

from tests.support.checkpoints import WORDS, random_ids, random_model, write_folder
from vkgemm.transformers import load
from vkgemm.transformers._generation import token_choice
from vkgemm.transformers._generation.token_choice import FiniteLogits, TokenChoice

SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1}
DRAWS = 4000


@pytest.fixture(scope="module")
def cpu():
    return random_model(num_hidden_layers=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, cpu):
    return write_folder(tmp_path_factory.mktemp("model"), cpu)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, dtype=torch.float32)[0]


def prompts(rows=1):
    return torch.randint(3, WORDS, (rows, 5), generator=torch.Generator().manual_seed(rows))


def assert_drawn_from(tokens, chances):
    """No token that has no chance, and each count within five standard deviations."""
    counts, expected = torch.bincount(tokens.cpu().long(), minlength=len(chances)), len(tokens) * chances.double()
    assert not counts[chances == 0].any()
    assert ((counts - expected).abs() <= 5 * (expected * (1 - chances)).sqrt() + 2).all()


class Rounding(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.round()


PENALTY, WARM = transformers.RepetitionPenaltyLogitsProcessor(1.8), transformers.TemperatureLogitsWarper(0.7)
TOP_K, TOP_P, MIN_P = transformers.TopKLogitsWarper, transformers.TopPLogitsWarper, transformers.MinPLogitsWarper
SPREAD = torch.randn(24, generator=torch.Generator().manual_seed(0)) * 1.5
TIED = torch.tensor([2.0, 1, 1, 1, 1, 1, 1, 0, 0, 0, -1, -1])
CASES = {
    "nothing": (SPREAD, []),
    "everything": (SPREAD, [PENALTY, WARM, TOP_K(12), TOP_P(0.9), MIN_P(0.1)]),
    "another order": (SPREAD, [TOP_P(0.7), transformers.TemperatureLogitsWarper(3.0), PENALTY]),
    "more kept": (SPREAD, [TOP_P(0.1, min_tokens_to_keep=4), MIN_P(0.9, min_tokens_to_keep=3)]),
    "another filter value": (SPREAD, [TOP_K(2, filter_value=0.0)]),
    "the extremes": (SPREAD, [TOP_K(2**40), TOP_P(0.0), MIN_P(1.0)]),
    "ties at top-k": (TIED, [TOP_K(3)]),
    "ties at top-p in 16 bits": (TIED.bfloat16(), [TOP_K(8), TOP_P(0.5)]),
    "ties at top-p from a processor": (TIED + SPREAD[:12] / 20, [Rounding(), TOP_P(0.5)]),
}


@pytest.mark.parametrize("name", CASES)
def test_tokens_are_drawn_as_often_as_transformers_processors_say(name):
    logits, processors = CASES[name]
    history = logits.float().argsort()[None, [-1, -3, 0, -1]]
    scores = transformers.LogitsProcessorList(processors)(history, logits[None].float())
    torch.manual_seed(0)
    ids, choice = history.repeat(DRAWS, 1).to("vk"), TokenChoice(processors, True, None, None)
    for _ in range(2):  # the second comes from the dispatch cache
        tokens = choice.choose(logits.repeat(DRAWS, 1).to("vk"), lambda: ids, ids[:, -1:])
        assert_drawn_from(tokens, scores.softmax(-1)[0])


def test_each_step_draws_anew(monkeypatch):
    monkeypatch.setattr(token_choice, "SEEDED_STEPS", 7)
    torch.manual_seed(0)
    choice, ids, logits = TokenChoice([], True, None, None), prompts(3).to("vk"), torch.zeros(3, 4096, device="vk")
    tokens = torch.cat([choice.choose(logits, lambda: ids, ids[:, -1:]).cpu() for _ in range(20)])
    assert len(tokens.unique()) >= 57


@pytest.mark.thorough
def test_a_seed_repeats_an_answer_whose_tokens_all_had_a_chance(model, cpu):
    def answer(seed, **more):
        torch.manual_seed(seed)
        return model.generate(prompts(2).to("vk"), max_new_tokens=12, eos_token_id=WORDS, **options, **more)

    options = SAMPLED | {"top_k": 4, "repetition_penalty": 1.5}
    tokens = answer(1).cpu()
    assert torch.equal(answer(1).cpu(), tokens)
    assert not torch.equal(answer(2).cpu(), tokens)
    full = answer(1, return_dict_in_generate=True, output_scores=True, output_logits=True)
    assert torch.equal(full.sequences.cpu(), tokens)
    penalty = transformers.RepetitionPenaltyLogitsProcessor(1.5)
    processors = transformers.LogitsProcessorList([penalty, WARM, TOP_K(4), TOP_P(0.9)])
    with torch.no_grad():
        logits = cpu(tokens).logits
    for step, length in enumerate(range(5, 17)):
        expected = processors(tokens[:, :length], logits[:, length - 1])
        torch.testing.assert_close(full.logits[step].cpu(), logits[:, length - 1], atol=1e-2, rtol=0)
        torch.testing.assert_close(full.scores[step].cpu(), expected, atol=2e-2, rtol=0)
        assert expected.gather(1, tokens[:, length, None]).isfinite().all()


def test_sampling_adds_few_dispatches(model, device):
    def dispatches(count, **options):
        with device.profile() as profile:
            model.generate(prompts().to("vk"), max_new_tokens=count, eos_token_id=WORDS, **options)
        return len(profile.events)

    dispatches(4)
    greedy, sampled = (dispatches(5, **each) - dispatches(4, **each) for each in ({}, SAMPLED))
    assert sampled == greedy + 4  # two for the penalty, and two to check the draws of several rows


GREEDY = {
    "plain": {},
    "penalty": {"repetition_penalty": 1.6, "suppress_tokens": [5, 6], "min_new_tokens": 3},
    "n-grams": {"no_repeat_ngram_size": 1},
    "no end": {"eos_token_id": None},
    "no cache": {"use_cache": False},
    "padded": {"attention_mask": (torch.arange(5) >= torch.tensor([[0], [2], [1]])).long()},
    "positions": {"position_ids": torch.arange(5)[None] * 3},
    "static cache": {"cache_implementation": "static"},
    "beams": {"num_beams": 2},
    "hidden states": {"output_hidden_states": True},
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.thorough] * (place > 1)) for place, each in enumerate(GREEDY)]
)
def test_greedy_rows_end_and_are_padded_as_on_the_cpu(model, cpu, name, monkeypatch):
    monkeypatch.setattr("vkgemm.transformers._generation.rows.LEAST_ROOM", 1)
    ids, options = prompts(3), {"max_new_tokens": 13, "pad_token_id": 0, "return_dict_in_generate": True}
    free = cpu.generate(ids, **options | GREEDY[name] | {"eos_token_id": None}).sequences
    options |= {"eos_token_id": free[[0, 1, 2], [8, 10, 14]].tolist()} | GREEDY[name]
    expected = cpu.generate(ids, **options)
    ours = model.generate(ids.to("vk"), **{k: v.to("vk") if torch.is_tensor(v) else v for k, v in options.items()})
    assert torch.equal(ours.sequences.cpu(), expected.sequences)
    assert ours.keys() == expected.keys()
    assert not expected.cache or ours.cache.get_seq_length() == expected.cache.get_seq_length()


@pytest.mark.parametrize("ends_by", ["token", "criterion", "length"])
def test_a_users_code_sees_what_it_would_on_the_cpu(model, cpu, ends_by):
    def run(model, **options):
        log = []

        def processor(ids, scores):
            log.append(("processor", ids.tolist(), scores.argsort(descending=True)[:, :2].tolist()))
            scores[:, 7] -= 1
            return scores

        def criterion(ids, scores):
            log.append(("criterion", ids.tolist(), len(scores)))
            return ends_by == "criterion" and ids.shape[1] == 9

        streamer = mock.Mock(put=lambda tokens: log.append(tokens.tolist()), end=lambda: log.append("end"))
        options |= {"logits_processor": [processor], "stopping_criteria": [criterion], "streamer": streamer}
        options |= {"repetition_penalty": 1.3, "return_dict_in_generate": True, "output_scores": True}
        result = model.generate(prompts().to(model.device), max_new_tokens=6, **options)
        return log, result.sequences.tolist(), len(result.scores), result.cache.get_seq_length()

    end = run(cpu, eos_token_id=WORDS)[1][0][8] if ends_by == "token" else WORDS
    assert run(model, eos_token_id=end) == run(cpu, eos_token_id=end)


def test_scores_with_no_chance_are_an_error_that_leaves_the_model_usable(model, cpu):
    def spoil(ids, scores):
        return scores * math.nan if ids.shape[1] == 7 else scores

    options = {"max_new_tokens": 5, "eos_token_id": WORDS}
    with pytest.raises(RuntimeError, match="no token can be drawn"):
        model.generate(prompts().to("vk"), do_sample=True, logits_processor=[spoil], **options)
    assert torch.equal(model.generate(prompts().to("vk"), **options).cpu(), cpu.generate(prompts(), **options))


@pytest.mark.parametrize("samples", [False, True])
def test_the_check_of_logits_raises_and_keeps_top_p_in_the_draw(samples):
    choice = TokenChoice([FiniteLogits(), transformers.TopPLogitsWarper(0.5)][: 1 + samples], samples, None, None)
    logits, newest = torch.tensor([[0.0, 9.0, 1.0]]).to("vk"), prompts()[:, -1:].to("vk")
    assert choice.choose(logits, None, newest).tolist() == [1]
    assert choice._in_draw == ({"top_p": 0.5} if samples else {})
    with pytest.raises(RuntimeError, match="NaN or infinite"):
        choice.choose(logits / 0, None, newest).tolist()


@pytest.mark.parametrize("how", ["passed", "returned", "dropped"])
def test_only_a_cache_that_outlives_the_call_is_saved_and_cropped(model, cpu, how):
    end = cpu.generate(prompts(), max_new_tokens=4, repetition_penalty=9.0)[0, -1].item()
    options = {"max_new_tokens": 9, "eos_token_id": end, "repetition_penalty": 9.0}
    kind = type(model.generate(prompts().to("vk"), return_dict_in_generate=True, **options).cache.layers[0])
    options |= {"cache": transformers.DynamicCache(config=model.config)} if how == "passed" else {}
    log = []
    with (
        mock.patch.object(kind, "save", lambda layer: log.append(layer.get_seq_length()), create=True),
        mock.patch.object(kind, "crop", lambda layer, tokens: log.append(tokens)),
    ):
        model.generate(prompts().to("vk"), return_dict_in_generate=how == "returned", **options)
    assert log == ([] if how == "dropped" else [6, 7, 8, -1])


def test_every_step_calls_the_model_with_the_inputs_that_it_has_on_the_cpu(model, cpu):
    def calls(model):
        def note(module, args, kwargs):
            log.append({k: v.tolist() if torch.is_tensor(v) else v for k, v in kwargs.items() if k != "cache"})

        log = []
        with model.register_forward_pre_hook(note, with_kwargs=True):
            model.generate(prompts().to(model.device), max_new_tokens=4, eos_token_id=WORDS)
        return log

    assert calls(model) == calls(cpu)


@pytest.mark.thorough
def test_calls_that_the_loop_does_not_cover_go_transformers_way(model, cpu):
    ids, options = prompts(), {"max_new_tokens": 5}
    expected = cpu.generate(ids, **options)
    assert torch.equal(model.generate(ids, **options), expected)
    assert torch.equal(model.generate(ids.to("vk"), prompt_lookup_num_tokens=2, **options).cpu(), expected)
    embeddings = model.get_input_embeddings()(ids.to("vk"))
    assert torch.equal(model.generate(inputs_embeds=embeddings, **options).cpu(), expected[:, 5:])
    assert model.generate(ids.to("vk"), custom_generate=lambda *args, **kwargs: "mine") == "mine"
    beams = transformers.GenerationConfig(num_beams=2, max_new_tokens=5)
    assert torch.equal(model.generate(ids.to("vk"), beams).cpu(), cpu.generate(ids, beams))
    with pytest.raises(ValueError, match="not used by the model"):
        model.generate(ids.to("vk"), no_such_option=1)


@pytest.mark.thorough
@pytest.mark.parametrize("adapter", ["lora", "prompt"])
def test_generation_under_pefts_wrapper(folder, cpu, adapter):
    peft = pytest.importorskip("peft")
    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[adapter]
    theirs, ours = (peft.get_peft_model(each, config).eval() for each in (copy.deepcopy(cpu), load(folder)[0]))
    peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(theirs))
    options = {"max_new_tokens": 5, "repetition_penalty": 1.3}
    ids, mask = prompts(), torch.ones(1, 5, dtype=torch.int64)
    found = ours.generate(input_ids=ids.to("vk"), attention_mask=mask.to("vk"), **options)
    assert torch.equal(found.cpu(), theirs.generate(input_ids=ids, attention_mask=mask, **options))


def test_a_copy_generates_with_its_own_weights(folder):
    model = load(folder, dtype=torch.float32)[0]
    ids, file = random_ids(1, 5).to("vk"), io.BytesIO()
    model.generate(ids, max_new_tokens=2)
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        twin.lm_head.weight.data.zero_()
        assert twin.generate.__self__ is twin
        assert twin.generate(ids, max_new_tokens=2)[0, 5:].tolist() == [0, 0]


def test_generate_is_like_a_bound_method_but_makes_no_cycle(folder, cpu):
    model = load(folder, dtype=torch.float32)[0]
    assert inspect.signature(model.generate) == inspect.signature(cpu.generate)
    generate, weight = model.generate, weakref.ref(model.lm_head.weight)
    gc.collect()
    gc.disable()
    try:
        del model
        found = generate(prompts().to("vk"), max_new_tokens=3)
        del generate
        assert weight() is None
    finally:
        gc.enable()
    assert torch.equal(found.cpu(), cpu.generate(prompts(), max_new_tokens=3))
