"""The makers' own checkpoints in tests/data, and changed copies of them."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.paths import DATA
from vkgemm._weights.safetensors.file import list_tensors

CHECKPOINTS = DATA / "checkpoints"
NAMES = sorted(path.parent.name for path in CHECKPOINTS.glob("*/decoded.npz"))


def decoded(name):
    return dict(np.load(CHECKPOINTS / name / "decoded.npz"))


def contents(name):
    """Its stored tensors, and its quantization config."""
    tensors = {key: each.read() for key, each in list_tensors(CHECKPOINTS / name / "model.safetensors").items()}
    return tensors, json.loads((CHECKPOINTS / name / "config.json").read_text())["quantization_config"]


def write(folder, tensors, config=None):
    save_file({key: np.array(each, order="C") for key, each in tensors.items()}, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def write_shards(folder, tensors):
    """Two shards, which take the tensors in turn, so that every layer has parts in both."""
    homes = {key: f"model-0000{place % 2 + 1}-of-00002.safetensors" for place, key in enumerate(sorted(tensors))}
    for home in set(homes.values()):
        save_file({key: each for key, each in tensors.items() if homes[key] == home}, folder / home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return homes
