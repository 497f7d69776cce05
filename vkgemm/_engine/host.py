"""Whatever the user passes from the host, brought to a form that can be uploaded."""

import copy
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._core.dtypes import ELEMENT_TYPES, FLOAT8_TYPES, element_type, named_type
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._weights.formats import FORMATS
from vkgemm._weights.quantized import DENSE_DTYPES, Quantized

_TORCH_TYPES = {f"torch.{ELEMENT_TYPES[name]}": ELEMENT_TYPES[name] for name in ("BF16", *FLOAT8_TYPES)}


class HostData:
    """`data` is the elements or the GGUF blocks; `layout` is how they will lie on the device."""

    order: NDArray[np.int32] | None = None  # of the blocks' columns

    def __init__(self, op: str, value: Any, dtype: Any = None) -> None:
        if isinstance(value, Quantized) and value.format not in DENSE_DTYPES:
            if value.format not in FORMATS:
                raise UnsupportedError(
                    f"{op}: no kernel decodes {value.format}; they decode {', '.join(FORMATS)}. dequantize it first"
                )
            self.data: NDArray[Any] = value._blocks
            stored = contiguous(value.format, (value.T if value._transposed else value).shape)
            if value._order is not None:
                self.order, stored = value._order, stored._replace(reordered=True)
            self.layout: Layout = stored.swapped() if value._transposed else stored
            return
        array = as_ndarray(op, value)
        type = element_type(op, array.dtype) if dtype is None else named_type(op, dtype)
        if type in ("I32", "I64"):
            _check_fit(op, array, ELEMENT_TYPES[type])
        # The transpose of a contiguous matrix goes up as it lies, and is viewed transposed there.
        if array.ndim > 1 and not array.flags.c_contiguous and array.swapaxes(-1, -2).flags.c_contiguous:
            self.data = array.swapaxes(-1, -2)
            self.layout = contiguous(type, self.data.shape).swapped()
        else:
            self.data, self.layout = array, contiguous(type, array.shape)

    def part(self, first: int, end: int) -> "HostData":
        """A run of the first axis, for a layout that is not transposed."""
        part = copy.copy(self)
        part.data = self.data[first:end]
        part.layout = contiguous(self.layout.type, (len(part.data), *self.layout.shape[1:]))
        return part

    def as_bytes(self) -> NDArray[np.uint8]:
        data, dtype = self.data, ELEMENT_TYPES[self.layout.type]
        if dtype.kind in "iu" and data.dtype.kind not in "iub":
            data = _truncated(data, dtype)
        return np.ascontiguousarray(data, dtype).reshape(-1).view(np.uint8)


def _check_fit(op: str, array: NDArray[Any], dtype: np.dtype[Any]) -> None:
    if array.dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, dtype):
        least, most, limits = int(array.min()), int(array.max()), np.iinfo(dtype)
        if least < limits.min or most > limits.max:
            mend = "; ask asarray for dtype=np.int64" * (limits.bits == 32)
            raise ValueError(f"{op}: integers on the device have {limits.bits} bits, too few for {least}..{most}{mend}")


def _truncated(floats: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """As on the device. NumPy's own result for numbers out of range depends on the processor."""
    floats, limits = np.nan_to_num(floats.astype(np.float64)), np.iinfo(dtype)
    is_past = floats >= float(limits.max)
    return np.where(is_past, limits.max, np.where(is_past, 0, np.maximum(floats, float(limits.min))).astype(dtype))


def as_ndarray(op: str, value: Any) -> NDArray[Any]:
    if isinstance(value, Quantized):
        array = np.ascontiguousarray(value.blocks).view(DENSE_DTYPES[value.format])
        return array.swapaxes(-1, -2) if value._transposed else array
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{op}: a masked array's mask would be ignored; call filled() on it")
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    try:
        array = _from_dlpack(value) if is_foreign else np.asarray(value)
    except (BufferError, RuntimeError, ValueError) as error:
        raise TypeError(f"{op}: cannot read this {type(value).__name__} as an array on the CPU: {error}") from None
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{op}: expected an array of real numbers, not {type(value).__name__} of {array.dtype}")
    return array


def _from_dlpack(tensor: Any) -> NDArray[Any]:
    """NumPy takes neither bfloat16 nor float8 through DLPack, so PyTorch's come as integers of the same width."""
    dtype = _TORCH_TYPES.get(str(getattr(tensor, "dtype", "")))
    if dtype is None:
        return np.from_dlpack(tensor)
    return np.from_dlpack(tensor.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))).view(dtype)
