"""Reasoning in `vkgemm chat`, on a tiny model whose tokens are scripted."""

import json
import random

import pytest

from tests.transformers.test_chat import Rig, answers
from vkgemm.transformers._generation.reasoning import Reasoning

STOP = "<|stop|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.reasoning_content }}/{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SWITCHED = TEMPLATE + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
TO_FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
# Each markup's tokens, whether they are special, and a response in it.
SAID = {
    "Qwen": (["<think>", "</think>"], False, "<think>\nEasy sum.\n</think>\n\nSeven."),
    "Mistral": (["[THINK]", "[/THINK]"], True, "[THINK]Easy sum.[/THINK]Seven."),
    "Gemma": (["<|channel>", "<channel|>"], True, "<|channel>thought\nEasy sum.\n<channel|>Seven."),
    "gpt-oss": (HARMONY, True, f"<|channel|>analysis<|message|>Easy sum.{TO_FINAL}Seven."),
}


@pytest.fixture
def chat(capsys, monkeypatch):
    def make(family, template=TEMPLATE):
        rig = Rig(capsys, monkeypatch)
        marks, are_special, _ = SAID[family]
        rig.tokenizer.add_tokens(marks, special_tokens=are_special)
        rig.tokenizer.add_tokens(["<|other|>", STOP], special_tokens=True)
        rig.tokenizer.eos_token, rig.tokenizer.chat_template = STOP, template
        rig.build(vocab_size=len(rig.tokenizer), eos_token_id=rig.tokenizer.eos_token_id)
        rig.read = []
        rig.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: rig.read.append(ids[0][0].tolist()))
        return rig

    return make


def prompts_of(rig):
    return [rig.tokenizer.decode(each) for each in rig.read if each[1:]]


@pytest.mark.parametrize("family", SAID)
def test_reasoning_goes_to_stderr_and_the_answer_to_stdout(chat, family):
    rig = chat(family)
    rig.script(*[SAID[family][2] + "<|other|>" + STOP] * 2)
    assert rig("hi") == (0, "Seven.\n", "Easy sum.\n")
    status, out, err = rig("hi", "--json")
    assert (status, err) == (0, "")
    assert json.loads(out).items() >= {"text": "Seven.", "reasoning": "Easy sum.", "stop": "end"}.items()


@pytest.mark.parametrize("family", SAID)
def test_any_cuts_in_the_text_give_the_same_parts(chat, family):
    reasoning, text, rng = Reasoning(chat(family).tokenizer), SAID[family][2], random.Random(0)
    for _ in range(50):
        cuts = sorted(rng.choices(range(len(text)), k=rng.randrange(20)))
        splitter, parts = reasoning.splitter_after([1]), {True: "", False: ""}
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            for piece in splitter.pieces(text[start:end], is_last=end is None):
                parts[piece.is_reasoning] += piece.text
        assert parts == {True: "Easy sum.", False: "Seven."}


@pytest.mark.parametrize(
    ("family", "opening", "said", "out", "err"),
    [
        ("Qwen", "<think>\n", "Easy.\n</think>\n\nSeven.", "Seven.\n", "Easy.\n"),
        ("Qwen", "<think></think>", " Seven. <", " Seven. <\n", ""),
        ("Qwen", "", "It writes <think> first.", "It writes <think> first.\n", ""),
        ("Qwen", "", "<think>\n\n</think>\n\nSeven.", "Seven.\n", ""),
        ("Qwen", "", "<think>\x1b[2J[red]No end", "", "[2J[red]No end\n"),
        ("gpt-oss", "", "<|channel|>final<|message|>Seven.", "Seven.\n", ""),
        ("gpt-oss", "", "No marks.", "No marks.\n", ""),
    ],
)
def test_only_what_opens_a_response_is_reasoning(chat, family, opening, said, out, err):
    rig = chat(family, TEMPLATE + opening)
    rig.script(said + STOP)
    assert rig("<think>") == (0, out, err)


def test_the_template_gets_the_reasoning_apart_at_the_next_turn(chat):
    rig = chat("Qwen")
    rig.script(SAID["Qwen"][2] + STOP, "Yes." + STOP)
    assert answers(rig(typed=["hi", "and"])[1]) == ["Seven.", "Yes."]
    assert prompts_of(rig) == ["u:/hi;a:", "Easy sum./Seven.;u:/and;a:"]


@pytest.mark.parametrize(
    ("family", "template", "choice", "opening"),
    [
        ("Qwen", SWITCHED, "off", "<think>\n\n</think>\n\n"),
        ("Qwen", SWITCHED, "on", "<think>\n"),
        ("Qwen", TEMPLATE + "<think>\n", "on", "<think>"),
        ("Qwen", TEMPLATE + "<think>\n", "off", "<think>\n</think>\n\n"),
        ("Qwen", TEMPLATE + "{{ '<think>' if thinking is defined and thinking else '</think>' }}", "on", "<think>"),
        ("gpt-oss", TEMPLATE, "off", "<|channel|>analysis<|message|>" + TO_FINAL),
    ],
)
def test_reasoning_is_turned_on_and_off_with_or_without_the_templates_help(
    chat, tmp_path, family, template, choice, opening
):
    rig = chat(family, template)
    rig.tokenizer.save_pretrained(tmp_path)
    rig.script("Hm." + STOP)
    found = rig("hi", "--reasoning", choice, "--tokenizer", tmp_path)
    assert found == ((0, "", "Hm.\n") if choice == "on" else (0, "Hm.\n", ""))
    assert prompts_of(rig) == ["u:/hi;a:" + opening]


def test_a_model_that_does_not_reason_cannot_be_made_to(capsys, monkeypatch, tmp_path):
    rig = Rig(capsys, monkeypatch)
    rig.tokenizer.save_pretrained(tmp_path)
    assert rig("hi", "--max-tokens", 4, "--reasoning", "off") == rig("hi", "--max-tokens", 4)
    status, _, err = rig("hi", "--reasoning", "on", "--tokenizer", tmp_path, model=tmp_path / "never read")
    assert (status, "reasoning cannot be turned on" in err) == (1, True)
