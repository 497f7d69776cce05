"""A product, reduced to what the choice of kernel depends on."""

from enum import IntEnum
from typing import NamedTuple

from vkgemm._core.dtypes import FLOAT_TYPES, ITEM_SIZES, SHADER_TYPES
from vkgemm._weights.formats import FORMATS

# In the order of their numbers in shaders/matmul/epilogue.glsl.
ACTIVATIONS = (None, "relu", "gelu", "silu")
SCALE_BLOCK = 128


class Scaling(IntEnum):
    """What shares one scale of `scaled_mm`, as in shaders/matmul/scales.glsl."""

    IMMEDIATE = 0
    PER_TENSOR = 1
    PER_ROW = 2
    ROW_BLOCKS = 3
    TILE_BLOCKS = 4


class Problem(NamedTuple):
    """y[m, n] = x[m, k] @ w[n, k].T, `batches` times."""

    m: int
    n: int
    k: int
    x_type: str
    w_type: str
    batches: int = 1
    half_sums: bool = False
    w_transposed: bool = False  # quantized along n, as in `matmul(dy, w)`
    gathered: bool = False  # rows are sorted by expert; m and batches are then what is expected
    blocked: bool = False  # an integer product whose scales vary along k
    byte_products: bool = False  # both operands may be rounded to bytes
    x_across: bool = False  # stored as [k, m]
    w_across: bool = False  # dense, and stored as [k, n]
    weighed: bool = False  # each row has an expert of its own, and a batch's result is the weighted sum of its rows
    prologue: int = 0  # its `Kind`, which stored tuning keys do not name
    taps: int = 0  # x is the patches of an image, each of so many pixels

    @property
    def tuning_key(self) -> str:
        return (
            f"Problem(m={self.m}, n={self.n}, k={self.k}, x_type='{self.x_type}', w_type='{self.w_type}'"
            + f", batches={self.batches}, half_sums={self.half_sums}"
            + f", w_transposed={self.w_transposed}, gathered={self.gathered}"
            + ", blocked=True" * self.blocked
            + ", byte_products=True" * self.byte_products
            + ", x_across=True" * self.x_across
            + ", w_across=True" * self.w_across
            + ", weighed=True" * self.weighed
            + f", taps={self.taps}" * bool(self.taps)
            + ")"
        )

    @property
    def quantized(self) -> bool:
        return self.w_type in FORMATS

    @property
    def dense(self) -> bool:
        """Whether the weights need no decoding."""
        return self.w_type in FLOAT_TYPES

    @property
    def is_float32(self) -> bool:
        """Whether it must keep float32's accuracy."""
        return self.x_type == self.w_type == "F32" and not self.half_sums

    @property
    def has_plain_batches(self) -> bool:
        return self.batches > 1 and not self.gathered

    @property
    def integer(self) -> bool:
        return self.x_type == "I8"

    @property
    def bytes_per_weight(self) -> float:
        row = FORMATS.get(self.w_type)
        return row.gguf_bytes / row.block_weights if row else ITEM_SIZES[self.w_type]

    @property
    def table_bytes(self) -> int:
        """With the padding before the tiles that follow it."""
        return -(-FORMATS[self.w_type].table_words // 4) * 16 if self.quantized else 0

    @property
    def module_suffix(self) -> str:
        if self.integer:
            return "codes" if self.quantized else "bytes"
        return FORMATS[self.w_type].source if self.quantized else "dense" if self.dense else "float8"

    @property
    def weight_constants(self) -> dict[str, int]:
        return FORMATS[self.w_type].constants if self.quantized else {"W_TYPE": SHADER_TYPES[self.w_type]}
