"""Each format's grid, search and byte layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights.encoders import affine, plain, scaled
from vkgemm._weights.encoders.grids import Codebook, Grid
from vkgemm._weights.encoders.groups import LARGEST_HALF, Bytes, Floats, to_columns

_IQ4_GRID = Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

# Where on the grid the search puts a group's peak. Every grid reaches further below zero than above it.
_Q3_PEAKS = (-4.0, -4.5, -3.6, -3.2, 3.0, 3.5)
_Q6_PEAKS = (-32.0, -32.4, -31.5, -31.0, -30.5, -30.0, -29.0, -28.0)
_IQ4_PEAKS = (-127.0, -137.0, -118.0, -106.0, 113.0, 123.0, 104.0)


class Encoder(NamedTuple):
    """`fields` takes whole blocks of float32 weights, none larger than `limit`, on the host or on a device.

    It gives the parts of a block in their order, each with one row a block, in uint8, int8 or float16.
    """

    fields: Callable[[Floats], list[Bytes]]
    limit: float

    def encode(self, weights: NDArray[np.float32]) -> NDArray[np.uint8]:
        return np.hstack([field.view(np.uint8) for field in self.fields(weights)])


def _q2_k(weights: Floats) -> list[Bytes]:
    fit = affine.fit_blocks(to_columns(weights, 16, 16), Grid(0, 3), multiple_bits=4)
    multiples = fit.scale_multiples | (fit.offset_multiples << 4)
    return [multiples, _pack(fit.codes, 2, 32), _half(fit.scale_unit), _half(-fit.offset_unit)]


def _q3_k(weights: Floats) -> list[Bytes]:
    fit = scaled.fit_blocks(to_columns(weights, 16, 16), Grid(-4, 3), _Q3_PEAKS, multiple_bits=6)
    multiples = (fit.multiples + 32).astype(np.uint8)
    codes = [_pack(fit.codes >> 2, 1, 32), _pack(fit.codes, 2, 32)]
    return [*codes, _pack(multiples, 4, 8), _pack(multiples >> 4, 2, 4), _half(fit.unit)]


def _q4_k(weights: Floats) -> list[Bytes]:
    fit = affine.fit_blocks(to_columns(weights, 32, 8), Grid(0, 15), multiple_bits=6)
    return [*_q4_k_header(fit), _pack(fit.codes, 4, 32)]


def _q5_k(weights: Floats) -> list[Bytes]:
    fit = affine.fit_blocks(to_columns(weights, 32, 8), Grid(0, 31), multiple_bits=6)
    return [*_q4_k_header(fit), _pack(fit.codes >> 4, 1, 32), _pack(fit.codes, 4, 32)]


def _q6_k(weights: Floats) -> list[Bytes]:
    fit = scaled.fit_blocks(to_columns(weights, 16, 16), Grid(-32, 31), _Q6_PEAKS, multiple_bits=8)
    codes = [_pack(fit.codes, 4, 64), _pack(fit.codes >> 4, 2, 32)]
    return [*codes, fit.multiples, _half(fit.unit)]


def _iq4_nl(weights: Floats) -> list[Bytes]:
    scales, codes = scaled.fit_groups(to_columns(weights, 32), _IQ4_GRID, _IQ4_PEAKS)
    return [_half(scales), _pack(codes, 4, 16)]


def _iq4_xs(weights: Floats) -> list[Bytes]:
    fit = scaled.fit_blocks(to_columns(weights, 32, 8), _IQ4_GRID, _IQ4_PEAKS, multiple_bits=6)
    multiples = (fit.multiples + 32).astype(np.uint8)
    return [_half(fit.unit), _pack(multiples >> 4, 2, 1), _pack(multiples, 4, 1), _pack(fit.codes, 4, 16)]


def _q4_0(weights: Floats) -> list[Bytes]:
    scales, codes = plain.by_first_peak(weights, bits=4)
    return [_half(scales), _pack(codes, 4, 16)]


def _q5_0(weights: Floats) -> list[Bytes]:
    scales, codes = plain.by_first_peak(weights, bits=5)
    return [_half(scales), _pack(codes >> 4, 1, 1), _pack(codes, 4, 16)]


def _q4_1(weights: Floats) -> list[Bytes]:
    scales, offsets, codes = plain.by_range(weights, bits=4)
    return [_half(scales), _half(offsets), _pack(codes, 4, 16)]


def _q5_1(weights: Floats) -> list[Bytes]:
    scales, offsets, codes = plain.by_range(weights, bits=5)
    return [_half(scales), _half(offsets), _pack(codes >> 4, 1, 1), _pack(codes, 4, 16)]


def _q8_0(weights: Floats) -> list[Bytes]:
    scales, levels = plain.by_size(weights)
    return [_half(scales), levels]


def _q4_k_header(fit: affine.AffineBlocks) -> list[Bytes]:
    """Groups 0 to 3 have their six bits in one byte. Groups 4 to 7 have a nibble, and the two bits spare in those."""
    scales, offsets = fit.scale_multiples, fit.offset_multiples
    first_groups = [multiples[:, :4] | (multiples[:, 4:] >> 4 << 6) for multiples in (scales, offsets)]
    nibbles = (scales[:, 4:] & 15) | (offsets[:, 4:] << 4)
    return [_half(fit.scale_unit), _half(-fit.offset_unit), *first_groups, nibbles]


def _pack(fields: Bytes, bits: int, stride: int) -> Bytes:
    """Pack the low `bits` of each field. Those that share a byte lie `stride` apart, the first in the lowest bits."""
    planes = (fields & ((1 << bits) - 1)).reshape(len(fields), -1, 8 // bits, stride)
    packed = planes[:, :, 0]
    for plane in range(1, 8 // bits):
        packed = packed | (planes[:, :, plane] << (plane * bits))
    return packed.reshape(len(fields), -1)


def _half(values: Floats) -> Bytes:
    return values.astype(np.float16).reshape(-1, 1)


# A limit is the size that one group can reach with both signs: that of the most negative offset or, with no offset,
# the largest scale times the highest level.
ENCODERS = {
    "Q2_K": Encoder(_q2_k, LARGEST_HALF * 15),
    "Q3_K": Encoder(_q3_k, LARGEST_HALF * 32 * 3),
    "Q4_K": Encoder(_q4_k, LARGEST_HALF * 63),
    "Q5_K": Encoder(_q5_k, LARGEST_HALF * 63),
    "Q6_K": Encoder(_q6_k, LARGEST_HALF * 128 * 31),
    "IQ4_NL": Encoder(_iq4_nl, LARGEST_HALF * 113),
    "IQ4_XS": Encoder(_iq4_xs, LARGEST_HALF * 32 * 113),
}
# On the host, the `gguf` package encodes the further ones. It also judges the rare weight that is past their limit.
DEVICE_ENCODERS = ENCODERS | {
    name: Encoder(fields, LARGEST_HALF)
    for name, fields in {"Q4_0": _q4_0, "Q4_1": _q4_1, "Q5_0": _q5_0, "Q5_1": _q5_1, "Q8_0": _q8_0}.items()
}
