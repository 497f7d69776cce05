"""Serve a language model to many clients, with OpenAI's API."""

import argparse
import gc
import multiprocessing
import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import vkgemm as vg
from vkgemm._cli.arguments import add_model_arguments, number_in, size
from vkgemm._cli.output import explained, missing_extra, print_message, show_warning

PAGE_TOKENS = 64
KEY_VARIABLE = "VKGEMM_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_arguments(parser)
    add("--host", default="localhost", help="the address to listen on (default: localhost)")
    add("--port", type=number_in(int, 1, 65535), default=8000, help="(default: 8000)")
    add("--name", help="by which requests ask for the model (default: MODEL)")
    add(
        "--adapter",
        action="append",
        default=[],
        metavar="[NAME=]FOLDER",
        help="a LoRA adapter, served beside the model",
    )
    add("--api-key", metavar="KEY", help=f"that requests must give (default: {KEY_VARIABLE}, or else none is needed)")
    add("--allow-host", action="append", default=[], metavar="NAME", help="by which clients may reach this server")
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help="of web pages that may send requests")
    add("--context", type=size, metavar="N", help="the most tokens of a prompt and its answer (default: the model's)")
    add("--cache-tokens", type=size, metavar="N", help="for all requests together (default: what memory allows)")
    add(
        "--step-tokens", type=size, metavar="N", help="the most in one step; longer prompts take several (default: 512)"
    )
    add("--requests", type=size, metavar="N", help="the most in one step; others wait (default: 128)")


def run(options: argparse.Namespace) -> int:
    if options.json:
        raise argparse.ArgumentError(None, "serve writes no JSON document")
    adapters = _adapters(options)
    if options.device not in (None, "auto"):
        os.environ["VKGEMM_DEVICE"] = options.device  # the model's process opens it
    try:  # now, and not after the model has loaded
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        socket.create_server((options.host, options.port), family=family).close()
    except (OSError, UnicodeError) as error:
        raise vg.VkgemmError(f"cannot listen on {options.host}:{options.port}: {error}") from None
    key = os.environ.get(KEY_VARIABLE) if options.api_key is None else options.api_key
    if key is not None and not (key.isascii() and key.isprintable() and key.strip() == key != ""):
        raise argparse.ArgumentError(None, "an API key must be printable ASCII, and not empty")
    # The model's process starts first, so that both import PyTorch at once.
    context = multiprocessing.get_context("spawn")  # drivers do not survive fork
    (their_inbox, inbox), (reports, their_reports) = context.Pipe(False), context.Pipe(False)
    process = context.Process(target=_work, args=(their_inbox, their_reports), daemon=True)
    with their_inbox, their_reports:
        process.start()
    try:
        print_message("note", "starting PyTorch and transformers")
        _serve(options, adapters, key, process, inbox, reports)
    finally:
        inbox.close()  # which ends its wait. A process that is killed leaves a warning behind
        process.join(5)
        process.kill()
    return 0


def _adapters(options: argparse.Namespace) -> dict[str, str]:
    """Their folders, by their names."""
    pairs = [
        each.split("=", 1) if "=" in each and not os.path.isdir(each) else [each, each] for each in options.adapter
    ]
    names = [options.name or options.model, *(name for name, _ in pairs)]
    if not all(map(all, pairs)) or len(set(map(os.path.normpath, names))) < len(names):
        raise argparse.ArgumentError(None, "each --adapter needs a folder, and a name of its own")
    return dict(pairs)


@contextmanager
def _importing() -> Iterator[None]:
    """The libraries make a million objects. Each full collection of those would hold up all requests for 0.3 s."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


def _work(inbox: Connection, reports: Connection) -> None:
    warnings.showwarning = show_warning
    with suppress(ImportError, KeyboardInterrupt):  # the server meets these too, and speaks for both
        with _importing():
            from vkgemm.transformers._api.worker import work
        work(inbox, reports)


def _serve(
    options: argparse.Namespace,
    adapters: dict[str, str],
    key: str | None,
    process: BaseProcess,
    inbox: Connection,
    reports: Connection,
) -> None:
    try:
        with _importing():
            from vkgemm._cli.images import read_image
            from vkgemm.transformers._api.guards import Access
            from vkgemm.transformers._api.server import serve
            from vkgemm.transformers._api.worker import Child, Loading
            from vkgemm.transformers._serving.requests import Sizes
    except ImportError as error:
        raise missing_extra("serve", "serve", error) from None
    loading = Loading(
        options.model,
        options.format,
        options.tokenizer,
        options.kv_format,
        options.activations,
        options.max_memory,
        "auto" if options.device == "auto" else None,
        None if options.draft == "none" else options.draft,
    )
    pages = options.cache_tokens and -(-options.cache_tokens // PAGE_TOKENS)
    sizes = Sizes(PAGE_TOKENS, pages, options.step_tokens, options.requests, options.context)
    access = Access(key, [options.host, *options.allow_host], options.allow_origin)
    child, address = Child(process, inbox, reports), (options.host, options.port)
    with explained():
        serve(child, loading, options.name or options.model, adapters, sizes, access, address, read_image)
