"""Talk to a language model, or answer one prompt."""

from __future__ import annotations

import argparse
import gc
import os
import secrets
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import vkgemm as vg
from vkgemm._cli.arguments import add_model_arguments, number_in, size
from vkgemm._cli.output import explained, missing_extra, print_json, print_message, printable, without_controls, write

if TYPE_CHECKING:
    from PIL.Image import Image

    from vkgemm.transformers._generation.conversation import Answer, Conversation
    from vkgemm.transformers._generation.prompts import Picture
    from vkgemm.transformers._generation.reasoning import Piece

_RESTART, _HELP, _LEAVE = "/new", "/help", "/bye"
_END_OF_INPUT = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
_CTRL_Z = "\x1a"  # which the line editor gives as text on Windows
_USAGE = f"Ctrl-C stops an answer, {_RESTART} starts a new conversation, and {_LEAVE} or {_END_OF_INPUT} leaves."
_CUT_SHORT = {"max_tokens": "the answer stopped at --max-tokens", "context": "the answer filled the context"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Sampling options that are not given come from the model's generation config."
    add = parser.add_argument
    add_model_arguments(parser)
    # With nargs="?", argparse before Python 3.13 would refuse a prompt that follows a flag.
    add("prompt", metavar="[PROMPT]", help="answer this and exit (default: stdin, if that is a pipe)").required = False
    add("--adapter", metavar="FOLDER", help="a LoRA adapter to put on the model")
    add("--system", metavar="TEXT", help="a system message")
    add("--image", action="append", metavar="FILE", help="a picture to ask about, for a vision-language model")
    add("--reasoning", choices=["on", "off"], help="whether the model reasons first (default: its template's choice)")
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
        if prompt is None:
            return _converse(_line_editor(), _open(options))
        answer = _answer(_open(options), prompt, options.json)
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


def _line_editor() -> Callable[[], str]:
    """A pasted block stays one turn. The history is not written to disk."""
    try:
        from prompt_toolkit import PromptSession, output
    except ImportError as error:
        raise missing_extra("chat", "torch", error) from None
    # The line stays on the terminal when the answers go to a file.
    return PromptSession[str]("> ", enable_suspend=True, output=output.create_output(always_prefer_tty=True)).prompt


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
        from vkgemm.transformers._generation.reasoning import Reasoning
        from vkgemm.transformers._loading.load import unwrapped
        from vkgemm.transformers._loading.processors import tokenizer_in
        from vkgemm.transformers._loading.tokenizers import tokenizer_of
    except ImportError as error:
        raise missing_extra("chat", "torch", error) from None
    finally:
        gc.freeze()
        gc.enable()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    picture = None if image is None else _picture(image, options)
    reasons = None if options.reasoning is None else options.reasoning == "on"
    if reasons:  # refused now, and not after the weights have loaded
        Reasoning(
            tokenizer_of(options.tokenizer) if options.tokenizer else tokenizer_of(options.model, options.adapter),
            reasons,
        )
    model, codec = load(
        options.model,
        format=options.format,
        tokenizer=options.tokenizer,
        kv_format=options.kv_format,
        max_memory=options.max_memory,
        draft=None if options.draft == "none" else options.draft,
        adapter=options.adapter,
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
    return Conversation(
        unwrapped(model), tokenizer, options.system, context, options.max_tokens, picture, reasons, **_sampling(options)
    )


def _sampling(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    given = {name: value for name, value in given.items() if value is not None}
    if given:
        given = {"do_sample": False} if options.temperature == 0 else {"do_sample": True, **given}
    return given | ({"repetition_penalty": options.repetition_penalty} if options.repetition_penalty else {})


def _converse(read: Callable[[], str], conversation: Conversation) -> int:
    from vkgemm.transformers._generation.prompts import PromptError

    _note(_USAGE)
    while True:
        try:
            prompt = read()
            if prompt.strip() == _RESTART:
                conversation.restart()
            elif prompt.strip() == _HELP:
                write(_USAGE + "\n")
            elif prompt.strip() in (_LEAVE, _CTRL_Z):
                return 0
            elif prompt.strip():
                _answer(conversation, prompt.encode().decode(), as_json=False)
        except PromptError as error:
            print_message("error", error)
        except UnicodeError:
            print_message("error", "the line is not valid text in the locale's encoding")
        except KeyboardInterrupt:  # perhaps meant for an answer that had just ended
            _note(f"{_END_OF_INPUT} leaves.")
        except EOFError:
            return 0


class _Printer:
    """The answer goes to stdout, and the reasoning to stderr, where a terminal dims it."""

    def __init__(self) -> None:
        from rich.console import Console

        self._aside = Console(stderr=True, highlight=False)
        self._is_line_open = self._is_reasoning = False

    def show(self, piece: Piece) -> None:
        if text := without_controls(piece.text):
            if piece.is_reasoning != self._is_reasoning:
                self.end_line()
            self._is_reasoning = piece.is_reasoning
            self._write(text)

    def end_line(self) -> None:
        if self._is_line_open:
            self._write("\n")

    def _write(self, text: str) -> None:
        if self._is_reasoning:
            self._aside.out(text, style="dim", end="")
        else:
            write(text)
        self._is_line_open = not text.endswith("\n")


def _answer(conversation: Conversation, prompt: str, as_json: bool) -> Answer:
    printer = _Printer()

    def on_drop(turns: int) -> None:
        oldest = f"{turns} oldest turns are" if turns > 1 else "oldest turn is"
        print_message("warning", f"the context is full, so the {oldest} dropped")

    try:
        answer = conversation.answer(prompt, (lambda _: None) if as_json else printer.show, on_drop)
    finally:
        printer.end_line()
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
