"""Between text and tokens: the tokenizer, the chat template, and the tokens that end an answer."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from gguf import TokenType
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from examples.llama.from_hugging_face import locate, read_json

# Some files name only one of the tokens that end a turn.
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# GGUF gives only a name for the way text is cut before BPE. These cut it, in turn.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [_WORDS % r"\p{N}{1,3}"],
    "qwen2": [_WORDS % r"\p{N}"],
}


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer
    template: str | None
    bos_token: str
    eos_token: str
    stop_ids: frozenset[int]
    prefix_ids: tuple[int, ...] = ()  # before a prompt that has no template, where the tokenizer adds none itself

    def encode(self, prompt: str, *, system: str | None = None, raw: bool = False) -> list[int]:
        if raw or not self.template:
            if system is not None:
                raise ValueError("a system message needs a chat template")
            return [*self.prefix_ids, *self.tokenizer.encode(prompt).ids]
        turns = ("system", system), ("user", prompt)
        messages = [{"role": role, "content": content} for role, content in turns if content is not None]
        # The template is code from the model's publisher.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            chat = sandbox.from_string(self.template).render(
                messages=messages,
                add_generation_prompt=True,
                bos_token=self.bos_token,
                eos_token=self.eos_token,
                raise_exception=_refuse,
                strftime_now=datetime.now().strftime,
            )
        except Exception as error:
            raise ValueError(f"the chat template failed: {error}; --raw does without it") from error
        return list(self.tokenizer.encode(chat, add_special_tokens=False).ids)

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The text as it grows. A character that is spread over several tokens waits for the last of them."""
        held: list[int] = []
        shown, shown_tokens = "", 0
        for id in ids:
            held.append(id)
            text = self.tokenizer.decode(held)
            if len(text) > len(shown) and not text.endswith("\ufffd"):
                yield text[len(shown) :]
                # SentencePiece drops a leading space, so the next piece is decoded behind this one.
                held = held[shown_tokens:]
                shown, shown_tokens = self.tokenizer.decode(held), len(held)
        yield self.tokenizer.decode(held)[len(shown) :]


def from_hugging_face(name: str) -> Text:
    folder = locate(name, ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"])
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ValueError(f"{name} has no usable tokenizer.json ({error}); name another with --tokenizer") from None
    settings, generation = (_optional(folder / f"{part}_config.json") for part in ("tokenizer", "generation"))
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    elif isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    tokens = (settings.get(f"{part}_token") or "" for part in ("bos", "eos"))
    bos, eos = (token["content"] if isinstance(token, dict) else token for token in tokens)
    ends = generation.get("eos_token_id")
    return Text(tokenizer, template, bos, eos, _stop_ids(tokenizer, eos, ends if isinstance(ends, list) else [ends]))


def from_gguf(metadata: Mapping[str, Any]) -> Text:
    def get(key: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{key}", default)

    tokens, pre = get("tokens"), get("pre")
    if get("model") != "gpt2" or pre not in SPLITS:
        raise ValueError(
            f"the file's tokenizer (model {get('model')!r}, pre-tokenizer {pre!r}) is not one that this example "
            "can rebuild; name the original Hugging Face model or folder with --tokenizer"
        )
    try:
        merges = [tuple(merge.split(" ")) for merge in get("merges", [])]
        vocabulary = {token: id for id, token in enumerate(tokens)}
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre == "llama-bpe"))
        bos, eos = ("" if (id := get(f"{part}_token_id")) is None else tokens[id] for part in ("bos", "eos"))
    except Exception as error:
        raise ValueError(f"the file's vocabulary is damaged ({error}); name another with --tokenizer") from None
    if pre == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[pre]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind == TokenType.CONTROL, normalized=False)
            for token, kind in zip(tokens, get("token_type", []), strict=False)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    stop_ids = _stop_ids(tokenizer, eos, [get("eot_token_id"), get("eom_token_id")])
    prefix = (get("bos_token_id"),) if bos and get("add_bos_token", pre == "llama-bpe") else ()
    return Text(tokenizer, metadata.get("tokenizer.chat_template"), bos, eos, stop_ids, prefix)


def printable(text: str) -> str:
    """Without the control characters through which a model or a file could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", "", text)


def _stop_ids(tokenizer: Tokenizer, eos: str, ids: list[int | None]) -> frozenset[int]:
    named = (tokenizer.token_to_id(token) for token in (eos, *END_TOKENS))
    return frozenset(id for id in (*ids, *named) if id is not None)


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
