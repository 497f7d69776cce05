"""What our decoding loop assumes of transformers' insides. A new version must pass these before it is admitted."""

import inspect
import re
from unittest import mock

import torch
import transformers
from transformers import GenerationMixin

from tests.support.checkpoints import random_ids, random_model
from tests.support.vision import prompt_for, random_vision_model, text_ids
from vkgemm.transformers._compat import generation, models


def test_their_loop_reads_and_calls_nothing_that_ours_does_not_know():
    source = inspect.getsource(GenerationMixin._sample).split('"""')[2]
    assert set(re.findall(r"generation_config\.(\w+)", source)) == {
        *("_pad_token_tensor", "do_sample", "return_dict_in_generate", "output_scores", "output_logits"),
        *("output_attentions", "output_hidden_states", "is_assistant", "compile_config"),
    }
    assert set(re.findall(r"self\.(\w+)", source)) == {
        *("__call__", "config", "_prefill", "_valid_auto_compile_criteria", "get_compiled_call"),
        *("_has_unfinished_sequences", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"),
    }


def test_a_custom_loop_gets_the_config_that_we_foresee_and_the_marks_that_we_read():
    model, given = random_model(num_hidden_layers=1), transformers.GenerationConfig(top_k=3, do_sample=True)
    model.generation_config.repetition_penalty = 1.5
    cache, loop = transformers.DynamicCache(), mock.Mock()
    arguments = {"temperature": 0.5, "max_length": 9, "pad_token_id": 4, "cache": cache}
    foreseen = generation.config_for(model, given, arguments)
    assert not generation.is_users(cache)
    model.generate(random_ids(1, 3), given, custom_generate=lambda *args, **kwargs: loop(**kwargs), **arguments)
    config = loop.call_args.kwargs["generation_config"]
    assert {name: each for name, each in vars(config).items() if name[0] != "_"}.items() <= vars(foreseen).items()
    assert (generation.pad_token_of(config), generation.is_users(cache)) == (4, True)
    assert generation.is_token_by_token(config)
    assert not generation.will_compile(model, config, {"cache": cache})


def test_a_model_with_inputs_of_its_own_is_told_from_the_usual():
    model = random_model(num_hidden_layers=1)
    assert generation.has_usual_loop(model)
    assert generation.has_usual_inputs(model)
    model.prepare_inputs_for_generation = lambda *args, **kwargs: {}
    assert not generation.has_usual_inputs(model)


def test_a_model_with_multimodal_rope_changes_only_its_shift_and_ignores_it_when_given_positions():
    model = random_vision_model("qwen3_vl")
    before, ids, positions = dict(vars(model.model)), text_ids(1, 3), torch.arange(3)[None]
    expected = model(ids, position_ids=positions).logits
    model.generate(**prompt_for(model.config, has_image=True), max_new_tokens=1)
    assert [name for name, each in vars(model.model).items() if each is not before[name]] == [models.POSITION_SHIFT]
    assert torch.equal(model(ids, position_ids=positions).logits, expected)
