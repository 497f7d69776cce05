"""Talk to a language model, or answer one prompt."""

from __future__ import annotations

import argparse
import gc
import os
import secrets
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import vkgemm as vg
from vkgemm._cli.arguments import add_model_arguments, number_in, size
from vkgemm._cli.output import explained, missing_extra, print_json, print_message, printable, without_controls, write

if TYPE_CHECKING:
    from PIL.Image import Image

    from vkgemm.transformers._generation.conversation import Answer, Conversation
    from vkgemm.transformers._generation.prompts import Picture

_RESTART, _HELP, _LEAVE = "/new", "/help", "/bye"
_END_OF_INPUT = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
_USAGE = f"Ctrl-C stops an answer, {_RESTART} starts a new conversation, and {_LEAVE} or {_END_OF_INPUT} leaves."
_CUT_SHORT = {"max_tokens": "the answer stopped at --max-tokens", "context": "the answer filled the context"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Sampling options that are not given come from the model's generation config."
    add = parser.add_argument
    add_model_arguments(parser)
    # With nargs="?", argparse before Python 3.13 would refuse a prompt that follows a flag.
    add("prompt", metavar="[PROMPT]", help="answer this and exit (default: stdin, if that is a pipe)").required = False
    add("--system", metavar="TEXT", help="a system message")
    add("--image", action="append", metavar="FILE", help="a picture to ask about, for a vision-language model")
    add("--max-memory", metavar="SIZE", help="of each GPU, as in 12GB; what finds no room stays in the host's memory")
    add("--draft", default="auto", metavar="SOURCE", help="of guessed tokens: auto, none, lookup, mtp or a small model")
    add("--max-tokens", type=size, metavar="N", help="of each answer (default: what the context has room for)")
    add("--context", type=size, metavar="N", help="the most tokens in the conversation (default: the model's)")
    add("--temperature", type=number_in(float, 0, 100), metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=number_in(int, 0, 2**31), metavar="K", help="sample from the K likeliest tokens; 0 is all")
    add("--top-p", type=number_in(float, 0, 1), metavar="P", help="sample from the likeliest tokens that add up to P")
    add("--min-p", type=number_in(float, 0, 1), metavar="P", help="drop tokens under P times the likeliest's chance")
    add("--repetition-penalty", type=number_in(float, 0.01, 100), metavar="R", help="1 is none")
    add("--seed", type=number_in(int, 0, 2**63), metavar="N", help="for sampling (default: a new one each run)")


def run(options: argparse.Namespace) -> int:
    prompt = _one_prompt(options)
    if options.image and options.image[1:]:
        raise argparse.ArgumentError(None, "--image takes one picture")
    with explained():
        conversation = _open(options)
        if prompt is None:
            return _converse(conversation)
        answer = _answer(conversation, prompt, options.json)
    if answer.stop == "interrupt":
        raise KeyboardInterrupt
    return 0


def _one_prompt(options: argparse.Namespace) -> str | None:
    """None for a conversation at the terminal."""
    prompt: str | None = options.prompt
    if prompt is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = _piped_text().rstrip("\n") if sys.stdin else ""
    try:
        f"{prompt}{options.system}".encode()  # bytes that could not be decoded are surrogates by now
    except UnicodeError:
        raise argparse.ArgumentError(None, "the prompt is not valid text in the locale's encoding") from None
    if prompt is None and options.json:
        raise argparse.ArgumentError(None, "--json needs a prompt or a pipe")
    if prompt is not None and not prompt.strip():
        raise argparse.ArgumentError(None, "the prompt is empty")
    return prompt


def _piped_text() -> str:
    try:
        # Programs on Windows often start UTF-8 with a byte order mark, and end lines with CR LF.
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise argparse.ArgumentError(None, "the prompt on stdin is not UTF-8") from None


def _image_in(path: str) -> Image:
    try:
        from vkgemm._cli.images import read_image
    except ImportError as error:
        raise missing_extra("chat --image", "vision", error) from None
    return read_image(path)


def _picture(image: Image, options: argparse.Namespace) -> Picture:
    """It tries a prompt, so that whatever the processor refuses is known before any weights load."""
    from vkgemm.transformers._generation.prompts import Picture, picture_prompt
    from vkgemm.transformers._loading.load import processor_of

    picture = Picture(image, processor_of(options.model, options.tokenizer))
    picture_prompt(picture, [{"role": "user", "content": options.prompt or "?"}], opens_answer=True)
    return picture


def _open(options: argparse.Namespace) -> Conversation:
    image = _image_in(options.image[0]) if options.image else None
    spreads = options.device == "auto"
    if options.device is not None and not spreads:
        os.environ["VKGEMM_DEVICE"] = options.device  # PyTorch's "vk" is the default device
    _note(f"Loading {options.model} on {'every GPU' if spreads else vg.default_device().caps.name}")
    gc.disable()  # these imports make many lasting objects, and collections would add a quarter to their time
    try:
        import torch
        import transformers

        from vkgemm.transformers import load
        from vkgemm.transformers._generation.conversation import Conversation
        from vkgemm.transformers._loading.processors import tokenizer_in
    except ImportError as error:
        raise missing_extra("chat", "torch", error) from None
    finally:
        gc.freeze()
        gc.enable()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    picture = None if image is None else _picture(image, options)
    model, codec = load(
        options.model,
        format=options.format,
        tokenizer=options.tokenizer,
        kv_format=options.kv_format,
        max_memory=options.max_memory,
        draft=None if options.draft == "none" else options.draft,
        activations=options.activations,
        device_map="auto" if spreads else None,
    )
    tokenizer = tokenizer_in(codec)
    own_context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if own_context and options.context and options.context > own_context:
        print_message("warning", f"--context is past the {own_context:,} tokens that this model was made for")
    if not tokenizer.chat_template:
        print_message("warning", "this model has no chat template, so it continues the text")
    torch.manual_seed(secrets.randbits(63) if options.seed is None else options.seed)
    context = options.context or own_context
    return Conversation(model, tokenizer, options.system, context, options.max_tokens, picture, **_sampling(options))


def _sampling(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    given = {name: value for name, value in given.items() if value is not None}
    if given:
        given = {"do_sample": False} if options.temperature == 0 else {"do_sample": True, **given}
    return given | ({"repetition_penalty": options.repetition_penalty} if options.repetition_penalty else {})


def _converse(conversation: Conversation) -> int:
    from vkgemm.transformers._generation.prompts import PromptError

    with suppress(ImportError):  # Windows' console edits lines itself
        import readline  # noqa: F401
    _note(_USAGE)
    while True:
        try:
            prompt = input("> ")
            if prompt.strip() == _RESTART:
                conversation.restart()
            elif prompt.strip() == _HELP:
                write(_USAGE + "\n")
            elif prompt.strip() == _LEAVE:
                return 0
            elif prompt.strip():
                _answer(conversation, prompt.encode().decode(), as_json=False)
        except PromptError as error:
            print_message("error", error)
        except UnicodeError:
            print_message("error", "the line is not valid text in the locale's encoding")
        except KeyboardInterrupt:  # perhaps meant for an answer that had just ended
            write("\n")
            _note(f"{_END_OF_INPUT} leaves.")
        except EOFError:
            write("\n")
            return 0


def _answer(conversation: Conversation, prompt: str, as_json: bool) -> Answer:
    is_line_open = False

    def show(text: str) -> None:
        nonlocal is_line_open
        if not as_json and (text := without_controls(text)):
            write(text)
            is_line_open = not text.endswith("\n")

    def on_drop(turns: int) -> None:
        oldest = f"{turns} oldest turns are" if turns > 1 else "oldest turn is"
        print_message("warning", f"the context is full, so the {oldest} dropped")

    try:
        answer = conversation.answer(prompt, show, on_drop)
    finally:
        write("\n" * is_line_open)
    if as_json:
        print_json(answer._asdict())
    elif answer.stop in _CUT_SHORT:
        print_message("warning", _CUT_SHORT[answer.stop])
    if answer.answer_tokens > 1:
        prompt_part = f"{answer.prompt_tokens - answer.cached_tokens:,} tokens read in {answer.prompt_seconds:.2f} s"
        rate = (answer.answer_tokens - 1) / answer.answer_seconds
        _note(f"[{prompt_part}; {answer.answer_tokens:,} written at {rate:.1f} a second]")
    return answer


def _note(text: str) -> None:
    if sys.stderr.isatty():
        print(printable(text), file=sys.stderr)
