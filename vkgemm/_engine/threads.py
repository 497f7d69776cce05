"""Work beside the caller's: compiling, and the checks of a driver."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Finding = TypeVar("Finding")


def start(task: Callable[..., Finding | None], *arguments: Any) -> Future[Finding | None]:
    """A thread of its own also keeps the task out of the caller's capture. None if Python is shutting down."""
    finding: Future[Finding | None] = Future()

    def run() -> None:
        try:
            finding.set_result(task(*arguments))
        except BaseException as error:
            finding.set_exception(error)

    # Not an executor, which takes no work once the main thread has returned. Not a daemon, which might be inside the
    # driver as the device is closed.
    try:
        threading.Thread(target=run).start()
    except RuntimeError:
        finding.set_result(None)
    return finding
