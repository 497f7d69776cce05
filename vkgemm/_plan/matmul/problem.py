"""A product, reduced to what the choice of kernel depends on."""

from typing import NamedTuple

from vkgemm._dtypes import ITEM_SIZES
from vkgemm._formats import FORMATS

# In the order of their numbers in shaders/lib/epilogue.glsl.
ACTIVATIONS = (None, "relu", "gelu", "silu")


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

    @property
    def quantized(self) -> bool:
        return self.w_type in FORMATS

    @property
    def bytes_per_weight(self) -> float:
        row = FORMATS.get(self.w_type)
        return row.gguf_bytes / row.block_weights if row else ITEM_SIZES[self.w_type]

    @property
    def table_bytes(self) -> int:
        return 4 * FORMATS[self.w_type].table_words if self.quantized else 0

    @property
    def module_suffix(self) -> str:
        return self.w_type.lower() if self.quantized else "dense"
