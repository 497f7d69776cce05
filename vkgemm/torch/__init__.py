"""Importing this makes vkgemm the PyTorch device "vk". docs/pytorch.md describes it."""

from vkgemm.torch import _autocast, _backend, _compiler, _distributed, _marked_layers, _registry, _safetensors
from vkgemm.torch._fallback import fallbacks
from vkgemm.torch._quantize import quantize_
from vkgemm.torch._sharing import as_array, as_tensor

__all__ = ["as_array", "as_tensor", "fallbacks", "quantize_"]

_backend.claim()
_registry.register_operators()
_autocast.register_casts()
_compiler.register_compiler()
_distributed.register_backend()
_marked_layers.watch_new_models()
_safetensors.serve_safetensors()
