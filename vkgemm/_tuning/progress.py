"""The bar that `tune` shows while it works."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(description: str, candidates: int, budget_s: float) -> Iterator[Callable[[], None]]:
    """Show a bar on stderr if that is a terminal, and give the function that advances it."""
    if not (candidates and sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = (description, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), f"of {budget_s:g} s")
    # The program's own output stays where it was going.
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(description, total=candidates)
        yield lambda: progress.advance(task)
