"""Split models: from any one shard, finding the others and checking that they belong together."""

from __future__ import annotations

import re
from contextlib import ExitStack, closing
from pathlib import Path

from vkgemm._weights.gguf.file import GGUFFile
from vkgemm._weights.gguf.messages import about, quote

_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.I | re.S)
_MOST_MISSING_NAMED = 5


def open_shards(path: Path, opened: ExitStack) -> list[GGUFFile]:
    """The files of the model that `path` belongs to, in order. An unsplit model has one. `opened` closes them."""
    given = opened.enter_context(closing(GGUFFile(path)))
    number, count = _place(given)
    if count == 1:
        return [given]
    paths = _shard_paths(path, number, count)
    missing = [quote(shard.name) for shard in paths if not shard.exists()]
    if missing:
        names = ", ".join(missing[:_MOST_MISSING_NAMED]) + (", ..." if len(missing) > _MOST_MISSING_NAMED else "")
        raise FileNotFoundError(about(path, f"the model has {count} shards, with {len(missing)} missing: {names}"))

    first = given if number == 1 else opened.enter_context(closing(GGUFFile(paths[0])))
    shards = [first, *(opened.enter_context(closing(GGUFFile(shard, first.alignment))) for shard in paths[1:])]
    total = sum(len(shard.entries) for shard in shards)
    for expected, shard in enumerate(shards, start=1):
        if _place(shard) != (expected, count):
            cause = "by its header this is shard {} of {}, not {} of {}".format(*_place(shard), expected, count)
            raise ValueError(about(shard.path, cause))
    for shard in shards:
        declared = shard.metadata.get("split.tensors.count", total)
        if declared != total:
            cause = f"the shards hold {total} tensors, not {quote(declared)}; they may be from different models"
            raise ValueError(about(shard.path, cause))
    return shards


def shard_names(name: str) -> list[str]:
    """The names of all the shards that a file's name implies, in order. Any other name gives itself."""
    if not (match := _SHARD_NAME.fullmatch(name)) or not 0 < int(match["number"]) <= int(match["count"]):
        return [name]
    return [f"{match['stem']}-{n:05}-of-{match['count']}{match['suffix']}" for n in range(1, int(match["count"]) + 1)]


def _place(file: GGUFFile) -> tuple[int, int]:
    """The file's shard number, from 1 as in file names, and the number of shards."""
    index, count = file.metadata.get("split.no", 0), file.metadata.get("split.count", 1)
    # Merging shards leaves a count of 0 behind.
    if type(index) is not int or type(count) is not int or not 0 <= index < max(count, 1):
        cause = f"the file is damaged: split.no is {quote(index)} and split.count is {quote(count)}"
        raise ValueError(about(file.path, cause))
    return index + 1, max(count, 1)


def _shard_paths(path: Path, number: int, count: int) -> list[Path]:
    # Links stay unresolved: in a download cache only the links bear the shards' names.
    match = _SHARD_NAME.fullmatch(path.name)
    if not match or (int(match["number"]), int(match["count"])) != (number, count):
        cause = (
            f"by its header this is shard {number} of {count}; "
            f"to find the others, its name must end in -{number:05}-of-{count:05}.gguf"
        )
        raise ValueError(about(path, cause))
    return [path.with_name(name) for name in shard_names(path.name)]
