"""GGUF's tensor types: those of the `gguf` package, and three newer ones for which its version 0.19 has no code."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Each block is a float16 scale and 16 bytes of codes, lowest bits first. These are the codes' levels.
LOW_BIT_LEVELS = {"Q1_0": (-1, 1), "Q2_0": (-1, 0, 1, 2)}
_LOW_BIT_BYTES = 18


class GgufType(NamedTuple):
    id: int
    block_weights: int
    block_bytes: int


@cache
def gguf_types() -> dict[str, GgufType]:
    import gguf

    known = {kind.name: GgufType(kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    low_bits = {"Q1_0": GgufType(41, 128, _LOW_BIT_BYTES), "Q2_0": GgufType(42, 64, _LOW_BIT_BYTES)}
    return known | low_bits | {"F8_E4M3": GgufType(43, 1, 1)}


def decode_low_bits(row: NDArray[np.uint8], format: str) -> NDArray[np.float32]:
    blocks, levels = row.reshape(-1, _LOW_BIT_BYTES), np.array(LOW_BIT_LEVELS[format], np.float32)
    codes = blocks[:, 2:, None] >> _shifts(format) & len(levels) - 1
    return np.asarray(blocks[:, :2].view("<f2") * levels[codes.reshape(len(blocks), -1)])


def encode_low_bits(values: NDArray[np.float32], format: str) -> NDArray[np.uint8]:
    """Both are meant for models that were trained with these levels, so the scale needs no search."""
    groups = values.reshape(-1, gguf_types()[format].block_weights)
    if format == "Q1_0":
        scales, codes = np.abs(groups).mean(axis=1, keepdims=True), groups >= 0
    else:
        scales = np.abs(groups).max(axis=1, keepdims=True)
        codes = 1 + np.sign(groups) * (np.abs(groups) * (1 / np.maximum(scales, np.float32(2**-125))) >= 0.5)
    packed = (codes.astype(np.uint8).reshape(len(groups), 16, -1) << _shifts(format)).sum(axis=2, dtype=np.uint8)
    return np.hstack([scales.astype("<f2").view(np.uint8), packed])


def _shifts(format: str) -> NDArray[np.uint8]:
    return np.arange(0, 8, len(LOW_BIT_LEVELS[format]).bit_length() - 1, dtype=np.uint8)
