"""Reading safetensors checkpoints, and the quantized layers that other libraries store in them."""

from vkgemm._weights.safetensors.model import SafetensorsModel, load_safetensors

__all__ = ["SafetensorsModel", "load_safetensors"]
