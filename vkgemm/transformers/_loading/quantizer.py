"""What each weight becomes on the device: its stored blocks, an encoding in the asked format, or plain floats."""

from collections import defaultdict

import torch
from transformers import PreTrainedModel

import vkgemm as vg
from vkgemm._backend import warn
from vkgemm._checkpoints.errors import UnsupportedCheckpointError
from vkgemm._checkpoints.formats import DENSE
from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.torch._device.tensors import FLOATS
from vkgemm.torch._quantization.quantize import Matrix, decode_matrices, encoded, matrices_of
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers._compat.llama4 import route_experts
from vkgemm.transformers._compat.quantizer import WeightHook, register
from vkgemm.transformers._compat.trainer import mark_quantized
from vkgemm.transformers._layers.gate_and_up import part_gate_and_up
from vkgemm.transformers._loading.host_weights import DecodedWeights, HostWeights
from vkgemm.transformers._loading.memory_budget import ceiling_of
from vkgemm.transformers._loading.offloading import in_host_memory
from vkgemm.transformers._loading.towers import TOWER_FORMAT, tower_matrices


@register
class Quantizer(WeightHook):
    def prepare(self, model: PreTrainedModel) -> None:
        route_experts(model)
        part_gate_and_up(model, self.quantization_config.apart)
        self._matrices, self._towers = dict(matrices_of(model)), tower_matrices(model)

    def place(self, name: str, loaded: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        format = self.quantization_config.format
        if format and format not in DENSE and name in self._towers:
            format = None if isinstance(loaded, HostWeights) else TOWER_FORMAT
        try:
            placed = _placed(loaded, self._matrices.get(name), format, expected.dtype)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        except vg.UnsupportedError as error:
            raise UnsupportedCheckpointError(f"{name}: {error}") from None
        if placed.shape != expected.shape:
            raise ValueError(f"{name}: it is {tuple(loaded.shape)}, but the config makes it {tuple(expected.shape)}")
        module, in_host = name.rpartition(".")[0], self.quantization_config.in_host
        if name in self._matrices and (module in in_host or module.rpartition(".")[0] in in_host):  # or was, if parted
            return in_host_memory(placed, self._matrices[name])
        return placed

    def decode(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        if dtype not in FLOATS:
            raise ValueError(f"dequantize: dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}")
        own, fits = model.dtype, _has_room(model, dtype)
        decode_matrices(model, dtype, None if fits else torch.device("cpu"))
        if not fits:
            warn("vkgemm: the dense weights do not fit the GPU, so the model is now on the CPU")
            model.cpu()
        for name, each in model.named_parameters():
            if each.dtype == own and ".lora_" not in name:  # buffers, such as rope's, keep their digits
                each.data = each.data.to(dtype)
            each.requires_grad_(each.requires_grad or not hasattr(model, "peft_config"))
        model.config.dtype = dtype
        mark_quantized(model, False)


def _has_room(model: PreTrainedModel, dtype: torch.dtype) -> bool:
    sizes = defaultdict[torch.device, list[int]](list)
    for each in model.parameters():
        if isinstance(each, QuantizedTensor) and not each.is_cpu:
            sizes[each.device].append(each.numel() * dtype.itemsize)
    for place, own in sizes.items():
        memory, caps = (device := device_at(index_of(place))).memory(), device.caps
        room = min(memory.limit, ceiling_of(model, place) or memory.limit) - memory.in_use
        if sum(own) > room or max(own) > caps.max_array_size:
            return False
    return True


def _placed(tensor: torch.Tensor, matrix: Matrix | None, asked: str | None, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(tensor, DecodedWeights):
        return tensor.floats.to(dtype)
    stored_format = None
    if isinstance(tensor, HostWeights):
        stored_format = tensor.weights.format
        tensor = _uploaded(tensor, matrix, dtype) if matrix else tensor.decoded()
    if matrix and asked and stored_format in (None, *DENSE):
        format = matrix.format_for(asked)
        if format and format != stored_format:
            dense = tensor.decoded() if isinstance(tensor, QuantizedTensor) else tensor
            tensor = encoded(dense, format, matrix.is_transposed, dense.device, dtype)
    return torch.nn.Parameter(tensor, requires_grad=False) if isinstance(tensor, QuantizedTensor) else tensor.to(dtype)


def _uploaded(host: HostWeights, matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    weights = vg.asarray(host.weights, device=device_at(index_of(host.device)))
    # Blocks always run along the axis that a product sums over, whichever way the model holds them.
    is_transposed = host.is_transposed or matrix.is_transposed
    if host.weights.format in DENSE and host.is_transposed != matrix.is_transposed:
        weights, is_transposed = weights.mT, matrix.is_transposed
    uploaded: torch.Tensor = QuantizedTensor.over(weights, dtype, is_transposed)
    return uploaded
