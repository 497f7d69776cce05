"""Serve a language model to many clients, with OpenAI's API."""

import argparse
import importlib
import os
import socket

import vkgemm as vg
from vkgemm._cli.arguments import add_model_arguments, number_in, size
from vkgemm._cli.output import explained, missing_extra

PAGE_TOKENS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_arguments(parser)
    add("--host", default="localhost", help="the address to listen on; there is no authentication (default: localhost)")
    add("--port", type=number_in(int, 1, 65535), default=8000, help="(default: 8000)")
    add("--context", type=size, metavar="N", help="the most tokens of a prompt and its answer (default: the model's)")
    add("--cache-tokens", type=size, metavar="N", help="for all requests together (default: what memory allows)")
    add(
        "--step-tokens", type=size, metavar="N", help="the most in one step; longer prompts take several (default: 512)"
    )
    add("--requests", type=size, metavar="N", help="the most in one step; others wait (default: 128)")


def run(options: argparse.Namespace) -> int:
    if options.json:
        raise argparse.ArgumentError(None, "serve writes no JSON document")
    spreads = options.device == "auto"
    if options.device is not None and not spreads:
        os.environ["VKGEMM_DEVICE"] = options.device  # the model's process opens it
    try:  # now, and not after the model has loaded
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        socket.create_server((options.host, options.port), family=family).close()
    except (OSError, UnicodeError) as error:
        raise vg.VkgemmError(f"cannot listen on {options.host}:{options.port}: {error}") from None
    try:
        for name in ("fastapi", "openai", "uvicorn"):  # transformers would miss them only later
            importlib.import_module(name)
        from vkgemm.transformers._serving.server import Batching, Loading, Server
    except ImportError as error:
        raise missing_extra("serve", "serve", error) from None
    loading = Loading(
        options.model,
        options.format,
        options.tokenizer,
        options.kv_format,
        options.activations,
        options.max_memory,
        "auto" if spreads else None,
    )
    pages = options.cache_tokens and -(-options.cache_tokens // PAGE_TOKENS)
    batching = Batching(PAGE_TOKENS, pages, options.step_tokens, options.requests)
    with explained():
        Server(loading, batching, options.host, options.port, options.context)
    return 0
