"""Codes of 1 to 8 bits, packed along the last axis with no gaps, lowest bits first."""

import math

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def unpack(data: Bytes, bits: int) -> Bytes:
    """One byte for each code. The last axis holds whole periods, as that of any multiple of 8 codes does."""
    period, period_bytes = _period(bits)
    codes = np.empty((*data.shape[:-1], data.shape[-1] // period_bytes * period), np.uint8)
    for place in range(period):
        byte, shift = divmod(place * bits, 8)
        field = data[..., byte::period_bytes] >> shift
        if shift + bits > 8:
            field |= _raised(data[..., byte + 1 :: period_bytes], 8 - shift)
        codes[..., place::period] = field & (2**bits - 1)
    return codes


def pack(codes: Bytes, bits: int) -> Bytes:
    period, period_bytes = _period(bits)
    data = np.zeros((*codes.shape[:-1], codes.shape[-1] // period * period_bytes), np.uint8)
    for place in range(period):
        byte, shift = divmod(place * bits, 8)
        data[..., byte::period_bytes] |= _raised(codes[..., place::period], shift)
        if shift + bits > 8:
            data[..., byte + 1 :: period_bytes] |= codes[..., place::period] >> (8 - shift)
    return data


def _period(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and those bytes."""
    return 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)


def _raised(data: Bytes, shift: int) -> Bytes:
    return data * np.uint8(1 << shift)  # NumPy multiplies bytes faster than it shifts them
