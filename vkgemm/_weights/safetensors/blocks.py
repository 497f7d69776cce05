"""From a layer's codes and scales to a `Quantized`, a band of rows at a time. No weight becomes a float."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights import bit_fields
from vkgemm._weights.bit_fields import Bytes
from vkgemm._weights.formats import CHUNK_WEIGHTS, FORMATS, WHOLE_ROW
from vkgemm._weights.gguf.messages import BadFileError
from vkgemm._weights.groups import _float16_holds
from vkgemm._weights.quantized import Quantized

Shape = tuple[int, ...]
Codes = Callable[[slice], Bytes]  # of a band of rows, packed lowest bits first
BAND_WEIGHTS = 1 << 20  # so that a band's temporaries stay in the cache


def assemble(format: str, shape: Shape, headers: NDArray[Any], codes: Codes, order: Any = None) -> Quantized:
    """`headers` is `[rows, blocks, ...]`, with what goes before each block's codes."""
    (rows, count), k = headers.shape[:2], shape[-1]
    if k % FORMATS[format].k_multiple:
        raise BadFileError(f"its rows of {k} weights are not a multiple of {FORMATS[format].k_multiple}")
    blocks = np.empty((rows, count, FORMATS[format].row_bytes(k) // count), np.uint8)
    header_bytes = np.ascontiguousarray(headers).reshape(rows, count, -1).view(np.uint8)
    start = header_bytes.shape[-1]
    step = 8 * (BAND_WEIGHTS // k // 8 | 1)  # AWQ's words hold eight rows, and a power of two transposes slowly
    for first in range(0, rows, step):
        band = slice(first, first + step)
        _as_items(blocks[band, :, :start])[...] = _as_items(header_bytes[band])
        packed = np.ascontiguousarray(codes(band)).reshape(len(blocks[band]), count, -1)
        _as_items(blocks[band, :, start:])[...] = _as_items(packed)
    return Quantized(blocks.reshape(*shape[:-1], -1), format, k, order=order)


def _as_items(data: Bytes) -> NDArray[Any]:
    """NumPy copies one wide item much faster than a short run of bytes."""
    return data.view(f"V{data.shape[-1]}")


def runs_of(k: int, size: int) -> NDArray[Any]:
    """Each column's group, where groups are neighbours."""
    return np.arange(k) // size


def integer_weights(
    shape: Shape, bits: int, codes: Codes, scales: NDArray[Any], zeros: NDArray[Any], groups: NDArray[Any]
) -> Quantized:
    """`(codes - zeros) * scales`. Those two are `[rows, groups]`, and `groups` has each column's."""
    order = np.argsort(groups, kind="stable").astype(np.int32) if (np.diff(groups) < 0).any() else None
    suffix, picked = _blocks_for(np.sort(groups), (128, 64, 32))
    is_narrow = suffix != "ROW" and _float16_holds(scales)
    suffix += "" if is_narrow or suffix == "ROW" else "_F32"
    width = next(width for width in range(bits, 9) if f"INT{width}_{suffix}" in FORMATS)
    headers = np.empty((len(scales), len(picked), 2), "<f2" if is_narrow else "<f4")
    headers[..., 0], headers[..., 1] = scales[:, picked], np.broadcast_to(zeros, scales.shape)[:, picked]

    def repacked(band: slice) -> Bytes:
        each = bit_fields.unpack(codes(band), bits)
        return bit_fields.pack(each if order is None else np.take(each, order, axis=1), width)

    is_ready = order is None and width == bits
    return assemble(f"INT{width}_{suffix}", shape, headers, codes if is_ready else repacked, order)


def fp8_weights(shape: Shape, codes: Codes, scales: NDArray[Any], groups: NDArray[Any]) -> Quantized:
    def checked(band: slice) -> Bytes:
        if ((data := codes(band)) & 0x7F).max() == 0x7F:
            raise BadFileError("its weights hold NaN")
        return data

    suffix, picked = _blocks_for(groups, (128, 32))
    return assemble(f"FP8_{suffix}", shape, scales[:, picked], checked)


def _blocks_for(groups: NDArray[Any], sizes: Sequence[int]) -> tuple[str, NDArray[Any]]:
    """The format with the longest blocks that cross no group's edge, and each block's group."""
    if len(groups) % CHUNK_WEIGHTS:
        raise BadFileError(f"its rows of {len(groups)} weights are not a multiple of {CHUNK_WEIGHTS}")
    if groups[0] == groups[-1]:
        return "ROW", groups[:1]
    common = math.gcd(len(groups), *np.flatnonzero(np.diff(groups)) + 1)
    for size in sizes:
        if common % size == 0:
            return f"G{size}", groups[::size]
    raise BadFileError(f"it has groups of {common} weights, and the kernels need a multiple of {sizes[-1]}")


def grouped_bytes(shape: Shape, bits: int, groups: int) -> int:
    """About what `integer_weights` or `fp8_weights` gives."""
    width, k = bits if bits <= 4 else 8, shape[-1]
    blocks = max(groups, k // (WHOLE_ROW if groups == 1 else 128))
    return math.prod(shape[:-1]) * (k * width // 8 + 4 * blocks)


def mxfp4_weights(shape: Shape, codes: Codes, exponents: Bytes) -> Quantized:
    if exponents.max() == 0xFF:
        raise BadFileError("its scales hold NaN")
    return assemble("MXFP4", shape, exponents, lambda band: _striped(codes(band), 16))


def nvfp4_weights(shape: Shape, codes: Codes, scales: Bytes, factor: float) -> Quantized:
    if scales.max() >= 0x7F:
        raise BadFileError("its scales hold NaN or a negative number")

    def row_blocks(band: slice) -> Bytes:
        rows = len(scales[band])
        return np.concatenate([scales[band].reshape(rows, -1, 4), _striped(codes(band), 8).reshape(rows, -1, 32)], 2)

    return assemble("NVFP4_ROW", shape, np.full((len(scales), 1), factor, np.float32), row_blocks)


def _striped(data: Bytes, stripe: int) -> Bytes:
    """GGUF's order of nibbles: each `stripe` bytes hold their first codes in the low ones, and the rest in the high."""
    halves = data.reshape(-1).view(f"u{stripe // 2}")
    front, back = halves[0::2].copy().view(np.uint8), halves[1::2].copy().view(np.uint8)
    striped = np.empty(data.size, np.uint8)
    striped[0::2], striped[1::2] = front & 0x0F | back * np.uint8(16), front >> 4 | back & 0xF0
    return striped
