"""A GGUF file's chat prompts begin with one BOS if the file asks for it, as in llama.cpp."""

import pytest

from vkgemm._checkpoints.gguf_tokenizer import build_tokenizer

TOKENS = ["<unk>", "<s>", "</s>", "▁", "\n", *"abc"]
USER, SYSTEM = {"role": "user", "content": "a"}, {"role": "system", "content": "b"}
EACH = "{% for m in messages %}{{ m.content }}{% endfor %}"


def tokenizer(template, adds_bos=True, **named):
    keys = {"model": "llama", "tokens": TOKENS, "token_type": [2, 3, 3] + [1] * 5, "add_bos_token": adds_bos}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": template}
    return build_tokenizer(metadata | {f"tokenizer.chat_template.{name}": each for name, each in named.items()}, "")


@pytest.mark.parametrize("messages", [[USER], [SYSTEM, USER]])
@pytest.mark.parametrize(
    "template",
    [
        EACH,
        "  {% if true %}\nc{% endif %}" + EACH + "\n",
        "\n" + EACH,
        "{{ bos_token }}" + EACH,
        "<s>" + EACH + "\n\n",
        "{% if messages[0].role == 'system' %}{{ bos_token }}{% endif %}" + EACH + "\n  ",
        "{% macro f(n) %}{{ f(n - 1) if n else bos_token }}{% endmacro %}\n{{ f(2) }}" + EACH,
        EACH + "{{ bos_token }}",
    ],
)
def test_one_bos_and_nothing_else_changes(template, messages):
    as_written = tokenizer(template, adds_bos=False)
    assert as_written.chat_template == template
    text, adding = as_written.apply_chat_template(messages, tokenize=False), tokenizer(template)
    # llama.cpp takes a leading BOS off the text, and its tokenizer puts one back.
    assert adding.apply_chat_template(messages)["input_ids"] == adding.encode(text.removeprefix("<s>"))
    assert adding.apply_chat_template(messages, tokenize=False) == "<s>" + text.removeprefix("<s>")


@pytest.mark.parametrize("opening", ["", "{% if true %}{{ bos_token }}{% endif %}"])
def test_the_marks_of_an_answer_stay_in_place(opening):
    marked = tokenizer(opening + EACH + "{% generation %}c{% endgeneration %}")
    found = marked.apply_chat_template([USER], return_assistant_tokens_mask=True)
    assert (found["input_ids"], found["assistant_masks"]) == ([1, 3, 5, 7], [0, 0, 0, 1])


def test_the_template_for_tools():
    def tool():
        """Does nothing."""

    both = tokenizer(EACH, tool_use="c")
    assert both.apply_chat_template([USER], tokenize=False) == "<s>a"
    assert both.apply_chat_template([USER], tools=[tool], tokenize=False) == "<s>c"
    assert tokenizer(None, tool_use="c").apply_chat_template([USER], tokenize=False) == "<s>c"


def test_a_template_that_is_only_a_name():
    text = tokenizer("chatml", adds_bos=False).apply_chat_template([USER], add_generation_prompt=True, tokenize=False)
    assert text == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
