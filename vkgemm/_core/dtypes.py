"""The element types that a device array can hold."""

from typing import Any

import ml_dtypes
import numpy as np

# In the order of their numbers in shaders/lib/elements.glsl and shaders/general/values.glsl.
ELEMENT_TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "I32": np.dtype(np.int32),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "BOOL": np.dtype(np.bool_),
    "I64": np.dtype(np.int64),
}
FLOAT_TYPES = ("F32", "F16", "BF16")
FLOAT8_TYPES = ("E4M3", "E5M2")
INTEGER_TYPES = ("I8", "U8", "I32", "I64")
ABSENT = 255
SHADER_TYPES = {name: number for number, name in enumerate(ELEMENT_TYPES)}
SHADER_TYPES["BOOL"] = SHADER_TYPES["U8"]
ITEM_SIZES = {name: dtype.itemsize for name, dtype in ELEMENT_TYPES.items()}

_NAMES = {dtype: name for name, dtype in ELEMENT_TYPES.items()}
_NAMES |= {np.dtype(np.float64): "F32"}
_NAMES |= {np.dtype(wide): "I32" for wide in (np.int16, np.uint16, np.uint32, np.int64, np.uint64)}


def element_type(op: str, dtype: Any) -> str:
    """The type that holds `dtype` on the device: float64 becomes float32, and wide integers int32."""
    try:
        return _NAMES[np.dtype(dtype).newbyteorder("=")]
    except (KeyError, TypeError, ValueError):
        known = ", ".join(str(dtype) for dtype in ELEMENT_TYPES.values())
        raise TypeError(f"{op}: a device array cannot hold {dtype!s}; use one of {known}") from None


def named_type(op: str, dtype: Any) -> str:
    """For a dtype that the user asked for, which is the only way to get int64."""
    type = element_type(op, dtype)
    return "I64" if type == "I32" and dtype is not int and np.dtype(dtype).newbyteorder("=") == np.int64 else type


def type_name(type: str) -> str:
    """A type as users know it: "float16", or a quantized format's name."""
    return str(ELEMENT_TYPES.get(type, type))
