"""A pipeline's machine code, read from the data of a pipeline cache."""

import struct as binary
from typing import NamedTuple

import numpy as np

from vkgemm._runtime.binding import NULL, create, ffi, lib, struct

MESA = "26.1.6"  # whose `radv_shader_binary_legacy` has these fields
FIELDS = {
    "scratch_bytes": ("I", 40),
    "resources": ("I", 52),
    "threads": ("I", 64),
    "inlined_words": ("Q", 72),
    "arguments_register": ("b", 184),
    "grid_register": ("b", 220),
    "lanes": ("B", 321),
}
TOTAL_SIZE_AT, CODE_SIZE_AT, HEADER_BYTES = 632, 640, 664
MOST_BYTES = 1 << 22


class Kernel(NamedTuple):
    code: np.ndarray
    scratch_bytes: int
    resources: int  # the register COMPUTE_PGM_RSRC2
    threads: int
    inlined_words: int  # a bit for each word of the push constants that arrives in a register
    arguments_register: int
    grid_register: int  # negative if the kernel does not ask for the grid's size
    lanes: int


def keeping_code(kernels):
    """A replacement for vkCreateComputePipelines, which enters each pipeline in `kernels`."""

    def compile(real, device, _, count, info, allocator, pipeline):
        cache = create("PipelineCache", device, struct("VkPipelineCacheCreateInfo", "PIPELINE_CACHE_CREATE_INFO"))
        result = real(device, cache, count, info, allocator, pipeline)
        size, data = ffi.new("size_t*", MOST_BYTES), ffi.new("char[]", MOST_BYTES)
        lib.vkGetPipelineCacheData(device, cache, size, data)
        lib.vkDestroyPipelineCache(device, cache, NULL)
        kernels[pipeline[0]] = _kernel_in(ffi.buffer(data, size[0])[:])
        return result

    return compile


def _kernel_in(data):
    # The record starts with a zero, and the cache's own header before it repeats its size.
    for start in range(40, 400, 8):
        (size,) = binary.unpack_from("I", data, start + TOTAL_SIZE_AT)
        if size > HEADER_BYTES and binary.pack("I", size) in data[:start] and not any(data[start : start + 4]):
            record = data[start : start + size]
            (code_size,) = binary.unpack_from("I", record, CODE_SIZE_AT)
            code = np.frombuffer(record[-code_size:] + bytes(64), np.uint8).copy()  # the decoder reads ahead
            return Kernel(
                code, **{name: binary.unpack_from(kind, record, at)[0] for name, (kind, at) in FIELDS.items()}
            )
    raise ValueError("the pipeline cache holds no shader")
