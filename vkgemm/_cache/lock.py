"""A lock between processes. The system releases it when its holder dies, so it cannot go stale."""

import errno
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

WAIT_S = 2.0  # a holder needs milliseconds, unless it has been suspended
POLL_S = 0.005

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    deadline = time.monotonic() + WAIT_S
    with path.open("ab") as file:
        while _is_taken(file.fileno()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process holds {path.name}")
            time.sleep(POLL_S)
        yield


def _is_taken(descriptor: int) -> bool:
    """Takes the lock if it is free."""
    try:
        _lock(descriptor)
    except OSError as error:
        # Some network file systems have no locks. A simultaneous entry can be lost there, but the file stays whole.
        return error.errno in (errno.EAGAIN, errno.EACCES)
    return False
