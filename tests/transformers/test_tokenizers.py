"""Tokenizers from small GGUF vocabularies, and from folders."""

import itertools
import json
import random

import gguf
import pytest
from gguf import TokenType
from tokenizers import pre_tokenizers

from tests.support.gguf_files import write, write_shards
from vkgemm.transformers._loading.tokenizers import tokenizer_of

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
MERGES = ["1 2", "12 3", "123 4", "Ġ 1", "a B", ". Ċ"]
WORDS = [*BYTES, *(merge.replace(" ", "") for merge in MERGES), "xyz"]
BPE = {
    "model": "gpt2",
    "tokens": [*WORDS, "<s>", "<think>"],
    "token_type": [1] * len(WORDS) + [int(TokenType.CONTROL), int(TokenType.USER_DEFINED)],
    "merges": MERGES,
    "bos_token_id": len(WORDS),
}
PIECES = ["".join(piece) for n in (1, 2, 3) for piece in itertools.product("▁ab", repeat=n)]
SCORES = dict(zip(PIECES, map(float, random.Random(0).sample(range(-99, 0), len(PIECES))), strict=True))
SPM = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES],
    "token_type": [2, 3, 3] + [6] * 256 + [1] * len(PIECES),
    "scores": [0.0] * 259 + list(SCORES.values()),
}


def adding(keys, name="m", template=None):
    def configure(writer):
        writer.add_name(name)
        writer.add_chat_template(template or "{{ messages[0].content }}")
        for key, value in keys.items():
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))

    return configure


@pytest.fixture
def built(tmp_path):
    return lambda keys, **more: tokenizer_of(write(tmp_path / "m.gguf", configure=adding(keys, **more)))


def pieces(tokenizer, text):
    return " ".join(tokenizer.convert_ids_to_tokens(tokenizer.encode(text)))


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "aB Ġ 1234 . Ċ x y z"),
        ("smollm", "aB Ġ 1 2 3 4 . Ċ x y z"),
        ("falcon", "aB Ġ 123 4 . Ċ x y z"),
        ("qwen2", "aB Ġ 1 2 3 4 .Ċ x y z"),
        ("llama-bpe", "<s> aB Ġ 123 4 .Ċ xyz"),
        ("tekken", "<s> a B Ġ 1 2 3 4 .Ċ xyz"),
        ("gpt-4o", "a B Ġ 123 4 .Ċ x y z"),
        ("deepseek-v3", "aB Ġ 123 4 .Ċ x y z"),
        ("deepseek-llm", "aB Ġ 1234 . Ċ x y z"),
    ],
)
def test_pre_tokenizers(built, pre, expected):
    assert pieces(built(BPE | {"pre": pre}), "aB 1234.\nxyz") == expected


def test_the_file_decides_on_bos_and_gains_no_token(built):
    assert pieces(built(BPE | {"pre": "llama-bpe", "add_bos_token": False}), "a") == "a"
    tokenizer = built(BPE | {"pre": "qwen2", "add_bos_token": True})
    assert pieces(tokenizer, "a<think>") == "<s> a <think>"
    assert tokenizer.decode(tokenizer.encode("é <think>"), skip_special_tokens=True) == "é <think>"
    assert len(tokenizer) == len(BPE["tokens"])


def test_an_ordinary_token_that_pads_still_merges(built):
    assert pieces(built(BPE | {"pre": "gpt-2", "padding_token_id": WORDS.index("1")}), "12") == "12"


def test_a_saved_tokenizer_loads_as_it_was(built, tmp_path):
    built(BPE | {"pre": "llama-bpe"}).save_pretrained(tmp_path / "saved")
    tokenizer = tokenizer_of(tmp_path / "saved")
    assert pieces(tokenizer, "1234\nxyz<think>") == "<s> 123 4 Ċ xyz <think>"
    assert tokenizer.apply_chat_template([{"role": "user", "content": "xyz"}], tokenize=False) == "<s>xyz"


def sentencepiece(text):
    """Join the neighbours that make the piece with the best score, the leftmost of equals, until none do."""
    parts = list(("▁" + text).replace(" ", "▁"))
    while pairs := [(SCORES[a + b], -i) for i, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in SCORES]:
        i = -max(pairs)[1]
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return " ".join(part if part in SCORES else " ".join(f"<0x{byte:02X}>" for byte in part.encode()) for part in parts)


def test_sentencepiece(built):
    tokenizer, rng = built(SPM), random.Random(1)
    for text in ("".join(rng.choices("aabb  é", k=12)) for _ in range(300)):
        assert pieces(tokenizer, text) == f"<s> {sentencepiece(text)}"
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    assert pieces(tokenizer, "a</s> b") == f"<s> {sentencepiece('a')} </s> {sentencepiece(' b')}"
    assert pieces(built(SPM, name="Phi-3 mini"), "</s>\n b") == f"<s> </s> {sentencepiece('b')}"
    assert pieces(built(SPM | {"add_space_prefix": False}), "a") == "<s> a"


def test_a_template_that_marks_the_generation_from_the_last_shard(tmp_path):
    template = "{{ bos_token }}{% generation %}{{ messages[0].content }}{% endgeneration %}"
    shards = write_shards(tmp_path, configure=adding(BPE | {"pre": "llama-bpe"}, template=template))
    ids = tokenizer_of(shards[-1]).apply_chat_template([{"role": "user", "content": "xyz"}])["input_ids"]
    assert [BPE["tokens"][id] for id in ids] == ["<s>", "xyz"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "holds no tokenizer"),
        ({"model": "rwkv"}, "unsupported kind 'rwkv'"),
        (BPE, "does not say which pre-tokenizer"),
        (BPE | {"pre": "\x1bnew"}, r"pre-tokenizer '\\x1bnew' is not supported"),
        (BPE | {"pre": "qwen2", "metaspace.prepend_scheme": "first"}, "prepend_scheme 'first' is not supported"),
        (BPE | {"pre": "qwen2", "merges": ["q q"]}, "damaged"),
    ],
)
def test_refused_vocabularies(built, keys, message):
    with pytest.raises(ValueError, match=f"{message}.*`tokenizer=` can name a Hugging Face one"):
        built(keys)


def test_saved_truncation_and_padding_leave_the_prompt_whole(built, tmp_path):
    backend = built(BPE | {"pre": "qwen2"}).backend_tokenizer
    backend.enable_truncation(3)
    backend.enable_padding(length=20, pad_token="!")
    backend.save(str(tmp_path / "tokenizer.json"))
    assert pieces(tokenizer_of(tmp_path), "abcde") == "a b c d e"


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_folder_with_no_tokenizer(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ValueError, match=r"no usable tokenizer.*`tokenizer=`"):
        tokenizer_of(tmp_path)
