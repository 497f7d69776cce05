"""Writing to the terminal. Text from drivers and files passes through `printable`, and is never parsed as markup."""

from __future__ import annotations

import errno
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vkgemm._core.errors import VkgemmError

# All but tab and newline, and those that reorder text. Joiners stay, since emoji and some scripts need them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def without_controls(prose: str) -> str:
    return _CONTROLS.sub("", prose)


def printable(text: object) -> str:
    """One line, with every control character spelled out."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        if error.errno == errno.EINVAL:  # Windows' name for a closed pipe
            raise BrokenPipeError from error
        raise


def print_line(text: str = "") -> None:
    write(printable(text).rstrip() + "\n")


def print_message(kind: str, message: object) -> None:
    print(f"vkgemm: {kind}: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)


def show_warning(message: object, *_: object, **__: object) -> None:
    """For `warnings.showwarning`."""
    print_message("warning", message)


def missing_extra(command: str, extra: str, error: ImportError) -> VkgemmError:
    """It names a folder to install from, because the package `vkgemm` on PyPI is not ours."""
    return VkgemmError(
        f'{command} needs Python 3.11 or later, and pip install ".[{extra}]" in vkgemm\'s clone ({error})'
    )


def print_json(document: object) -> None:
    write(json.dumps(document, indent=1, allow_nan=False) + "\n")


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Show a bar on stderr if that is a terminal, and give the function that advances it."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
        transient=True,
        # Redirecting keeps printed lines above the bar, but it sends them to stderr, which would empty a pipe.
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        task = progress.add_task(printable(description), total=total)
        yield lambda: progress.advance(task)


@contextmanager
def explained() -> Iterator[None]:
    """transformers, the hub, torch and a chat template each have errors of their own. They become one line."""
    try:
        yield
    except (BrokenPipeError, VkgemmError):
        raise
    except Exception as error:
        is_explained = isinstance(error, OSError | ValueError | RuntimeError | FloatingPointError) and str(error)
        raise VkgemmError(str(error) if is_explained else f"{type(error).__name__}: {error}") from error
