"""The bytes of a group format's block on the host: a scale, a zero, then the codes, lowest bits first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights.formats import GroupFormat


def header_dtype(format: GroupFormat) -> np.dtype[Any]:
    """The type of the scale and of the zero."""
    return np.dtype(f"<f{format.block_bytes // 2}")


def pack(format: GroupFormat, codes: NDArray[Any], scales: NDArray[Any], zeros: NDArray[Any]) -> NDArray[np.uint8]:
    """Blocks `[..., bytes]` from codes `[..., group]` that are in range, and their scales and zeros `[...]`."""
    per_byte = 8 // format.bits
    header = np.empty((*codes.shape[:-1], 2), header_dtype(format))
    header[..., 0], header[..., 1] = scales, zeros
    packed = codes[..., ::per_byte].astype(np.uint8)
    for place in range(1, per_byte):
        packed |= codes[..., place::per_byte].astype(np.uint8) << np.uint8(place * format.bits)
    return np.concatenate([header.view(np.uint8), packed], axis=-1)


def decode(format: GroupFormat, blocks: NDArray[np.uint8]) -> NDArray[np.float64]:
    """The weights `[..., group]` of blocks `[..., bytes]`."""
    header = np.ascontiguousarray(blocks[..., : format.block_bytes]).view(header_dtype(format)).astype(np.float64)
    shifts = np.arange(0, 8, format.bits, dtype=np.uint8)
    codes = (blocks[..., format.block_bytes :, None] >> shifts) & np.uint8(2**format.bits - 1)
    return np.asarray((codes.reshape(*blocks.shape[:-1], -1) - header[..., 1:]) * header[..., :1])
