"""The layers of compressed-tensors, which llm-compressor writes."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights import bit_fields
from vkgemm._weights.bit_fields import Bytes
from vkgemm._weights.gguf.messages import BadFileError, quote
from vkgemm._weights.quantized import Quantized
from vkgemm._weights.safetensors.blocks import Codes, Shape, grouped_bytes, integer_weights, nvfp4_weights, runs_of
from vkgemm._weights.safetensors.file import Stored
from vkgemm._weights.safetensors.floats import mxfp4_layer, scaled_fp8
from vkgemm._weights.safetensors.layer import (
    EXPONENTS,
    FLOATS,
    Config,
    Layer,
    Parts,
    Tiling,
    read_groups,
    read_scales,
    sizes_in,
)


def check_config(config: Config) -> None:
    for format in (config.get("format"), (config.get("sparsity_config") or {}).get("format")):
        if str(format).startswith(("sparse", "marlin")):
            raise BadFileError(f"its weights are in the sparse layout {quote(format)}, which is not read")
    for transform in (config.get("transform_config") or {}).get("config_groups", {}).values():
        if any(use["location"] not in ("weight_input", "weight_output") for use in transform["apply"]):
            raise BadFileError("its transform_config rotates activations, so the weights alone are not the model")


def compressed_layer(parts: Parts, config: Config) -> Layer:
    """The stem is the weight's name."""
    scheme = _scheme_of(parts.stem.rpartition(".")[0], config)
    kind, (bits,) = scheme.get("type", "int"), sizes_in("config's num_bits", scheme.get("num_bits", 8), 1)
    tiles = (
        [sizes_in("config's block_structure", scheme["block_structure"], 2)] if scheme.get("block_structure") else []
    )
    if scheme.get("group_size") not in (None, -1):
        tiles.append((1, *sizes_in("config's group_size", scheme["group_size"], 1)))
    if kind == "int" and bits <= 8:
        return _integer_layer(parts, scheme, bits, tiles)
    if kind != "float" or bits not in (4, 8) or not scheme.get("symmetric", True):
        raise BadFileError(f"no kernel reads its {bits}-bit weights of type {quote(kind)}, or not with a zero point")
    if "_zero_point" in parts and parts.take("_zero_point", None).read().astype(np.float32).any():
        raise BadFileError("its floats have a zero point")
    if bits == 4:
        return _fp4_layer(parts, tiles)
    return scaled_fp8(parts.take("", ("F8_E4M3",), rank=2), parts.take("_scale", (*FLOATS, *EXPONENTS)), tiles)


def _scheme_of(module: str, config: Config) -> Config:
    """A target is a module's name, a pattern or a class, in that order of rank. Files do not record classes."""
    groups = [group for group in config["config_groups"].values() if group.get("weights")]
    schemes = {target: group["weights"] for group in groups for target in group["targets"]}
    patterns = [target for target in sorted(schemes) if target.startswith("re:") and re.match(target[3:], module)]
    for target in (module, *patterns, "Embedding" if "embed" in module.rpartition(".")[2] else "", "Linear"):
        if target in schemes:
            return dict(schemes[target])
    if len(groups) != 1:
        raise BadFileError("none of the config's config_groups names it")
    return dict(groups[0]["weights"])


def _integer_layer(parts: Parts, scheme: Config, bits: int, tiles: list[Shape]) -> Layer:
    shape, codes = _packed_codes(parts, bits) if "_packed" in parts else _byte_codes(parts, bits)
    scales = parts.take("_scale", FLOATS)
    tiling, k = Tiling.of(shape, scales, tiles), shape[-1]
    zeros = None
    if "_zero_point" in parts or not scheme.get("symmetric", True):
        is_packed = parts.take("_zero_point", ("I8", "I32")).type == "I32"
        words = (*shape[:-2], -(-shape[-2] * bits // 32), tiling.grid[-1])
        zeros = parts.take("_zero_point", None, words if is_packed and tiling.height == 1 else scales.shape)
    has_order = "_g_idx" in parts or scheme.get("actorder") in ("group", "dynamic", True)
    g_idx = parts.take("_g_idx", ("I32", "I64"), (k,)) if has_order else None

    def read() -> Quantized:
        is_unset = g_idx is None or (g_idx.read() == -1).all()
        groups = read_groups(g_idx, tiling.grid[-1]) if g_idx and not is_unset else runs_of(k, tiling.width)
        levels = _read_zeros(zeros, bits, tiling) if zeros else np.array(2 ** (bits - 1))
        return integer_weights(shape, bits, codes, tiling.by_rows(read_scales(scales)), levels, groups)

    return Layer(shape, grouped_bytes(shape, bits, tiling.grid[-1]), read)


def _packed_codes(parts: Parts, bits: int) -> tuple[Shape, Codes]:
    """They are already offset by half their range."""
    rank = len(parts.take("_packed", ("I32",), rank=2).shape)
    shape = sizes_in("weight_shape", parts.take("_shape", ("I32", "I64"), (rank,)).read().tolist(), rank)
    packed = parts.take("_packed", None, (*shape[:-1], -(-shape[-1] * bits // 32)))
    return shape, packed.row_reader(math.prod(shape[:-1]))


def _byte_codes(parts: Parts, bits: int) -> tuple[Shape, Codes]:
    weight = parts.take("", ("I8",), rank=2)
    read_rows = weight.row_reader(math.prod(weight.shape[:-1]))

    def codes(band: slice) -> Bytes:
        offset = read_rows(band) + np.uint8(2 ** (bits - 1))
        if int(offset.max()) >> bits:
            raise BadFileError(f"its weights do not fit the config's {bits} bits")
        return offset if bits == 8 else bit_fields.pack(offset, bits)

    return weight.shape, codes


def _read_zeros(zeros: Stored, bits: int, tiling: Tiling) -> NDArray[Any]:
    """Offset like the codes. Packed ones run along n."""
    if zeros.type == "I8" or tiling.height > 1:
        return tiling.by_rows(zeros.read().astype(np.float32) + 2 ** (bits - 1))
    data = np.ascontiguousarray(zeros.read().swapaxes(-1, -2)).view(np.uint8)
    data = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, -data.shape[-1] % bits)])
    return tiling.by_rows(bit_fields.unpack(data, bits)[..., : tiling.shape[-2]].swapaxes(-1, -2))


def _fp4_layer(parts: Parts, tiles: list[Shape]) -> Layer:
    packed = parts.take("_packed", ("U8",), rank=2)
    (*leading, row_bytes), rows = packed.shape, math.prod(packed.shape[:-1])
    if tiles == [(1, 32)] and row_bytes % 16 == 0:
        return mxfp4_layer(packed, parts.take("_scale", EXPONENTS, (*leading, row_bytes // 16)))
    if tiles != [(1, 16)] or row_bytes % 32:
        raise BadFileError("4-bit floats need groups of 32, or groups of 16 and rows that are a multiple of 64")
    scales = parts.take("_scale", ("F8_E4M3",), (*leading, row_bytes // 8))
    divisor = parts.take("_global_scale", FLOATS)

    def read() -> Quantized:
        if (value := read_scales(divisor)).size != 1 or not abs(value.item()) > 1e-38:
            raise BadFileError(f"{quote(divisor.name)} is not one number to divide by")
        scale_bytes = scales.read().view(np.uint8).reshape(rows, -1)
        return nvfp4_weights((*leading, 2 * row_bytes), packed.row_reader(rows), scale_bytes, 1 / value.item())

    return Layer((*leading, 2 * row_bytes), packed.nbytes + scales.nbytes + 4 * rows, read)
