"""A model's folder: which files hold its tensors, and what its JSON files say."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from vkgemm._weights.gguf.messages import quote
from vkgemm._weights.safetensors.file import Stored, about, list_tensors

_INDEX, _SINGLE = ".safetensors.index.json", "model.safetensors"


def read_json(path: Path) -> dict[str, Any]:
    text = path.read_bytes()
    if text.startswith(b"version https://git-lfs"):
        raise ValueError(about(path, "this is a Git LFS pointer; fetch the model with `git lfs pull`"))
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(about(path, f"the file is cut off or damaged ({error}); download it again")) from None
    if not isinstance(content, dict):
        raise ValueError(about(path, "the file does not hold a JSON object"))
    return content


def find_tensors(path: Path) -> dict[str, Stored]:
    """Those of a file, of an index's shards, or of the model in a folder."""
    path = model_file(path) if path.is_dir() else path
    return _sharded_tensors(path) if is_index(path) else list_tensors(path)


def is_index(path: Path) -> bool:
    """Whether the file lists shards. A variant's is named as in `model.safetensors.index.fp16.json`."""
    return ".safetensors.index." in path.name and path.suffix == ".json"


def shards_in(index: Path) -> dict[str, str]:
    """The name of each tensor's file."""
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not homes or not all(isinstance(home, str) for home in homes.values()):
        raise ValueError(about(index, "the index has no weight_map from tensors' names to files' names"))
    return homes


def model_file(folder: Path) -> Path:
    """The folder's one model: a safetensors file, or an index of them."""
    for name in (_SINGLE, f"model{_INDEX}"):  # in transformers' order
        if (folder / name).exists():
            return folder / name
    found = sorted(folder.glob(f"*{_INDEX}")) or sorted(folder.glob("*.safetensors"))
    if not found:
        raise FileNotFoundError(about(folder, "this folder holds no .safetensors file"))
    if re.search(r"-\d+-of-(?!0*1\.)\d+\.safetensors$", found[0].name):
        raise FileNotFoundError(about(folder, f"this folder holds shards, but not their index, model{_INDEX}"))
    if len(found) > 1:
        names = ", ".join(quote(file.name) for file in found[:3])
        raise ValueError(about(folder, f"this folder holds several models; pass one file, such as {names}"))
    return found[0]


def _sharded_tensors(index: Path) -> dict[str, Stored]:
    homes = shards_in(index)
    shards = {home: list_tensors(_shard_path(index, home)) for home in sorted(set(homes.values()))}
    for name, home in homes.items():
        if name not in shards[home]:
            raise ValueError(about(index, f"the index puts {quote(name)} in {quote(home)}, which does not hold it"))
    tensors: dict[str, Stored] = {}
    for home, shard in shards.items():
        for name, tensor in shard.items():
            if homes.get(name, home) == home and tensors.setdefault(name, tensor) is not tensor:
                raise ValueError(about(index, f"{quote(name)} is in several shards, and the index names none"))
    return tensors


def _shard_path(index: Path, name: str) -> Path:
    # Judged by the name alone, since a hub's cache is made of links to elsewhere. Windows' rules take in POSIX's.
    written = PureWindowsPath(name)
    if written.anchor or ".." in written.parts or "\0" in name:
        raise ValueError(about(index, f"the index points outside the model's folder, to {quote(name)}"))
    if not (index.parent / name).exists():
        raise FileNotFoundError(about(index, f"the shard {quote(name)} is missing; download it"))
    return index.parent / name
