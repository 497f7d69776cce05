"""The hook by which transformers hands us each weight as it loads."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.integrations.gguf.utils import get_gguf_conversion_mapping
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import vkgemm as vg
from vkgemm._checkpoints.formats import DENSE
from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.torch._quantization.quantize import Matrix, encoded, matrices_of
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers._loading.host_weights import Abandoned, HostWeights

METHOD = "vkgemm"


@register_quantization_config(METHOD)
@dataclass
class Storage(QuantizationConfigMixin):  # type: ignore[misc]
    format: str | None = None  # None keeps each weight's own
    gguf_names: str | None = None  # the architecture, if it is transformers that renames a GGUF file's tensors
    quant_method: str = METHOD


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self._matrices = dict(matrices_of(model))

    def update_weight_conversions(self, conversions: Any, model: Any) -> Any:
        architecture = self.quantization_config.gguf_names
        return get_gguf_conversion_mapping(architecture, model.config) if architecture else conversions

    def param_element_size(self, *_: Any, **__: Any) -> float:
        """Or transformers would first allocate the whole model's size in floats, to warm CUDA's allocator."""
        return 0

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return bool(model.get_parameter_or_buffer(param_name).is_floating_point())

    def get_quantize_ops(self) -> Any:
        return self

    def convert(self, tensors: dict[str, Any], model: Any, **_: Any) -> dict[str, Any]:
        placed = {}
        for name, tensor in tensors.items():
            tensor, expected = tensor[0] if isinstance(tensor, list) else tensor, model.get_parameter_or_buffer(name)
            try:
                new = _placed(tensor, self._matrices.get(name), self.quantization_config.format, expected.dtype)
                if new.shape != expected.shape:
                    raise ValueError(f"it is {tuple(tensor.shape)}, but the config makes it {tuple(expected.shape)}")
            except (ValueError, vg.UnsupportedError) as error:
                raise Abandoned(ValueError(f"{name}: {error}")) from None
            except (torch.OutOfMemoryError, vg.OutOfMemoryError) as error:
                raise Abandoned(torch.OutOfMemoryError(str(error))) from None
            placed[name] = new
        return placed


def _placed(tensor: Any, matrix: Matrix | None, asked: str | None, dtype: Any) -> Any:
    format = matrix.format_for(asked) if matrix and asked else None
    if isinstance(tensor, HostWeights):
        tensor = _uploaded(tensor, matrix, dtype) if matrix else tensor.decoded()
    if matrix and format and format != getattr(tensor, "format", None):
        dense = tensor.decoded() if isinstance(tensor, QuantizedTensor) else tensor
        tensor = encoded(dense, format, matrix.is_transposed, dense.device, dtype)
    return torch.nn.Parameter(tensor, requires_grad=False) if isinstance(tensor, QuantizedTensor) else tensor.to(dtype)


def _uploaded(host: Any, matrix: Matrix, dtype: Any) -> Any:
    weights = vg.asarray(host.weights, device=device_at(index_of(host.device)))
    if host.weights.format in DENSE and host.is_transposed != matrix.is_transposed:
        return QuantizedTensor.over(weights.mT, dtype, matrix.is_transposed)
    # Blocks always run along the axis that a product sums over, whichever way the model holds them.
    return QuantizedTensor.over(weights, dtype, host.is_transposed or matrix.is_transposed)
