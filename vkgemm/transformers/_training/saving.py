"""`save_pretrained` for a loaded model and its adapters. It spares the base, and leaves nothing half written."""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from torch.nn import Module
from transformers import PreTrainedModel

from vkgemm.torch._compat import Kernel, after_import, wrap
from vkgemm.transformers._layers.gate_and_up import joined_state

ADAPTER_CONFIG = "adapter_config.json"
_BASE = "_loaded_from"  # a model's attribute
_CONFIGS = ("config.json", ADAPTER_CONFIG)  # without which a folder does not load
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class _Origin(NamedTuple):
    path: Path  # its folder or GGUF file
    words: int


def _words_of(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "vocab_size", 0)


def protect_base(model: PreTrainedModel, path: Path) -> None:
    vars(model)[_BASE] = _Origin(path.absolute(), _words_of(model))


def serve_saving() -> None:
    def patch_peft(peft: ModuleType) -> None:
        wrap(peft.PeftModel, "save_pretrained", _save_adapter)

    wrap(PreTrainedModel, "save_pretrained", _save_model)
    after_import("peft", patch_peft)


def _save_model(
    usual: Kernel, model: PreTrainedModel, save_directory: str | Path, *args: object, **kwargs: object
) -> object:
    if _BASE not in vars(model):
        return usual(model, save_directory, *args, **kwargs)
    if not getattr(model, "peft_config", None):
        if getattr(model, "is_quantized", False):
            raise ValueError("save_pretrained cannot write quantized weights: call model.dequantize() first")
        if len(args) < 2:
            kwargs["state_dict"] = joined_state(model, kwargs.get("state_dict"))
    return _staged(model, save_directory, lambda folder: usual(model, folder, *args, **kwargs))


def _save_adapter(usual: Kernel, model: Module, save_directory: str | Path, *args: object, **kwargs: object) -> object:
    base = next((each for each in model.modules() if _BASE in vars(each)), None)
    if not isinstance(base, PreTrainedModel):
        return usual(model, save_directory, *args, **kwargs)
    origin: _Origin = vars(base)[_BASE]
    if len(args) < 3 and (origin.path.is_file() or getattr(base, "is_quantized", False)):
        # To learn whether they were resized, peft would look for a config, even on the hub.
        kwargs.setdefault("save_embedding_layers", _words_of(base) != origin.words)
    return _staged(base, save_directory, lambda folder: usual(model, folder, *args, **kwargs))


def _staged(model: PreTrainedModel, directory: str | Path, save: Callable[[str], object]) -> object:
    """Everything is written to a hidden folder first."""
    target, base = Path(directory).resolve(), vars(model)[_BASE].path
    if base.exists() and target.exists() and target.samefile(base):
        raise ValueError(f"save_pretrained would write over the model's own base, {str(base)!r}; name another folder")
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target) as hidden:
        staging = Path(hidden, target.name)  # `push_to_hub` names its repository after the folder
        staging.mkdir()
        if (card := target / "README.md").is_file():  # which peft adds to
            (staging / card.name).write_bytes(card.read_bytes())
        result = save(str(staging))
        _move(staging, target)
    return result


def _move(source: Path, target: Path) -> None:
    """The old config goes first and the new one comes last, so that no mixture of the two saves can load."""
    target.mkdir(exist_ok=True)
    files = sorted(source.iterdir(), key=lambda each: each.name in _CONFIGS)
    kinds = {match[1] for each in files if (match := _WEIGHTS.fullmatch(each.name))}
    stale = [target / each.name for each in files if each.name in _CONFIGS]
    stale += [each for each in target.iterdir() if (match := _WEIGHTS.fullmatch(each.name)) and match[1] in kinds]
    for each in stale:
        each.unlink(missing_ok=True)
    for each in files:
        (_move if each.is_dir() else os.replace)(each, target / each.name)
