"""Language-model kernels for NVIDIA, AMD and Intel GPUs, through Vulkan."""

from vkgemm._gguf import load_gguf
from vkgemm._quantized import Quantized, dequantize, from_blocks, quantize

__all__ = ["Quantized", "dequantize", "from_blocks", "load_gguf", "quantize"]
