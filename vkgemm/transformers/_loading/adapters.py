"""peft's adapters: checked against the model before its weights load, and then put on top of it."""

import copy
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers import PreTrainedModel

import vkgemm as vg
from vkgemm._backend import quote
from vkgemm._checkpoints.errors import UnsupportedCheckpointError
from vkgemm.transformers._loading.sources import HubOptions, open_source
from vkgemm.transformers._training.saving import ADAPTER_CONFIG

try:
    import peft
except ModuleNotFoundError:
    raise vg.UnsupportedError('an adapter needs peft: run `pip install ".[train]"` in vkgemm\'s clone') from None

_WRAPPER = "base_model.model."  # peft's, round the model's own names


class Adapter(NamedTuple):
    name: str
    config: peft.PeftConfig
    tensors: dict[str, Tensor]

    @property
    def nbytes(self) -> int:
        """In float32, and once more for what recorded steps derive from it."""
        return sum(8 * each.numel() for each in self.tensors.values())

    def checked_against(self, empty: PreTrainedModel) -> "Adapter":
        """Refuses one that was made for another model. `empty` is on the meta device, and is spoiled."""
        try:
            with torch.device("meta"):
                wrapped = self._wrapped(empty)
        except ValueError as error:
            first = next(iter(sorted(self.tensors)), "")
            raise self._another_model(first, f"has no place in it ({quote(str(error))})") from None
        wanted = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        places = wrapped.state_dict() | wanted
        for name in (*wanted, *sorted(self.tensors)):
            if name not in self.tensors:
                raise self._another_model(name, "is missing")
            if name not in places:
                raise self._another_model(name, "has no place in it")
            if (shape := self.tensors[name].shape) != places[name].shape:
                raise self._another_model(name, f"is {tuple(shape)}, and not {tuple(places[name].shape)}")
        return self

    def _another_model(self, tensor: str, fault: str) -> UnsupportedCheckpointError:
        name = quote(tensor.removeprefix(_WRAPPER))
        return UnsupportedCheckpointError(f"the adapter {self.name!r} was made for another model: {name} {fault}")

    def _wrapped(self, model: PreTrainedModel) -> peft.PeftModel:
        config = copy.deepcopy(self.config)
        config.base_model_name_or_path = model.name_or_path or None
        return cast(peft.PeftModel, peft.get_peft_model(model, config))

    def on(self, model: PreTrainedModel) -> peft.PeftModel:
        """The model itself gains the layers. They are frozen."""
        wrapped = self._wrapped(model)
        for name, weight in list(wrapped.named_parameters(remove_duplicate=False)):
            if name in self.tensors:  # one of the base's own, such as an embedding. Its twins keep theirs
                owner, _, own = name.rpartition(".")
                setattr(
                    wrapped.get_submodule(owner), own, Parameter(self.tensors[name].to(weight.device, weight.dtype))
                )
        peft.set_peft_model_state_dict(wrapped, self.tensors)
        return wrapped.requires_grad_(False).eval()

    def on_twin_of(self, model: PreTrainedModel) -> peft.PeftModel:
        """On another model with the same weights, so that the model itself stays as it is."""
        shared = [*model.parameters(), *model.buffers(), getattr(vars(model).get("generate"), "drafts", None)]
        return self.on(copy.deepcopy(model, {id(each): each for each in shared}))


def read_adapter(name: str, hub: HubOptions) -> Adapter:
    """From a folder or a hub name."""
    folder = Path(name) if Path(name).exists() else open_source(name, hub).fetch([ADAPTER_CONFIG, "adapter_model.*"])
    if not (folder / ADAPTER_CONFIG).is_file():
        raise FileNotFoundError(f"{name!r} is no adapter's folder, which has an {ADAPTER_CONFIG}")
    if not any((folder / f"adapter_model.{each}").is_file() for each in ("safetensors", "bin")):
        raise FileNotFoundError(f"the adapter {name!r} has no adapter_model.safetensors")
    try:
        config, tensors = peft.PeftConfig.from_pretrained(str(folder)), peft.load_peft_weights(str(folder), "cpu")
    except Exception as error:  # those of JSON, safetensors, pickle and peft share no other class
        raise ValueError(f"the adapter {name!r} is damaged: {quote(str(error))}") from None
    if config.is_prompt_learning:
        raise vg.UnsupportedError(f"the adapter {name!r} is a learned prompt, and only those in layers can be loaded")
    return Adapter(name, config, tensors)
