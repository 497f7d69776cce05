"""transformers' quantizer interface, as a hook that hands us each weight as it loads."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

METHOD = "vkgemm"


@dataclass(kw_only=True)
class Storage(QuantizationConfigMixin):
    """The `quantization_config` that makes `from_pretrained` use the hook."""

    format: str | None = None  # of the dense matrices. None keeps each one's own
    apart: tuple[str, ...] = ()  # the modules whose gate and up are to be two weights
    in_host: tuple[str, ...] = ()  # those whose matrices go to the host's memory
    quant_method: str = METHOD  # type: ignore[assignment]  # an enum of transformers' own methods


class WeightHook(HfQuantizer):
    """A subclass says what each floating-point tensor of the model becomes."""

    quantization_config: Storage
    is_compileable = True

    @abstractmethod
    def prepare(self, model: PreTrainedModel) -> None:
        """Called once, with the model on the meta device."""

    @abstractmethod
    def place(self, name: str, loaded: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """What the model is to hold under `name`. `expected` has the shape and dtype that it was built with."""

    @abstractmethod
    def decode(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        """Makes all the model's weights ordinary ones."""

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        self.decode(model, dtype or model.dtype)
        return model

    @property
    def is_trainable(self) -> bool:
        return True

    def is_serializable(self, *_: object, **__: object) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        self.prepare(model)

    def param_element_size(self, *_: object, **__: object) -> float:
        """Or transformers would first allocate the whole model's size in floats, to warm CUDA's allocator."""
        return 0

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **_: object) -> bool:
        return bool(model.get_parameter_or_buffer(param_name).is_floating_point())

    def get_quantize_ops(self) -> "WeightHook":
        return self

    def convert(
        self, tensors: dict[str, torch.Tensor | list[torch.Tensor]], model: PreTrainedModel, **_: object
    ) -> dict[str, torch.Tensor]:
        return {
            name: self.place(name, each[0] if isinstance(each, list) else each, model.get_parameter_or_buffer(name))
            for name, each in tensors.items()
        }


def register(hook: type[WeightHook]) -> type[WeightHook]:
    """Make `Storage` mean this class."""
    register_quantization_config(METHOD)(Storage)
    register_quantizer(METHOD)(hook)
    return hook
