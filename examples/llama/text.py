"""Between text and tokens: the tokenizer, the chat template, and the tokens that end an answer."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer
from transformers import TokenizersBackend
from transformers.utils.chat_template_utils import render_jinja_template

from examples.llama.from_hugging_face import locate, read_json
from vkgemm._checkpoints import gguf_generation, pre_tokenizers
from vkgemm._checkpoints.gguf_tokenizer import build_tokenizer

END_TOKENS, SPLITS = gguf_generation.END_TOKENS, pre_tokenizers.SPLITS
REMEDY = "name the original Hugging Face model or folder with --tokenizer"


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer
    template: str | None
    bos_token: str
    eos_token: str
    stop_ids: frozenset[int]

    def encode(self, prompt: str, *, system: str | None = None, raw: bool = False) -> list[int]:
        if raw or not self.template:
            if system is not None:
                raise ValueError("a system message needs a chat template")
            return list(self.tokenizer.encode(prompt).ids)
        turns = ("system", system), ("user", prompt)
        messages = [{"role": role, "content": content} for role, content in turns if content is not None]
        render: Callable[..., tuple[list[str], object]] = render_jinja_template  # type: ignore[assignment]
        tokens = {"bos_token": self.bos_token, "eos_token": self.eos_token}
        try:  # in Jinja's sandbox, since the template is code from the model's publisher
            (chat,), _ = render([messages], chat_template=self.template, add_generation_prompt=True, **tokens)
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
    folder = locate(name, ["*token*.json", "generation_config.json", "chat_template.jinja"])
    try:
        tokenizer = TokenizersBackend.from_pretrained(folder)
    except Exception as error:  # `tokenizers` raises nothing narrower
        cause = error if (folder / "tokenizer.json").exists() else "the file is missing"
        raise ValueError(f"{name} has no usable tokenizer.json ({cause}); name another with --tokenizer") from None
    tokenizer.backend_tokenizer.no_truncation()  # some files were saved with these two switched on
    tokenizer.backend_tokenizer.no_padding()
    generation = folder / "generation_config.json"
    ends = read_json(generation).get("eos_token_id") if generation.exists() else None
    named = map(tokenizer.backend_tokenizer.token_to_id, END_TOKENS)
    return _text(tokenizer, [tokenizer.eos_token_id, *named, *(ends if isinstance(ends, list) else [ends])])


def from_gguf(metadata: Mapping[str, Any]) -> Text:
    return _text(build_tokenizer(metadata, REMEDY), gguf_generation.stop_ids(metadata))


def printable(text: str) -> str:
    """Without the control characters through which a model or a file could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", "", text)


def _text(tokenizer: Any, stop_ids: Iterable[int | None]) -> Text:
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    stops = frozenset(id for id in stop_ids if id is not None)
    return Text(tokenizer.backend_tokenizer, template, tokenizer.bos_token or "", tokenizer.eos_token or "", stops)
