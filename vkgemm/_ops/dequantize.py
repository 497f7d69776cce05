"""`dequantize`, on whichever side the weights are."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vkgemm._core.dtypes import FLOAT_TYPES, element_type
from vkgemm._engine.array import Array
from vkgemm._weights import quantized


def dequantize(w: Any, dtype: DTypeLike = np.float32) -> Any:
    """Decode weights into floats: an ndarray for a `Quantized`, and an `Array` for an `Array`."""
    if not isinstance(w, Array):
        return quantized.dequantize(w, dtype)
    if element_type("dequantize", dtype) not in FLOAT_TYPES:
        raise TypeError(f"dequantize: dtype must be float32, float16 or bfloat16, not {np.dtype(dtype)}")
    return w.astype(dtype)
