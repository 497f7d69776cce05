"""Weights on the host in block formats: the `Quantized` class, and conversion to and from it."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from numbers import Number
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from vkgemm._weights import group_blocks, scaled_blocks
from vkgemm._weights.encoders import ENCODERS
from vkgemm._weights.formats import CHECKPOINT_FORMATS, GROUP_FORMATS, OWN_FORMATS, WHOLE_ROW, GroupFormat, ScaledFormat
from vkgemm._weights.gguf_types import LOW_BIT_LEVELS, decode_low_bits, encode_low_bits, gguf_types

PICKLE_VERSION = 2  # which added the order of the columns

# The GGUF formats whose "block" is one ordinary number.
DENSE_DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F64": np.dtype("<f8"),
    "I8": np.dtype("i1"),
    "I16": np.dtype("<i2"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
}
_ENCODED_BY_GGUF = ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "TQ1_0", "TQ2_0")
_ENCODABLE = (*_ENCODED_BY_GGUF, *ENCODERS, *LOW_BIT_LEVELS)
_CHUNK_WEIGHTS = 1 << 17
# Below this, gguf's MXFP4 encoder wraps its exponent round to the largest one.
_SMALLEST_SCALED_WEIGHT = 2.0**-125


class Quantized:
    """A read-only tensor `[..., n, k]` of packed rows. See `quantize`, `from_blocks`, `from_groups`, `load_gguf`."""

    # Pickles record this name, so they outlive any move of the private module.
    __module__ = "vkgemm"

    def __init__(
        self,
        blocks: NDArray[np.uint8],
        format: str,
        k: int,
        transposed: bool = False,
        order: NDArray[np.int32] | None = None,
    ) -> None:
        """Not public, and checks nothing: `from_blocks` is the checked way in.

        `order` names the column at each place in the blocks, if they are not in their own order.
        """
        self._blocks = blocks.view()
        self._blocks.flags.writeable = False
        self._format = format
        self._k = k
        self._transposed = transposed
        self._order = order

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in weights, not bytes."""
        if self._transposed:
            return (*self._blocks.shape[:-2], self._k, self._blocks.shape[-2])
        return (*self._blocks.shape[:-1], self._k)

    @property
    def ndim(self) -> int:
        return self._blocks.ndim

    @property
    def format(self) -> str:
        """The GGUF name, such as "Q4_K", or one of vkgemm's own, such as "INT4_G128"."""
        return self._format

    @property
    def nbytes(self) -> int:
        return self._blocks.nbytes

    @property
    def blocks(self) -> NDArray[np.uint8]:
        """The packed bytes, `[..., n, row_bytes]`. A transposed tensor has the blocks of the original."""
        if self._order is not None:
            raise ValueError(f"the blocks of {self!r} are not the weights without their order; use it whole")
        return self._blocks

    @property
    def T(self) -> Quantized:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            return self
        flipped = Quantized(self._blocks, self._format, self._k, not self._transposed, self._order)
        flipped._blocks = self._blocks
        return flipped

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Quantized:
        """Select along any axis but k: a view for integers and slices, a copy for one list of indices."""
        keys = _key_per_axis(key, self.ndim)
        if self._transposed:
            keys[-2:] = keys[-1], keys[-2]
        if not isinstance(keys[-1], slice) or keys[-1].indices(self._k) != (0, self._k, 1):
            raise IndexError(f"the axis of length {self._k} in {self!r} is packed in blocks; dequantize to index it")
        transposed = self._transposed and isinstance(keys[-2], slice)
        return Quantized(self._blocks[tuple(keys[:-1])], self._format, self._k, transposed, self._order)

    def __eq__(self, other: object) -> bool:
        """Whether both have one format and shape, and the same bytes."""
        if isinstance(other, Quantized):
            is_alike = (self._format, self._k, self._transposed) == (other._format, other._k, other._transposed)
            return is_alike and share_order(self, other) and np.array_equal(self._blocks, other._blocks)
        if isinstance(other, Number | list | tuple) or hasattr(other, "__array__"):
            raise TypeError(f"{self!r} cannot be compared with numbers; decode it with vkgemm.dequantize()")
        return NotImplemented

    __hash__ = object.__hash__  # weights stay usable as keys, by identity

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        # Without this, NumPy would walk the tensor as a nested sequence.
        raise TypeError(f"{self!r} is not an array of numbers; decode it with vkgemm.dequantize()")

    def __repr__(self) -> str:
        suffix = ", transposed" * self._transposed + ", act-order" * (self._order is not None)
        return f"Quantized({self._format}, shape={self.shape}, nbytes={self.nbytes}{suffix})"

    def __getstate__(self) -> dict[str, Any]:
        # Built-in types only: a pickled ndarray would name NumPy's private modules.
        state = {
            "version": 1,  # so that earlier releases read all that they can
            "format": self._format,
            "shape": (*self._blocks.shape[:-1], self._k),
            "transposed": self._transposed,
            "blocks": self._blocks.tobytes(),
        }
        return state if self._order is None else state | {"version": 2, "order": self._order.astype("<i4").tobytes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > PICKLE_VERSION:
            raise ValueError(
                f"this Quantized was pickled in format version {state['version']}, and this vkgemm reads up to "
                f"version {PICKLE_VERSION}; upgrade vkgemm"
            )
        stored = from_blocks(state["blocks"], state["format"], state["shape"])
        stored._order = np.frombuffer(state["order"], "<i4") if "order" in state else None
        vars(self).update(vars(stored.T if state["transposed"] else stored))


def from_blocks(data: bytes | bytearray | memoryview | NDArray[Any], format: str, shape: Iterable[int]) -> Quantized:
    """Wrap raw GGUF bytes as a tensor of logical shape `[..., n, k]`. Contiguous data is shared, not copied."""
    format = _format_name("from_blocks", format)
    try:
        shape = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"from_blocks: shape must be a sequence of integers, not {shape!r}") from None
    byte_shape = _byte_shape("from_blocks", format, shape)
    if isinstance(data, bytes | bytearray | memoryview):
        data = np.asarray(memoryview(data))
    if not isinstance(data, np.ndarray) or data.dtype.hasobject:
        raise TypeError(f"from_blocks: data must be bytes, a memoryview or a numeric array, not {type(data).__name__}")
    if not data.dtype.isnative:
        raise ValueError(f"from_blocks: data has the byte-swapped dtype {data.dtype}; GGUF blocks are little-endian")
    if data.nbytes != math.prod(byte_shape):
        raise ValueError(
            f"from_blocks: {format} of shape {shape} takes {math.prod(byte_shape)} bytes, but data has {data.nbytes}; "
            "shape counts weights, not bytes"
        )
    # GGUF lists sizes last axis first. That shape has the same byte count, and would decode to scrambled rows.
    is_block_list = data.ndim == 2 and data.shape[1] * data.itemsize == _block_size(format, shape[-1])[1]
    if data.ndim == len(shape) and data.shape[:-1] == shape[:0:-1] != shape[:-1] and not is_block_list:
        raise ValueError(f"from_blocks: data of shape {data.shape} fits {shape[::-1]}, not {shape}; reverse the shape")
    blocks = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return Quantized(blocks.reshape(byte_shape), format, shape[-1])


def join_rows(weights: Iterable[Quantized | NDArray[Any]]) -> Quantized | NDArray[Any]:
    """Join host weights `[..., n, k]` of one format along n, or biases `[n]`, so that one product does for several."""
    parts: list[Any] = list(weights)
    if not parts or not all(isinstance(part, Quantized | np.ndarray) for part in parts):
        raise TypeError("concatenate: weights must be a list of Quantized or of ndarrays; join them before asarray")
    kinds = {part.format if isinstance(part, Quantized) else str(part.dtype) for part in parts}
    if len(kinds) > 1:
        raise TypeError(f"concatenate: the weights must have one format, not {', '.join(sorted(kinds))}")
    shapes = [part.shape for part in parts]
    if all(isinstance(part, np.ndarray) and part.ndim == 1 for part in parts):
        return np.concatenate(parts)
    if min(map(len, shapes)) < 2 or len({shape[:-2] + shape[-1:] for shape in shapes}) > 1:
        raise ValueError(f"concatenate: the weights must be [..., n, k] and differ only in n, not {shapes}")
    if not isinstance(parts[0], Quantized):
        return np.concatenate(parts, axis=-2)
    if any(part._transposed for part in parts):
        raise ValueError("concatenate: the rows of transposed weights are not whole blocks; drop the .T")
    if not all(share_order(part, parts[0]) for part in parts):
        raise ValueError("concatenate: these act-order weights group their columns differently; multiply by each")
    blocks = np.concatenate([part._blocks for part in parts], axis=-2)
    return Quantized(blocks, parts[0].format, shapes[0][-1], order=parts[0]._order)


def regrouped_rows(w: Quantized, shape: tuple[int, ...]) -> Quantized:
    """The rows of `w`, which is not transposed, as `[*shape, k]`."""
    return Quantized(w._blocks.reshape(*shape, -1), w.format, w.shape[-1], order=w._order)


def permuted_columns(w: Quantized | NDArray[Any], columns: NDArray[np.intp]) -> Quantized | NDArray[Any]:
    """`w[..., columns]`, losing nothing. `w` is neither transposed nor in act-order.

    Where whole blocks move, the result is like any other weight. Otherwise it keeps the order beside its blocks,
    and each product gathers its input first.
    """
    if not isinstance(w, Quantized):
        return np.take(w, columns, axis=-1)
    block_weights, block_bytes = _block_size(w.format, w.shape[-1])
    runs = columns.reshape(-1, block_weights)
    if not np.all(runs == runs[:, :1] // block_weights * block_weights + np.arange(block_weights)):
        return Quantized(w.blocks, w.format, w.shape[-1], order=np.argsort(columns).astype(np.int32))
    blocks = np.take(_split_rows(w.blocks, block_bytes), runs[:, 0] // block_weights, axis=-2)
    return Quantized(blocks.reshape(w.blocks.shape), w.format, w.shape[-1])


def share_order(a: Quantized, b: Quantized) -> bool:
    """Whether both keep their columns in one order, which only weights in act-order may not."""
    return a._order is b._order if a._order is None or b._order is None else np.array_equal(a._order, b._order)


def quantize(w: ArrayLike, format: str) -> Quantized:
    """Encode `w`, of shape `[..., n, k]`, in a GGUF format. Working memory is a few megabytes at any size."""
    format = _format_name("quantize", format)
    if format not in _ENCODABLE:
        other_way = "Make other formats with llama-quantize and read them with load_gguf"
        if format in GROUP_FORMATS:
            other_way = "Make the codes with GPTQ, AWQ or HQQ and pass them to from_groups"
        raise ValueError(
            f"quantize: {format} has no encoder here; these have one: {', '.join(_ENCODABLE)}. {other_way}"
        )
    weights = _real_array("quantize", w)
    blocks = np.empty(_byte_shape("quantize", format, weights.shape), np.uint8)
    block_weights, block_bytes = _block_size(format, weights.shape[-1])
    source, target = _split_rows(weights, block_weights), _split_rows(blocks, block_bytes)
    # Overflow is found from the result, so NumPy's warnings about it are noise.
    with np.errstate(all="ignore"):
        for chunk in _chunks(source.shape):
            if not np.isfinite(source[chunk]).all():
                raise ValueError(f"quantize: w of shape {weights.shape} holds NaN or infinity")
            values = source[chunk].astype(np.float32, order="C").reshape(1, -1)
            if block_weights > 1:
                values[np.abs(values) < _SMALLEST_SCALED_WEIGHT] = 0
            encoded = _encode(values, format)
            if encoded is None:
                largest = np.abs(source[chunk].astype(np.float64)).max()
                raise ValueError(f"quantize: w holds a value of size {largest:.3g}, which overflows {format}; scale w")
            target[chunk] = encoded.reshape(target[chunk].shape)
    return Quantized(blocks, format, weights.shape[-1])


def dequantize(w: Quantized | ArrayLike, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Decode `w` into a new array of a floating-point `dtype`. An array of numbers is only converted."""
    dtype = np.dtype(dtype)
    if dtype.kind != "f" and dtype != DENSE_DTYPES["BF16"]:
        raise TypeError(f"dequantize: dtype must be float16, bfloat16, float32 or float64, not {dtype}")
    if not isinstance(w, Quantized):
        return _real_array("dequantize", w).astype(dtype)
    if w._transposed:
        return dequantize(w.T, dtype).swapaxes(-1, -2)
    weights = np.empty(w.shape, dtype)
    block_weights, block_bytes = _block_size(w.format, w.shape[-1])
    source, target = _split_rows(w._blocks, block_bytes), _split_rows(weights, block_weights)
    for chunk in _chunks(target.shape):
        target[chunk] = _decode(source[chunk], w.format).reshape(target[chunk].shape)
    if w._order is not None:
        places = np.argsort(w._order)
        for chunk in _chunks(weights.shape):
            weights[chunk] = np.take(weights[chunk], places, axis=-1)
    return weights


def _encode(values: NDArray[np.float32], format: str) -> NDArray[np.uint8] | None:
    """The blocks, or None if a value overflows the format."""
    import gguf

    if format in ENCODERS:
        encoder = ENCODERS[format]
        return encoder.encode(values) if np.abs(values).max() <= encoder.limit else None
    if format in LOW_BIT_LEVELS:
        encoded = encode_low_bits(values, format)
    else:
        encoded = gguf.quantize(values, gguf.GGMLQuantizationType[format]).view(np.uint8)
    return encoded if np.isfinite(values).all() and np.isfinite(_decode(encoded, format)).all() else None


def _decode(blocks: NDArray[np.uint8], format: str) -> NDArray[Any]:
    import gguf

    if isinstance(own := OWN_FORMATS.get(format), GroupFormat):
        return group_blocks.decode(own, blocks)
    if isinstance(own, ScaledFormat):
        return scaled_blocks.decode(own, blocks)
    row = np.ascontiguousarray(blocks).reshape(1, -1)
    if format in DENSE_DTYPES:
        return row.view(DENSE_DTYPES[format])
    if format in LOW_BIT_LEVELS:
        return decode_low_bits(row, format)
    try:
        return gguf.dequantize(row, gguf.GGMLQuantizationType[format])
    except NotImplementedError:
        raise ValueError(f"dequantize: the installed gguf package has no decoder for {format}") from None


def _format_name(op: str, format: object) -> str:
    if not isinstance(format, str):
        raise TypeError(f'{op}: format must be a name such as "Q4_0", not {format!r}')
    names = list(gguf_types())
    if format.upper() not in (*names, *OWN_FORMATS):
        raise ValueError(
            f"{op}: unknown format {format!r}; the GGUF formats are {', '.join(sorted(names))}, "
            f"those of from_groups are {', '.join(GROUP_FORMATS)}, and load_safetensors adds "
            f"{', '.join(CHECKPOINT_FORMATS)}"
        )
    return format.upper()


def _block_size(format: str, k: int = 0) -> tuple[int, int]:
    """The weights and the bytes in one block. Only a block that is a whole row depends on k, and is never empty."""
    if format in OWN_FORMATS:
        row = OWN_FORMATS[format]
        weights = max(k, row.k_multiple) if row.block_weights == WHOLE_ROW else row.block_weights
        return weights, row.row_bytes(weights)
    return gguf_types()[format][1:]


def _byte_shape(op: str, format: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not shape or min(shape) < 0:
        raise ValueError(f"{op}: the shape must be [..., n, k] with no negative size, not {shape}")
    multiple = _block_size(format)[0]
    if shape[-1] % multiple:
        raise ValueError(
            f"{op}: k = {shape[-1]} in shape {shape} is not a multiple of {format}'s block of {multiple}; "
            "pad the last axis, or choose a format with smaller blocks"
        )
    block_weights, block_bytes = _block_size(format, shape[-1])
    return (*shape[:-1], shape[-1] // block_weights * block_bytes)


def _real_array(op: str, w: ArrayLike, name: str = "w") -> NDArray[Any]:
    array = np.asarray(w)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{op}: {name} must hold real numbers, not {array.dtype}")
    return array


def _split_rows(array: NDArray[Any], size: int) -> NDArray[Any]:
    """A view `[..., blocks, size]`. Splitting an axis never copies, whatever the strides."""
    return array.reshape(*array.shape[:-1], array.shape[-1] // size, size)


def _chunks(shape: tuple[int, ...]) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cover an array in pieces of at most `_CHUNK_WEIGHTS` or one line: its last axis stays whole."""
    if 0 in shape:
        return
    limit = max(_CHUNK_WEIGHTS, shape[-1])
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    step = limit // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def _key_per_axis(key: Any, ndim: int) -> list[Any]:
    if isinstance(key, list | np.ndarray) and np.ndim(key) == 1:
        return [key, *[slice(None)] * (ndim - 1)]
    keys = list(key) if isinstance(key, tuple) else [key]
    gap = next((axis for axis, part in enumerate(keys) if part is ...), len(keys))
    del keys[gap : gap + 1]
    if len(keys) > ndim:
        raise IndexError(f"too many indices for a Quantized with {ndim} axes")
    if any(isinstance(part, bool) or not isinstance(part, int | np.integer | slice) for part in keys):
        raise TypeError(f"index a Quantized with integers and slices, or with one list of indices, not {key!r}")
    keys[gap:gap] = [slice(None)] * (ndim - len(keys))
    return keys
