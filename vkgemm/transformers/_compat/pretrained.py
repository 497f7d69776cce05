"""`from_pretrained`, on tensors that are read one at a time, and with its errors left as they were raised."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, core_model_loading

CUSTOM_GENERATE = "custom_generate/generate.py"
Readers = Mapping[str, Callable[[], torch.Tensor]]  # for each name in a checkpoint, what reads its tensor

_is_loading = ContextVar("is_loading", default=False)
_log_conversion_errors: Callable[..., AbstractContextManager[None]] = core_model_loading.log_conversion_errors


class Loaded(NamedTuple):
    model: PreTrainedModel
    missing: list[str]  # the model's tensors that were left random
    unused: list[str]  # the checkpoint's that it has no place for


class _Unread:
    """transformers takes `[...]` of each tensor just when it needs it."""

    def __init__(self, read: Callable[[], torch.Tensor]) -> None:
        self._read = read

    def __getitem__(self, _: object) -> torch.Tensor:
        return self._read()


def from_pretrained(kind: type[PreTrainedModel], weights: str | Readers, options: Mapping[str, object]) -> Loaded:
    """A model of this class. `weights` is a folder or a hub name for transformers to read, or else our readers.

    With readers, `options` must give the config and the dtype.
    """
    load: Callable[..., tuple[PreTrainedModel, dict[str, list[str]]]] = kind.from_pretrained  # type: ignore[assignment]
    if isinstance(weights, str):
        name, tensors = weights, None
    else:
        name, tensors = None, {name: _Unread(read) for name, read in weights.items()}
    before = _is_loading.set(True)
    try:
        model, report = load(name, state_dict=tensors, output_loading_info=True, **options)
    finally:
        _is_loading.reset(before)
    return Loaded(model, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))


def use_custom_generate(model: PreTrainedModel, name: str, options: Mapping[str, object]) -> None:
    """Give the model its repository's `generate`, as `from_pretrained` does only if it reads the generation config."""
    find: Callable[..., Callable[..., object]] = getattr(model, "load_custom_generate")  # noqa: B009
    vars(model)["generate"] = partial(find(name, **options), model=model)


def unsplit_classes(model: PreTrainedModel) -> set[str]:
    """The names of the classes whose modules must each lie on one device."""
    return set(model._no_split_modules or ())


def _unless_we_load(*args: object, **kwargs: object) -> AbstractContextManager[None]:
    """transformers logs an error in a weight's conversion, loads all the rest, and raises one with no cause."""
    return nullcontext() if _is_loading.get() else _log_conversion_errors(*args, **kwargs)


vars(core_model_loading)["log_conversion_errors"] = _unless_we_load
