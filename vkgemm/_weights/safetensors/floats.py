"""Small floats with scales: FP8 by blocks, rows or matrices, and gpt-oss's MXFP4."""

import math

import numpy as np

from vkgemm._weights.quantized import Quantized
from vkgemm._weights.safetensors.blocks import Shape, fp8_weights, grouped_bytes, mxfp4_weights, runs_of
from vkgemm._weights.safetensors.file import Stored
from vkgemm._weights.safetensors.layer import EXPONENTS, FLOATS, Config, Layer, Parts, Tiling, read_scales, sizes_in


def fp8_layer(parts: Parts, config: Config) -> Layer:
    """The weights are multiplied by their scales, even by those called `_scale_inv`."""
    weight = parts.take("", ("F8_E4M3",), rank=2)
    scales = parts.take("_scale" if "_scale" in parts else "_scale_inv", (*FLOATS, *EXPONENTS))
    block = sizes_in("config's weight_block_size", config.get("weight_block_size") or [128, 128], 2)
    return scaled_fp8(weight, scales, [block, (1, 32)] if scales.type in EXPONENTS else [block])


def scaled_fp8(weight: Stored, scales: Stored, tiles: list[Shape]) -> Layer:
    shape, tiling = weight.shape, Tiling.of(weight.shape, scales, tiles)

    def read() -> Quantized:
        codes = weight.row_reader(math.prod(shape[:-1]))
        return fp8_weights(shape, codes, tiling.by_rows(read_scales(scales)), runs_of(shape[-1], tiling.width))

    return Layer(shape, grouped_bytes(shape, 8, tiling.grid[-1]), read)


def gpt_oss_layer(parts: Parts, separator: str) -> Layer:
    """blocks is `[experts, n, k / 32, 16]`, and scales `[experts, n, k / 32]`."""
    scales = parts.take(f"{separator}scales", EXPONENTS, rank=2)
    return mxfp4_layer(parts.take(f"{separator}blocks", ("U8",), (*scales.shape, 16)), scales)


def mxfp4_layer(codes: Stored, scales: Stored) -> Layer:
    shape, rows = (*scales.shape[:-1], 32 * scales.shape[-1]), math.prod(scales.shape[:-1])

    def read() -> Quantized:
        return mxfp4_weights(shape, codes.row_reader(rows), scales.read().view(np.uint8).reshape(rows, -1))

    return Layer(shape, codes.nbytes + scales.nbytes, read)
