"""The GGUF file of a repository that a tag such as "Q4_K_M" names, by llama.cpp's rule."""

import re
from collections.abc import Iterable

from vkgemm._weights.gguf.messages import quote
from vkgemm._weights.gguf.shards import shard_names

# Files that lie beside a model, and have the same tags: its vision tower, drafters, and statistics.
_COMPANIONS = ("mmproj", "mtp-", "dflash-", "eagle3-", "dspark-", "imatrix")
_FORMAT = re.compile(r"([IT]?Q|B?F|(MX|NV)?FP)\d\w*", re.IGNORECASE)


def tagged_file(repository: str, files: Iterable[str], tag: str) -> str:
    """The first model whose path has the tag as a whole word, in any letter case. A file's name is a tag too."""
    models = sorted({shard_names(path)[0] for path in files if _is_model(path)})
    word = re.compile(rf"(^|[-./]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    if found := next(filter(word.search, models), None):
        return found
    tags = ", ".join(map(quote, sorted(set(map(_tag_of, models)))))
    known = f"its tags are {tags}" if tags else "it has no GGUF model"
    raise FileNotFoundError(f"{repository} has no tag {quote(tag)}; {known}")


def _is_model(path: str) -> bool:
    return path.endswith(".gguf") and not any(word in path.rpartition("/")[2] for word in _COMPANIONS)


def _tag_of(path: str) -> str:
    """The last word of the path that is a format's name, or else its last word."""
    words = re.split(r"[-./]", re.sub(r"(-00001-of-\d{5})?\.gguf$", "", path))
    return next(filter(_FORMAT.fullmatch, reversed(words)), words[-1])
