"""Answer a prompt with a Llama, Mistral, SmolLM2, Qwen2 or Qwen3 model."""

import argparse
import errno
import io
import os
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import vkgemm as vg
from examples.llama import from_gguf, from_hugging_face, text
from examples.llama.checkpoint import Checkpoint
from examples.llama.model import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a GGUF file, or a Hugging Face name or folder")
    parser.add_argument("--tokenizer", metavar="NAME", help="a Hugging Face name or folder (default: the model's own)")
    parser.add_argument(
        "--format",
        type=str.upper,
        choices=from_hugging_face.FORMATS,
        help=f"for a Hugging Face model's dense weights (default: {from_hugging_face.DEFAULT_FORMAT})",
    )


def load(args: argparse.Namespace) -> tuple[Checkpoint, text.Text]:
    path = Path(args.model)
    if path.suffix.lower() == ".gguf" or path.is_file():
        if args.format:
            raise ValueError("--format is for Hugging Face models; a GGUF file keeps its own formats")
        checkpoint = from_gguf.load(path)
        if not args.tokenizer:
            return checkpoint, text.from_gguf(checkpoint.metadata)
    else:
        checkpoint = from_hugging_face.load(args.model, args.format or from_hugging_face.DEFAULT_FORMAT)
    return checkpoint, text.from_hugging_face(args.tokenizer or args.model)


def positive(value: str) -> int:
    if int(value) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(value)


def answer(args: argparse.Namespace) -> None:
    checkpoint, codec = load(args)
    ids = codec.encode(args.prompt, system=args.system, raw=args.raw)
    limit = args.context or checkpoint.config.context
    if len(ids) > limit:
        raise ValueError(f"the prompt's {len(ids)} tokens do not fit the context of {limit}")
    model = Model(checkpoint, min(limit, len(ids) + args.max_tokens))
    del checkpoint  # frees the host's copy of the weights
    times = [time.perf_counter()]

    def tokens() -> Iterator[int]:
        for token in islice(model.generate(ids), args.max_tokens):
            times.append(time.perf_counter())
            if token in codec.stop_ids:
                return
            yield token

    for piece in codec.stream(tokens()):
        print(text.printable(piece), end="", flush=True)
    print(flush=True)

    summary = f"prompt: {len(ids)} tokens in {times[1] - times[0]:.2f} s; answer: {len(times) - 1} tokens"
    if len(times) > 3:  # the first step also captures the graph
        summary += f", {(len(times) - 3) / (times[-1] - times[2]):.1f} tokens/s"
    if model.token.numpy()[0] not in codec.stop_ids:
        summary += "; stopped at --max-tokens" if len(times) > args.max_tokens else "; the context is full"
    print(f"[{text.printable(model.device.caps.name)}; {summary}]", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.llama", description=__doc__)
    parser.add_argument("prompt")
    add_model_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    parser.add_argument("--max-tokens", type=positive, default=512, metavar="N", help="of the answer (default: 512)")
    parser.add_argument("--context", type=positive, metavar="N", help="the most tokens held (default: the model's)")
    args = parser.parse_args(argv)
    if any("\ud800" <= character <= "\udfff" for character in args.prompt + (args.system or "")):
        parser.error("the prompt is not valid text in the locale's encoding")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        answer(args)
    except (OSError, ValueError, vg.VkgemmError) as error:
        # A closed pipe, as with `| head`, is EINVAL on Windows. Python would complain again when it flushes at exit.
        if isinstance(error, OSError) and error.errno in (errno.EPIPE, errno.EINVAL) and not error.filename:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        print(f"error: {text.printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
