"""The stored results of first-use checks: a small file for each device, driver and set of shaders."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from vkgemm._cache import store
from vkgemm._core.caps import Caps

FORMAT_VERSION = 1


def file_path(caps: Caps) -> Path:
    name = hashlib.sha256(json.dumps(_identity(caps)).encode()).hexdigest()[:16]
    return store.file_path().with_name("checks") / f"{name}.json"


def load(caps: Caps) -> dict[str, bool]:
    """Whether each kernel passed. A file that cannot be read only means that the checks run again."""
    path = file_path(caps)
    with suppress(OSError, ValueError, RecursionError, TypeError, KeyError, AttributeError):
        document = json.loads(path.read_bytes()) if path.is_file() else {}
        if document["format_version"] == FORMAT_VERSION:
            return {kernel: passed for kernel, passed in document["kernels"].items() if isinstance(passed, bool)}
    return {}


def save(caps: Caps, kernel: str, passed: bool) -> None:
    """Of two processes that write at once, one may lose its entry, and check again next time."""
    path = file_path(caps)
    document = {"format_version": FORMAT_VERSION, **_identity(caps), "kernels": load(caps) | {kernel: passed}}
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        store.write_atomically(path, json.dumps(document, indent=1) + "\n")


def failures(verdicts: dict[str, bool]) -> tuple[str, ...]:
    return tuple(sorted(kernel for kernel, passed in verdicts.items() if not passed))


def _identity(caps: Caps) -> dict[str, object]:
    identity = store.identity(caps)
    return {key: identity[key] for key in ("device", "driver", "shaders", "subgroup_size")}
