"""Weights in the style of GPTQ, AWQ, HQQ and BitNet: integer codes, with a scale and a zero for each group."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vkgemm._weights import group_blocks
from vkgemm._weights.formats import CHUNK_WEIGHTS, GROUP_FORMATS
from vkgemm._weights.quantized import Quantized, _block_size, _chunks, _real_array, _split_rows

_BITS = (2, 4, 8)
_GROUP_SIZES = (32, 64, 128)


def from_groups(
    codes: ArrayLike, scales: ArrayLike, zeros: ArrayLike | None = None, *, bits: int, group_size: int
) -> Quantized:
    """Pack the weights `(codes - zeros) * scales`, losing nothing that float32 holds.

    `codes` is `[..., n, k]`, one integer from 0 to `2**bits - 1` for each weight. `scales` and `zeros` are
    `[..., n, k / group_size]`, or scalars. `zeros` may be fractional, and defaults to `2 ** (bits - 1)`.
    `bits` is 2, 4 or 8. `group_size` is 32, 64, 128, or k or -1 for a whole row.
    """
    bits, group_size = _integer("bits", bits), _integer("group_size", group_size)
    if bits not in _BITS:
        raise ValueError(f"from_groups: bits must be 2, 4 or 8, not {bits}; narrower codes fit in the next width up")
    codes = np.asarray(codes)
    if codes.dtype.kind not in "iu":
        raise TypeError(f"from_groups: codes must be integers, not {codes.dtype}; round them and use astype(np.uint8)")
    if codes.ndim < 2:
        raise ValueError(f"from_groups: codes must be [..., n, k], not {codes.shape}")
    k = codes.shape[-1]
    whole_row = group_size in (-1, k)
    if not whole_row and group_size not in _GROUP_SIZES:
        mend = "no kernel has scales that close together; decode the weights with NumPy, and quantize them again"
        if group_size < 1 or k % group_size:
            mend = "a row must be a whole number of groups"
        elif group_size % CHUNK_WEIGHTS == 0:
            mend = f"for larger groups, repeat the scales and zeros, as for groups of {math.gcd(group_size, 128)}"
        elif group_size > CHUNK_WEIGHTS:
            mend = "no kernel's groups divide it; decode the weights with NumPy, and quantize them again"
        raise ValueError(
            f"from_groups: group_size must be 32, 64, 128, or k = {k} or -1 for a whole row, not {group_size}; {mend}"
        )
    multiple = CHUNK_WEIGHTS if whole_row else group_size
    if k % multiple:
        raise ValueError(
            f"from_groups: k = {k} in codes of shape {codes.shape} is not a multiple of {multiple}; "
            "codes is [..., n, k], so transpose it or pad its last axis"
        )
    groups = (*codes.shape[:-1], 1 if whole_row else k // group_size)
    scales = _per_group("scales", scales, groups, codes.shape)
    zeros = _per_group("zeros", 2 ** (bits - 1) if zeros is None else zeros, groups, codes.shape)
    _check_range(codes, bits)

    width = "" if _float16_holds(scales) and _float16_holds(zeros) else "_F32"
    format = GROUP_FORMATS[f"INT{bits}_ROW" if whole_row else f"INT{bits}_G{group_size}{width}"]
    blocks = np.empty((*codes.shape[:-1], format.row_bytes(k)), np.uint8)
    block_weights, block_bytes = _block_size(format.name, k)
    source, target = _split_rows(codes, block_weights), _split_rows(blocks, block_bytes)
    for chunk in _chunks(source.shape):
        narrowed = scales[chunk].astype(np.float32), zeros[chunk].astype(np.float32)
        target[chunk] = group_blocks.pack(format, source[chunk], *narrowed)
    return Quantized(blocks, format.name, k)


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"from_groups: {name} must be an integer, not {value!r}")
    return int(value)


def _per_group(name: str, values: ArrayLike, groups: tuple[int, ...], codes: tuple[int, ...]) -> NDArray[Any]:
    """`values` as a view of shape `groups`, checked to be finite in float32."""
    array = _real_array("from_groups", values, name)
    if array.shape not in (groups, ()):
        if array.shape == (*groups[:-2], groups[-1], groups[-2]):
            hint = f"; {name} looks transposed, so swap its last two axes"
        else:
            hint = "; codes is unpacked, with one element for each weight, and groups run along its last axis"
        raise ValueError(f"from_groups: codes of shape {codes} needs {name} of shape {groups}, not {array.shape}{hint}")
    array = np.broadcast_to(array, groups)
    with np.errstate(over="ignore"):
        if not all(np.isfinite(array[chunk].astype(np.float32)).all() for chunk in _chunks(groups)):
            raise ValueError(f"from_groups: {name} holds NaN, infinity or a value too large for float32")
    return array


def _check_range(codes: NDArray[Any], bits: int) -> None:
    low, high = (int(codes.min()), int(codes.max())) if codes.size else (0, 0)
    if low < 0 or high >= 2**bits:
        hint = f"add {2 ** (bits - 1)} to signed codes" if low < 0 else "unpack them to one element for each weight"
        raise ValueError(f"from_groups: {bits}-bit codes run from 0 to {2**bits - 1}, not {low} to {high}; {hint}")


def _float16_holds(values: NDArray[Any]) -> bool:
    pieces = (values[chunk].astype(np.float32) for chunk in _chunks(values.shape))
    with np.errstate(over="ignore", under="ignore"):
        return all(np.array_equal(piece.astype(np.float16), piece) for piece in pieces)
