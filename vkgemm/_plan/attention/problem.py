"""Attention, reduced to what the choice of kernel depends on."""

from typing import NamedTuple

from vkgemm._core.dtypes import FLOAT_TYPES, ITEM_SIZES, SHADER_TYPES
from vkgemm._weights.formats import FORMATS

# With their numbers in shaders/attention/kv_formats.glsl.
KV_TYPES = {name: SHADER_TYPES[name] for name in FLOAT_TYPES}
KV_TYPES |= {name: 16 + i for i, name in enumerate(("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"))}


class Problem(NamedTuple):
    heads: int  # of keys and values, over the whole batch
    rows: int  # queries, times the query heads that share one KV head
    keys: int  # that a row sees, on average
    d: int  # both are multiples of 8
    dv: int
    k_type: str
    v_type: str

    @property
    def tuning_key(self) -> str:
        return (
            f"Problem(heads={self.heads}, rows={self.rows}, keys={self.keys}, d={self.d}, dv={self.dv}"
            f", k_type='{self.k_type}', v_type='{self.v_type}')"
        )


def element_bytes(type: str) -> float:
    return FORMATS[type].gguf_bytes / FORMATS[type].block_weights if type in FORMATS else ITEM_SIZES[type]
