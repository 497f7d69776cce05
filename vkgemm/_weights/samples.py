"""Random weights in any format, made without an encoder. The conformance suite and the benchmarks use them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from vkgemm._weights import group_blocks
from vkgemm._weights.formats import DENSE_FORMATS, OWN_FORMATS, GroupFormat
from vkgemm._weights.quantized import (
    DENSE_DTYPES,
    Quantized,
    _block_size,
    _byte_shape,
    _format_name,
    dequantize,
    from_blocks,
)

# The byte at which a block's float16 scale starts. Any bits are valid in the rest of a block.
_SCALE_AT = {
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "IQ4_NL", "IQ4_XS"), 0),
    **dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "Q1_0", "Q2_0"), 0),
    **{"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64},
}
# A float16 offset follows the scale in these. This multiple of the scale centres the weights on zero.
_OFFSET_PER_SCALE = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}
BLOCK_FORMATS = (*_SCALE_AT, "IQ1_M", "MXFP4", "NVFP4", *OWN_FORMATS)

_POOL_WEIGHTS = 1 << 21


def random_weights(format: str, shape: Sequence[int], seed: int = 0, *, size: float = 0.02) -> Quantized | NDArray[Any]:
    """Weights `[..., n, k]` whose root mean square is about `size`: an array for F32, F16 and BF16."""
    format = _format_name("random_weights", format)
    if format not in (*DENSE_FORMATS, *BLOCK_FORMATS):
        raise ValueError(f"random_weights: no samples of {format}; use {', '.join((*DENSE_FORMATS, *BLOCK_FORMATS))}")
    row_bytes = _byte_shape("random_weights", format, tuple(shape))[-1]
    block_weights, block_bytes = _block_size(format, shape[-1])
    rows, row_blocks = math.prod(shape[:-1]), row_bytes // block_bytes
    rng = np.random.default_rng(seed)

    pool_blocks = _POOL_WEIGHTS // block_weights + rows + row_blocks
    if rows * row_blocks <= pool_blocks:
        data = _random_blocks(format, rows * row_blocks, block_weights, size, rng)
    else:
        # Copying is far quicker than drawing, so each row of a large tensor is its own window on one pool.
        pool = _random_blocks(format, pool_blocks, block_weights, size, rng).reshape(-1)
        windows = sliding_window_view(pool, row_bytes)[::block_bytes]
        data = windows[rng.choice(len(windows), rows, replace=False)]
    if format in DENSE_FORMATS:
        return data.reshape(-1).view(DENSE_DTYPES[format]).reshape(shape)
    return from_blocks(data.reshape(-1), format, shape)


def _random_blocks(format: str, count: int, length: int, size: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    """`count` blocks of `length` weights."""
    if isinstance(own := OWN_FORMATS.get(format), GroupFormat):
        return _random_groups(own, count, length, size, rng)
    if format in DENSE_FORMATS:
        return _as_bytes(rng.standard_normal(count, np.float32) * np.float32(size), DENSE_DTYPES[format])
    scales = size / _size_at_unit_scale(format) * rng.uniform(0.5, 1.5, count) * rng.choice((-1, 1), count)
    return _scaled_blocks(format, length, scales, rng)


def _random_groups(
    format: GroupFormat, count: int, length: int, size: float, rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Uniform codes, about a fractional zero near their middle."""
    levels, dtype = 2**format.bits, group_blocks.header_dtype(format)
    scales = size / math.sqrt((levels**2 - 1) / 12) * rng.uniform(0.5, 1.5, count) * rng.choice((-1, 1), count)
    zeros = (levels - 1) * rng.uniform(0.4, 0.6, count)
    codes = rng.integers(0, 256, (count, length * format.bits // 8), np.uint8)
    return np.concatenate([_as_bytes(scales, dtype), _as_bytes(zeros, dtype), codes], axis=1)


@functools.cache
def _size_at_unit_scale(format: str) -> float:
    blocks = _scaled_blocks(format, _block_size(format)[0], np.ones(64), np.random.default_rng(0))
    weights = dequantize(from_blocks(blocks, format, (len(blocks), _block_size(format)[0])), np.float64)
    return math.sqrt(np.mean(weights**2))


def _scaled_blocks(format: str, length: int, scales: NDArray[Any], rng: np.random.Generator) -> NDArray[np.uint8]:
    """One block of random bits for each of `scales`."""
    blocks = rng.integers(0, 256, (len(scales), _block_size(format, length)[1]), np.uint8)
    if format in OWN_FORMATS:
        blocks[:, :4] = _as_bytes(scales, np.float32)
    elif format == "MXFP4":
        blocks[:, 0] = np.clip(np.frexp(scales)[1] + 127, 0, 252)  # above 252, the largest level overflows float32
    elif format == "NVFP4":
        four_scales = np.abs(scales)[:, None] * rng.uniform(0.5, 1.5, (len(scales), 4))
        blocks[:, :4] = np.minimum(four_scales, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    elif format == "IQ1_M":
        # The scale's four nibbles are the top ones of the block's last four 16-bit words.
        halves = _as_bytes(scales, np.float16).repeat(2, axis=1)
        blocks[:, -7::2] = (blocks[:, -7::2] & 0x0F) | ((halves << np.array([4, 0, 4, 0], np.uint8)) & 0xF0)
    else:
        at = _SCALE_AT[format]
        blocks[:, at : at + 2] = _as_bytes(scales, np.float16)
        if format in _OFFSET_PER_SCALE:
            offsets = scales * _OFFSET_PER_SCALE[format] * rng.uniform(0.8, 1.2, len(scales))
            blocks[:, at + 2 : at + 4] = _as_bytes(offsets, np.float16)
    return blocks


def _as_bytes(values: NDArray[Any], dtype: Any) -> NDArray[np.uint8]:
    """A row of bytes for each value, clipped so that it stays finite."""
    largest = 65504.0 if dtype == np.float16 else 3e38
    narrowed: NDArray[Any] = np.clip(values, -largest, largest).astype(dtype)
    return narrowed[:, None].view(np.uint8)
