"""Language-model kernels for NVIDIA, AMD and Intel GPUs, through Vulkan. The names below are the whole public API."""

from ml_dtypes import bfloat16
from numpy import bool_, float16, float32, int8, int32, int64, uint8

from vkgemm import random as random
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
from vkgemm._ops.attention import attention, merge_attention
from vkgemm._ops.attention_backward import attention_backward
from vkgemm._ops.call import explain
from vkgemm._ops.dequantize import dequantize
from vkgemm._ops.experts import moe_linear, moe_route
from vkgemm._ops.general.along_lines import argsort, layer_norm, log_softmax, softmax, sort, topk
from vkgemm._ops.general.creation import arange, full, full_like, ones, ones_like, zeros_like
from vkgemm._ops.general.elementwise import abs as abs
from vkgemm._ops.general.elementwise import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    gelu,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    positive,
    reciprocal,
    relu,
    remainder,
    rsqrt,
    sigmoid,
    sign,
    silu,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from vkgemm._ops.general.elementwise import pow as pow
from vkgemm._ops.general.elementwise import round as round
from vkgemm._ops.general.expression import fuse
from vkgemm._ops.general.indexing import take, take_along_axis
from vkgemm._ops.general.joining import concat, concatenate, stack
from vkgemm._ops.general.reductions import all as all
from vkgemm._ops.general.reductions import any as any
from vkgemm._ops.general.reductions import (
    argmax,
    argmin,
    cumprod,
    cumsum,
    cumulative_prod,
    cumulative_sum,
    mean,
    prod,
    std,
    var,
    vecdot,
)
from vkgemm._ops.general.reductions import max as max
from vkgemm._ops.general.reductions import min as min
from vkgemm._ops.general.reductions import sum as sum
from vkgemm._ops.heads import rotate
from vkgemm._ops.kv_cache import KVCache
from vkgemm._ops.matmul import linear, matmul, scaled_mm
from vkgemm._ops.own_kernel import Kernel
from vkgemm._ops.paged_cache import PagedKVCache
from vkgemm._ops.recurrent import causal_conv, gated_delta_layer, gated_delta_rule, gated_rms_norm, selective_scan
from vkgemm._ops.rowwise import add, embedding, rms_norm, rope, swiglu, topk_softmax
from vkgemm._ops.sampling import sample
from vkgemm._ops.training import adamw_step
from vkgemm._ops.windows import avg_pool, conv, conv_backward, group_norm, max_pool, resize
from vkgemm._plan.plan import Plan
from vkgemm._tuning.tune import tune
from vkgemm._weights.gguf import load_gguf
from vkgemm._weights.groups import from_groups
from vkgemm._weights.quantized import Quantized, from_blocks, quantize
from vkgemm._weights.safetensors import load_safetensors

bool = bool_

# `bool`, and the names imported with `as`, are public too.
# They are left out here, or `import *` would hide Python's own.
__all__ = [
    "Array",
    "CacheFullError",
    "Device",
    "DeviceInfo",
    "DeviceLostError",
    "Graph",
    "KVCache",
    "Kernel",
    "NoDeviceError",
    "OutOfMemoryError",
    "PagedKVCache",
    "Plan",
    "Profile",
    "Quantized",
    "UnsupportedError",
    "VkgemmError",
    "__version__",
    "acos",
    "acosh",
    "adamw_step",
    "add",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "attention",
    "attention_backward",
    "avg_pool",
    "bfloat16",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "causal_conv",
    "ceil",
    "clip",
    "concat",
    "concatenate",
    "conv",
    "conv_backward",
    "cos",
    "cosh",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "default_device",
    "dequantize",
    "devices",
    "divide",
    "embedding",
    "empty",
    "equal",
    "erf",
    "exp",
    "explain",
    "expm1",
    "float16",
    "float32",
    "floor",
    "floor_divide",
    "from_blocks",
    "from_groups",
    "full",
    "full_like",
    "fuse",
    "gated_delta_layer",
    "gated_delta_rule",
    "gated_rms_norm",
    "gelu",
    "greater",
    "greater_equal",
    "group_norm",
    "int8",
    "int32",
    "int64",
    "isfinite",
    "isinf",
    "isnan",
    "layer_norm",
    "less",
    "less_equal",
    "linear",
    "load_gguf",
    "load_safetensors",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "max_pool",
    "maximum",
    "mean",
    "merge_attention",
    "minimum",
    "moe_linear",
    "moe_route",
    "multiply",
    "negative",
    "not_equal",
    "ones",
    "ones_like",
    "positive",
    "prod",
    "quantize",
    "reciprocal",
    "relu",
    "remainder",
    "resize",
    "rms_norm",
    "rope",
    "rotate",
    "rsqrt",
    "sample",
    "scaled_mm",
    "selective_scan",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "softmax",
    "sort",
    "sqrt",
    "square",
    "stack",
    "std",
    "subtract",
    "swiglu",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "topk",
    "topk_softmax",
    "trunc",
    "tune",
    "uint8",
    "var",
    "vecdot",
    "where",
    "zeros",
    "zeros_like",
]
