"""GPTQ, as AutoGPTQ and GPTQModel store it, and AWQ, as AutoAWQ does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights import bit_fields
from vkgemm._weights.bit_fields import Bytes
from vkgemm._weights.gguf.messages import BadFileError, quote
from vkgemm._weights.quantized import Quantized
from vkgemm._weights.safetensors.blocks import grouped_bytes, integer_weights, runs_of
from vkgemm._weights.safetensors.layer import FLOATS, Config, Layer, Parts, read_groups, read_scales, sizes_in

_WORDS = ("I32",)
_GPTQ_BITS = (2, 3, 4, 8)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight neighbouring rows lies in their word


def layout_of(config: Config) -> str:
    if config.get("is_marlin_format"):
        return "marlin"
    is_awq = config["quant_method"] == "awq"
    keys = ("version", "checkpoint_format", "format") if is_awq else ("checkpoint_format", "format")
    return str(next(filter(None, map(config.get, keys)), "gemm" if is_awq else "gptq")).lower()


def check_config(config: Config) -> None:
    known = ("gemm", "gemv") if config["quant_method"] == "awq" else ("gptq", "gptq_v2")
    if layout_of(config) not in known:
        raise BadFileError(f"its weights are in the layout {quote(layout_of(config))}; {' and '.join(known)} are read")
    for key in ("rotation", "adapter"):
        if config.get(key):
            raise BadFileError(f"its config has a {key!r}, which changes the layers' results beyond their weights")


def gptq_layer(parts: Parts, config: Config) -> Layer:
    """qweight is `[k * bits / 32, n]`, scales `[groups, n]`, and qzeros `[groups, n * bits / 32]`."""
    qweight, qzeros = parts.take_matrix(".qweight", _WORDS), parts.take_matrix(".qzeros", _WORDS)
    (words, n), count = qweight.shape, qzeros.shape[0]
    scales = parts.take(".scales", FLOATS, (count, n))
    is_mixed = bool(config.get("dynamic"))  # then each layer has its own bits and groups
    allowed = [bits for bits in _GPTQ_BITS if is_mixed or bits == config.get("bits")]
    bits = next((bits for bits in allowed if qzeros.shape[1] == -(-n * bits // 32) and 32 * words % bits == 0), 0)
    if not bits:
        raise BadFileError(
            f"the config's bits, {quote(config.get('bits'))}, must be 2, 3, 4 or 8, and fit qweight {qweight.shape} "
            f"and qzeros {qzeros.shape}"
        )
    k = 32 * words // bits
    has_order = ".g_idx" in parts or config.get("desc_act") or is_mixed
    g_idx = parts.take(".g_idx", ("I32", "I64"), (k,)) if has_order else None
    size = 0 if g_idx else _group_size(config, k, count)

    def read() -> Quantized:
        packed, zeros = qweight.read(), _gptq_zeros(qzeros.read(), bits, n, config)
        groups = read_groups(g_idx, count) if g_idx else runs_of(k, size)

        def codes(band: slice) -> Bytes:
            return _transposed(packed[:, band]).view(np.uint8)

        return integer_weights((n, k), bits, codes, read_scales(scales).T, zeros.T, groups)

    return Layer((n, k), grouped_bytes((n, k), bits, count), read)


def _gptq_zeros(words: NDArray[Any], bits: int, n: int, config: Config) -> Bytes:
    """Version 1 stores each zero less one. GPTQModel subtracts from whole words, so there a 0 borrows from the next."""
    less = int(layout_of(config) == "gptq")
    if less and bits != 3 and ("gptqmodel" in str(config.get("meta")) or "pack_dtype" in config):
        words, less = words.view(np.uint32) + np.uint32((2**32 - 1) // (2**bits - 1)), 0
    data = np.pad(words.view(np.uint8), ((0, 0), (0, -4 * words.shape[1] % bits)))
    zeros = (bit_fields.unpack(data, bits)[:, :n] + np.uint8(less)) & np.uint8(2**bits - 1)
    if config.get("sym") and zeros.min() == zeros.max() and abs(int(zeros.min()) - 2 ** (bits - 1)) == 1:
        raise BadFileError(
            f"the config says it is symmetric and in the layout {layout_of(config)!r}, but that puts every zero off "
            'by one; correct checkpoint_format, which is "gptq" or "gptq_v2"'
        )
    return zeros


def awq_layer(parts: Parts, config: Config) -> Layer:
    if (bits := config.get("bits", config.get("w_bit"))) != 4:
        raise BadFileError(f"the config's bits are {quote(bits)}, and AWQ's layouts are for 4")
    return _awq_by_rows(parts, config) if layout_of(config) == "gemv" else _awq_by_columns(parts, config)


def _awq_by_columns(parts: Parts, config: Config) -> Layer:
    """qweight is `[k, n / 8]`, scales `[groups, n]`, and qzeros `[groups, n / 8]`."""
    qweight, count = parts.take_matrix(".qweight", _WORDS), parts.take_matrix(".scales", FLOATS).shape[0]
    k, n = qweight.shape[0], 8 * qweight.shape[1]
    scales, qzeros = parts.take(".scales", FLOATS, (count, n)), parts.take(".qzeros", _WORDS, (count, n // 8))
    size = _group_size(config, k, count)

    def read() -> Quantized:
        packed = qweight.read().view(np.uint32)
        zeros = bit_fields.unpack(qzeros.read().view(np.uint8), 4).reshape(count, -1, 8)[..., _AWQ_NIBBLES]

        def codes(band: slice) -> Bytes:
            even, odd = (_transposed(packed[first::2, band.start // 8 : band.stop // 8]) for first in (0, 1))
            low = np.uint32(0x0F0F0F0F)
            # Each byte now has two neighbours of a row: those of the even nibbles, or of the odd ones.
            pairs = (even & low | (odd & low) << 4, even >> 4 & low | odd & ~low)
            rows = [pairs[nibble % 2].view(np.uint8)[:, nibble // 2 :: 4] for nibble in _AWQ_NIBBLES]
            return np.stack(rows, axis=1).reshape(-1, k // 2)

        return integer_weights((n, k), 4, codes, read_scales(scales).T, zeros.reshape(count, n).T, runs_of(k, size))

    return Layer((n, k), grouped_bytes((n, k), 4, count), read)


def _awq_by_rows(parts: Parts, config: Config) -> Layer:
    """qweight is `[n, k / 8]`. The rows of scales and qzeros are padded."""
    qweight, words = parts.take_matrix(".qweight", _WORDS), parts.take_matrix(".qzeros", _WORDS).shape[1]
    n, k = qweight.shape[0], 8 * qweight.shape[1]
    size = _group_size(config, k)
    count = -(-k // size)
    words = max(words, -(-count // 8))
    scales, qzeros = parts.take(".scales", FLOATS, (n, 8 * words)), parts.take(".qzeros", _WORDS, (n, words))

    def read() -> Quantized:
        zeros = bit_fields.unpack(qzeros.read().view(np.uint8), 4)
        return integer_weights((n, k), 4, qweight.row_reader(n), read_scales(scales), zeros, runs_of(k, size))

    return Layer((n, k), grouped_bytes((n, k), 4, count), read)


def _group_size(config: Config, k: int, count: int | None = None) -> int:
    given = config.get("group_size", config.get("q_group_size"))
    (size,) = (k,) if given == -1 else sizes_in("config's group_size", given, 1)
    if count not in (None, -(-k // size)):
        raise BadFileError(f"it has {count} groups in rows of {k}, but the config's group_size is {given}")
    return size


def _transposed(words: NDArray[Any]) -> NDArray[Any]:
    """The first copy brings a narrow band together, so that the second finds it in the cache."""
    return np.ascontiguousarray(np.ascontiguousarray(words).T)
