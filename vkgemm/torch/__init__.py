"""Importing this makes vkgemm the PyTorch device "vk". docs/pytorch.md describes it."""

from vkgemm.torch import _compiler
from vkgemm.torch._compat import safetensors as _safetensors
from vkgemm.torch._compiler import modules as _marked_layers
from vkgemm.torch._device import autocast as _autocast
from vkgemm.torch._device import distributed as _distributed
from vkgemm.torch._device import module as _backend
from vkgemm.torch._dispatch import registry as _registry
from vkgemm.torch._dispatch.fallback import fallbacks
from vkgemm.torch._quantization.joined import as_array, as_tensor
from vkgemm.torch._quantization.quantize import quantize_

__all__ = ["as_array", "as_tensor", "fallbacks", "quantize_"]

_backend.claim()
_registry.register_operators()
_autocast.register_casts()
_compiler.register_compiler()
_distributed.register_backend()
_marked_layers.watch_new_models()
_safetensors.serve_safetensors()
