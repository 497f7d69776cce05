"""A hub whose one repository is a folder. It downloads into a cache laid out as the real client's."""

import shutil
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import filter_repo_objects

NAME, COMMIT = "owner/model", "0" * 40


class Hub:
    def __init__(self, folder, monkeypatch):
        self.repository, self.cache = folder / "repository", folder / "cache"
        self.snapshot = self.cache / "models--owner--model" / "snapshots" / COMMIT
        self.options = {"cache_dir": self.cache, "local_files_only": True}  # so transformers reads only the cache
        for each in self.repository, self.snapshot, self.snapshot.parents[1] / "refs":
            each.mkdir(parents=True)
        (self.snapshot.parents[1] / "refs" / "main").write_text(COMMIT)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", self._snapshot_download)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", self._download)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, **_: _files_in(self.repository))

    def fetch_settings(self):
        """The config and the tokenizer, which transformers would download by itself."""
        self._snapshot_download(NAME, ["*config.json", "*tokenizer.json"], None)

    def fetched_weights(self):
        return {name for name in _files_in(self.snapshot) if not name.endswith(".json")}

    def _snapshot_download(self, name, allow_patterns, ignore_patterns=None, **_):
        files = _files_in(self.repository)
        for file in filter_repo_objects(files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            self._download(name, file)
        return str(self.snapshot)

    def _download(self, name, file, subfolder="", **_):
        assert name == NAME
        path = Path(subfolder, file)
        (self.snapshot / path).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(self.repository / path, self.snapshot / path))


def _files_in(folder):
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
