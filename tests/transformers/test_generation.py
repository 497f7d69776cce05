"""Recorded steps give what the model's own code gives, whatever is done with its cache or to the model."""

import copy
import itertools
import logging
import pickle
from unittest import mock

import pytest
import torch
import transformers

import vkgemm as vg
from tests.support.beside_cpu import moved
from tests.support.checkpoints import (
    EXPERTS,
    GEMMA_4,
    STATEFUL,
    assert_same_logits,
    assert_same_model,
    random_ids,
    random_model,
    write_folder,
    write_gguf,
    write_tokenizer,
)
from vkgemm._engine.services import read_later
from vkgemm.transformers import load
from vkgemm.transformers._generation import slot_steps
from vkgemm.transformers._state.kv_layer import KVLayer


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def loaded(folder, cpu=None, **options):
    cpu = cpu or random_model()
    path = write_gguf(folder / "model.gguf", cpu, cpu.config.model_type)
    return load(path, tokenizer=write_tokenizer(folder), **options)[0], cpu


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return loaded(tmp_path_factory.mktemp("llama"))


def dispatches_of_a_step(model, device):
    token = random_ids(1, 1).to("vk")
    cache = model(token).cache
    model(token, cache=cache)
    model(token, cache=cache)
    with device.profile() as profile:
        model(token, cache=cache)
    return [event.operation for event in profile.events]


def test_a_layer_has_four_products_and_its_weights_stay_one_copy(pair, device):
    model, cpu = pair
    operations = dispatches_of_a_step(model, device)
    assert operations.count("KVCache.attend") == 2
    products = [name for name, before in zip(operations[1:], operations, strict=False) if name == "linear" != before]
    assert 0 < len(products) <= 4 * 2 + 1
    attention = model.model.layers[0].self_attn
    joined = [each.weight.handle.untyped_storage().weights for each in (attention.q_proj, attention.v_proj)]
    assert joined[0]._buffer is joined[1]._buffer
    assert torch.equal(attention.v_proj.weight.cpu(), cpu.model.layers[0].self_attn.v_proj.weight)


@pytest.mark.rare
@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_experts_are_routed_inside_the_recorded_step(tmp_path, device, caplog, model_type):
    caplog.set_level(logging.INFO, "vkgemm")
    model, _ = load(write_folder(tmp_path, random_model(model_type, **EXPERTS)), format="Q8_0")
    assert "moe_linear" in dispatches_of_a_step(model, device)
    (placement,) = [each.message for each in caplog.records if each.name == "vkgemm"]
    assert "the weights are" in placement


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"num_beams": 2}, marks=pytest.mark.rare),
        pytest.param({"prompt_lookup_num_tokens": 3}, marks=pytest.mark.rare),
        pytest.param({"cache_implementation": "static"}, marks=pytest.mark.rare),
        pytest.param({"attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])}, marks=pytest.mark.rare),
        pytest.param({"attention_mask": torch.ones(2, 6, dtype=torch.int64)}, marks=pytest.mark.rare),
    ],
)
def test_generate_gives_the_cpus_tokens(pair, options):
    model, cpu = pair
    ids = random_ids(len(options.get("attention_mask", [1])), 3).repeat(1, 2)
    ours = {name: each.to("vk") if torch.is_tensor(each) else each for name, each in options.items()}
    expected = cpu.generate(ids, max_new_tokens=6, pad_token_id=0, **options)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            assert torch.equal(model.generate(ids.to("vk"), max_new_tokens=6, pad_token_id=0, **ours).cpu(), expected)


def test_a_cache_may_be_grown_cropped_copied_and_read(pair, monkeypatch):
    (model, cpu), ids = pair, random_ids(1, 44)
    monkeypatch.setattr(slot_steps, "MOST_TOKENS", 16)
    monkeypatch.setattr("vkgemm.transformers._generation.runner.MOST_STRETCH", 1)
    monkeypatch.setattr(slot_steps, "LEAST_CAPACITY", 32)
    expected = cpu(ids)

    def check(cache, start, end):
        output = model(ids[:, start:end].to("vk"), cache=cache)
        assert_same_logits(output.logits, expected.logits[:, start:end])
        assert output.cache.get_seq_length() == end
        return output.cache

    cache, other = check(None, 0, 20), check(None, 0, 3)
    check(cache, 20, 41)
    check(other, 3, 5)
    cache.crop(-11)
    check(cache, 30, 32)
    twin = copy.deepcopy(cache)
    check(twin, 32, 44)
    check(cache, 32, 33)
    torch.testing.assert_close(twin.layers[1].keys.cpu(), expected.cache.layers[1].keys, atol=0.01, rtol=0.01)


def test_an_id_out_of_range_is_an_error_and_the_model_goes_on(pair):
    model, cpu = pair
    for _ in range(3):
        with pytest.raises(IndexError):
            model(torch.tensor([[5, 999]], device="vk")).logits.cpu()
    assert_same_model(model, cpu)


@pytest.mark.rare
def test_a_quantized_cache_is_close(tmp_path):
    model, cpu = loaded(tmp_path, kv_format="q8_0")
    assert_same_model(model, cpu, 1e-3)
    assert model(random_ids(1, 4).to("vk")).cache.layers[0].lease.slots.layers[0].k.format == "Q8_0"


@pytest.mark.rare
def test_large_biases_of_queries_and_keys_lose_nothing(tmp_path):
    cpu = random_model("qwen2")
    attention = cpu.model.layers[0].self_attn
    for each in (attention.q_proj, attention.k_proj):
        each.bias[15::16] = 300  # on the pair that rope turns least, as in Qwen2
    assert_same_model(*loaded(tmp_path, cpu), 1e-3)


@pytest.mark.rare
def test_activations_past_float16_are_right_or_an_error(tmp_path):
    cpu = random_model()
    cpu.model.layers[0].mlp.up_proj.weight *= 1e5
    assert_same_model(*loaded(tmp_path, cpu))
    cpu.model.layers[0].self_attn.v_proj.weight *= 1e5
    with pytest.raises(FloatingPointError, match="kv_format"):
        loaded(tmp_path, cpu)[0].generate(random_ids(1, 4).to("vk"), max_new_tokens=2)
    assert_same_model(*loaded(tmp_path, cpu, kv_format="bf16"), 1e-3)


@pytest.mark.parametrize("place", [0, 1, 3, 5])
def test_the_step_that_is_queued_past_the_end_leaves_no_trace(pair, place):
    (model, cpu), ids = pair, random_ids(1, 6)
    end = cpu.generate(ids, max_new_tokens=6)[0, 6 + place].item()
    options = {"max_new_tokens": 6, "eos_token_id": end, "return_dict_in_generate": True, "output_scores": True}
    streamer, expected = mock.Mock(), cpu.generate(ids, **options)
    ours = model.generate(ids.to("vk"), streamer=streamer, **options)
    assert torch.equal(ours.sequences.cpu(), expected.sequences)
    assert torch.equal(torch.cat([call.args[0].flatten() for call in streamer.put.mock_calls]), expected.sequences[0])
    assert (len(ours.scores), ours.cache.get_seq_length()) == (len(expected.scores), expected.cache.get_seq_length())


@pytest.mark.rare
def test_compiled_generation_queues_a_step_past_the_end_too():
    cpu, ids = random_model(), random_ids(1, 6)
    config = transformers.CompileConfig(backend="vkgemm", mode=None)
    config._compile_all_devices = True
    model, compiled = copy.deepcopy(cpu).to("vk"), {"cache_implementation": "static", "compile_config": config}
    for end in cpu.generate(ids, max_new_tokens=6)[0, [7, 9, 11]].tolist():
        options = {"max_new_tokens": 6, "eos_token_id": end}
        with mock.patch("vkgemm.torch._eager.stop_check.read_later", wraps=read_later) as late_reads:
            assert torch.equal(model.generate(ids.to("vk"), **compiled, **options).cpu(), cpu.generate(ids, **options))
        assert late_reads.called


@pytest.mark.filterwarnings("error:Dynamo detected")
def test_a_model_on_the_cpu_still_compiles_whole_and_pickles_without_vkgemm():
    cpu, ids = random_model(num_hidden_layers=1), random_ids(1, 3)
    assert torch.equal(torch.compile(cpu, backend="eager", fullgraph=True)(ids).logits, cpu(ids).logits)
    assert b"vkgemm" not in pickle.dumps(cpu.model.layers[0])


def test_is_causal_false_is_the_models_own(pair):
    (model, cpu), ids = pair, random_ids(1, 6)
    for options in ({}, {"is_causal": False}, {"output_hidden_states": False}):
        assert_same_logits(model(ids.to("vk"), **options).logits, cpu(ids, **options).logits)


def test_values_past_float16_are_the_documented_error_with_no_cache_given(tmp_path):
    cpu = random_model(num_hidden_layers=1)
    cpu.model.layers[0].self_attn.v_proj.weight *= 1e6
    model, ids = loaded(tmp_path, cpu)[0], random_ids(1, 4)
    for _ in range(3):
        with pytest.raises(FloatingPointError, match="kv_format"):
            model(ids.to("vk")).logits.cpu()
    assert_same_logits(model(ids.to("vk"), use_cache=False).logits, cpu(ids).logits)


@pytest.mark.parametrize("place", [2, 3])
def test_a_criterion_that_reads_the_cache_leaves_no_step_too_many_in_it(pair, place):
    def finished(model):
        cache, ids = transformers.DynamicCache(config=model.config), random_ids(1, 6).to(model.device)

        def is_long_enough(ids, scores, **_):
            return ids.new_full((1,), cache.layers[0].keys.shape[2] >= 6 + place, dtype=torch.bool)

        ids = model.generate(ids, cache=cache, max_new_tokens=9, stopping_criteria=[is_long_enough], eos_token_id=-1)
        return ids.tolist(), cache.get_seq_length(), model(ids[:, -1:], cache=cache).logits

    (*ours, logits), (*theirs, expected) = map(finished, pair)
    assert ours == theirs
    assert_same_logits(logits, expected)


def stored_formats(cache):
    places = [each.place for each in cache.layers if isinstance(each, KVLayer)]
    return {place.lease.slots.layers[place.layer].k.format for place in places}


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:vkgemm.*an operator at a time")
@pytest.mark.parametrize(("kept", "is_static"), [(3, False), (1, True)])
def test_the_last_tokens_alone_still_see_just_their_past(tmp_path, kept, is_static):
    cpu, ids = random_model("gemma4_text", **STATEFUL["gemma4_text"]), random_ids(1, 9)
    model, _ = load(write_folder(tmp_path, cpu))
    model.get_input_embeddings().register_forward_hook(lambda *_: None)
    cache = transformers.StaticCache(model.config, 16) if is_static else None
    assert_same_logits(model(ids.to("vk"), cache=cache, logits_to_keep=kept).logits, cpu(ids).logits[:, -kept:])


INDEXER = {"index_n_heads": 1, "index_head_dim": 32} | EXPERTS
SPARSE = {
    "deepseek_v4": INDEXER
    | {"layer_types": ["sliding_attention", "compressed_sparse_attention"], "sliding_window": 4}
    | {"n_routed_experts": 4, "q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2, "hc_sinkhorn_iters": 2},
    "minimax_m3_vl_text": INDEXER
    | {"layer_types": ["full_attention", "minimax_m3_sparse"], "index_block_size": 2, "index_topk_blocks": 2}
    | {"dense_intermediate_size": 32, "shared_intermediate_size": 32, "rotary_dim": 16},
}


@pytest.mark.rare
@pytest.mark.parametrize("model_type", SPARSE)
def test_sparse_attention_sees_only_the_keys_that_it_chose(tmp_path, model_type):
    cpu = random_model(model_type, **SPARSE[model_type])
    with pytest.warns(RuntimeWarning, match="a kind of state that has no slots"):
        assert_same_model(load(write_folder(tmp_path, cpu))[0], cpu)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("gemma4_text", GEMMA_4),
        ("gemma4_text", STATEFUL["gemma4_text"]),
        ("bloom", {}),
    ],
)
def test_kv_format_holds_whichever_way_the_model_runs(tmp_path, model_type, changes):
    cpu = random_model(model_type, **changes)
    model, _ = load(write_folder(tmp_path, cpu), kv_format="q8_0")
    assert_same_model(model, cpu, 5e-3)
    output = model.generate(random_ids(1, 4).to("vk"), max_new_tokens=3, return_dict_in_generate=True)
    assert stored_formats(output.cache) == {"Q8_0"}


@pytest.mark.thorough
def test_kv_format_holds_for_padded_batches_and_beams_and_is_refused_where_it_cannot(tmp_path):
    (model, cpu), ids = loaded(tmp_path, kv_format="bf16"), random_ids(2, 5)
    for options in ({"attention_mask": (torch.arange(5) >= torch.tensor([[2], [0]])).long()}, {"num_beams": 2}):
        options |= {"max_new_tokens": 4, "pad_token_id": 0, "return_dict_in_generate": True}
        output = model.generate(ids.to("vk"), **moved(options))
        assert torch.equal(output.sequences.cpu(), cpu.generate(ids, **options).sequences)
        assert stored_formats(output.cache) == {"BF16"}
    with pytest.raises(ValueError, match=r"kv_format='bf16' needs .* not StaticCache"):
        model.generate(ids.to("vk"), max_new_tokens=2, cache_implementation="static")
    with pytest.raises(ValueError, match="needs a decoder with a cache of keys and values"):
        load(write_folder(tmp_path / "mamba", random_model("mamba")), kv_format="q8_0")


@pytest.mark.thorough
def test_running_out_of_memory_at_any_point_is_pytorchs_error_and_the_model_goes_on(tmp_path, device, monkeypatch):
    (model, cpu), ids = loaded(tmp_path, random_model(num_hidden_layers=1)), random_ids(1, 4)
    pool, expected = device._executor.context.pool, cpu.generate(ids, max_new_tokens=4)
    take, failures = pool.take, 0

    def scarce(*args):
        if next(left) == 0:
            raise vg.OutOfMemoryError("full")
        return take(*args)

    for allowed in range(0, 400, 7):
        left = itertools.count(allowed, -1)
        model.config.trial = allowed  # a change, so that each step is recorded and captured anew
        with monkeypatch.context() as patch:
            patch.setattr(pool, "take", scarce)
            try:
                assert torch.equal(model.generate(ids.to("vk"), max_new_tokens=4).cpu(), expected)
            except torch.OutOfMemoryError:
                failures += 1
    assert failures > 20
    assert torch.equal(model.generate(ids.to("vk"), max_new_tokens=4).cpu(), expected)
