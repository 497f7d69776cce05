"""The memory that a checkpoint's tensors will take on the device, known before any is read."""

import math
from collections import Counter
from collections.abc import Iterator

from vkgemm._checkpoints.formats import encoded_bytes, layer_format
from vkgemm._weights.gguf.model import GGUFModel
from vkgemm._weights.quantized import Quantized
from vkgemm._weights.safetensors.model import Outline, SafetensorsModel

StoredTensors = GGUFModel | SafetensorsModel


def layer_of(name: str) -> str | None:
    """The number of a tensor's layer, which is the same under a checkpoint's name for it and under a model's."""
    return next((part for part in name.split(".") if part.isdigit()), None)


def bytes_by_layer(tensors: StoredTensors, format: str | None) -> Counter[str | None]:
    """Each layer's bytes, once `format` has encoded the dense matrices. Tensors outside the layers are under None."""
    sizes = Counter[str | None]()
    for name, (shape, nbytes, is_quantized) in _outlines(tensors):
        layer, is_encoded = layer_of(name), len(shape) > 1 and not is_quantized
        chosen = layer_format(format, shape[-2], shape[-1], is_table=layer is None) if format and is_encoded else None
        sizes[layer] += encoded_bytes(chosen, math.prod(shape)) if chosen else nbytes
    return sizes


def is_quantized(tensors: StoredTensors) -> bool:
    """Whether any of the tensors is."""
    return any(outline.is_quantized for _, outline in _outlines(tensors))


def _outlines(tensors: StoredTensors) -> Iterator[tuple[str, Outline]]:
    if isinstance(tensors, SafetensorsModel):
        return ((name, tensors.outline(name)) for name in tensors)
    return ((name, Outline(each.shape, each.nbytes, isinstance(each, Quantized))) for name, each in tensors.items())
