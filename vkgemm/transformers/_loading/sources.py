"""Where a model comes from: a GGUF file, a folder or a repository on the hub."""

import glob
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict, TypeVar

import huggingface_hub

import vkgemm as vg
from vkgemm._backend import GGUFModel, quote, shard_names
from vkgemm._checkpoints.gguf_tags import tagged_file
from vkgemm.transformers._training.saving import ADAPTER_CONFIG

T = TypeVar("T")
_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
_TAGGED = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*):(?P<tag>[\w.-]+)")


class HubOptions(TypedDict, total=False):
    """The options of a download that hold for any repository."""

    cache_dir: str | Path | None
    force_download: bool
    local_files_only: bool
    token: str | bool | None


@dataclass(frozen=True)
class Source:
    name: str  # a GGUF file's path, a folder or a hub name
    gguf: GGUFModel | None
    hub: HubOptions
    revision: str | None
    subfolder: str
    trusts_code: bool
    adapter: str | None = None  # the folder that named it as its base

    @property
    def is_local(self) -> bool:
        return Path(self.name).exists()

    @property
    def options(self) -> dict[str, object]:
        """What any of transformers' `from_pretrained` needs, besides the name, to read from here."""
        place = {"revision": self.revision, "subfolder": self.subfolder}
        return {**self.hub, **{key: each for key, each in place.items() if each}, "trust_remote_code": self.trusts_code}

    def fetch(self, patterns: list[str]) -> Path:
        """The model's folder, with those of its files that match any of the patterns."""
        if self.is_local:
            return Path(self.name, self.subfolder)
        prefix = f"{glob.escape(self.subfolder)}/" if self.subfolder else ""
        # A star would match in the folders below too, where other models may lie.
        below = [f"{prefix}*/*"] if any("*" in each for each in patterns) else None
        wanted = [prefix + each for each in patterns]
        root = huggingface_hub.snapshot_download(
            self.name, allow_patterns=wanted, ignore_patterns=below, revision=self.revision, **self.hub
        )
        return Path(root, self.subfolder)

    def place(self) -> Path:
        """Its file or folder on this machine, once it has been fetched."""
        cached = replace(self, hub={"cache_dir": self.hub.get("cache_dir"), "local_files_only": True})
        return cached.fetch([]) if self.gguf is None else Path(self.name)

    def holds(self, name: str) -> Path | None:
        """The path of one of the model's files, if it has that one."""
        path = self.fetch([name, "config.json"]) / name  # the second, since the hub warns if nothing matches
        return path if path.exists() else None

    def read_with(self, from_pretrained: Callable[..., T]) -> T:
        """What one of transformers' `from_pretrained` gives for this source."""
        return from_pretrained(self.name, **self.options)


def open_source(
    name: str,
    hub: HubOptions | None = None,
    gguf_file: str | None = None,
    revision: str | None = None,
    subfolder: str = "",
    trusts_code: bool = False,
) -> Source:
    """The source that `load`'s arguments name. A GGUF file on the hub is fetched, with all its shards."""
    hub, subfolder = hub or {}, subfolder.strip("/")
    if is_adapter(folder := Path(name, subfolder)) and not gguf_file:
        return replace(_base_of(folder, hub, revision, trusts_code), adapter=str(folder))
    if (tagged := _TAGGED.fullmatch(name)) and not Path(name).exists():
        if gguf_file:
            raise ValueError(f"load: the tag in {name!r} and gguf_file both name a file; give one of them")
        name, prefix = tagged["repository"], f"{subfolder}/" if subfolder else ""
        files = [path.removeprefix(prefix) for path in _files_of(name, hub, revision) if path.startswith(prefix)]
        path = _fetched_gguf(name, tagged_file(name, files, tagged["tag"]), hub, revision, subfolder)
        return Source(path, vg.load_gguf(path), hub, revision, subfolder, trusts_code)
    is_gguf = Path(name).is_file() or name.lower().endswith(".gguf")
    if not (is_gguf or Path(name).is_dir() or re.fullmatch(_HUB_NAME, name)):
        raise FileNotFoundError(f"there is no file or folder {name!r}, and it is not a hub name")
    if Path(name).is_file() and (gguf_file or subfolder):
        raise ValueError(f"load: {'gguf_file' if gguf_file else 'subfolder'} needs a folder or a hub name, not a file")
    if gguf_file and Path(name).is_dir():
        name = str(Path(name, subfolder, gguf_file))
    elif gguf_file:
        name = _fetched_gguf(name, gguf_file, hub, revision, subfolder)
    return Source(name, vg.load_gguf(name) if is_gguf or gguf_file else None, hub, revision, subfolder, trusts_code)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").exists()


def _base_of(folder: Path, hub: HubOptions, revision: str | None, trusts_code: bool) -> Source:
    remedy = "give the model, and this folder as its adapter"
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        name, stated = config["base_model_name_or_path"], config.get("revision")
    except (ValueError, LookupError, TypeError):
        name = stated = None
    if not (name and isinstance(name, str) and isinstance(stated, str | None)) or is_adapter(Path(name)):
        raise ValueError(f"the {ADAPTER_CONFIG} in {str(folder)!r} names no base model; {remedy}")
    if not Path(name).exists() and (
        name.lower().endswith(".gguf") or not (re.fullmatch(_HUB_NAME, name) or _TAGGED.fullmatch(name))
    ):
        raise FileNotFoundError(f"the adapter {str(folder)!r} was made for {quote(name)}, which is not there; {remedy}")
    return open_source(name, hub, revision=revision or stated, trusts_code=trusts_code)


def _fetched_gguf(repository: str, file: str, hub: HubOptions, revision: str | None, subfolder: str) -> str:
    paths = [
        huggingface_hub.hf_hub_download(repository, shard, subfolder=subfolder, revision=revision, **hub)
        for shard in shard_names(file)
    ]
    return paths[0]


def _files_of(repository: str, hub: HubOptions, revision: str | None) -> list[str]:
    """Where the hub is not to be asked or does not answer, those in the cache, as for any other model."""
    if hub.get("local_files_only"):
        return _cached_files_of(repository, hub, revision)
    try:
        return huggingface_hub.list_repo_files(repository, revision=revision, token=hub.get("token"))
    except Exception:  # the errors of the hub's HTTP client share no class with its own
        with suppress(FileNotFoundError):
            return _cached_files_of(repository, hub, revision)
        raise


def _cached_files_of(repository: str, hub: HubOptions, revision: str | None) -> list[str]:
    root = huggingface_hub.snapshot_download(
        repository, allow_patterns=[], revision=revision, cache_dir=hub.get("cache_dir"), local_files_only=True
    )
    return [path.relative_to(root).as_posix() for path in Path(root).rglob("*.gguf")]
