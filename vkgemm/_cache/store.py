"""The per-user tuning file. docs/tuning.md describes its format."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._core.modules import shader_hash

FORMAT_VERSION = 1
LOCK_WAIT_S = 2.0  # a holder needs milliseconds, unless it has been suspended


class _CorruptFileError(Exception):
    pass


class _NewerFileError(Exception):
    pass


def file_path() -> Path:
    folder = os.environ.get("VKGEMM_CACHE_DIR")
    if not folder:
        import platformdirs

        folder = platformdirs.user_cache_dir("vkgemm", appauthor=False)
    return Path(os.path.expanduser(folder), "tuning.json")


def identity(caps: Caps) -> dict[str, Any]:
    """What a measurement depends on. The last three are the arguments of `Device` that change the candidates."""
    return {
        "device": caps.name,
        "driver": caps.driver,
        "shaders": shader_hash(),
        "disabled": list(caps.disabled),
        "subgroup_size": caps.subgroup_size,
        "max_shared_memory": caps.max_shared_memory,
    }


def load(caps: Caps) -> dict[str, str]:
    """The name of the chosen candidate for each problem. No file, however bad, keeps a device from opening."""
    try:
        profiles = _read(file_path())["profiles"]
    except (OSError, _CorruptFileError, _NewerFileError):
        return {}
    # An upgrade changes the shaders, but a choice made for the earlier ones is still better than an estimate.
    wanted = identity(caps)
    shaders = wanted.pop("shaders")
    alike = [profile for profile in profiles if wanted.items() <= profile.items()]
    return {
        key: entry["candidate"]
        for profile in sorted(alike, key=lambda profile: profile.get("shaders") == shaders)
        for key, entry in profile["choices"].items()
        if isinstance(entry, dict) and isinstance(entry.get("candidate"), str)
    }


def save(caps: Caps, key: str, entry: dict[str, Any]) -> list[str]:
    """Add one entry to whatever the file holds now, and return anything that the user should be told."""
    from filelock import FileLock

    path, messages = Path(os.path.realpath(file_path())), []
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock", LOCK_WAIT_S):
            try:
                document = _read(path)
            except _CorruptFileError:
                messages.append(f"the tuning file was corrupt, and has been moved to {_set_aside(path)}")
                document = _empty_document()
            profile = _find_profile(document, caps)
            if profile is None:
                profile = identity(caps) | {"choices": {}}
                document["profiles"].append(profile)
            profile["choices"][key] = entry
            write_atomically(path, json.dumps(document, indent=1) + "\n")
    except (OSError, NotImplementedError, _NewerFileError) as error:  # the second: a file system with no locks
        messages.append(
            f"cannot save to {path} ({error}), so the result lasts only while this Device is open; "
            "set VKGEMM_CACHE_DIR to another folder"
        )
    return messages


def _empty_document() -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "profiles": []}


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return _empty_document()
    if not path.is_file():  # opening a pipe could block for ever
        raise OSError("it is not a regular file")
    data = path.read_bytes()
    try:
        document = json.loads(data) if data.strip() else _empty_document()
    except (ValueError, RecursionError):
        raise _CorruptFileError from None
    if not isinstance(document, dict) or type(version := document.get("format_version")) is not int or version < 1:
        raise _CorruptFileError
    if version > FORMAT_VERSION:
        raise _NewerFileError(f"a newer vkgemm wrote it, in format {version}")
    profiles = document.get("profiles")
    if not isinstance(profiles, list):
        raise _CorruptFileError
    if not all(isinstance(profile, dict) and isinstance(profile.get("choices"), dict) for profile in profiles):
        raise _CorruptFileError
    return document


def _find_profile(document: dict[str, Any], caps: Caps) -> dict[str, Any] | None:
    wanted = identity(caps).items()
    return next((profile for profile in document["profiles"] if wanted <= profile.items()), None)


def _set_aside(path: Path) -> str:
    descriptor, name = tempfile.mkstemp(prefix=f"{path.name}.corrupt-", dir=path.parent)
    os.close(descriptor)
    os.replace(path, name)
    return name


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
