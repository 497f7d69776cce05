"""`vkgemm chat --image`. transformers on the CPU, given the whole conversation at each turn, is the oracle."""

from unittest import mock

import numpy as np
import pytest
import transformers
from PIL import Image

import vkgemm.transformers
from tests.support.checkpoints import random_model, write_folder, write_gguf
from tests.support.terminal import standard_input
from tests.support.vision import (
    TEMPLATE,
    marking_tokenizer,
    processor_for,
    random_image,
    random_vision_model,
    write_vision_folder,
)
from vkgemm._cli import main
from vkgemm._cli.images import read_image
from vkgemm.transformers._generation.conversation import Conversation
from vkgemm.transformers._generation.prompts import Picture
from vkgemm.transformers._loading.load import processor_of

TURNS = ["w7 w8", "w9", "w10 w11"]


def expected_answers(cpu, processor, image, turns):
    messages, answers = [], []
    for text in turns:
        shown = [] if messages or not image else [{"type": "image", "image": image}]
        messages.append({"role": "user", "content": [*shown, {"type": "text", "text": text}]})
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        answers.append(
            processor.decode(
                cpu.generate(**processor.apply_chat_template(messages, **options), max_new_tokens=5)[0, -5:]
            )
        )
        messages.append({"role": "assistant", "content": [{"type": "text", "text": answers[-1]}]})
    return answers


@pytest.fixture
def chat(capsys):
    def run(*argv, typed=None):
        capsys.readouterr()
        with standard_input(typed):
            return main(["chat", *map(str, argv), "--max-tokens", "5"]), *capsys.readouterr()

    return run


@pytest.fixture
def photo(tmp_path):
    random_image().save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.mark.parametrize(
    ("name", "is_on_device"),
    [("llava", False), *(pytest.param(each, True, marks=pytest.mark.rare) for each in ("llava", "gemma3"))],
)
def test_the_image_is_computed_once_and_stays_in_the_conversation(
    chat, photo, tmp_path, monkeypatch, name, is_on_device
):
    cpu, processor = write_vision_folder(tmp_path, name), processor_for(name)
    expected, blind = (expected_answers(cpu, processor, each, TURNS) for each in (random_image(), None))
    assert expected != blind
    if not is_on_device:
        monkeypatch.setattr(vkgemm.transformers, "load", lambda *_, **__: (cpu, processor_of(str(tmp_path), None)))
    tower = type(cpu.model.vision_tower)
    with mock.patch.object(tower, "forward", autospec=True, side_effect=tower.forward) as looks:
        typed = [TURNS[0], processor.image_token, *TURNS[1:], "/new", TURNS[0]]
        status, out, err = chat(tmp_path, "--image", photo, typed=typed)
    answers = [each.strip() for each in out.split("> ") if each.strip()]
    assert (status, answers, looks.call_count) == (0, [*expected, expected[0]], 2)
    assert f"cannot hold {processor.image_token}" in err
    if is_on_device:
        assert chat(tmp_path, TURNS[0])[:2] == (0, blind[0] + "\n")


def test_the_marks_that_turn_reasoning_off_follow_an_image_as_text():
    cpu, processor = random_vision_model("gemma3"), processor_for("gemma3")
    plain = processor.chat_template
    processor.tokenizer.chat_template = "{# <think> #}"
    conversation = Conversation(cpu, processor.tokenizer, None, None, 5, Picture(random_image(), processor), False)
    answer = conversation.answer(TURNS[0], lambda _: None)
    processor.chat_template = plain + " <think>\n\n</think>\n\n"
    assert [answer.text] == expected_answers(cpu, processor, random_image(), TURNS[:1])


@pytest.mark.rare
def test_a_hybrid_with_multimodal_rope_goes_on_from_its_image(tmp_path):
    cpu = random_vision_model("qwen3_5")
    cpu.generation_config.suppress_tokens = [2, *range(91, 96)]
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):  # video needs torchvision
        template = TEMPLATE.replace("<image>", "<start><image><end>")
        processor = transformers.Qwen3VLProcessor(images, marking_tokenizer(), None, chat_template=template)
    processor.tokenizer.chat_template = template
    model = vkgemm.transformers.load(write_folder(tmp_path, cpu), kv_format="f32")[0]
    conversation = Conversation(model, processor.tokenizer, None, None, 5, Picture(random_image(), processor))
    answers = [conversation.answer(text, lambda _: None) for text in TURNS]
    assert [each.text for each in answers] == expected_answers(cpu, processor, random_image(), TURNS)
    assert [each.cached_tokens for each in answers] == [0, *(each.prompt_tokens - 2 for each in answers[:2])]


def test_what_cannot_work_is_one_line_before_any_weights_load(chat, photo, tmp_path, monkeypatch):
    monkeypatch.setattr(vkgemm.transformers, "load", mock.Mock(side_effect=AssertionError))
    text = random_model(num_hidden_layers=1)
    write_vision_folder(tmp_path / "forgets", "llava")
    (tmp_path / "forgets" / "chat_template.jinja").write_text(TEMPLATE.replace("<image>", ""))
    (tmp_path / "cut.png").write_bytes(photo.read_bytes()[:200])
    (tmp_path / "drawing.eps").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    Image.new("F", (2, 2)).save(tmp_path / "floats.tiff")
    Image.new("1", (10_000, 9_000)).save(tmp_path / "huge.png")
    causes = {
        "it has no vision tower": (write_folder(tmp_path / "text", text), photo),
        "only the text of a GGUF": (write_gguf(tmp_path / "model.gguf", text, "llama"), photo),
        "no processor_config.json": (write_folder(tmp_path / "bare", random_vision_model("llava")), photo),
        "image": (tmp_path / "forgets", photo),
        "No such file": (tmp_path, tmp_path / "absent\x1b.png"),
        "only a local file": (tmp_path, "https://localhost/photo.png"),
        "truncated": (tmp_path, tmp_path / "cut.png"),
        "none of the formats": (tmp_path, tmp_path / "drawing.eps"),
        "range is not known": (tmp_path, tmp_path / "floats.tiff"),
        "over 89,478,485 pixels": (tmp_path, tmp_path / "huge.png"),
    }
    for cause, (model, image) in causes.items():
        status, out, err = chat(model, "w7", "--image", image)
        assert (status, out, err.count("\n"), "\x1b" in err) == (1, "", 1, False)
        assert cause in err.replace(str(tmp_path), "")


def test_a_second_image_is_refused(chat, photo):
    status, _, err = chat("model", "w7", "--image", photo, "--image", photo)
    assert (status, "one picture" in err) == (2, True)


def _turned():
    image, exif = Image.fromarray(np.uint8([[[255, 0, 0]], [[0, 0, 255]]])), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    return image, {"exif": exif}


def _palette():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([0, 0, 0, 9, 8, 7])
    return image, {"transparency": 0}


@pytest.mark.parametrize(
    ("name", "image", "options", "pixels"),
    [
        ("turned.png", *_turned(), [[0, 0, 255], [255, 0, 0]]),
        ("turned.tiff", *_turned(), [[0, 0, 255], [255, 0, 0]]),
        ("palette.gif", *_palette(), [[255, 255, 255], [9, 8, 7]]),
        ("cyan.jpg", Image.new("CMYK", (1, 1), (255, 0, 0, 0)), {}, [[0, 255, 255]]),
        ("glass.png", Image.new("RGBA", (1, 1), (0, 0, 255, 51)), {}, [[204, 204, 255]]),
        ("deep.png", Image.fromarray(np.uint16([[0x8080, 0xFFFF]])), {}, [[128] * 3, [255] * 3]),
    ],
)
def test_an_image_is_read_as_a_viewer_shows_it(tmp_path, name, image, options, pixels):
    image.save(tmp_path / name, **options)
    assert np.asarray(read_image(str(tmp_path / name))).tolist() == [pixels]
