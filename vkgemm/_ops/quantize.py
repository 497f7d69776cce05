"""Encoding weights that are on the device."""

import math
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np

from vkgemm._engine.array import Array, allocate, asarray
from vkgemm._engine.device import Device
from vkgemm._engine.launch import Request, launch
from vkgemm._engine.routine import Routine
from vkgemm._engine.split_array import SplitArray
from vkgemm._engine.stand_ins import compile_ahead
from vkgemm._engine.trace import traced
from vkgemm._ops.general.elementwise import where
from vkgemm._ops.general.expression import fuse
from vkgemm._ops.general.joining import concat
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.pack import plan_pack
from vkgemm._plan.plan import ceil_div, round_up
from vkgemm._weights.encoders import DEVICE_ENCODERS
from vkgemm._weights.formats import BAND_ROWS
from vkgemm._weights.quantized import _SMALLEST_SCALED_WEIGHT, Quantized, _byte_shape, _format_name, quantize

# Each takes up to 30 bytes of scratch. From 1 << 24 on, what blocks share would need the pipelines for large arrays.
CHUNK_WEIGHTS = 15 << 20
_HOST_PIECE_WEIGHTS = 1 << 20
_MOST_ROUTINES = 64

# A chunk takes hundreds of small dispatches, whose checks and planning would cost more than their work.
_routines: weakref.WeakKeyDictionary[Device, dict[tuple[str, Layout], Routine]] = weakref.WeakKeyDictionary()


def quantize_array(w: Array, format: str) -> Array:
    """Encode `w`, of shape `[..., n, k]`, in a GGUF format. It refuses what `quantize` refuses."""
    format = _format_name("quantize", format)
    if w._layout.quantized:
        raise TypeError(f"quantize: {w!r} is quantized already; decode it with vkgemm.dequantize()")
    _byte_shape("quantize", format, w.shape)
    quantize(np.empty((0, w.shape[-1])), format)  # refuses a format with no encoder
    if not w.size:
        return asarray(quantize(w.numpy(), format), device=w.device)
    parts = w.parts.values() if isinstance(w, SplitArray) else [w]
    ends = [float(end) for part in parts for end in (part.min(), part.max())]
    if not all(map(math.isfinite, ends)):
        raise ValueError(f"quantize: w of shape {w.shape} holds NaN or infinity")
    encoder = DEVICE_ENCODERS.get(format)
    if encoder and max(map(abs, ends)) <= encoder.limit and not isinstance(w, SplitArray):
        return _on_device(w, format)
    return asarray(_on_every_core(w, format), device=w.device)


def _on_device(w: Array, format: str) -> Array:
    rows, result = w.reshape(-1, w.shape[-1]), allocate(w.device, contiguous(format, w.shape))
    # Equal chunks, since a small last one would need pipelines of its own.
    step = round_up(ceil_div(len(rows), ceil_div(w.size, CHUNK_WEIGHTS)), BAND_ROWS)
    for first in range(0, len(rows), step):
        chunk = rows[first : first + step]
        launch(w.device, Request(plan_pack, (result._layout, first, len(chunk))), (_blocks(chunk, format), result))
    return result


def _blocks(chunk: Array, format: str) -> Array:
    """`_encode`, by the dispatches that it came to for the last chunk of this layout."""
    routines = _routines.setdefault(chunk.device, {})
    key, inputs = (format, chunk._layout), [(chunk._buffer, chunk._offset)]
    if (routine := routines.get(key)) and routine.is_current:
        return routine.run(inputs)[0]
    compile_ahead(chunk.device, lambda: _encode(chunk, format))
    blocks, trace = traced(lambda: _encode(chunk, format))
    if len(routines) >= _MOST_ROUTINES:
        routines.clear()
    if trace:
        routines[key] = Routine(weakref.proxy(chunk.device), trace, inputs, [blocks])  # or the device would never go
    return cast(Array, blocks)


def _encode(chunk: Array, format: str) -> Any:
    return concat(map(_as_bytes, DEVICE_ENCODERS[format].fields(_flushed(chunk))), axis=1)


@fuse
def _flushed(chunk: Array) -> Any:
    weights = chunk.astype(np.float32)
    return where(abs(weights) < _SMALLEST_SCALED_WEIGHT, 0, weights)


def _as_bytes(field: Array) -> Array:
    return field.reshape(-1)._view(contiguous("U8", (len(field), field.nbytes // len(field))))


def _on_every_core(w: Array, format: str) -> Quantized:
    k = w.shape[-1]
    rows = w.numpy().reshape(-1, k)
    pieces = np.array_split(rows, min(ceil_div(w.size, _HOST_PIECE_WEIGHTS), len(rows)))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        blocks = list(pool.map(lambda piece: quantize(piece, format).blocks, pieces))
    return Quantized(np.concatenate(blocks).reshape(*w.shape[:-1], -1), format, k)
