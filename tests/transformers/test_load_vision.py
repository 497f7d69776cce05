"""`load` on vision-language models: their processors, and the formats and sizes of their towers."""

import copy
import json
import pickle
from unittest import mock

import pytest
import torch
import transformers

from tests.support.beside_cpu import moved
from tests.support.checkpoints import assert_same_logits, with_weights_of, write_folder, write_tokenizer
from tests.support.vision import (
    IMAGE,
    TEMPLATE,
    processor_for,
    prompt_for,
    random_image,
    random_vision_model,
    write_vision_folder,
)
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers import load
from vkgemm.transformers._loading import processors
from vkgemm.transformers._loading.load import processor_of
from vkgemm.transformers._loading.memory_budget import sizes_in
from vkgemm.transformers._loading.tokenizers import tokenizer_of

TEXT = [{"role": "user", "content": "w7 w8"}]
TEXT_IDS = [3, 7, 8, 4, 3, 5]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_vision_folder(folder := tmp_path_factory.mktemp("gemma3"), "gemma3")
    return folder


def test_the_processor_is_transformers_own(folder, tmp_path):
    model, ours = load(folder)
    assert isinstance(model, transformers.Gemma3ForConditionalGeneration)
    ours.save_pretrained(tmp_path)
    image, theirs = random_image(), processor_for("gemma3")
    expected = theirs(image, "<start> w7", return_tensors="pt")
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), transformers.AutoProcessor.from_pretrained(tmp_path)
    for each in (ours, *copies):
        assert isinstance(each, transformers.Gemma3Processor)
        torch.testing.assert_close(dict(each(image, "<start> w7", return_tensors="pt")), dict(expected))
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "w7"}]}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert ours.apply_chat_template(chat, return_tensors="pt").input_ids[0].tolist().count(IMAGE) == 4


def test_the_processor_takes_the_calls_of_a_tokenizer(folder):
    ours = processor_of(str(folder), None)
    assert ours.apply_chat_template(TEXT, add_generation_prompt=True, return_tensors="pt").input_ids.tolist() == [
        TEXT_IDS
    ]
    assert ours("w7 w8").input_ids == ours.encode("w7 w8") == [7, 8]
    assert (ours.decode([7, 8]), ours.eos_token_id, len(ours)) == ("w7 w8", 2, 96)
    ours.pad_token, ours.padding_side = ours.eos_token, "left"
    assert ours(["w7", "w8 w9"], padding=True).input_ids == [[2, 7], [8, 9]]
    assert not hasattr(ours, "video_token")


def test_a_template_for_parts_keeps_the_text_that_the_server_gives_it(folder):
    assert tokenizer_of(folder).apply_chat_template(TEXT, add_generation_prompt=True).input_ids == TEXT_IDS


def test_another_tokenizer_goes_into_the_processor(folder, tmp_path):
    other = processor_for("gemma3").tokenizer
    other.chat_template, other.model_max_length = "w9 " + TEMPLATE, 77
    other.save_pretrained(tmp_path)
    ours = load(folder, tokenizer=tmp_path)[1]
    assert (ours.tokenizer.model_max_length, ours.apply_chat_template(TEXT)) == (77, "w9 w3 w7 w8 w4 ")


def test_with_no_processor_the_tokenizer_comes(folder, tmp_path):
    missing = ImportError("It requires the Torchvision library")
    with (
        mock.patch.object(transformers.AutoProcessor, "from_pretrained", side_effect=missing),
        mock.patch.object(processors, "find_spec", lambda name: name == "PIL"),
        pytest.warns(RuntimeWarning, match=r'only a tokenizer.*For torchvision, run pip install "\.\[vision\]"'),
    ):
        assert isinstance(load(folder)[1], transformers.PreTrainedTokenizerBase)
    assert isinstance(
        load(write_folder(tmp_path, random_vision_model("llava")))[1], transformers.PreTrainedTokenizerBase
    )


@pytest.mark.rare
def test_a_checkpoint_of_only_the_text_loads_as_that(tmp_path):
    config = random_vision_model("qwen3_5").config
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | {"architectures": ["Qwen3_5ForCausalLM"]}))
    assert isinstance(load(write_tokenizer(tmp_path))[0], transformers.Qwen3_5ForCausalLM)


@pytest.mark.parametrize(
    ("name", "dtype", "kept"),
    [
        pytest.param("llava", torch.float32, "F16", marks=pytest.mark.rare),
        pytest.param("qwen3_vl", torch.bfloat16, "BF16", marks=pytest.mark.rare),
        pytest.param("gemma4", torch.bfloat16, "BF16", marks=pytest.mark.rare),
    ],
)
@torch.no_grad()
def test_a_quantized_model_sees_what_its_decoded_weights_do(tmp_path, name, dtype, kept):
    write_folder(tmp_path, random_vision_model(name).to(dtype))
    model, cpu = load(tmp_path, format="Q4_0", kv_format="f32")[0], random_vision_model(name)
    assert kept in formats_in(model)
    inputs = prompt_for(cpu.config, has_image=True)
    assert_same_logits(model(**moved(inputs)).logits, with_weights_of(model, cpu)(**inputs).logits)


def formats_in(module):
    weights = [each for each in module.parameters() if isinstance(each, QuantizedTensor)]
    return {each.handle.untyped_storage().weights.format for each in weights}


@pytest.mark.thorough
def test_format_leaves_the_tower_in_16_bits_which_count_in_the_budget(tmp_path):
    cpu = random_vision_model("llava").bfloat16()
    model = load(write_folder(tmp_path, cpu), format="Q4_0")[0]
    assert formats_in(model.model.language_model.layers) == {"Q4_0"}
    assert formats_in(model.model.vision_tower) == formats_in(model.model.multi_modal_projector) == {"BF16"}
    sizes, weight = sizes_in(cpu.float(), "Q4_0"), cpu.model.multi_modal_projector.linear_1.weight
    assert sizes[weight] == 2 * weight.numel()
    assert torch.equal(model.model.multi_modal_projector.linear_1.weight.cpu(), weight)
    with pytest.raises(torch.OutOfMemoryError, match="the model takes"):
        load(tmp_path, format="Q4_0", max_memory={0: sum(sizes.values()) - weight.numel()})
