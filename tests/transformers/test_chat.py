"""`vkgemm chat` on a tiny model whose tokens are bytes. Plain transformers on the CPU is the oracle."""

import json
import signal
import sys
from string import ascii_lowercase

import pytest
import tokenizers
import torch
import transformers

import vkgemm.transformers
from tests.support.terminal import LEFT, PASTED, UP, standard_input
from vkgemm._cli import main

END = "<|end|>"
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}" + END + "{% endfor %}assistant:"
# As those of reasoning models do, this one writes earlier answers differently from how they were made.
FORGETFUL = TEMPLATE.replace("m.content", "m.content[:2] if m.role == 'assistant' else m.content")
SIZES = {"vocab_size": 257, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 128}


class Rig:
    """Runs the command on a model on the CPU, which needs no pipelines."""

    def __init__(self, capsys, monkeypatch):
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        codec = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id for id, letter in enumerate(letters)}, []))
        codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        codec.decoder = tokenizers.decoders.ByteLevel()
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=codec, eos_token=END)
        self.tokenizer.chat_template = TEMPLATE
        self.build()
        self.capsys, self.monkeypatch = capsys, monkeypatch

    def build(self, **more):
        fields = SIZES | {"eos_token_id": 256, "sliding_window": None} | more
        config = transformers.MistralConfig(**fields, initializer_range=0.3)
        self.model, self.passes = transformers.MistralForCausalLM(config).eval(), []
        # Only ASCII letters, so that an answer's text gives its tokens back.
        is_letter = torch.tensor([self.tokenizer.decode(id) in ascii_lowercase for id in range(config.vocab_size)])
        self.model.lm_head.weight.data[~is_letter] = 0
        self.model.lm_head.register_forward_hook(lambda _, __, logits: logits.masked_fill(~is_letter, -1e3))
        self.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: self.passes.append(ids[0].shape[1]))

    def script(self, *steps):
        """Each pass gives the next token of a text, or has its logits changed by a function."""
        queue = [each for step in steps for each in (self.tokenizer.encode(step) if isinstance(step, str) else [step])]

        def steer(_, __, logits):
            step = queue.pop(0) if queue else lambda logits: logits
            return step(logits) if callable(step) else logits.index_fill(-1, torch.tensor(step), 1e4)

        self.model.lm_head.register_forward_hook(steer)

    def expected(self, *texts, count, system=None, **options):
        messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
        messages[:0] = [{"role": "system", "content": system}] if system else []
        text = (
            self.tokenizer.apply_chat_template(messages, tokenize=False) if self.tokenizer.chat_template else texts[0]
        )
        inputs = self.tokenizer(text, return_tensors="pt")
        ids = self.model.generate(**inputs, max_new_tokens=count, pad_token_id=256, **options)
        return self.tokenizer.decode(ids[0, inputs.input_ids.shape[1] :])

    def __call__(self, *argv, model=None, typed=None, piped=""):
        self.capsys.readouterr()
        with self.monkeypatch.context() as patch, standard_input(typed, piped):
            if model is None:
                patch.setattr(vkgemm.transformers, "load", lambda *_, **__: (self.model, self.tokenizer))
            status = main(["chat", str(model or "tiny"), *map(str, argv)])
        return (status, *self.capsys.readouterr())


@pytest.fixture
def chat(capsys, monkeypatch):
    return Rig(capsys, monkeypatch)


def interrupt(times):
    def step(logits):
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        return logits

    return step


def answers(out):
    return [each.rstrip("\n") for each in out.split("> ")[1:-1]]


@pytest.mark.rare
def test_a_saved_model_converses_on_the_device(chat, tmp_path):
    chat.tokenizer.chat_template = FORGETFUL
    chat.model.save_pretrained(tmp_path)
    chat.tokenizer.save_pretrained(tmp_path)
    status, out, _ = chat("--max-tokens", 4, model=tmp_path, typed=["hi", "and"])
    first = chat.expected("hi", count=4)
    assert (status, answers(out)) == (0, [first, chat.expected("hi", first, "and", count=4)])


def test_a_prompt_or_a_pipe_is_answered_once(chat):
    expected = chat.expected("a\nb", count=9, system="Be brief") + "\n"
    options = ("--max-tokens", 9, "--system", "Be brief")
    warning = "vkgemm: warning: the answer stopped at --max-tokens\n"
    assert chat("a\nb", *options) == chat(*options, piped="a\nb\n") == chat(*options, "a\nb") == (0, expected, warning)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 3.0}, {"top_k": 3}, {"top_p": 0.8}, {"min_p": 0.3}, {"top_k": 0, "repetition_penalty": 3.0}],
)
def test_sampling_is_transformers_own(chat, options):
    flags = [word for name, value in options.items() for word in ("--" + name.replace("_", "-"), value)]
    torch.manual_seed(7)
    expected = chat.expected("hi", count=12, do_sample=True, **options)
    assert expected != chat.expected("hi", count=12)
    assert chat("hi", "--max-tokens", 12, "--seed", 7, *flags)[1] == expected + "\n"


def test_the_models_own_sampling_is_the_default(chat):
    greedy = chat.expected("hi", count=12) + "\n"
    chat.model.generation_config.update(do_sample=True, temperature=5.0, num_beams=2)
    assert chat("hi", "--max-tokens", 12, "--temperature", 0)[1] == greedy
    assert len({greedy, chat("hi", "--max-tokens", 12)[1], chat("hi", "--max-tokens", 12)[1]}) == 3


@pytest.mark.parametrize(
    ("template", "window", "passes"),  # a window is saved before the token that opens an answer
    [(TEMPLATE, None, [18, 21, 18]), (FORGETFUL, None, [18, 20, 18]), (FORGETFUL, 8, [17, 19, 17])],
)
def test_a_later_turn_reads_only_what_the_cache_lacks(chat, template, window, passes):
    chat.tokenizer.chat_template = template
    chat.build(sliding_window=window)
    status, out, _ = chat("--max-tokens", 5, typed=["hi", "", "and", "/new", "hi"])
    assert [count for count in chat.passes if count > 1] == passes
    first = chat.expected("hi", count=5)
    assert (status, answers(out)) == (0, [first, "", chat.expected("hi", first, "and", count=5), "", first])


@pytest.mark.parametrize(("times", "kept"), [(1, 3), (2, 2)])
def test_ctrl_c_stops_the_answer_and_the_conversation_goes_on(chat, times, kept):
    first = chat.expected("hi", count=kept)
    second = chat.expected("hi", first, "and", count=6)
    chat.script(interrupt(0), interrupt(0), interrupt(times))
    handler = signal.getsignal(signal.SIGINT)
    status, out, _ = chat("--max-tokens", 6, typed=["hi", "and"])
    assert (status, answers(out), signal.getsignal(signal.SIGINT)) == (0, [first, second], handler)


def test_a_pasted_block_is_one_turn_and_lines_can_be_edited(chat):
    status, out, _ = chat("--max-tokens", 5, typed=[PASTED.format("a\r\n/bye\rc"), "/new", f"ac{LEFT}b"])
    assert (status, answers(out)) == (0, [chat.expected("a\n/bye\nc", count=5), "", chat.expected("abc", count=5)])


def test_the_up_key_brings_back_an_earlier_line(chat):
    status, out, _ = chat("--max-tokens", 5, typed=["hi", UP])
    first = chat.expected("hi", count=5)
    assert (status, answers(out)) == (0, [first, chat.expected("hi", first, "hi", count=5)])


def test_a_conversation_names_this_system_s_way_to_leave(chat, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    keys = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
    assert f"or {keys} leaves." in chat(typed=[])[2]


def test_ctrl_c_ends_a_single_answer_with_130(chat):
    chat.script("ab", interrupt(2))
    assert chat("hi") == (130, "ab\n", "")


def test_control_characters_stay_off_the_terminal(chat):
    text = "a\x1b[2J\x07\r\n\t\x9bé\u202e👩\u200d🔬"
    chat.script(text + END, text + END)
    assert chat("hi") == (0, "a[2J\n\té👩\u200d🔬\n", "")
    status, out, _ = chat("hi", "--json")
    assert (status, out.isascii()) == (0, True)
    expected = {"text": text, "stop": "end", "prompt_tokens": 18, "answer_tokens": len(text.encode()) + 1}
    assert json.loads(out).items() >= expected.items()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_an_error(chat, value, temperature):
    chat.model.generation_config.remove_invalid_values = True
    chat.script("ab", lambda logits: logits.index_fill(-1, torch.tensor(9), value))
    status, out, err = chat("--temperature", temperature, typed=["hi", "and"])
    assert (status, out, err.count("\n")) == (1, "> ab\n", 1)
    assert "NaN or infinite" in err


def test_the_context_limits_prompts_and_answers(chat):
    error = "vkgemm: error: a prompt of 216 tokens leaves no room in the context of 128\n"
    assert chat("x" * 200) == (1, "", error)
    status, out, err = chat("--context", 22, typed=["x" * 6, "hi"])
    assert (status, answers(out)) == (0, ["", chat.expected("hi", count=4)])
    assert "22 tokens leaves no room" in err
    assert "filled the context" in err


def test_a_full_context_drops_the_oldest_turns_and_keeps_the_system_message(chat):
    typed = ["first" * 3, "second" * 3, "third" * 3, "d", "e"]
    status, out, err = chat("--max-tokens", 12, "--system", "s", typed=typed)
    found = answers(out)
    assert (status, found[2]) == (0, chat.expected(typed[2], count=12, system="s"))
    assert found[3] == chat.expected(typed[2], found[2], "d", count=12, system="s")
    assert "the 2 oldest turns are dropped" in err


def test_help_and_bye_never_reach_the_model(chat):
    status, out, _ = chat(typed=["/help", "/bye", "hi"])
    assert (status, "/new" in out, chat.passes) == (0, True, [])


def test_a_budget_and_a_draft_reach_load(chat, tmp_path):
    chat.model.save_pretrained(tmp_path)
    chat.tokenizer.save_pretrained(tmp_path)
    for flag, value, named in [("--max-memory", "lots", "'lots'"), ("--draft", "mtp", "multi-token head")]:
        status, _, err = chat("hi", "--device", "auto", flag, value, model=tmp_path)
        assert (status, named in err) == (1, True)


def test_a_model_with_no_template_continues_the_text(chat):
    chat.tokenizer.chat_template = None
    status, out, err = chat("Once upon", "--max-tokens", 8)
    assert (status, out) == (0, chat.expected("Once upon", count=8) + "\n")
    assert "no chat template" in err


def test_a_templates_own_refusal_is_one_line(chat):
    chat.tokenizer.chat_template = "{{ raise_exception('No system\\nrole') }}"
    assert chat("hi") == (1, "", "vkgemm: error: TemplateError: No system role\n")


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [(None, (), "bad.gguf"), (b"<html>", (), "bad.gguf"), (b"", ("--format", "q9"), "'q9'")],
)
def test_a_bad_model_is_one_line(chat, tmp_path, content, options, cause):
    if content is not None:
        (tmp_path / "bad.gguf").write_bytes(content)
    status, out, err = chat("hi", *options, model=tmp_path / "bad.gguf")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err
