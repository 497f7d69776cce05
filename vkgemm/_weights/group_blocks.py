"""The bytes of a group format's block on the host: a scale, a zero, then the codes, lowest bits first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights import bit_fields
from vkgemm._weights.formats import GroupFormat


def header_dtype(format: GroupFormat) -> np.dtype[Any]:
    """The type of the scale and of the zero."""
    return np.dtype(f"<f{format.block_bytes // 2}")


def pack(format: GroupFormat, codes: NDArray[Any], scales: NDArray[Any], zeros: NDArray[Any]) -> NDArray[np.uint8]:
    """Blocks `[..., bytes]` from codes `[..., group]` that are in range, and their scales and zeros `[...]`."""
    header = np.empty((*codes.shape[:-1], 2), header_dtype(format))
    header[..., 0], header[..., 1] = scales, zeros
    return np.concatenate([header.view(np.uint8), bit_fields.pack(codes.astype(np.uint8), format.bits)], axis=-1)


def decode(format: GroupFormat, blocks: NDArray[np.uint8]) -> NDArray[np.float64]:
    """The weights `[..., group]` of blocks `[..., bytes]`."""
    header = np.ascontiguousarray(blocks[..., : format.block_bytes]).view(header_dtype(format)).astype(np.float64)
    codes = bit_fields.unpack(blocks[..., format.block_bytes :], format.bits)
    return np.asarray((codes - header[..., 1:]) * header[..., :1])
