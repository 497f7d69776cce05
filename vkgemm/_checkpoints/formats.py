"""Which format each layer of a dense model gets, when the user names one for the whole."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from vkgemm._weights import formats as layouts

DENSE: dict[str, type[np.generic]] = {"F16": np.float16, "BF16": ml_dtypes.bfloat16}
# Formats with blocks of 256, and for rows that do not fill those, one with blocks of 32 that is no coarser.
_NARROWER = {"Q2_K": "IQ4_NL", "Q3_K": "IQ4_NL", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
FORMATS = (*DENSE, "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL", "MXFP4", *_NARROWER)
_FEWEST_ROWS = 32  # smaller layers, such as routers and classifiers, would save little and lose much


def checked_format(format: object) -> str:
    """The format's name in capitals, if it is one of `FORMATS`."""
    if not isinstance(format, str) or format.upper() not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    return format.upper()


def layer_format(asked: str, rows: int, width: int, is_table: bool) -> str | None:
    """The format for weights of [rows, width], or None if they are better left as they are.

    Products sum over `width`. A table is an embedding or the output layer.
    """
    if asked in DENSE:
        return asked if rows and width else None
    if width % 32 or not width or rows < _FEWEST_ROWS:
        return None
    if is_table and asked != "Q8_0":
        asked = "Q6_K"  # errors in the output table reach the logits directly
    return _NARROWER.get(asked, asked) if width % 256 else asked


class Levels(NamedTuple):
    """The values that a weight can take beside the others that share its scale."""

    weights: int  # that share a scale
    codes: int
    has_minimum: bool  # they span those weights' range, and not both sides of zero


def levels_of(format: str) -> Levels:
    """For a block format of `FORMATS`."""
    has_minimum = format in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")
    return Levels(16 if format in ("Q2_K", "Q3_K", "Q6_K") else 32, 2 ** layouts.FORMATS[format].bits, has_minimum)


def encoded_bytes(format: str, weights: int) -> int:
    """About how many bytes that many weights take on the device, in one of `FORMATS`."""
    return 2 * weights if format in DENSE else weights * layouts.FORMATS[format].device_bytes(8, 256) // (8 * 256)
