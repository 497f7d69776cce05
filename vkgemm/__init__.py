"""Language-model kernels for NVIDIA, AMD and Intel GPUs, through Vulkan. The names below are the whole public API."""

from vkgemm._core.errors import (
    CacheFullError,
    DeviceLostError,
    NoDeviceError,
    OutOfMemoryError,
    UnsupportedError,
    VkgemmError,
)
from vkgemm._core.version import __version__
from vkgemm._engine.array import Array, asarray, empty, zeros
from vkgemm._engine.device import Device, default_device
from vkgemm._engine.discovery import DeviceInfo, devices
from vkgemm._engine.graph import Graph
from vkgemm._engine.profile import Profile
from vkgemm._moved import keep_old_modules_importable as _keep_old_modules_importable
from vkgemm._ops.attention import attention, merge_attention
from vkgemm._ops.call import explain
from vkgemm._ops.dequantize import dequantize
from vkgemm._ops.experts import moe_linear
from vkgemm._ops.kv_cache import KVCache
from vkgemm._ops.matmul import linear, matmul, scaled_mm
from vkgemm._ops.rowwise import add, argmax, embedding, rms_norm, rope, swiglu, topk_softmax
from vkgemm._ops.training import adamw_step
from vkgemm._plan.plan import Plan
from vkgemm._tuning.tune import tune
from vkgemm._weights.gguf import load_gguf
from vkgemm._weights.groups import from_groups
from vkgemm._weights.quantized import Quantized, concatenate, from_blocks, quantize

__all__ = [
    "Array",
    "CacheFullError",
    "Device",
    "DeviceInfo",
    "DeviceLostError",
    "Graph",
    "KVCache",
    "NoDeviceError",
    "OutOfMemoryError",
    "Plan",
    "Profile",
    "Quantized",
    "UnsupportedError",
    "VkgemmError",
    "__version__",
    "adamw_step",
    "add",
    "argmax",
    "asarray",
    "attention",
    "concatenate",
    "default_device",
    "dequantize",
    "devices",
    "embedding",
    "empty",
    "explain",
    "from_blocks",
    "from_groups",
    "linear",
    "load_gguf",
    "matmul",
    "merge_attention",
    "moe_linear",
    "quantize",
    "rms_norm",
    "rope",
    "scaled_mm",
    "swiglu",
    "topk_softmax",
    "tune",
    "zeros",
]

_keep_old_modules_importable()
