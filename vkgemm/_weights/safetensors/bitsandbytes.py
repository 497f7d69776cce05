"""The 4-bit and 8-bit layers of bitsandbytes."""

import json
import math
from typing import Any

import numpy as np

from vkgemm._weights.bit_fields import Bytes
from vkgemm._weights.formats import FORMATS
from vkgemm._weights.gguf.messages import BadFileError, quote
from vkgemm._weights.quantized import Quantized
from vkgemm._weights.safetensors.blocks import assemble, grouped_bytes, integer_weights, runs_of
from vkgemm._weights.safetensors.file import Stored
from vkgemm._weights.safetensors.layer import FLOATS, Layer, Parts, read_scales, sizes_in
from vkgemm._weights.scaled_blocks import LEVELS

STATE = ".quant_state.bitsandbytes__"


def four_bit_layer(parts: Parts, kind: str) -> Layer:
    """Blocks run over the flattened weights. With double quantization, their scales are codes in blocks too."""
    state, family = _read_state(parts.take(STATE + kind, ("U8",))), kind.upper()
    shape = sizes_in("shape", state.get("shape"), max(len(state.get("shape") or ()), 2))
    (size,), weights = sizes_in("blocksize", state.get("blocksize"), 1), math.prod(shape)
    block, count = math.gcd(size, shape[-1], 64), -(-weights // size)
    format = FORMATS.get(f"{family}_G{block}")
    if format is None or family not in LEVELS or format.bits != 4:
        raise BadFileError(f"no kernel reads {quote(kind)} in blocks of {size} with rows of {shape[-1]} weights")
    packed, table = parts.take("", None), parts.take(".quant_map", FLOATS, (16,))  # its bytes may pose as any type
    if 2 * packed.nbytes != weights:
        raise BadFileError(f"it has {packed.nbytes} bytes, which are not 4-bit weights of shape {shape}")
    is_nested = "nested_blocksize" in state
    absmax = parts.take(".absmax", ("U8",) if is_nested else FLOATS, (count,))
    if is_nested:
        (run,), offset = sizes_in("nested_blocksize", state["nested_blocksize"], 1), state.get("nested_offset")
        outer_scales = parts.take(".nested_absmax", FLOATS, (-(-count // run),))
        outer_table = parts.take(".nested_quant_map", FLOATS, (256,))
        if not isinstance(offset, int | float) or not abs(offset) < 1e38:
            raise BadFileError(f"its nested_offset is {quote(offset)}")

    def read() -> Quantized:
        if not np.allclose(read_scales(table), LEVELS[family], rtol=2e-7, atol=0):
            raise BadFileError(f"its quant_map does not hold the levels of {family}")
        if is_nested:
            scales = read_scales(outer_table)[absmax.read()] * read_scales(outer_scales)[runs_of(count, run)]
            scales += np.float32(offset)
        else:
            scales = read_scales(absmax)
        rows, read_rows = weights // shape[-1], packed.row_reader(weights // shape[-1])

        def codes(band: slice) -> Bytes:
            data = read_rows(band)
            return np.asarray(data >> 4 | data * np.uint8(16))  # the first weight is in the high nibble

        return assemble(format.name, shape, scales[runs_of(weights // block, size // block)].reshape(rows, -1), codes)

    return Layer(shape, weights // block * format.gguf_bytes, read)


def _read_state(stored: Stored) -> dict[str, Any]:
    try:
        return dict(json.loads(stored.read().tobytes()))
    except (ValueError, TypeError, RecursionError):
        raise BadFileError(f"{quote(stored.name)} is damaged") from None


def eight_bit_layer(parts: Parts) -> Layer:
    weight = parts.take_matrix(".weight", ("I8",))
    (n, k), peaks = weight.shape, parts.take(".SCB", FLOATS, weight.shape[:1])
    if ".weight_format" in parts and parts.take(".weight_format", ("U8",)).read().any():
        raise BadFileError("its weights are in the tiles of one GPU; save the model again with a newer bitsandbytes")

    def read() -> Quantized:
        rows, scales = weight.row_reader(n), read_scales(peaks)[:, None] / np.float32(127)
        return integer_weights((n, k), 8, lambda band: rows(band) ^ np.uint8(128), scales, np.array(128), runs_of(k, k))

    return Layer((n, k), grouped_bytes((n, k), 8, 1), read)
