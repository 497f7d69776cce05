"""`load(activations="int8")`: a prompt's products may round their operands to bytes."""

from collections.abc import Iterable

import torch

import vkgemm as vg
from vkgemm._backend import byte_products_obstacle
from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.torch._device.handles import allow_byte_products
from vkgemm.torch._quantization.tensor import QuantizedTensor


def check_activations(activations: object, devices: Iterable[torch.device]) -> None:
    if activations not in (None, "int8"):
        raise ValueError(f'activations must be None or "int8", not {activations!r}')
    for device in (device_at(index_of(each)) for each in devices if activations):
        if obstacle := byte_products_obstacle(device.caps):
            raise vg.UnsupportedError(
                f'activations="int8" is of no use on {device.caps.name}: {obstacle}. Leave it out'
            )


def round_activations(model: torch.nn.Module) -> None:
    quantized = [each for each in model.parameters() if isinstance(each, QuantizedTensor)]
    if not quantized:
        raise ValueError('activations="int8" needs quantized weights, and this model has none. Give a format too')
    for weights in quantized:
        allow_byte_products(weights.handle)
