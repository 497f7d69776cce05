"""The `vkgemm` command.

A subcommand is a module with `add_arguments(parser)` and `run(options, device) -> int`. The first line of its docstring
is its help. Each gets `--json` and `--device` from here. `chat` and `serve` get no device, since PyTorch opens its own.
"""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import vkgemm as vg
from vkgemm._cli import bench, chat, check, info, report, serve, tune
from vkgemm._cli.output import print_message, show_warning, write
from vkgemm._core.version import __version__

_ON_MODELS = {"chat": chat, "serve": serve}
_SUBCOMMANDS = {**_ON_MODELS, "info": info, "bench": bench, "check": check, "report": report, "tune": tune}

_FAILED = 1
_BAD_ARGUMENTS = 2
# What a shell reports for SIGINT and SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A terminal keeps its encoding, which may lack some letters. Windows would give a pipe its code page.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            status = _run(argv)
        write("")  # meet a closed pipe here, not at exit
    except argparse.ArgumentError as error:
        print_message("error", error)
        return _BAD_ARGUMENTS
    except vg.VkgemmError as error:
        print_message("error", error)
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return status


def _run(argv: Sequence[str] | None) -> int:
    parser = _parser()
    try:
        options = parser.parse_args(argv)
    except SystemExit:  # --help and --version
        return 0
    if options.command is None:
        parser.error(f"choose a command: {', '.join(_SUBCOMMANDS)} (see --help)")
    if options.command in _ON_MODELS:
        return int(_ON_MODELS[options.command].run(options))
    try:
        device = vg.Device(options.device, repeatable=True)
    except vg.NoDeviceError:
        # This is when the reasons are wanted most.
        if options.command == "info":
            info.run(options, None)
        raise
    with device:
        return int(_SUBCOMMANDS[options.command].run(options, device))


def _parser() -> argparse.ArgumentParser:
    # Without allow_abbrev=False, every prefix of a flag would be a promise too.
    parser = _Parser(prog="vkgemm", description=vg.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"vkgemm {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _SUBCOMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(subparser)
        subparser.add_argument(
            "--device",
            metavar="SELECTOR",
            help="an index or part of a name (default: VKGEMM_DEVICE, else the best device)",
        )
        subparser.add_argument("--json", action="store_true", help="write one JSON document to stdout")
    return parser
