"""Encoding weights that are on the device."""

from vkgemm._engine.array import Array, asarray
from vkgemm._weights.quantized import quantize


def quantize_array(w: Array, format: str) -> Array:
    """Encode `w`, of shape `[..., n, k]`, in a GGUF format. It refuses what `quantize` refuses."""
    return asarray(quantize(w.numpy(), format), device=w.device)
