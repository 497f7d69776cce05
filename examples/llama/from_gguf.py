"""A checkpoint from a GGUF file. The weights stay in the file's memory map, in the file's formats."""

from pathlib import Path

import vkgemm as vg
from examples.llama.checkpoint import Checkpoint, read_settings, require_architecture
from vkgemm._checkpoints import rope
from vkgemm._checkpoints.gguf_config import model_settings


def load(path: Path) -> Checkpoint:
    file = vg.load_gguf(path)
    require_architecture(architecture := file.metadata.get("general.architecture"))
    # The converter reorders the rows of Llama's Q and K, and leaves Qwen's as they are.
    config, scaling = read_settings(model_settings(file), "adjacent" if architecture == "llama" else "neox")
    weights = {name: file[name] for name in file if name not in rope.TABLES}  # the settings state those
    return Checkpoint(config, weights | scaling, file.metadata)
