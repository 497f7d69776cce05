"""transformers' continuous batching on a loaded model. Each prompt alone on the CPU is the oracle."""

import pytest
import torch
import transformers

from tests.support.checkpoints import EXPERTS, WORDS, random_ids, random_model, with_weights_of, write_folder
from tests.transformers.test_recurrent_layers import MODELS, some
from vkgemm.transformers import load
from vkgemm.transformers._generation.drafts.policy import Policy
from vkgemm.transformers._generation.paged_steps import PagedSteps
from vkgemm.transformers._serving.engine import Engine

PROMPTS = [random_ids(1, length)[0].tolist() for length in (1, 3, 17, 40, 9)]
PROMPTS.append([*PROMPTS[3][:35], 5])  # a shared prefix


def batched(model, prompts, new=6, sizes=None, warmup=False, **options):
    generation = transformers.GenerationConfig(max_new_tokens=new, eos_token_id=-1, **options)
    sizes = {"page_size": 16, "max_batch_tokens": 16, "max_requests_per_batch": 4, **(sizes or {})}
    config = transformers.ContinuousBatchingConfig(**sizes)
    return list(model.generate_batch(prompts, generation, config, warmup=warmup).values())


def assert_greedy(cpu, prompt, answer, **options):
    expected = cpu.generate(torch.tensor([prompt]), max_new_tokens=len(answer), eos_token_id=-1, **options)
    assert answer == expected[0, len(prompt) :].tolist() != []


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    cpu = random_model()
    cpu.model.embed_tokens.weight.data[0] = torch.nan  # which padding has too
    return load(write_folder(tmp_path_factory.mktemp("llama"), cpu))[0], cpu


@pytest.mark.thorough
@pytest.mark.parametrize("pages", [None, 4], ids=["room for all", "a full cache"])
def test_each_request_gets_its_own_answer_or_error(pair, pages):
    model, cpu = pair
    wrong = {"NaN": [4, 0, 4], "integers from 0": [WORDS], "from 1 to 2,047": [4] * 2048, "has 0 tokens": []}
    wrong |= {"holds at most 64": [4] * 64, "filled the KV cache": [4] * 60} if pages else {}
    results = batched(model, [*PROMPTS, *wrong.values()], 12, {"num_blocks": pages})
    for prompt, result in zip(PROMPTS, results, strict=False):
        assert_greedy(cpu, prompt, result.generated_tokens)
    for cause, result in zip(wrong, results[len(PROMPTS) :], strict=True):
        assert cause in result.error


@pytest.mark.rare
def test_the_pages_stay_within_max_memory(tmp_path):
    cpu, before, limit = random_model(max_position_embeddings=1 << 17), torch.vk.memory_allocated(), 24 << 20
    model, _ = load(write_folder(tmp_path, cpu), max_memory=limit)
    config = transformers.ContinuousBatchingConfig(page_size=16, max_batch_tokens=16, max_requests_per_batch=4)
    with model.continuous_batching_context_manager(continuous_batching_config=config, warmup=False) as manager:
        manager.add_request(PROMPTS[1], max_new_tokens=4)
        assert_greedy(cpu, PROMPTS[1], manager.get_result(timeout=300).generated_tokens)
        assert limit / 8 < torch.vk.memory_allocated() - before <= limit


@pytest.mark.rare
@pytest.mark.parametrize("patience", [1, 1000])
def test_after_the_warm_up_only_a_frequent_size_is_recorded(pair, monkeypatch, patience):
    model, cpu = pair
    runs, forward, warm_up = [], PagedSteps._logits, Engine.warm_up
    monkeypatch.setattr("vkgemm.transformers._generation.paged_steps.PATIENCE", patience)
    monkeypatch.setattr(PagedSteps, "_logits", lambda *args: runs.append(1) or forward(*args))
    monkeypatch.setattr(Engine, "warm_up", lambda *args: warm_up(*args) or runs.clear())
    prompts = [*PROMPTS, random_ids(1, 70)[0].tolist()]  # past the narrowest table
    for prompt, result in zip(prompts, batched(model, prompts, warmup=True), strict=True):
        assert_greedy(cpu, prompt, result.generated_tokens)
    assert bool(runs) == (patience == 1)


@pytest.mark.thorough
def test_a_suppressed_token_is_never_drawn(pair):
    model, cpu = pair
    likeliest = batched(model, PROMPTS[1:2])[0].generated_tokens
    answer = batched(model, PROMPTS[1:2], suppress_tokens=likeliest)[0].generated_tokens
    assert_greedy(cpu, PROMPTS[1], answer, suppress_tokens=likeliest)


@pytest.mark.rare
def test_penalties_samples_and_forks(pair):
    model, cpu = pair
    for prompt, result in zip(PROMPTS, batched(model, PROMPTS, repetition_penalty=1.5), strict=True):
        assert_greedy(cpu, prompt, result.generated_tokens, repetition_penalty=1.5)
    options = {"do_sample": True, "top_k": 3, "temperature": 9.0, "num_return_sequences": 3}
    answers = [each.generated_tokens for each in batched(model, PROMPTS[2:3], **options)]
    assert len(set(map(tuple, answers))) == 3
    allowed = cpu(torch.tensor([PROMPTS[2] + each for each in answers])).logits[:, -7:-1].topk(3).indices
    assert (allowed == torch.tensor(answers)[..., None]).any(2).all()


@pytest.mark.rare
@pytest.mark.parametrize("lengths", [(1,), (1, 3), (17,)])
def test_a_fork_with_no_tokens_left_before_it(pair, lengths):
    model, cpu = pair
    prompts = [PROMPTS[3][-length:] for length in lengths]
    results = batched(model, prompts, do_sample=True, top_k=1, num_return_sequences=2)
    assert len(results) == 2 * len(prompts)
    for result in results:
        assert_greedy(cpu, result.prompt_ids, result.generated_tokens)


@pytest.mark.rare
def test_a_prompt_of_several_steps_is_shared_whole(pair, monkeypatch):
    model, cpu = pair
    seen, run = [], PagedSteps.logits_of
    monkeypatch.setattr(PagedSteps, "logits_of", lambda steps, chunks: seen.extend(chunks) or run(steps, chunks))
    prompts = [[*PROMPTS[3], *PROMPTS[2], last] for last in (5, 6)]
    for prompt, result in zip(prompts, batched(model, prompts, 2, {"max_requests_per_batch": 1}), strict=True):
        assert_greedy(cpu, prompt, result.generated_tokens)
    assert [len(each.tokens) for each in seen if each.start == 48] == [10, 10]
    assert sum(each.start == 16 for each in seen) == 1


@pytest.mark.rare
@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "qwen3_moe"])
def test_windows_caps_sinks_and_experts(tmp_path, model_type):
    cpu = random_model(model_type, **EXPERTS, sliding_window=8)
    model, _ = load(write_folder(tmp_path, cpu), kv_format="f32")
    for prompt, result in zip(PROMPTS, batched(model, PROMPTS), strict=True):
        assert_greedy(with_weights_of(model, cpu), prompt, result.generated_tokens)


def test_a_model_on_the_cpu_keeps_transformers_own_steps():
    cpu = random_model()
    assert_greedy(cpu, PROMPTS[1], batched(cpu, PROMPTS[1:2], sizes={"num_blocks": 4})[0].generated_tokens)


@some("delta", "lfm2", "mamba", "granite", "nemotron-moe")
def test_a_hybrid_is_batched_and_its_next_turn_computes_only_what_is_new(tmp_path, monkeypatch, name):
    cpu, seen, run = random_model(MODELS[name][0], **MODELS[name][1]), [], PagedSteps.logits_of
    model, _ = load(write_folder(tmp_path, cpu), **({} if name == "mamba" else {"kv_format": "f32"}))
    monkeypatch.setattr(PagedSteps, "logits_of", lambda steps, chunks: seen.append(chunks) or run(steps, chunks))
    generation = transformers.GenerationConfig(eos_token_id=-1)
    config = transformers.ContinuousBatchingConfig(page_size=16, max_batch_tokens=16, max_requests_per_batch=4)

    def answers(prompts, counts):
        seen.clear()
        names = [manager.add_request(ids, max_new_tokens=count) for ids, count in zip(prompts, counts, strict=True)]
        found = [manager.get_result(name, 300).generated_tokens for name in names]
        for prompt, answer in zip(prompts, found, strict=True):
            assert_greedy(cpu, prompt, answer)
        return found

    with model.continuous_batching_context_manager(
        generation, continuous_batching_config=config, warmup=False
    ) as manager:
        answer = answers(PROMPTS[:5], [2, 9, 3, 12, 4])[3]  # so that rows fall idle, and are used again
        assert max(sum(len(each.tokens) > 0 for each in chunks) for chunks in seen) > 2
        assert [len(each.tokens) for each in seen[-1]] == [1]  # the last to run has moved to the first row
        for kept, start in ((answer, 48), ([7, 8], 32)):  # a template may keep an answer, or write it anew
            answers([PROMPTS[3] + kept + [9, 10]], [3])
            assert seen[0][0].start == start


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, {"temperature": 0.05, "seed": 3}], ids=["greedy", "sampled"])
def test_drafts_save_a_lone_request_steps_and_change_no_token(pair, monkeypatch, options):
    model, seen, run = pair[0], [], PagedSteps.logits_of
    monkeypatch.setattr(PagedSteps, "logits_of", lambda steps, chunks: seen.append(len(chunks)) or run(steps, chunks))
    monkeypatch.setattr(model.generate.drafts, "policy", Policy(is_timed=False))
    generation = transformers.GenerationConfig(eos_token_id=-1, suppress_tokens=[0, *range(6, WORDS)])  # it repeats
    config = transformers.ContinuousBatchingConfig(page_size=16, num_blocks=8, max_batch_tokens=16)

    def answer():
        seen.clear()
        with model.continuous_batching_context_manager(generation, True, None, config, warmup=False) as manager:
            return manager.get_result(manager.add_request(PROMPTS[1], max_new_tokens=60, **options), 300)

    drafted, steps = answer(), len(seen)
    monkeypatch.setattr(model.generate, "drafts", None)
    assert drafted.generated_tokens == answer().generated_tokens
    assert steps < 50 < len(seen)
