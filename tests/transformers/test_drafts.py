"""Drafts change how many steps an answer takes, and nothing else."""

import copy
import random
from unittest import mock

import numpy as np
import pytest
import scipy.stats
import torch
import transformers

import vkgemm as vg
from tests.support.checkpoints import (
    STATEFUL,
    WORDS,
    random_ids,
    random_model,
    write_folder,
)
from vkgemm.transformers import load
from vkgemm.transformers._generation.drafts.drafter import Drafter
from vkgemm.transformers._generation.drafts.drafts import Drafts
from vkgemm.transformers._generation.drafts.lookup import Lookup
from vkgemm.transformers._generation.drafts.models import FromSmallModel
from vkgemm.transformers._generation.drafts.policy import FEWEST_TIMES, Policy
from vkgemm.transformers._generation.forward import Forward
from vkgemm.transformers._generation.paged_steps import PagedSteps

KINDS = STATEFUL | {"llama": {}, "mistral": {"sliding_window": 8}}
NEVER = {"eos_token_id": WORDS, "pad_token_id": 0}
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.3}


class Scripted(Drafter):
    """It knows the answer, and gets each fifth token of it wrong."""

    def __init__(self, tokens, answer):
        super().__init__(tokens)
        self.answer = [(each + (place % 5 == 0)) % WORDS for place, each in enumerate(answer)] + [0] * 8

    def draft(self, count, like):
        return like.new_tensor([self.answer[len(self.tokens) :][:count]])


class Recorder(transformers.StoppingCriteria):
    """A streamer and a criterion, which stops at a length."""

    def __init__(self, length=None):
        self.length, self.streamed, self.judged = length, [], []

    def put(self, tokens):
        self.streamed += tokens.flatten().tolist()

    def end(self):
        self.streamed.append("end")

    def __call__(self, ids, scores, **_):
        self.judged.append((ids[0].tolist(), scores and len(scores)))
        return ids.new_full((1,), ids.shape[1] == self.length, dtype=torch.bool)


def loaded(folder, model_type="llama", **options):
    cpu = random_model(model_type, **KINDS[model_type])
    return load(write_folder(folder, cpu), kv_format="f32", **options)[0], cpu


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return loaded(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def steps(monkeypatch):
    """The tokens of each call of a model's layers."""
    counts, replayed = [], Forward._replayed

    def counting(self, base, inputs, given):
        counts.append(next(iter(inputs.values())).shape[1])
        return replayed(self, base, inputs, given)

    monkeypatch.setattr(Forward, "_replayed", counting)
    return counts


def script(monkeypatch, answer):
    monkeypatch.setattr(Drafts, "drafter_for", lambda _, __, tokens: Scripted(tokens, answer.flatten().tolist()))


def without_drafts(model, ids, **options):
    drafts, model.generate.drafts = model.generate.drafts, None
    try:
        return model.generate(ids, **options)
    finally:
        model.generate.drafts = drafts


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(each, marks=pytest.mark.thorough if each == "qwen3_5_text" else pytest.mark.rare) for each in KINDS],
)
@torch.no_grad()
def test_each_kind_of_state_takes_drafts_back(tmp_path, monkeypatch, steps, model_type):
    (model, cpu), ids = loaded(tmp_path, model_type), random_ids(1, 6)
    expected = cpu.generate(ids, max_new_tokens=30, **NEVER)
    script(monkeypatch, expected)
    output = model.generate(ids.to("vk"), max_new_tokens=30, return_dict_in_generate=True, **NEVER)
    assert output.sequences.tolist() == expected.tolist()
    assert len(steps) < 20
    assert output.cache.get_seq_length() == 35
    found = model(expected[:, -1:].to("vk"), cache=output.cache).logits.cpu()
    torch.testing.assert_close(found, cpu(expected).logits[:, -1:], atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=pytest.mark.thorough if name == "qwen3_5_text" else pytest.mark.rare) for name in KINDS],
)
def test_each_kind_of_state_takes_drafts_back_on_pages(tmp_path, monkeypatch, model_type):
    (model, cpu), ids = loaded(tmp_path, model_type), random_ids(1, 11)
    generation = transformers.GenerationConfig(max_new_tokens=30, **NEVER)
    answer, seen, run = cpu.generate(ids, generation)[0].tolist(), [], PagedSteps.logits_of
    script(monkeypatch, torch.tensor(answer))
    monkeypatch.setattr(PagedSteps, "logits_of", lambda steps, chunks: seen.append(chunks[0]) or run(steps, chunks))
    sizes = transformers.ContinuousBatchingConfig(page_size=16, max_batch_tokens=16, max_requests_per_batch=4)
    with model.continuous_batching_context_manager(generation, True, None, sizes, warmup=False) as manager:
        assert manager.get_result(manager.add_request(answer[:11]), 300).generated_tokens == answer[11:]
        assert len(seen) < 20
        seen.clear()  # what the drafts left in the cache serves a next turn
        later = manager.get_result(manager.add_request(answer[:36], max_new_tokens=5), 300)
        assert (later.generated_tokens, seen[0].start) == (answer[36:], 32)


@pytest.mark.thorough
@pytest.mark.parametrize("options", [SAMPLED, {"no_repeat_ngram_size": 2, "min_new_tokens": 9}])
def test_a_seed_gives_the_same_tokens_scores_and_random_state(pair, monkeypatch, steps, options):
    (model, _), ids = pair, random_ids(1, 6).to("vk")
    options = options | NEVER | {"max_new_tokens": 24, "return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(3)
    expected, later = without_drafts(model, ids, **options), torch.rand(1, device="vk")
    script(monkeypatch, expected.sequences)
    steps.clear()
    torch.manual_seed(3)
    output = model.generate(ids, **options)
    assert (output.sequences.tolist(), torch.rand(1, device="vk").item()) == (expected.sequences.tolist(), later.item())
    assert len(steps) < 16
    torch.testing.assert_close(torch.cat(output.logits).cpu(), torch.cat(expected.logits).cpu(), atol=0.01, rtol=0)


@pytest.mark.thorough
@pytest.mark.parametrize("stop", ["criterion", "eos", "length"])
def test_criteria_streamers_and_the_cache_see_only_accepted_tokens(pair, monkeypatch, steps, stop):
    (model, cpu), ids = pair, random_ids(1, 6)
    answer = cpu.generate(ids, max_new_tokens=14, **NEVER)
    script(monkeypatch, answer)
    options = NEVER | {"max_new_tokens": 14, "return_dict_in_generate": True, "output_scores": True}
    options |= {"eos_token_id": answer[0, 12].item()} if stop == "eos" else {}
    ours, theirs = (Recorder(13 if stop == "criterion" else None) for _ in range(2))
    output = model.generate(ids.to("vk"), streamer=ours, stopping_criteria=[ours], **options)
    expected = cpu.generate(ids, streamer=theirs, stopping_criteria=[theirs], **options)
    assert (ours.streamed, ours.judged) == (theirs.streamed, theirs.judged)
    assert output.sequences.tolist() == expected.sequences.tolist()
    assert (output.cache.get_seq_length(), len(output.scores)) == (
        expected.cache.get_seq_length(),
        len(expected.scores),
    )
    assert {4, 8} & set(steps)


@pytest.mark.rare
def test_sampled_tokens_keep_their_chances(pair, monkeypatch):
    """The third token's, where the second was drafted: by a chi-squared test against the CPU's exact chances."""
    (model, cpu), ids, top = pair, random_ids(1, 4), 3
    chances = np.zeros(WORDS)
    branches = [(ids, 1.0)]
    for _ in range(3):
        with torch.no_grad():
            best = [(*each, cpu(each[0]).logits[0, -1].topk(top)) for each in branches]
        branches = [
            (torch.cat([so_far, token.view(1, 1)], 1), chance * share.item())
            for so_far, chance, found in best
            for share, token in zip(found.values.softmax(0), found.indices, strict=True)
        ]
    for so_far, chance in branches:
        chances[so_far[0, -1]] += chance
    script(monkeypatch, max(branches, key=lambda each: each[1])[0])
    torch.manual_seed(0)
    draws = [model.generate(ids.to("vk"), do_sample=True, top_k=top, max_new_tokens=5, **NEVER) for _ in range(400)]
    counts = np.bincount([each[0, 6].item() for each in draws], minlength=WORDS)
    assert not counts[chances == 0].any()
    assert scipy.stats.chisquare(counts[chances > 0], 400 * chances[chances > 0] / chances.sum()).pvalue > 1e-3


@pytest.mark.thorough
def test_batches_and_a_users_processor_get_no_drafts(pair, monkeypatch, steps):
    model, ids = pair[0], random_ids(2, 6).to("vk")
    script(monkeypatch, ids)
    model.generate(ids, max_new_tokens=6, **NEVER)
    model.generate(ids[:1], max_new_tokens=6, logits_processor=[lambda _, scores: scores], **NEVER)
    assert set(steps) == {6, 1}


@pytest.mark.parametrize(
    "model_type",
    [pytest.param("llama", marks=pytest.mark.thorough), pytest.param("qwen3_5_text", marks=pytest.mark.rare)],
)
def test_a_model_accepts_all_drafts_of_its_own_copy(tmp_path, steps, model_type):
    write_folder(tmp_path, random_model(model_type, **KINDS[model_type]))
    (model, cpu), ids = loaded(tmp_path, model_type, draft=tmp_path), random_ids(1, 6)
    for _ in range(2):  # the second call finds the first one's tokens in the draft model's cache
        expected = cpu.generate(ids, max_new_tokens=17, **NEVER)
        steps.clear()
        assert model.generate(ids.to("vk"), max_new_tokens=17, **NEVER).tolist() == expected.tolist()
        assert sum(count for count in steps[1:] if count in (4, 8)) >= 12
        ids = torch.cat([expected[:, :-5], random_ids(1, 2)], 1)


@pytest.mark.rare
@pytest.mark.parametrize("has_room", [True, False])
def test_a_lone_request_takes_the_drafts_of_the_models_own_copy_if_that_has_room(tmp_path, monkeypatch, has_room):
    if not has_room:
        monkeypatch.setattr(FromSmallModel, "_step", mock.Mock(side_effect=torch.OutOfMemoryError))
    write_folder(tmp_path, random_model())
    (model, cpu), ids, seen, run = loaded(tmp_path, draft=tmp_path), random_ids(1, 8), [], PagedSteps.logits_of
    model.generate.drafts.policy = Policy(is_timed=False)
    monkeypatch.setattr(PagedSteps, "logits_of", lambda steps, chunks: seen.append(chunks) or run(steps, chunks))
    generation = transformers.GenerationConfig(max_new_tokens=30, **NEVER)
    sizes = transformers.ContinuousBatchingConfig(page_size=16, max_batch_tokens=16)
    (result,) = model.generate_batch(ids.tolist(), generation, sizes, warmup=False).values()
    assert result.generated_tokens == cpu.generate(ids, generation)[0, 8:].tolist()
    assert (len(seen) < 15) == has_room


def test_lookup_follows_the_latest_of_the_longest_matches():
    rng = random.Random(0)
    for _ in range(300):
        tokens = [rng.choice([0, 1, 0xD800, 262_143]) for _ in range(rng.randint(1, 60))]
        lookup = Lookup(tokens[:1])
        lookup.extend(tokens[1:])
        matches = [
            (length, end) for length in (2, 4, 8) for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]  # fmt: skip
        assert lookup.situation() == (max(matches)[0] if matches else None)
        if matches:
            continued = list(tokens)
            for place in range(7):
                continued.append(continued[max(matches)[1] + place])
            assert lookup.draft(7, torch.zeros(1, dtype=torch.long)).tolist() == [continued[-7:]]


def timed_policy(costs):
    policy = Policy(is_timed=True)
    for count, cost in costs.items():
        for seconds in (50, 9, *[cost] * FEWEST_TIMES):  # the first runs record and compile
            policy.note_time(count, seconds)
    return policy


@pytest.mark.parametrize(
    ("chance", "costs", "count"),
    [(0.95, (1.2, 1.5), 7), (0.6, (1.2, 1.5), 3), (0.1, (1.2, 1.5), 0), (0.95, (4, 8), 0), (0.95, (1.2, 4), 3)],
)
def test_the_count_follows_acceptance_and_cost(chance, costs, count):
    policy = timed_policy({0: 1, 3: costs[0], 7: costs[1]})
    for trial in range(200):
        is_right = trial * chance % 1 + chance >= 1
        policy.note_trials((), is_right, not is_right)
    assert policy.count((), 0, must_try=False) == count


def test_drafts_that_never_pay_are_tried_ever_more_seldom():
    policy, tries, was_plain = timed_policy({0: 1, 3: 2}), [], True
    for step in range(3000):
        if (count := policy.count((), 0.1, must_try=True)) and was_plain:
            policy.note_start()
        if count:
            policy.note_trials((), 0, True)
            tries.append(step)
        policy.note_time(count, 2 if count else 1)
        was_plain = not count
    assert 3 < len(tries) < 10
    assert tries[-1] > 1000


def test_a_draft_that_cannot_apply_is_refused_before_any_weights_load(tmp_path, monkeypatch):
    folder, other = (write_folder(tmp_path / name, random_model()) for name in ("model", "other"))
    words = other / "tokenizer.json"
    words.write_text(words.read_text().replace('"w7"', '"seven"'))
    monkeypatch.setattr("vkgemm.transformers._loading.load.load_model", None)
    with pytest.raises(ValueError, match=r"other' has another vocabulary: its token 7 is 'seven', where .* 'w7'"):
        load(folder, draft=other)
    with pytest.raises(vg.UnsupportedError, match="has no multi-token head"):
        load(folder, draft="mtp")
    with pytest.raises(FileNotFoundError):
        load(folder, draft=tmp_path / "absent")
    for wrong in (3, "", True):
        with pytest.raises(ValueError, match="draft must be"):
            load(folder, draft=wrong)


def test_a_copy_of_the_model_drafts_too(pair):
    assert copy.deepcopy(pair[0]).generate.drafts.helper is None
