"""The accuracy contract: the most relative L2 error that a row may have, before it is rounded to its type."""

from typing import Any

import ml_dtypes
import numpy as np

PRODUCT = 2e-3
FLOAT32_PRODUCT = 1e-5  # both operands are float32
INTEGER_PRODUCT = 1e-6
RELAXED_SUMS = 2e-2  # accumulate="float16" or "int32"
ATTENTION = 5e-3
SMALL_OPERATION = 1e-5  # and the optimizer
RECURRENCE = 1e-5  # a row is all of a token, or one head or channel of the state
# These three are for each element.
FUNCTION = 1e-6
STEEP_FUNCTION = 5e-5  # pow and the GELUs
FLUSHED = 2.0**-126  # absolute: a driver may treat a smaller number as zero
DECODING = 1e-6  # exact but for the rounding of a scale times a code plus an offset, which a driver may fuse

# The limits below are no part of the contract. They tell a working kernel from a broken one.
FIRST_USE = ATTENTION
# A tuned kernel is compared with another float32 result, and a benchmark's sums may be of any length.
MEASURED_FLOAT32_PRODUCT = 2 * FLOAT32_PRODUCT
PEER = 5e-2  # other libraries may sum in float16, or round activations to 8 bits


def rounding(dtype: Any) -> float:
    """The most relative error that rounding to a floating-point type adds."""
    limits: Any = ml_dtypes.finfo  # NumPy's own knows no bfloat16
    return float(limits(np.dtype(dtype)).eps) / 2
