"""Which files of a folder or a hub repository hold the model, so that those are fetched, and no others."""

import glob
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from vkgemm._weights.gguf.messages import quote
from vkgemm._weights.safetensors.folder import is_index, model_file, shards_in

# Gives a folder that holds those of the model's files which match any of the patterns.
Fetch = Callable[[list[str]], Path]


class WeightFiles(NamedTuple):
    path: Path  # for `load_safetensors`
    has_usual_name: bool  # one that transformers finds by itself


def fetch_safetensors(
    fetch: Fetch, variant: str | None = None, stated_name: str | None = None, prefers_pickles: bool = False
) -> WeightFiles | None:
    """The model's safetensors, or None if it has none.

    `variant` and `stated_name`, which is a config's `transformers_weights`, mean what they do to transformers.
    With `prefers_pickles`, a `pytorch_model.bin` comes before safetensors under an unusual name, and gives None.
    """
    tag = f".{variant}" if variant else ""
    names = [stated_name] if stated_name else [f"model{tag}.safetensors", f"model.safetensors.index{tag}.json"]
    if (written := PureWindowsPath(names[0])).anchor or ".." in written.parts:
        raise ValueError(f"the weights' file {quote(names[0])} lies outside the model's folder")
    folder = fetch([*map(glob.escape, names), "config.json", "quant*.json", "*.safetensors.index.json"])
    is_chosen = bool(variant or stated_name)
    if path := next((folder / name for name in names if (folder / name).exists()), None):
        _fetch_shards(fetch, path)
        return WeightFiles(path if is_chosen else folder, has_usual_name=True)
    if is_chosen or (prefers_pickles and any(fetch(["pytorch_model.bin*"]).glob("pytorch_model.bin*"))):
        return None
    if not any(folder.glob("*.safetensors.index.json")) and not any(fetch(["*.safetensors"]).glob("*.safetensors")):
        return None
    _fetch_shards(fetch, model_file(folder))
    return WeightFiles(folder, has_usual_name=False)


def _fetch_shards(fetch: Fetch, path: Path) -> None:
    if is_index(path):
        fetch(sorted(set(map(glob.escape, shards_in(path).values()))))
