"""Importing this makes vkgemm the PyTorch device "vk". docs/pytorch.md describes it."""

from vkgemm.torch import _compat  # first, since it says what to install

# isort: split
from vkgemm.torch import _compiler, _eager, _ops
from vkgemm.torch._device.autocast import register_casts as _register_casts
from vkgemm.torch._device.distributed import register_backend as _register_backend
from vkgemm.torch._device.module import claim as _claim
from vkgemm.torch._device.sharing import as_array, as_tensor
from vkgemm.torch._dispatch.fallback import fallbacks
from vkgemm.torch._quantization.adapters import serve_adapters as _serve_adapters
from vkgemm.torch._quantization.quantize import quantize_

__all__ = ["as_array", "as_tensor", "fallbacks", "quantize_"]

_claim()
_ops.register_operators()
_eager.register_front_ends()
_compiler.register_compiler()
_register_casts()
_register_backend()
_serve_adapters()
_compat.serve_safetensors()
